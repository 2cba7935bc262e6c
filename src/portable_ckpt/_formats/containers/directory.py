"""A local or remote folder as members, so that a format reads it as it reads a zip or a tar."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from ..._storage.folders import contained
from ..._tree import Blob
from ..opened import Context


class Directory(Mapping[str, Blob]):
    """The files in a folder, each opened when it is first asked for. An absent one raises the system's error."""

    def __init__(self, path: str, names: Collection[str], context: Context) -> None:
        self._path, self._names, self._context = path, names, context
        self._opened: dict[str, Blob] = {}

    def __getitem__(self, name: str) -> Blob:
        if name not in self._opened:
            source = self._context.open_beside(contained(self._path, name))
            self._opened[name] = Blob(source, 0, source.size)
        return self._opened[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
