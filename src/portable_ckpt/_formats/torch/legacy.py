"""torch's two formats before 1.6.

The stream is five pickles in a row, and then each storage as a count and its bytes. The older tar has the members
`storages`, `tensors` and `pickle`. torchvision's first ResNets are such tars.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

from ..._core.errors import FormatError, damaged, truncated
from ..._core.tree import Blob, Source, StorageRef
from ..._storage.sources import Window, as_stream
from ..opened import Contents, Kind, Members, ReadState
from ..pickling import torch_values
from ..pickling.unpickler import Unpickler
from ..signatures import STREAM_MAGIC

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


def open_tar(members: Members, context: ReadState) -> Contents:
    def unpickler(name: str) -> tuple[Window, Unpickler]:
        window = Window(*members[name].locate(), members[name].nbytes)
        return window, Unpickler(as_stream(window), window.size, context)

    def persistent(identifier: Any) -> Any:
        return identifier[0] if isinstance(identifier, tuple) else objects[int(identifier)]

    try:
        objects: dict[int, Any] = _storages(*unpickler("storages"))
        objects |= _tensors(unpickler("tensors")[1], objects)
    except FormatError:
        raise
    except (ValueError, TypeError, LookupError, struct.error) as error:
        raise damaged("its list of tensors is malformed") from error
    return Contents(Kind.TORCH_TAR, unpickler("pickle")[1].load(persistent))


def _storages(window: Window, unpickler: Unpickler) -> dict[int, StorageRef]:
    storages, stream = {}, unpickler.stream
    for _ in range(torch_values.index(unpickler.load())):
        key, location, cls = unpickler.load()
        dtype, (numel,) = torch_values.storage_dtype(cls), struct.unpack("<Q", stream.read(8))
        blob = Blob(window, stream.tell(), numel * dtype.itemsize, device=torch_values.device_tag(location))
        torch_values.require(blob.offset + blob.nbytes <= window.size, "a storage reaches past its end")
        stream.seek(blob.offset + blob.nbytes)
        storages[torch_values.index(key)] = StorageRef(blob, dtype, numel)
    for key, whole, start, numel in unpickler.load():
        storages[torch_values.index(key)] = part_of(storages[torch_values.index(whole)], start, numel)
    return storages


def _tensors(unpickler: Unpickler, storages: Mapping[int, Any]) -> dict[int, Any]:
    refs, read = {}, unpickler.stream.read
    for _ in range(torch_values.index(unpickler.load())):
        key, storage, cls = unpickler.load()
        (dimensions,) = struct.unpack("<I4x", read(8))
        torch_values.require(dimensions <= 64, "a tensor has too many dimensions")
        *geometry, offset = struct.unpack(f"<{2 * dimensions + 1}q", read(16 * dimensions + 8))
        # There were no scalars then: a tensor with no dimensions was empty.
        shape, strides = (geometry[:dimensions], geometry[dimensions:]) if dimensions else ((0,), (1,))
        if storage is None:
            refs[torch_values.index(key)] = torch_values.empty(torch_values.legacy_dtype(cls))
        else:
            refs[torch_values.index(key)] = torch_values.tensor_v2(
                storages[torch_values.index(storage)], offset, shape, strides
            )
    return refs
