"""Deciding which bytes to store for a set of tensors: shared ones once, and unused ones not at all."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ... import _compat
from ..._transfer.layout import Pending
from ..._transfer.memory import as_bytes, raw_view
from ..._tree import Shape, contiguous_strides, extent


@dataclass(slots=True, eq=False)
class Stored:
    """One record of the file: a storage, as seen through one dtype."""

    key: str
    dtype: torch.dtype
    device: torch.device
    payload: Tensor | Pending = field(init=False)  # unset, until it is known which bytes are needed

    @property
    def numel(self) -> int:
        """torch counts the storage of a newer dtype in bytes."""
        nbytes = self.payload.nbytes
        return nbytes // self.dtype.itemsize if self.dtype in _compat.STORAGE_CLASSES else nbytes


@dataclass(slots=True, eq=False)
class Use:
    """A tensor on a record, or with no shape, the storage as a whole."""

    stored: Stored
    shape: Shape | None = None
    strides: Shape = ()
    offset: int = 0
    separated: bool = False  # the same storage is also stored as another dtype
    final: bool = True  # or else `Packer.pack` may still move it


class Packer:
    """A record that holds a whole storage is final at once. Others wait for all of their users."""

    def __init__(self) -> None:
        self._stored: dict[tuple[int, torch.dtype], Stored] = {}
        self._storages: list[torch.UntypedStorage] = []  # kept alive, so that their ids stay theirs
        self._dtypes: dict[int, torch.dtype] = {}
        self._waiting: dict[Stored, tuple[Tensor, list[Use]]] = {}  # with the first user

    def add_storage(self, storage: torch.UntypedStorage, dtype: torch.dtype | None) -> Use:
        use, _ = self._add(storage, dtype or torch.uint8, storage.device)
        use.stored.payload = as_bytes(storage, 0, storage.nbytes())
        self._waiting.pop(use.stored, None)
        return use

    def add_tensor(self, tensor: Tensor, device: torch.device) -> Use:
        nbytes = tensor.nbytes
        storage = tensor.untyped_storage() if nbytes else torch.UntypedStorage(0)
        use, first = self._add(storage, tensor.dtype, device)
        use.shape, use.strides = tuple(tensor.shape), tensor.stride()
        use.offset = tensor.storage_offset() if nbytes else 0  # type: ignore[assignment]
        if first and nbytes == storage.nbytes() and _is_plain(tensor):
            use.stored.payload = tensor
        elif first or use.stored in self._waiting:
            self._waiting.setdefault(use.stored, (tensor, []))[1].append(use)
            use.final = False
        return use

    def add_pending(self, pending: Pending) -> Use:
        use, _ = self._add(torch.UntypedStorage(0), pending.dtype, pending.device)
        use.shape, use.strides = pending.shape, contiguous_strides(pending.shape)
        use.stored.payload = pending
        return use

    def _add(
        self, storage: torch.UntypedStorage, dtype: torch.dtype, device: torch.device
    ) -> tuple[Use, bool]:
        """A new use, and whether it is its record's first."""
        identity = _compat.storage_id(storage)
        stored = self._stored.get((identity, dtype))
        first = stored is None
        if stored is None:
            stored = self._stored[identity, dtype] = Stored(str(len(self._stored)), dtype, device)
            self._storages.append(storage)
        use = Use(stored)
        use.separated = self._dtypes.setdefault(identity, dtype) is not dtype
        return use, first

    def pack(self) -> list[Stored]:
        for stored, (first, uses) in self._waiting.items():
            stored.payload = _trim(first, uses)
        return list(self._stored.values())


def _is_plain(tensor: Tensor) -> bool:
    """Whether it can be written as it is, which saves making a view of its bytes."""
    flagged = tensor.requires_grad or tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.is_contiguous() and not flagged


def _trim(first: Tensor, uses: list[Use]) -> Tensor:
    """Choose the bytes of a storage that are needed, and move its users to match."""
    start = min(use.offset for use in uses)
    end = max(use.offset + extent(use.shape or (), use.strides) for use in uses)
    alone = len({(use.offset, use.shape, use.strides) for use in uses}) == 1
    if alone and end - start > first.numel():  # it has gaps
        for use in uses:
            use.offset, use.strides = 0, contiguous_strides(tuple(first.shape))
        return raw_view(first)
    for use in uses:
        use.offset -= start
    size = first.dtype.itemsize
    return as_bytes(first.untyped_storage(), start * size, (end - start) * size)
