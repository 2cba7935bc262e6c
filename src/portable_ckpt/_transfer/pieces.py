"""Reading a stored tensor a bounded piece at a time."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import _compat
from .._tree import Blob, TensorRef, TiledRef, extent
from .memory import allocate, as_buffer, view_storage

PIECE = 2 << 20  # bytes: small enough that a few temporaries of a wider dtype stay small too

Values = Tensor | TensorRef | TiledRef
STORED = (TensorRef, TiledRef)


def needs_swap(blob: Blob) -> bool:
    return blob.big_endian != (sys.byteorder == "big")


def view_as(ref: TensorRef, storage: torch.UntypedStorage, offset: int) -> Tensor:
    tensor = view_storage(storage, ref.dtype, offset, ref.shape, ref.strides)
    if ref.conj:
        tensor = tensor.conj()
    return _compat.negative_view(tensor) if ref.neg else tensor


def part_of_blob(ref: TensorRef) -> Blob:
    """The bytes that a tensor spans."""
    source, start = ref.blob.locate()
    return Blob(
        source, start + ref.offset * ref.dtype.itemsize, extent(ref.shape, ref.strides) * ref.dtype.itemsize
    )


def by_tile(target: Tensor, ref: TiledRef) -> Iterator[tuple[Tensor, TensorRef]]:
    """Each tile, with the part of `target` that it fills."""
    for tile in ref.tiles:
        part = target.detach()
        for dim, (start, size) in enumerate(zip(tile.offsets, tile.sizes)):
            part = part if size == part.shape[dim] else part.narrow(dim, start, size)
        yield part, tile.open()


def read(values: Values) -> Tensor:
    """Read just the bytes that a tensor spans. Checking the blob's checksum is the caller's job."""
    if isinstance(values, Tensor):
        return values
    if isinstance(values, TiledRef):
        whole = torch.empty(values.shape, dtype=values.dtype, device="cpu")
        for part, ref in by_tile(whole, values):
            part.copy_(read(ref))
        return whole
    span = part_of_blob(values)
    storage = allocate(span.nbytes)
    if span.nbytes:
        span.source.read_into(as_buffer(storage, span.nbytes), span.offset)
        if needs_swap(values.blob):
            storage.byteswap(values.dtype)
    return view_as(values, storage, 0)


def split(*tensors: Values, limit: int = PIECE) -> Iterator[tuple[Values, ...]]:
    """Cut tensors of one shape alike, until each piece is small in memory and in the file."""
    shape = tuple(tensors[0].shape)
    count = 1
    for size in shape:
        count *= size
    nbytes, dim = 0, 0
    for tensor in tensors:
        size = count * tensor.dtype.itemsize
        cut = next((axis for axis, length in enumerate(shape) if length > 1), 0)
        if isinstance(tensor, TensorRef) and count > 1 and any(tensor.strides):
            size = max(size, extent(shape, tensor.strides) * tensor.dtype.itemsize)
            cut = max(range(len(shape)), key=lambda axis: (shape[axis] > 1, tensor.strides[axis]))
        if size > nbytes or (size == nbytes and isinstance(tensor, TensorRef)):
            nbytes, dim = size, cut
    if nbytes <= limit or count <= 1:
        yield tensors
        return
    step = max(1, shape[dim] * limit // nbytes)
    for start in range(0, shape[dim], step):
        length = min(step, shape[dim] - start)
        yield from split(*(tensor.narrow(dim, start, length) for tensor in tensors), limit=limit)


def in_pieces(*tensors: Values) -> Iterator[tuple[Tensor, ...]]:
    for pieces in split(*tensors):
        yield tuple(map(read, pieces))
