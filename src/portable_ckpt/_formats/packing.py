"""Deciding which bytes to store for a set of tensors: shared ones once, and unused ones not at all."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import _compat
from .._storage.memory import as_bytes, raw_view
from .._storage.writing import Pending
from .._tree import Shape, contiguous_strides, extent


@dataclass(slots=True, eq=False)
class Stored:
    """One record of the file: a storage, as seen through one dtype."""

    key: str
    storage: torch.UntypedStorage  # empty, if its payload is pending
    dtype: torch.dtype
    device: torch.device
    uses: list[Use] = field(default_factory=list)
    payload: Tensor | Pending = field(init=False)
    nbytes: int = 0

    @property
    def numel(self) -> int:
        """torch counts the storage of a newer dtype in bytes."""
        return self.nbytes // self.dtype.itemsize if self.dtype in _compat.STORAGE_CLASSES else self.nbytes


@dataclass(slots=True, eq=False)
class Use:
    """A tensor on a record, or with no tensor, the storage as a whole."""

    stored: Stored
    tensor: Tensor | None
    separated: bool  # the same storage is also stored as another dtype
    is_tensor: bool = False
    offset: int = 0
    shape: Shape = ()
    strides: Shape = ()


class Packer:
    def __init__(self) -> None:
        self._stored: dict[tuple[int, torch.dtype], Stored] = {}
        self._dtypes: dict[int, torch.dtype] = {}

    def add_storage(self, storage: torch.UntypedStorage, dtype: torch.dtype | None) -> Use:
        return self._add(storage, dtype or torch.uint8, storage.device, None)

    def add_tensor(self, tensor: Tensor, device: torch.device) -> Use:
        storage = tensor.untyped_storage() if tensor.numel() else torch.UntypedStorage(0)
        use = self._add(storage, tensor.dtype, device, tensor)
        use.offset = tensor.storage_offset() if tensor.numel() else 0  # type: ignore[assignment]
        use.shape, use.strides = tuple(tensor.shape), tensor.stride()
        return use

    def add_pending(self, pending: Pending) -> Use:
        use = self._add(torch.UntypedStorage(0), pending.dtype, pending.device, None)
        use.shape, use.strides, use.is_tensor = pending.shape, contiguous_strides(pending.shape), True
        use.stored.payload = pending
        return use

    def _add(
        self, storage: torch.UntypedStorage, dtype: torch.dtype, device: torch.device, tensor: Tensor | None
    ) -> Use:
        identity = _compat.storage_id(storage)
        stored = self._stored.get((identity, dtype))
        if stored is None:
            stored = self._stored[identity, dtype] = Stored(str(len(self._stored)), storage, dtype, device)
        use = Use(stored, tensor, self._dtypes.setdefault(identity, dtype) is not dtype, tensor is not None)
        stored.uses.append(use)
        return use

    def pack(self) -> list[Stored]:
        for stored in self._stored.values():
            if stored.uses[0].tensor is not None or not stored.uses[0].is_tensor:
                stored.payload = _trim(stored)
            stored.nbytes = stored.payload.nbytes
        return list(self._stored.values())


def _trim(stored: Stored) -> Tensor:
    """Choose the record's bytes, and move its users to match."""
    uses, size = stored.uses, stored.dtype.itemsize
    first = uses[0]
    if first.tensor is None or any(use.tensor is None for use in uses):
        return as_bytes(stored.storage, 0, stored.storage.nbytes())
    if (
        len(uses) == 1
        and first.tensor.is_contiguous()
        and first.tensor.is_cpu
        and not first.tensor.is_complex()
    ):
        first.offset = 0  # the usual case, kept cheap
        return (
            first.tensor
            if not (first.tensor.requires_grad or first.tensor.is_neg())
            else raw_view(first.tensor)
        )
    start = min(use.offset for use in uses)
    end = max(use.offset + extent(use.shape, use.strides) for use in uses)
    alone = len({(use.offset, use.shape, use.strides) for use in uses}) == 1
    if alone and end - start > math.prod(first.shape):  # it has gaps
        for use in uses:
            use.offset, use.strides = 0, contiguous_strides(use.shape)
        return raw_view(first.tensor)
    for use in uses:
        use.offset -= start
    return as_bytes(stored.storage, start * size, (end - start) * size)
