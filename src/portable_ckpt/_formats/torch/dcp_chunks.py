"""The chunks of a sharded folder. Each is a small torch zip, or a tensor in safetensors, and may be compressed."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ..._core.errors import FormatError, listing, quoted
from ..._core.tree import Source
from ..._storage.prefetching import read_headers
from ..._storage.ranges import RangeSet, cut
from ..._storage.sources import Window
from .. import parts, safetensors
from ..containers import compression
from ..folder import Folder, reading
from ..pickling.torch_values import index, require
from . import torch_zip

Place = dict[str, Any]  # torch's record of where a chunk lies

_ZSTD = "stream.zstd/1"
_EMPTY_FRAME = 9  # bytes of zstd
_END = 1536  # bytes, enough for all that a chunk has before its values, or after them


class Chunks:
    """Opens the chunks of one folder. `places` are those of all of them."""

    def __init__(self, folder: Folder, places: Iterable[Place]) -> None:
        self._folder = folder
        self._last: dict[str, int] = {}  # in each file, the offset of the last chunk
        self._unopened: dict[str, list[Place]] = defaultdict(list)  # by file, until one of them is opened
        for place in places:
            name = place["relative_path"]
            require(type(name) is str, "a chunk has no file")
            self._last[name] = max(self._last.get(name, 0), index(place["offset"]))
            self._unopened[name].append(place)
        folder.will_read(self._last)
        self._safetensors = functools.cache(self._safetensors_in)

    @property
    def files(self) -> Iterable[str]:
        return self._last

    def file(self, name: str) -> Source:
        with reading(name):
            return self._folder.source(name)

    def value(self, place: Place) -> Any:
        source, start, size = self.file(place["relative_path"]), place["offset"], index(place["length"])
        require(start + size <= source.size, f"its file {quoted(place['relative_path'])} is too short")
        chunk: Source = Window(source, start, size)
        for extension in place.get("transform_descriptors") or ():
            if extension != _ZSTD:
                raise FormatError(
                    f"it was written through the extension {listing([extension])}, which only the code that "
                    "saved it can undo. Load it there, and save it again without that."
                )
            chunk = compression.decompress_zstd(chunk, self._folder.context)
        return torch_zip.open_nested(chunk, self._folder.context).root

    def tensor(self, name: str, place: Place, sizes: tuple[int, ...], itemsize: int) -> Any:
        if place["relative_path"] in self._unopened:
            self._read_ends(place["relative_path"])
        is_bare = place["length"] == math.prod(sizes) * itemsize
        if is_bare and (tensors := self._safetensors(place["relative_path"])) is not None:
            return tensors[name]
        return self.value(place)

    def _read_ends(self, name: str) -> None:
        """Opening a chunk takes a few small reads at each of its ends."""
        source, ends = self.file(name), RangeSet()
        for place in self._unopened.pop(name):
            start, end = place["offset"], min(source.size, place["offset"] + index(place["length"]))
            ends.add(start, min(end, start + _END))
            ends.add(max(start, end - _END), end)
        read_headers([(source, *each) for each in cut(ends, 64 * _END)])

    def _safetensors_in(self, name: str) -> Any:
        """Such a file has all its tensors after its other values. Compression leaves an empty frame for each."""
        source = self.file(name)
        for start in (self._last[name], self._last[name] + _EMPTY_FRAME):
            if parts.is_safetensors(rest := Window(source, start, max(0, source.size - start))):
                with reading(name):
                    return safetensors.open_safetensors(rest, self._folder.context).root
        return None
