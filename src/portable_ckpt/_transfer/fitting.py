"""Cutting a checkpoint's values down to the part of a live tensor that they really fill."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._core import compat
from .._core.errors import CheckpointError
from .._core.tree import Ref, TensorRef, TiledRef
from .lazy import Computed, Values, computed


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
    if compat.has_memory(target) and 0 in target.stride() and target.numel():
        for dim, stride in enumerate(target.stride()):
            if stride == 0:
                target, values = target.detach().narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    return target, values
