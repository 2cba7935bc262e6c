"""The checkpoints in a run's folder. Their names say where to look, and only what they carry is believed."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from .._errors import FormatError, log
from .._formats.checkpoint import open_checkpoint
from .._formats.glance import own_manifest
from .._formats.kinds import dcp
from .._formats.manifest import Milestone
from .._storage.places import folder_at
from .._storage.remote import StorageOptions
from .._tree import blobs_in

_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})(\.pt)?")


class Entry(NamedTuple):
    """A file or a folder that is named as a checkpoint is."""

    step: int
    name: str


class Saved(NamedTuple):
    """A checkpoint that a `Run` wrote."""

    step: int
    name: str
    metrics: dict[str, float]


def name_for(step: int, *, sharded: bool) -> str:
    return f"step-{step:08}{'' if sharded else '.pt'}"


class Shelf:
    """One run's folder. It is listed afresh each time, but no checkpoint is opened twice to learn its metrics."""

    def __init__(self, path: str, storage_options: StorageOptions) -> None:
        self.folder, self._options = folder_at(path, storage_options), storage_options
        self._known: dict[str, tuple[Hashable, Milestone | FormatError | None]] = {}
        self.sound: set[str] = set()  # the names of those that have been written or verified by this process
        self.durable: set[str] = set()  # and of those that it has synced

    def entries(self) -> list[Entry]:
        """The newest first."""
        found = filter(None, map(_NAME.fullmatch, self.folder.names()))
        return sorted((Entry(int(each[1]), each[0]) for each in found), reverse=True)

    def examine(self, entry: Entry, limits: Any = None) -> Saved | FormatError | None:
        """The checkpoint, or why it cannot be read. None for a sound file that no `Run` wrote under this name."""
        stamp, known = self.folder.stamp(entry.name), self._known.get(entry.name)
        if known is None or known[0] != stamp or getattr(known[1], "_may_be_sound", False):
            known = self._known[entry.name] = stamp, self._milestone(self.folder.path_of(entry.name), limits)
        if isinstance(found := known[1], Milestone):
            return Saved(*entry, found.metrics) if found.step == entry.step else None
        return found

    def _milestone(self, path: str, limits: Any) -> Milestone | FormatError | None:
        if os.path.isdir(path) and (names := os.listdir(path)) and not any(map(dcp.is_part, names)):
            return None
        try:
            if (manifest := own_manifest(path, self._options)) is None or manifest.milestone is None:
                with open_checkpoint(path, limits, storage_options=self._options) as checkpoint:
                    manifest = checkpoint.contents.manifest
        except FormatError as error:
            return error.with_traceback(None)
        return manifest.milestone

    def saved(self) -> Iterator[Saved]:
        """The checkpoints, the newest first, opened only as they are asked for. One may vanish meanwhile."""
        for entry in self.entries():
            try:
                found = self.examine(entry)
            except FileNotFoundError:  # a link that leads nowhere, unless it is no longer listed
                if entry.name not in self.folder.names():
                    raise
                continue
            if isinstance(found, Saved):
                yield found
            elif entry.name not in self.folder.names():  # a folder that is vanishing would seem damaged
                raise FileNotFoundError(entry.name)

    def is_sound(self, saved: Saved) -> bool:
        """Read it all, once. One that is damaged no longer counts among the checkpoints."""
        if saved.name not in self.sound:
            try:
                with open_checkpoint(
                    self.folder.path_of(saved.name), storage_options=self._options
                ) as checkpoint:
                    checkpoint.reader.verify(blobs_in(checkpoint.root))
            except FormatError as error:
                if not error._may_be_sound:
                    log.warning("The best checkpoint is damaged, so the next best is kept. %s", error)
                    self._known[saved.name] = self.folder.stamp(saved.name), error.with_traceback(None)
                    return False
            self.sound.add(saved.name)
        return True

    def sync(self, names: Iterable[str]) -> None:
        """Any of them may have been saved with `sync=False`, by an earlier job."""
        for name in names:
            if name not in self.durable:
                self.folder.sync(name)
                self.durable.add(name)

    def set_aside(self, name: str) -> str:
        """Give a damaged checkpoint a name that is none of the run's, and return that."""
        taken = set(self.folder.names())
        spare = (f"{name}.damaged{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
        self.folder.rename(name, new := next(each for each in spare if each not in taken))
        return new

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.folder.remove(name, dcp.is_part)
        self._known.pop(name, None)
