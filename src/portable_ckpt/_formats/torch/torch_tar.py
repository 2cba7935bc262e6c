"""torch's first format: a tar of `storages`, `tensors` and `pickle`. torchvision's first ResNets are in it."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

from ..._core.errors import FormatError, damaged
from ..._core.tree import Blob, StorageRef
from ..._storage.sources import Window, as_stream
from ..opened import Contents, Kind, Members, ReadState
from ..pickling import torch_values
from ..pickling.unpickler import Unpickler
from .torch_stream import part_of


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
