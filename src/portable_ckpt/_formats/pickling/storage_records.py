"""Deciding which bytes to store for a set of tensors: shared ones once, and unused ones not at all."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..._core import compat
from ..._core.tree import Lazy, Shape, TensorRef, contiguous_strides, extent
from ..._transfer.lazy import Values, home_of
from ..._transfer.memory import as_bytes, raw_view
from ..._transfer.views import storage_key, view_key


@dataclass(slots=True, eq=False)
class Stored:
    """One record of the file: a storage, as seen through one dtype."""

    key: str
    dtype: torch.dtype
    device: torch.device
    payload: Values = field(init=False)  # unset, until it is known which bytes are needed

    @property
    def numel(self) -> int:
        """torch counts the storage of a newer dtype in bytes."""
        nbytes = self.payload.nbytes
        return nbytes // self.dtype.itemsize if self.dtype in compat.STORAGE_CLASSES else nbytes


@dataclass(slots=True, eq=False)
class StorageView:
    """A tensor on a record, or with no shape, the storage as a whole."""

    stored: Stored
    shape: Shape | None = None
    strides: Shape = ()
    offset: int = 0
    separated: bool = False  # the same storage is also stored in another record, as for another dtype
    final: bool = True  # False while `Packer.pack` may still change its offset and strides


class Packer:
    """Gathers the tensors of one pickle into records.

    A record that holds a whole storage is final at once. Others wait for all of their users.
    """

    def __init__(self) -> None:
        self._stored: dict[tuple[Hashable, torch.dtype], Stored] = {}
        self._alive: list[Any] = []  # kept alive, so that no other object gets one of their ids
        self._firsts: dict[Hashable, Stored] = {}  # for each storage, the first record made from it
        self._waiting: dict[Stored, tuple[Tensor | TensorRef, list[StorageView]]] = {}  # with the first user

    def add_storage(self, storage: torch.UntypedStorage, dtype: torch.dtype | None) -> StorageView:
        self._alive.append(storage)
        use, _ = self._add(compat.storage_id(storage), dtype or torch.uint8, storage.device)
        use.stored.payload = as_bytes(storage, 0, storage.nbytes())
        self._waiting.pop(use.stored, None)
        return use

    def add_tensor(self, tensor: Tensor, device: torch.device) -> StorageView:
        nbytes = tensor.nbytes
        self._alive.append(storage := tensor.untyped_storage() if nbytes else torch.UntypedStorage(0))
        use, first = self._add(compat.storage_id(storage), tensor.dtype, device)
        use.shape, use.strides = tuple(tensor.shape), tensor.stride()
        use.offset = tensor.storage_offset() if nbytes else 0  # type: ignore[assignment]
        if first and nbytes == storage.nbytes() and _is_plain(tensor):
            use.stored.payload = tensor
        elif first or use.stored in self._waiting:
            self._wait(tensor, use)
        return use

    def add_lazy(self, tensor: Lazy) -> StorageView:
        """Views of one storage in another file stay views. Any other lazy tensor is a record of its own."""
        self._alive.append(tensor)
        if isinstance(tensor, TensorRef) and tensor.nbytes:
            use, _ = self._add(tensor.blob, tensor.dtype, home_of(tensor))
            use.shape, use.strides, use.offset = tensor.shape, tensor.strides, tensor.offset
            self._wait(tensor, use)
            return use
        use, _ = self._add(view_key(tensor), tensor.dtype, home_of(tensor), storage_key(tensor))
        use.shape, use.strides = tensor.shape, contiguous_strides(tensor.shape)
        use.stored.payload = tensor
        return use

    def _add(
        self, key: Hashable, dtype: torch.dtype, device: torch.device, storage: Hashable = None
    ) -> tuple[StorageView, bool]:
        """A new use, and whether it is its record's first. `storage` is given if `key` is not the storage's."""
        stored = self._stored.get((key, dtype))
        first = stored is None
        if stored is None:
            stored = self._stored[key, dtype] = Stored(str(len(self._stored)), dtype, device)
        use = StorageView(stored)
        use.separated = self._firsts.setdefault(storage or key, stored) is not stored
        return use, first

    def _wait(self, tensor: Tensor | TensorRef, use: StorageView) -> None:
        self._waiting.setdefault(use.stored, (tensor, []))[1].append(use)
        use.final = False

    def pack(self) -> list[Stored]:
        for stored, (first, uses) in self._waiting.items():
            stored.payload = _trim(first, uses)
        return list(self._stored.values())


def _is_plain(tensor: Tensor) -> bool:
    """Whether it can be written as it is, which saves making a view of its bytes."""
    flagged = tensor.requires_grad or tensor.is_conj() or tensor.is_neg()
    return tensor.is_contiguous() and not flagged


def _trim(first: Tensor | TensorRef, uses: list[StorageView]) -> Values:
    """Choose the bytes of a storage that are needed, and move its users to match."""
    start = min(use.offset for use in uses)
    end = max(use.offset + extent(use.shape or (), use.strides) for use in uses)
    alone = len({(use.offset, use.shape, use.strides) for use in uses}) == 1
    if alone and end - start > math.prod(first.shape):  # the view has gaps, so store only its elements
        for use in uses:
            use.offset, use.strides = 0, contiguous_strides(tuple(first.shape))
        return raw_view(first) if isinstance(first, Tensor) else replace(first, conj=False, neg=False)
    for use in uses:
        use.offset -= start
    if isinstance(first, TensorRef):
        return TensorRef(first.dtype, (end - start,), (1,), blob=first.blob, offset=start)
    size = first.dtype.itemsize
    return as_bytes(first.untyped_storage(), start * size, (end - start) * size)
