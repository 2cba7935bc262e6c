"""Making tensors fit: concatenating, splitting, and the ways of `adapt`. The results are lazy."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import compat
from .._core.errors import listing, summarised
from .._core.tree import Lazy, Shape
from .._transfer.fitting import localised
from .._transfer.lazy import Computed, Values, computed, concatenate
from .._transfer.reading import Reader


class Unfit(Exception):
    """A rule cannot be carried out. The message goes on from the name of the key."""


def dense(node: Any) -> Values:
    if isinstance(node, Lazy):
        return node
    if isinstance(node, Tensor) and compat.has_memory(node) and not compat.holds_no_data(node):
        return node.detach()
    raise Unfit("cannot be made from what the file has, which is no dense tensor with data")


def _other_sizes(shape: Sequence[int], dim: int) -> Shape:
    return (*shape[:dim], *shape[dim + 1 :])


def _joined_shape(shapes: Sequence[Sequence[int]], dim: int) -> Shape | None:
    if any(len(shape) <= dim or _other_sizes(shape, dim) != _other_sizes(shapes[0], dim) for shape in shapes):
        return None
    return (*shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :])


def _listed(shapes: Sequence[Sequence[int]]) -> str:
    return listing([tuple(shape) for shape in shapes])


def joined(parts: Sequence[Values], wanted: Shape | None) -> Lazy:
    """Concatenate along the dimension that gives the wanted shape, or else along the first that can be."""
    shapes = [part.shape for part in parts]
    results = {dim: shape for dim in range(len(shapes[0])) if (shape := _joined_shape(shapes, dim))}
    if not results:
        raise Unfit(f"cannot be concatenated from tensors of the shapes {_listed(shapes)}")
    dim = next((dim for dim, shape in results.items() if shape == wanted), min(results))
    dtypes = {part.dtype: None for part in parts}
    if len(dtypes) > 1 and not dtypes.keys() <= {torch.float16, torch.bfloat16, torch.float32, torch.float64}:
        raise Unfit(f"cannot be concatenated from tensors of {listing(dtypes)}")
    dtype = functools.reduce(torch.promote_types, dtypes)
    if len(dtypes) == 1 and len(lazy := [part for part in parts if isinstance(part, Lazy)]) == len(parts):
        return concatenate(lazy, dim)
    return computed(lambda *tensors: torch.cat(tensors, dim), parts, results[dim], dtype)


def cut(whole: Values, shapes: Sequence[Shape | None], part: int) -> Values:
    """One part of a tensor that is the concatenation of tensors of these shapes. One may be unknown: it is the rest."""
    known = [shape for shape in shapes if shape is not None]
    for dim, size in enumerate(whole.shape):
        rest = size - sum(sum(shape[dim : dim + 1]) for shape in known)
        parts = [(*whole.shape[:dim], rest, *whole.shape[dim + 1 :]) if x is None else x for x in shapes]
        if (rest > 0 or len(known) == len(shapes)) and _joined_shape(parts, dim) == tuple(whole.shape):
            return whole.narrow(dim, sum(shape[dim] for shape in parts[:part]), parts[part][dim])
    raise Unfit(f"cannot be split off: {tuple(whole.shape)} in the file is not made up of {_listed(known)}")


def transposed(values: Values, wanted: Shape | None) -> Values:
    """A matrix is transposed even if it is square. With more dimensions, the shapes must tell which two."""
    shape = tuple(values.shape)
    if len(shape) < 2:
        return values
    swaps = {
        (a, b): tuple(shape[{a: b, b: a}.get(dim, dim)] for dim in range(len(shape)))
        for a, b in itertools.combinations(range(len(shape)), 2)
    }
    fitting = [dims for dims, result in swaps.items() if len(shape) == 2 or result == wanted]
    if len(fitting) != 1:
        raise Unfit(f"is {shape}, and the shapes do not tell which two dimensions to swap: pass a function")
    return computed(lambda whole: whole.transpose(*fitting[0]).clone(), [values], swaps[fitting[0]])


def reshaped(values: Values, wanted: Shape) -> Lazy:
    if math.prod(values.shape) != math.prod(wanted):
        raise Unfit(f"cannot be reshaped from {tuple(values.shape)} to {wanted}: the sizes differ")
    return computed(lambda whole: whole.reshape(wanted).clone(), [values], wanted)


def corner(values: Values, wanted: Shape) -> Values:
    """The part that a tensor has in common with one of another shape."""
    if len(values.shape) != len(wanted):
        raise Unfit(
            f"has no overlap: {tuple(values.shape)} and {wanted} differ in their number of dimensions"
        )
    for dim, size in enumerate(wanted):
        values = values.narrow(dim, 0, size) if size < values.shape[dim] else values
    return values


def laid_over(values: Values, target: Tensor) -> Lazy:
    """The target's values at the time of reading, with `values` in their corner. On meta, the rest is zero."""
    was_empty, shape = target.is_meta, tuple(target.shape)

    def combine(new: Tensor) -> Tensor:
        whole = torch.zeros(shape, dtype=target.dtype, device="cpu")
        if not was_empty:
            old, place = localised(target, whole)  # a rank needs only its own part of the rest
            assert isinstance(place, Tensor)
            place.copy_(old.detach())
        whole[tuple(map(slice, new.shape))] = new
        return whole

    return computed(combine, [values], shape, target.dtype)


def by_function(function: Callable[..., Any], values: Values, wanted: Shape, reader: Reader) -> Computed:
    """The caller's function is tried now, and its result dropped, so that only one tensor is ever held."""

    def apply(tensor: Tensor) -> Any:
        own = tensor if isinstance(values, Lazy) and tensor.is_contiguous() else tensor.to("cpu", copy=True)
        with torch.no_grad():
            return function(own, torch.Size(wanted))

    given = reader.read(values)
    try:
        with torch.random.fork_rng(devices=[]):
            result = apply(given)
    except Exception as error:
        raise Unfit(f"made adapt's function raise {summarised(error)}") from error
    if not isinstance(result, Tensor) or not compat.has_memory(result) or result.is_meta:
        raise Unfit(
            f"made adapt's function return a {type(result).__name__} that is no dense tensor with data"
        )
    if tuple(result.shape) != wanted:
        raise Unfit(f"is {tuple(result.shape)} after adapt's function, and {wanted} in the model")
    return computed(functools.partial(_as_tried, apply, wanted, result.dtype), [values], wanted, result.dtype)


def _as_tried(apply: Callable[[Tensor], Any], shape: Shape, dtype: torch.dtype, tensor: Tensor) -> Tensor:
    result = apply(tensor)
    if not isinstance(result, Tensor) or (result.shape, result.dtype) != (shape, dtype):
        raise RuntimeError("adapt's function gave another kind of result than when it was tried")
    return result.detach().cpu()
