"""A folder, as the formats that are made of several files see it."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from .._core.errors import FormatError, damaged, quoted, within
from .._core.tree import Blob, Source
from .._storage.opening import contained, is_url
from .._storage.sources import Window
from .containers.zip_index import read_whole
from .opened import Contents, Members, ReadState, check_structure


def missing(name: str, noun: str = "file") -> FormatError:
    return FormatError(
        f"its {noun} {quoted(name)} is missing. Copy or download the whole folder again, from every machine "
        "that wrote to it, once no save is replacing it."
    )


@contextlib.contextmanager
def reading(name: str, noun: str = "file") -> Iterator[None]:
    """Make an error say which part of the checkpoint it is about."""
    try:
        yield
    except FileNotFoundError as error:
        raise missing(name, noun) from error
    except FormatError as error:
        raise within(error, f"in its {noun} {quoted(name)}") from error.__cause__


class Folder:
    """The files of a folder on a disk, at a URL or in an archive. It remembers which ones have been read.

    `recognise` opens a file of any format. `enter` gives a folder within this one, or None for a file.
    """

    def __init__(
        self,
        files: Members,
        context: ReadState,
        recognise: Callable[[Source], Contents],
        enter: Callable[[str], Folder | None] = lambda name: None,
    ) -> None:
        self.context, self.recognise = context, recognise
        self._files, self._enter = files, enter
        self._used: set[str] = set()
        self._parts: dict[str, Contents] = {}
        self._inner: dict[str, Folder | None] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._files))

    def source(self, name: str) -> Source:
        """Raises `FileNotFoundError`, for `reading` to word."""
        try:
            blob = self._files[name]
        except KeyError:
            raise FileNotFoundError(name) from None
        self._used.add(name)
        source, start = blob.locate()
        return source if (start, blob.nbytes) == (0, source.size) else Window(source, start, blob.nbytes)

    def read(self, name: str) -> bytes:
        with reading(name):
            self.source(name)
            return read_whole(self._files[name], name, self.context)

    def json(self, name: str) -> dict[str, Any]:
        text = self.read(name)
        self.context.count(text.count(b"{") + text.count(b"["))
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(text), dict):
                return found
        raise damaged(f"its file {quoted(name)} is no JSON object")

    def part(self, name: str) -> Contents:
        """A file that is a checkpoint in itself."""
        if name not in self._parts:
            with reading(name):
                contents = self.recognise(self.source(name))
                if contents.refusal is not None:
                    raise contents.refusal
                check_structure(contents.root, self.context.limits)
            self._parts[name] = contents
        return self._parts[name]

    def inner(self, name: str) -> Folder | None:
        if name not in self._inner:
            self._inner[name] = self._enter(name) if name in self else None
        return self._inner[name]

    def will_read(self, names: Iterable[str]) -> None:
        """Count files as read that are opened only when their tensors are."""
        self._used.update(names)

    def unread(self) -> list[str]:
        """Each file that nothing was taken from, and each such folder as a whole."""
        names = []
        for name in self:
            if (inner := self._inner.get(name)) is not None and inner._used:
                names += [f"{name}/{each}" for each in inner.unread()]
            elif name not in self._used:
                names.append(name)
        return names


class Directory(Mapping[str, Blob]):
    """The files in a folder, each opened when it is first asked for. An absent one raises the system's error.

    Only the `followed` names may be links that lead out of the folder.
    """

    def __init__(
        self, path: str, names: Collection[str], context: ReadState, followed: Collection[str] = ()
    ) -> None:
        self._path, self._names, self._context = path, set(names), context
        self._followed = () if is_url(path) else followed
        self._opened: dict[str, Blob] = {}

    def __getitem__(self, name: str) -> Blob:
        if name not in self._opened:
            join = os.path.join if name in self._followed else contained
            source = self._context.open_beside(join(self._path, name))
            self._opened[name] = Blob(source, 0, source.size)
        return self._opened[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
