"""Cutting tensors, live or lazy, into pieces of a bounded size."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._core.tree import Blob, Lazy, TensorRef, TiledRef, extent
from .lazy import Cast, Values
from .memory import view_storage, with_bits

V = TypeVar("V", bound=Values)
L = TypeVar("L", bound=Lazy)

PIECE = 2 << 20  # bytes: small enough that a few temporaries of a wider dtype stay small too


def needs_swap(blob: Blob) -> bool:
    return blob.big_endian != (sys.byteorder == "big")


def view_as(ref: TensorRef, storage: torch.UntypedStorage, offset: int) -> Tensor:
    tensor = view_storage(storage, ref.dtype, offset, ref.shape, ref.strides)
    return with_bits(tensor, conj=ref.conj, neg=ref.neg)


def part_of_blob(ref: TensorRef) -> Blob:
    """The bytes that a tensor spans."""
    source, start = ref.blob.locate()
    return Blob(
        source, start + ref.offset * ref.dtype.itemsize, extent(ref.shape, ref.strides) * ref.dtype.itemsize
    )


def by_tile(target: Tensor, ref: TiledRef) -> Iterator[tuple[Tensor, Lazy]]:
    """Each tile, with the part of `target` that it fills."""
    for tile in ref.tiles:
        part = target.detach()
        for dim, (start, size) in enumerate(zip(tile.offsets, tile.sizes)):
            part = part if size == part.shape[dim] else part.narrow(dim, start, size)
        yield part, tile.open()


def split(*tensors: V, limit: int = PIECE) -> Iterator[tuple[V, ...]]:
    """Cut tensors of one shape alike, until each piece is small in memory and in the file."""
    shape = tuple(tensors[0].shape)
    count = math.prod(shape)
    nbytes, dim = 0, 0
    for tensor in tensors:
        size, stored = count * tensor.dtype.itemsize, tensor.source if isinstance(tensor, Cast) else tensor
        cut = next((axis for axis, length in enumerate(shape) if length > 1), 0)
        if isinstance(stored, TensorRef) and count > 1 and any(stored.strides):
            size = max(size, extent(shape, stored.strides) * stored.dtype.itemsize)
            steps = [(length > 1, stride) for length, stride in zip(shape, stored.strides)]
            cut = steps.index(max(steps))
        if size > nbytes or (size == nbytes and isinstance(stored, TensorRef)):
            nbytes, dim = size, cut
    if nbytes <= limit or count <= 1:
        yield tensors
        return
    for pieces in _cut(tensors, dim, shape[dim] * limit // nbytes):
        yield from split(*pieces, limit=limit)


def rows(tensor: L, limit: int) -> Iterator[L]:
    """Cut a tensor in row-major order, as a writer needs it, whatever its order in the file."""
    if tensor.nbytes <= limit:
        yield tensor
        return
    dim = next(dim for dim, size in enumerate(tensor.shape) if size > 1)
    for (piece,) in _cut([tensor], dim, tensor.shape[dim] * limit // tensor.nbytes):
        yield from rows(piece, limit)


def _cut(tensors: Sequence[Any], dim: int, step: int) -> Iterator[tuple[Any, ...]]:
    size, step = tensors[0].shape[dim], max(1, step)
    for start in range(0, size, step):
        yield tuple(tensor.narrow(dim, start, min(step, size - start)) for tensor in tensors)
