"""A local or remote folder as members, so that a format reads it as it reads a zip or a tar."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping

from ..._core.tree import Blob
from ..._storage.folders import contained
from ..._storage.opening import is_url
from ..opened import ReadState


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
