"""torch's format before 1.6: five pickles in a row, then each storage as a count and its bytes."""

from __future__ import annotations

from typing import Any

from ..._core.errors import damaged, truncated
from ..._core.tree import Blob, Source, StorageRef
from ..._storage.sources import as_stream
from ..opened import Contents, Kind, ReadState
from ..parts import STREAM_MAGIC
from ..pickling import torch_values
from ..pickling.unpickler import Unpickler

_VERSION = 1001


def open_stream(source: Source, context: ReadState) -> Contents:
    stream = as_stream(source)
    unpickler = Unpickler(stream, source.size, context)
    if unpickler.load() != STREAM_MAGIC or unpickler.load() != _VERSION:
        raise damaged("its header is wrong")
    unpickler.load()  # facts about the writer's machine; the data is little-endian regardless

    storages: dict[Any, StorageRef] = {}

    def persistent(identifier: Any) -> Any:
        if identifier[0] in ("module", b"module"):  # a module's class, with its source text
            return identifier[1]
        _, cls, key, location, numel, *window = identifier
        dtype, numel = torch_values.storage_dtype(cls), torch_values.index(numel)
        torch_values.require(type(key) in (str, bytes, int), "a storage has no name")
        if key not in storages:
            blob = Blob(source, 0, numel * dtype.itemsize, device=torch_values.device_tag(location))
            storages[key] = StorageRef(blob, dtype, numel)
        if not numel and not storages[key].numel:  # torch lets an empty storage be seen as several dtypes
            return StorageRef(storages[key].blob, dtype, 0)
        if window and window[0] is not None:
            return part_of(storages[key], *window[0][1:])
        return storages[key]

    root = unpickler.load(persistent)
    order = unpickler.load()
    named = type(order) is list and all(type(key) in (str, bytes, int) for key in order)
    if not named or len(order) != len(storages) or set(order) != set(storages):
        raise damaged("its list of storages is wrong")
    position = stream.tell()
    missing = position + sum(8 + storage.blob.nbytes for storage in storages.values()) - source.size
    if missing > 0:
        raise truncated(missing)
    for key in order:
        storage = storages[key]
        if int.from_bytes(source.read(position, 8), "little") != storage.numel:
            raise damaged("a storage is not of the size that it states")
        storage.blob.offset = position + 8
        position += 8 + storage.blob.nbytes
    return Contents(Kind.TORCH_STREAM, root, position)


def part_of(storage: StorageRef, start: Any, numel: Any) -> StorageRef:
    """Before 0.4, a storage could be a view of another."""
    torch_values.require(
        torch_values.index(start) + torch_values.index(numel) <= storage.numel, "a view exceeds its storage"
    )
    return StorageRef(storage.blob, storage.dtype, numel, storage.start + start)
