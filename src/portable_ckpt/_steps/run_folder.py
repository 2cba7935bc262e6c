"""The checkpoints in a run's folder. Their names say where to look, and only what they carry is believed."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .._core.errors import FormatError, as_size, dotted, log, may_be_sound, printable
from .._core.tree import KeyPath, blobs_in
from .._formats import signatures
from .._formats.checkpoint import Checkpoint, open_checkpoint
from .._formats.manifest import StepRecord, json_metrics
from .._formats.torch.torch_zip import own_manifest
from .._storage.opening import label_of
from .._storage.places import folder_at
from .._storage.remote import StorageOptions
from . import divergence
from .divergence import Flaw, Role

_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})(\.pt)?")


class Entry(NamedTuple):
    """A file or a folder that is named as a checkpoint is."""

    step: int
    name: str


class SavedStep(NamedTuple):
    """A checkpoint that a `Run` wrote: its name, and the fields of its `StepRecord`."""

    name: str
    step: int
    metrics: dict[str, float]
    diverged: str | None = None
    by_design: Sequence[str] | None = None


def name_for(step: int, *, sharded: bool) -> str:
    return f"step-{step:08}{'' if sharded else '.pt'}"


class RunFolder:
    """One run's folder. It is listed afresh each time, but no checkpoint is opened twice to learn its metrics.

    Attributes:
        roles: What the tensors of the run's modules are, as far as `resume` and `save` have seen those.
        limits: Those that `resume` was given, for every checkpoint that is opened.
    """

    def __init__(self, path: str, storage_options: StorageOptions) -> None:
        self.folder, self._options = folder_at(path, storage_options), storage_options
        self.label = label_of(self.folder.path)
        self.roles: dict[KeyPath, Role] = {}
        self.limits: Any = None
        self._known: dict[str, tuple[Hashable, StepRecord | FormatError | None]] = {}
        self._sound: dict[str, Hashable] = {}  # the stamps of those that this process has written or verified
        self._durable: set[str] = set()  # the names of those that it has synced

    def entries(self) -> list[Entry]:
        """The newest first."""
        found = filter(None, map(_NAME.fullmatch, self.folder.names()))
        return sorted((Entry(int(each[1]), each[0]) for each in found), reverse=True)

    def examine(self, entry: Entry) -> SavedStep | FormatError | None:
        """The checkpoint, or why it cannot be read. None for a sound file that no `Run` wrote under this name."""
        stamp, known = self.folder.stamp(entry.name), self._known.get(entry.name)
        if known is None or known[0] != stamp or may_be_sound(known[1]):
            known = self._known[entry.name] = stamp, self._milestone(entry.name)
        if isinstance(found := known[1], StepRecord):
            return SavedStep(entry.name, *found) if found.step == entry.step else None
        return found

    def _milestone(self, name: str) -> StepRecord | FormatError | None:
        path = self.folder.path_of(name)
        if (
            os.path.isdir(path)
            and (names := os.listdir(path))
            and not any(map(signatures.is_of_sharded_folder, names))
        ):
            return None
        try:
            if (manifest := own_manifest(path, self._options)) is None or manifest.milestone is None:
                with self._open(name) as checkpoint:
                    manifest = checkpoint.contents.manifest
        except FormatError as error:
            return error.with_traceback(None)
        return manifest.milestone

    def _open(self, name: str) -> contextlib.AbstractContextManager[Checkpoint]:
        return open_checkpoint(self.folder.path_of(name), self.limits, storage_options=self._options)

    def saved(self, entries: Iterable[Entry] | None = None) -> Iterator[SavedStep]:
        """The checkpoints, by default all and the newest first, opened only as they are asked for.

        One may vanish meanwhile.
        """
        if entries is None:
            entries = self.entries()
        for entry in entries:
            try:
                found = self.examine(entry)
            except FileNotFoundError:  # a link that leads nowhere, unless it is no longer listed
                if entry.name not in self.folder.names():
                    raise
                continue
            if isinstance(found, SavedStep):
                yield found
            elif entry.name not in self.folder.names():  # a folder that is vanishing would seem damaged
                raise FileNotFoundError(entry.name)

    # --- Divergence

    def verdict(self, flaws: Iterable[Flaw], earlier: Iterable[SavedStep]) -> tuple[str | None, list[str]]:
        """The first key that shows divergence, if any, and the keys whose flaws are by design.

        A flaw is by design if it was so in the first of the `earlier` checkpoints, or if that lacks the key.
        """
        before = next(iter(earlier), None)
        by_design, flaws = set(before.by_design or () if before else ()), sorted(flaws)
        if new := {flaw.key for flaw in flaws if flaw.may_be_meant} - by_design:
            by_design |= new - (self._keys_of(before) if before else set())
        counting = (flaw.key for flaw in flaws if not (flaw.may_be_meant and flaw.key in by_design))
        return next(counting, None), sorted(by_design)

    def _keys_of(self, saved: SavedStep) -> set[str]:
        with self._open(saved.name) as checkpoint:
            return {dotted(watched.path) for _, watched in divergence.watched_in(checkpoint, self.roles)}

    def judged(self, saved: SavedStep) -> SavedStep:
        """The checkpoint with its verdict. An earlier release recorded none, so then its values are read, once."""
        if saved.by_design is not None:
            return saved
        with self._open(saved.name) as checkpoint:
            flaws = divergence.flaws_in_file(checkpoint, self.roles)
        oldest_first: list[Entry] = []
        if any(flaw.may_be_meant for flaw in flaws):
            oldest_first = [entry for entry in reversed(self.entries()) if entry.step < saved.step]
        diverged, by_design = self.verdict(flaws, self.readable(self.saved(oldest_first)))
        milestone = StepRecord(saved.step, saved.metrics, diverged, by_design)
        self._known[saved.name] = self.folder.stamp(saved.name), milestone
        return SavedStep(saved.name, *milestone)

    def verify(self, name: str) -> None:
        """Check all checksums of a checkpoint, once."""
        if self._sound.get(name) != (stamp := self.folder.stamp(name)):
            with self._open(name) as checkpoint:
                checkpoint.reader.verify({*blobs_in(checkpoint.root), *checkpoint.contents.members})
            self._sound[name] = stamp

    def readable(self, checkpoints: Iterable[SavedStep], *, verified: bool = False) -> Iterator[SavedStep]:
        """Each with its verdict. One that turns out to be damaged no longer counts among the checkpoints.

        With `verified`, its checksums are checked too.
        """
        for saved in checkpoints:
            try:
                if verified:
                    self.verify(saved.name)
                saved = self.judged(saved)
            except FormatError as error:
                if not may_be_sound(error):
                    log.warning(
                        "The newest or the best checkpoint is damaged, so the next one counts. %s", error
                    )
                    self._known[saved.name] = self.folder.stamp(saved.name), error.with_traceback(None)
                    continue
            yield saved

    def finite(self, checkpoints: Iterable[SavedStep], *, verified: bool = False) -> Iterator[SavedStep]:
        """Those of the `readable` ones that have not diverged."""
        hopeful = (saved for saved in checkpoints if saved.diverged is None)
        return (saved for saved in self.readable(hopeful, verified=verified) if saved.diverged is None)

    # --- Changes

    def note_written(self, name: str, *, durably: bool) -> None:
        self._sound[name] = self.folder.stamp(name)
        self._durable = self._durable | {name} if durably else self._durable - {name}

    def sync(self, names: Iterable[str]) -> None:
        """Any of them may have been saved with `sync=False`, by an earlier job."""
        for name in names:
            if name not in self._durable:
                self.folder.sync(name)
                self._durable.add(name)

    def spare_name(self, name: str, why: str) -> str:
        """A free name for a checkpoint that is none of the run's names, such as `NAME.damaged`."""
        spare = (f"{name}.{why}{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
        return next(each for each in spare if not self.folder.has(each))

    def set_aside(self, name: str, why: str) -> str:
        """Give a checkpoint a `spare_name`, and return that."""
        self.folder.rename(name, new := self.spare_name(name, why))
        return new

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.folder.remove(name, signatures.is_of_sharded_folder)
        self._known.pop(name, None)
        self._sound.pop(name, None)
        self._durable.discard(name)


def checkpoints_in(run_folder: RunFolder) -> list[dict[str, Any]]:
    """The oldest first, fit for JSON."""
    rows = []
    for entry in reversed(run_folder.entries()):
        with contextlib.suppress(FileNotFoundError):  # it has just been pruned
            if (found := run_folder.examine(entry)) is not None:
                metrics, diverged = (
                    (found.metrics, found.diverged) if isinstance(found, SavedStep) else ({}, None)
                )
                rows.append(
                    {
                        **entry._asdict(),
                        "nbytes": run_folder.folder.size(entry.name),
                        "metrics": json_metrics(metrics),
                        "diverged": diverged,
                        "error": str(found) if isinstance(found, FormatError) else None,
                    }
                )
    return rows


def as_table(rows: list[dict[str, Any]]) -> list[str]:
    names = list(dict.fromkeys(name for row in rows for name in row["metrics"]))
    table = [["step", *(printable(name, 30) for name in names), "size", "name"]]
    for row in rows:
        metrics = (f"{float(row['metrics'][name]):g}" if name in row["metrics"] else "" for name in names)
        name = row["name"] + (
            " (cannot be read)" if row["error"] else " (diverged)" if row["diverged"] else ""
        )
        table.append([f"{row['step']:,}", *metrics, as_size(row["nbytes"]), name])
    widths = [max(map(len, column)) for column in zip(*table)]
    return ["  ".join([*map(str.rjust, cells[:-1], widths), cells[-1]]) for cells in table]
