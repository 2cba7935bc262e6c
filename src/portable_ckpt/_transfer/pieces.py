"""Cutting tensors, live or lazy: into pieces of a bounded size, into samples, or down to one rank's part."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._core import compat
from .._core.errors import CheckpointError
from .._core.tree import Blob, Lazy, Ref, Shape, TensorRef, TiledRef, extent
from .lazy import Cast, Computed, Values, computed
from .memory import view_storage, with_bits

V = TypeVar("V", bound=Values)
L = TypeVar("L", bound=Lazy)

PIECE = 2 << 20  # bytes: small enough that a few temporaries of a wider dtype stay small too
_SAMPLES = 16  # saved files depend on this number, and on where `sampled_indices` puts the samples
_IS_BIG_ENDIAN = sys.byteorder == "big"


def needs_swap(blob: Blob) -> bool:
    return blob.big_endian != _IS_BIG_ENDIAN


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


def sampled_indices(shape: Shape) -> list[list[int]]:
    """Indices that are spread by the golden ratio, and so fall into no one row or column."""
    count, indices = torch.Size(shape).numel(), []
    for number in range(min(count, _SAMPLES)):
        flat = number if count <= _SAMPLES else (count * ((number + 1) * 0x9E3779B97F4A7C15 % 2**64)) >> 64
        index = []
        for size in reversed(shape):
            flat, at = divmod(flat, size)
            index.append(at)
        indices.append(index[::-1])
    return indices


def fit_scalar(target: Tensor, values: Any) -> Any:
    """Before torch 0.4 there were no scalars, so files hold them with shape (1,)."""
    if not isinstance(values, (Tensor, Ref)) or target.dim() or tuple(values.shape) != (1,):
        return values
    if isinstance(values, TiledRef):
        values = values.tiles[0].open()
    if isinstance(values, Computed):
        return computed(lambda whole: whole[0], [values], ())
    return replace(values, shape=(), strides=()) if isinstance(values, TensorRef) else values[0]


def localised(target: Tensor, values: Values) -> tuple[Tensor, Values]:
    """For a sharded target, this rank's part of it and of the values."""
    if not compat.is_dtensor(target):
        return target, values
    part = compat.local_part(target)
    if isinstance(values, Tensor) and compat.is_dtensor(values):
        if compat.sharding_of(values) != compat.sharding_of(target):
            raise CheckpointError(
                "A mapping of DTensors loads only into the same sharding. Save it with group=."
            )
        return part, compat.local_part(values)
    if (offsets := compat.local_offsets(target)) is None:
        raise CheckpointError(f"A tensor of the target {unplaceable(target)}.")
    if not part.numel():
        return part, torch.empty(part.shape, dtype=values.dtype, device="cpu")
    for dim, (start, size) in enumerate(zip(offsets, part.shape)):
        values = values if size == values.shape[dim] else values.narrow(dim, start, size)
    return part, values


def unplaceable(tensor: Any) -> str:
    """The words for a sharded tensor that has no `local_offsets`."""
    placements = ", ".join(map(repr, tensor.placements))
    return (
        f"is placed as {placements}, and a rank's part is no block of the whole that this gives: distribute "
        "it again, as Shard or Replicate"
    )


def collapsed(target: Tensor, values: Values) -> tuple[Tensor, Values]:
    """The pair that is really copied: a shard's own part, and an expanded target without its repeats."""
    target, values = localised(target, values)
    if compat.has_memory(target) and not target.is_contiguous():
        for dim, stride in enumerate(target.stride()):
            if stride == 0:
                target, values = target.detach().narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    return target, values
