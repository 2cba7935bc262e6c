"""Listing, renaming and removing checkpoints in a folder, which may be local or behind a URL."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Hashable

from . import atomic, forks, remote, system
from .opening import is_url
from .sources import stamp_of


class LocalFolder:
    """A folder of a file system. It need not exist yet."""

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)

    def path_of(self, name: str) -> str:
        return os.path.join(self.path, name)

    def names(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except FileNotFoundError:
            return []

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path_of(name))

    def stamp(self, name: str) -> Hashable:
        """Differs between two files that have had this name."""
        return stamp_of(self.path_of(name))

    def size(self, name: str) -> int:
        path = self.path_of(name)
        return (
            sum(entry.stat().st_size for entry in list(os.scandir(path)))
            if os.path.isdir(path)
            else os.path.getsize(path)
        )

    def rename(self, name: str, new: str) -> None:
        os.rename(self.path_of(name), self.path_of(new))
        atomic.sync_folder(self.path)

    def remove(self, name: str, is_part: Callable[[str], bool]) -> None:
        """Of a folder, only its parts. If it has nothing else, it vanishes at once. A link stays."""
        if os.path.islink(path := self.path_of(name)):
            return None
        if not os.path.isdir(path):
            return os.unlink(path)
        names = sorted(os.listdir(path))  # a hidden index comes first
        if all(map(is_part, names)):
            try:
                os.rename(path, doomed := atomic.temporary_name(self.path))
            except OSError:  # some mounts rename no folder
                pass
            else:
                return shutil.rmtree(doomed)
        for part in filter(is_part, names):
            os.unlink(os.path.join(path, part))
        with contextlib.suppress(OSError):
            os.rmdir(path)
        return None

    def sync(self, name: str) -> None:
        """Make a checkpoint durable, whoever has written it."""
        path = self.path_of(name)
        for file in (
            [entry.path for entry in os.scandir(path) if entry.is_file()] if os.path.isdir(path) else [path]
        ):
            with open(file, "r+b" if sys.platform == "win32" else "rb", opener=forks.opener) as stream:
                system.sync(stream.fileno())
        atomic.sync_folder(path if os.path.isdir(path) else self.path)

    def settle(self) -> None:
        """Make its entries durable, and remove what killed saves have left."""
        atomic.sync_folder(self.path)
        atomic.remove_leftovers(self.path)


class RemoteFolder:
    """A folder behind a URL, with the same methods. Only `names` asks the server: the others go by its last answer."""

    def __init__(self, url: str, options: remote.StorageOptions) -> None:
        self.path, self._options = url.rstrip("/"), options
        self._listed: dict[str, dict[str, object]] = {}

    def path_of(self, name: str) -> str:
        return f"{self.path}/{name}"

    def names(self) -> list[str]:
        try:
            listed = remote.listing(self.path, self._options)
        except FileNotFoundError:
            listed = {}
        self._listed = listed
        return list(listed)

    def has(self, name: str) -> bool:
        return name in self._listed

    def stamp(self, name: str) -> Hashable:
        return repr(self._listed.get(name))

    def size(self, name: str) -> int:
        return int(str(self._listed.get(name, {}).get("size") or 0))

    def rename(self, name: str, new: str) -> None:
        remote.rename(self.path_of(name), new, self._options)

    def remove(self, name: str, is_part: Callable[[str], bool]) -> None:
        remote.remove(self.path_of(name), self._options)

    def sync(self, name: str) -> None:
        """An upload is durable once it has ended."""

    def settle(self) -> None:
        """There are no leftovers."""


def folder_at(path: str, options: remote.StorageOptions) -> LocalFolder | RemoteFolder:
    return RemoteFolder(path, options) if is_url(path) else LocalFolder(path)
