"""Turning what a caller passes as `f` into a source."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import lzma
import os
import re
import stat
import zipfile
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from .._core.errors import FormatError, changed_while_read, quoted, unreadable_here
from .._core.tree import Source
from . import forks
from .remote import StorageOptions, look_up, shown
from .remote_source import RemoteSource
from .sources import BytesSource, ClosedFile, FileSource, Spool, StreamSource
from .system import most_open_files

PathLike = str | os.PathLike[str]
Readable = PathLike | bytes | bytearray | memoryview | IO[bytes]

_UNNAMED = "the checkpoint"
# These claim to seek, but do it by decompressing from the start again.
_SLOW_SEEKERS = (gzip.GzipFile, bz2.BZ2File, lzma.LZMAFile, zipfile.ZipExtFile)


def path_of(f: object) -> str | None:
    """The path or URL that `f` means, or None if it is bytes or an open file."""
    if not isinstance(f, (str, os.PathLike)):
        return None
    path = os.fsdecode(f)
    if path.startswith("file://"):
        from urllib.request import url2pathname  # slow to import

        return url2pathname(path.removeprefix("file://").removeprefix("localhost"))
    return os.path.expanduser(path)


def is_url(path: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]+(://|::[\w+.-]+(://|::))", path) is not None


def identify(f: object) -> object:
    """Equal for two spellings of one file or folder."""
    path = path_of(f)
    return id(f) if path is None else path.rstrip("/") if is_url(path) else os.path.realpath(path)


def name_of(f: object) -> str:
    """The path or URL of `f`, without any password or signature."""
    name = path_of(f) or getattr(f, "name", None)
    if not isinstance(name, str):
        return _UNNAMED
    return shown(name) if is_url(name) else name


def label_of(f: object) -> str:
    """How messages refer to `f`."""
    return name if (name := name_of(f)) is _UNNAMED else quoted(name)


def printable_path(f: object) -> str | None:
    """The path that `f` means, unless it is a URL with a password or a signature."""
    path = path_of(f)
    return None if path and is_url(path) and shown(path) != path else path


class Files(contextlib.ExitStack):
    """Everything that one call has open for reading."""

    def __init__(self, storage_options: StorageOptions = None) -> None:
        super().__init__()
        self.storage_options = storage_options
        self.spool = Spool()
        self.callback(self.spool.close)
        self._watched: list[FileSource | RemoteSource] = []
        self.remote: dict[str, RemoteSource] = {}  # by URL
        self.paths: list[str] = []  # of all the files that have been opened by name

    def open_url(self, url: str, identity: Mapping[str, Any] | None = None) -> RemoteSource:
        if url not in self.remote:
            self.remote[url] = source = RemoteSource(url, self.storage_options, identity)
            self._watched.append(source)
            self.callback(source.close)
        return self.remote[url]

    def names_at(self, url: str) -> list[str] | None:
        """What a folder holds, or None for a file. That is opened, as the same request says all that it takes."""
        if url.startswith("http") or url in self.remote:
            return None
        if isinstance(found := look_up(url, self.storage_options), list):
            return found
        if found.get("size"):
            self.open_url(url, found)
        return None

    def open(self, f: Any) -> Source:
        if isinstance(f, (bytes, bytearray, memoryview)):
            return BytesSource(f)
        if (path := path_of(f)) is not None:
            self.paths.append(path)
        if path is not None and is_url(path):
            return self.open_url(path)
        if path is not None and self._watched and len(self._watched) >= most_open_files() // 4:
            return ClosedFile(path)  # the rest of the process needs descriptors too
        if path is not None:
            f = self.enter_context(open(path, "rb", buffering=0, opener=forks.opener))  # noqa: SIM115
        if isinstance(f, io.TextIOBase):
            raise TypeError(f'{label_of(f)} is open as text. Open it in binary mode: open(path, "rb").')
        if not hasattr(f, "read"):
            raise TypeError(f"Expected a path, bytes or a binary file, not {type(f).__name__}.")
        raw = getattr(f, "raw", f)
        if isinstance(raw, io.FileIO) and stat.S_ISREG(os.fstat(raw.fileno()).st_mode):
            f.flush()
            self._watched.append(FileSource(f))
            return self._watched[-1]
        if can_seek(f) and not isinstance(f, _SLOW_SEEKERS):
            return StreamSource(f)
        return self.spool.add(iter(lambda: f.read(1 << 20) or b"", b""))

    def changed(self) -> bool:
        return any(source.changed() for source in self._watched)

    def check_unchanged(self) -> None:
        if self.changed():
            raise changed_while_read()


def can_seek(f: Any) -> bool:
    try:
        return bool(f.seekable()) if hasattr(f, "seekable") else hasattr(f, "seek") and f.tell() >= 0
    except (OSError, AttributeError):  # a wrapper around a pipe
        return False


def contained(folder: str, name: str) -> str:
    """The path of a regular file that lies in `folder`, or that the hub's cache keeps for it."""
    spelled = PureWindowsPath(name)  # this class knows both kinds of separator, and drives
    if (
        spelled.anchor
        or ".." in spelled.parts
        or not name.isprintable()
        or not spelled.parts
        or len(name) > 255
    ):
        raise FormatError(f"it names {quoted(name)}, which is outside its folder. That is never followed.")
    if is_url(folder):
        return f"{folder.rstrip('/')}/{name}"
    home = Path(os.path.realpath(folder))
    path = home / name
    if not Path(os.path.realpath(path)).is_relative_to(home) and not _in_hub_cache(home, path):
        raise unreadable_here(
            f"{quoted(name)} is a link that leads outside its folder. Copy the file in instead."
        )
    try:
        regular = stat.S_ISREG(os.stat(path).st_mode)
    except (NotADirectoryError, UnicodeError):
        regular = False
    if not regular:
        raise FormatError(f"it names {quoted(name)}, which is not a regular file.")
    return str(path)


def _in_hub_cache(home: Path, link: Path) -> bool:
    """In the hub's cache, `MODEL/snapshots/REVISION/file` links to `MODEL/blobs/HASH`, or to a shared store."""
    target = Path(os.path.realpath(link))
    snapshots = [parent for parent in home.parents if parent.name == "snapshots"]
    return any(
        target.is_relative_to(root / "blobs") for s in snapshots for root in (s.parent, s.parent.parent)
    )
