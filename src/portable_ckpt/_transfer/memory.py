"""Tensor memory as plain buffers."""

from __future__ import annotations

import ctypes
import sys

import torch

from .._core import compat
from .._devices import CPU
from .._storage.system import prefer_huge_pages

_ANY_LENGTH = ctypes.c_char * (sys.maxsize >> 8)  # one type for all sizes: making a type is slow
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def as_buffer(owner: torch.Tensor | torch.UntypedStorage, nbytes: int) -> memoryview:
    """A writable view of CPU memory from the owner's first byte. It keeps the owner alive."""
    if nbytes == 0:  # an empty tensor has no address
        return memoryview(bytearray())
    array = _ANY_LENGTH.from_address(owner.data_ptr())
    array.owner = owner  # type: ignore[attr-defined]
    return memoryview(array).cast("B")[:nbytes]


def allocate(nbytes: int, device: torch.device = CPU) -> torch.UntypedStorage:
    """Memory that the caller will fill completely."""
    if device is not CPU and device.type != "cpu":
        return torch.UntypedStorage(nbytes, device=device)
    storage = torch.UntypedStorage(nbytes)
    if nbytes >= 1 << 21:
        prefer_huge_pages(storage.data_ptr(), nbytes)
    return storage


def as_bytes(storage: torch.UntypedStorage, start: int, nbytes: int) -> torch.Tensor:
    return view_storage(storage, torch.uint8, start, (nbytes,), (1,))


def view_storage(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def with_bits(tensor: torch.Tensor, *, conj: bool, neg: bool) -> torch.Tensor:
    """The same memory, read as its conjugate, its negative, both or neither."""
    tensor = tensor.conj() if conj else tensor
    return compat.negative_view(tensor) if neg else tensor


def raw_view(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as a dtype that every operator takes, with no conjugate or negative bit."""
    dtype = _SAME_SIZE[tensor.dtype.itemsize]
    offset = int(tensor.storage_offset())
    return view_storage(tensor.untyped_storage(), dtype, offset, tuple(tensor.shape), tensor.stride())
