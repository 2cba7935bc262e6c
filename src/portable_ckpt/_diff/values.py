"""Comparing the values of two checkpoints: tensors a piece at a time, and plain entries."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._building import plain
from .._building.values import Supply, Unusable
from .._errors import counted, dotted, printable
from .._formats.checkpoint import as_tensor
from .._matching.comparison import Mismatch
from .._matching.rules import Rules
from .._state.inventory import shape_of
from .._transfer import pieces
from .._transfer.lazy import Computed
from .._tree import SCALARS, KeyPath, Lazy, Ref, Shape, walk

_LISTED = 20
_ABSENT = object()

Side = tuple[Supply, Any]  # a checkpoint, and one of its nodes


@dataclass
class Difference:
    """How many values of two tensors differ, and by how much at most."""

    shape: Shape
    differing: int = 0
    largest: float = 0.0

    def __str__(self) -> str:
        return f"{self.differing:,} of {math.prod(self.shape):,}, by up to {self.largest:.3g}"


@dataclass
class Differences:
    """The values that differ between two checkpoints. NaN equals NaN."""

    tensors: dict[str, Difference] = field(default_factory=dict)  # the largest first
    entries: dict[str, tuple[str, str]] = field(default_factory=dict)  # how each side's value reads

    def mismatched(self) -> dict[str, Mismatch]:
        found = {name: Mismatch(x.shape, x.shape, f"differs in {x}") for name, x in self.tensors.items()}
        return found | {name: Mismatch(None, None, f"{a} -> {b}") for name, (a, b) in self.entries.items()}

    def lines(self) -> list[str]:
        lines = ["The tensors that match in name and shape are equal."]
        if self.tensors:
            lines = [f"The values of {counted(len(self.tensors), 'tensor')} differ:", *_listed(self.tensors)]
        if self.entries:
            lines += [
                "Other entries differ:",
                *_listed({name: f"{a} -> {b}" for name, (a, b) in self.entries.items()}),
            ]
        return lines


def _listed(found: Mapping[str, object]) -> list[str]:
    lines = [f"  {printable(name)}: {text}" for name, text in found.items()]
    return lines if len(lines) <= _LISTED else [*lines[:_LISTED], f"  and {len(lines) - _LISTED:,} more"]


def differing_tensors(
    first: Supply, ours: Mapping[str, Any], second: Supply, theirs: Mapping[str, Any]
) -> dict[str, Difference]:
    found = {}
    for name, x, y in _pairs(ours, theirs):
        difference = Difference(tuple(x.shape))
        for left, right in numbers((first, x), (second, y)):
            unequal = (left != right) & ~(left.isnan() & right.isnan())
            if count := int(unequal.sum()):
                wide = torch.complex128 if left.is_complex() or right.is_complex() else torch.float64
                gaps = (left[unequal].to(wide) - right[unequal].to(wide)).abs().nan_to_num(math.inf, math.inf)
                difference.differing += count
                difference.largest = max(difference.largest, float(gaps.max()))
        if difference.differing:
            found[name] = difference
    return dict(sorted(found.items(), key=lambda item: -item[1].largest))


def _pairs(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    for name in ours:
        x, y = ours[name], theirs.get(name)
        if isinstance(x, tuple) and isinstance(y, tuple):  # a quantized layer's weight and bias
            yield from _pairs(*({f"{name}.{i}": item for i, item in enumerate(side)} for side in (x, y)))
        elif (
            all(isinstance(each, (Ref, Tensor)) for each in (x, y)) and shape_of(x) == shape_of(y) is not None
        ):
            yield name, x, y


def differing_entries(a: Side, b: Side, rules: Rules, *, same_layout: bool) -> dict[str, tuple[str, str]]:
    """Whatever is no tensor. An entry that only one side has counts if they are laid out alike."""
    (first, _), (second, _) = a, b
    found, seen = {}, set()
    queue: list[tuple[KeyPath, Any, Any]] = [((), a[1], b[1])]
    for path, x, y in queue:
        if as_tensor(x) is not None or as_tensor(y) is not None or (path and rules.ignores(dotted(path))):
            continue
        ours, theirs = plain.parts(first, x), plain.parts(second, y)
        if ours is not None and theirs is not None:
            if (id(x), id(y)) not in seen:
                seen.add((id(x), id(y)))
                first.checkpoint.context.count(len(ours))
                keys = (key for key in {**ours, **theirs} if type(key) in (*SCALARS, tuple))
                queue += (((*path, key), ours.get(key, _ABSENT), theirs.get(key, _ABSENT)) for key in keys)
        elif x is _ABSENT or y is _ABSENT:
            supply, node = (second, y) if x is _ABSENT else (first, x)
            # Keys of weights, and what holds tensors, are in the diff of keys.
            if (
                same_layout
                and "." not in str(path[-1])
                and all(as_tensor(part) is None for part in walk(node))
            ):
                text = plain.shown(plain.value(supply, node))
                found[dotted(path)] = ("absent", text) if x is _ABSENT else (text, "absent")
        elif not plain.equal(left := plain.value(first, x), right := plain.value(second, y)):
            found[dotted(path) or "value"] = plain.shown(left), plain.shown(right)
    return found


def numbers(*tensors: Side) -> Iterator[tuple[Tensor, ...]]:
    """Matching pieces of each tensor, in dtypes that have the usual operators."""
    for supply, ref in tensors:  # an expanded or sparse tensor may stand for any number of values
        if isinstance(ref, Ref) and not isinstance(ref, Computed):
            supply.checkpoint.context.budget.check(math.prod(ref.shape), "a tensor")
    try:
        values = [_in_pieces(supply, ref) for supply, ref in tensors]
    except Unusable:  # saved from meta
        return
    for parts in pieces.split(*values):
        yield tuple(_computable(supply.reader.read(part).cpu()) for (supply, _), part in zip(tensors, parts))


def _in_pieces(supply: Supply, ref: Ref | Tensor) -> Lazy | Tensor:
    """In a form that can be cut into pieces at no cost."""
    if isinstance(ref, Lazy) and not isinstance(ref, Computed):
        return ref
    is_live = isinstance(ref, Tensor) and not ref.is_meta
    tensor: Tensor = ref if is_live else supply.materialise(ref)  # type: ignore[assignment]
    if tensor.is_nested:
        return tensor.values()
    return tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()


def _computable(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    if "float4" in str(tensor.dtype) or "bits" in str(tensor.dtype):  # these have no values to torch
        return tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    return tensor.double() if tensor.is_floating_point() else tensor.long()
