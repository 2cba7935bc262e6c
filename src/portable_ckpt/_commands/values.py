"""Comparing the values of two checkpoints: tensors a piece at a time, and plain entries."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._building import plain
from .._building.values import Unusable, ValueLoader
from .._core import compat
from .._core.errors import counted, dotted, printable
from .._core.tree import SCALARS, KeyPath, Lazy, Ref, Shape, walk
from .._formats.checkpoint import as_tensor
from .._matching.comparison import Mismatch
from .._matching.patterns import fold
from .._matching.rules import Rules, strip
from .._state.model_keys import shape_of
from .._transfer import pieces
from .._transfer.lazy import Computed

_LISTED = 20
_ABSENT = object()

Side = tuple[ValueLoader, Any]  # a checkpoint, and one of its nodes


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

    tensors: dict[str, Difference] = field(default_factory=dict)
    entries: dict[str, tuple[str, str]] = field(default_factory=dict)  # how each side's value reads
    not_compared: list[str] = field(default_factory=list)

    def mismatched(self) -> dict[str, Mismatch]:
        found = {name: Mismatch(x.shape, x.shape, f"differs in {x}") for name, x in self.tensors.items()}
        return found | {name: Mismatch(None, None, f"{a} -> {b}") for name, (a, b) in self.entries.items()}

    def ranked(self) -> dict[str, Difference]:
        return dict(sorted(self.tensors.items(), key=lambda item: -item[1].largest))

    def lines(self) -> list[str]:
        lines = []
        if self.not_compared:
            lines.append(f"Not compared, as one side lacks values: {', '.join(fold(self.not_compared, 3))}")
        if self.tensors:
            lines += [
                f"The values of {counted(len(self.tensors), 'tensor')} differ:",
                *_listed(self.ranked()),
            ]
        if self.entries:
            texts = {name: f"{a} -> {b}" for name, (a, b) in self.entries.items()}
            lines += ["Plain entries differ:", *_listed(texts)]
        return lines or ["The tensors that match in name and shape are equal."]


def _listed(found: Mapping[str, object]) -> list[str]:
    lines = [f"  {printable(name)}: {text}" for name, text in found.items()]
    return lines if len(lines) <= _LISTED else [*lines[:_LISTED], f"  and {len(lines) - _LISTED:,} more"]


class Comparer:
    """Compares nodes of two checkpoints, and collects what differs in `found`."""

    def __init__(self, first: ValueLoader, second: ValueLoader, rules: Rules) -> None:
        self._first, self._second, self._rules = first, second, rules.trial()
        self.found = Differences()

    def tensors(self, name: str, x: Any, y: Any) -> None:
        if shape_of(x) != shape_of(y) and None not in (shape_of(x), shape_of(y)):
            return  # the diff of shapes has it
        if not (_has_values(x) and _has_values(y)):
            self.found.not_compared.append(name)
            return
        difference = Difference(tuple(x.shape))
        for left, right in numbers((self._first, x), (self._second, y)):
            unequal = (left != right) & ~(left.isnan() & right.isnan())
            if count := int(unequal.sum()):
                wide = torch.complex128 if left.is_complex() or right.is_complex() else torch.float64
                gaps = (left[unequal].to(wide) - right[unequal].to(wide)).abs().nan_to_num(math.inf, math.inf)
                difference.differing += count
                difference.largest = max(difference.largest, float(gaps.max()))
        if difference.differing:
            self.found.tensors[name] = difference

    def trees(self, start: KeyPath, a: Any, b: Any, *, tensors: bool, one_sided: bool) -> None:
        """Everything below two nodes, with or without `tensors` and the entries that only one side has."""
        queue, seen = [(start, a, b)], set()
        for path, x, y in queue:
            if path != start and self._rules.ignores(dotted(path)):
                continue
            pair = as_tensor(x), as_tensor(y)
            if any(each is not None for each in pair):
                if tensors and all(each is not None for each in pair):
                    self.tensors(dotted(path), *pair)
                continue
            ours, theirs = plain.parts(self._first, x), plain.parts(self._second, y)
            if ours is None or theirs is None:
                if one_sided or (x is not _ABSENT and y is not _ABSENT):
                    self._plain(dotted(path) or "value", x, y)
            elif (id(x), id(y)) not in seen:
                seen.add((id(x), id(y)))
                self._first.checkpoint.context.count(len(ours))
                ours, theirs = (
                    _by_name(ours, strip),
                    _by_name(theirs, lambda key: strip(self._rules.renamed(key))),
                )
                queue += (
                    ((*path, key), ours.get(key, _ABSENT), theirs.get(key, _ABSENT)) for key in ours | theirs
                )

    def _plain(self, name: str, x: Any, y: Any) -> None:
        if any(as_tensor(part) is not None for part in walk([x, y])):
            return  # the diff of keys has it
        sides = (self._first, x), (self._second, y)
        left, right = (
            plain.Name("absent") if node is _ABSENT else plain.value(loader, node) for loader, node in sides
        )
        if x is _ABSENT or y is _ABSENT or not plain.equal(left, right):
            self.found.entries[name] = plain.shown(left), plain.shown(right)


def _by_name(entries: Mapping[Any, Any], name: Callable[[str], str]) -> dict[Any, Any]:
    """With the keys of a state dict as they are matched, unless two would then be one."""
    kept = {key: value for key, value in entries.items() if type(key) in (*SCALARS, tuple)}
    named = {name(key) if type(key) is str and "." in key else key: value for key, value in kept.items()}
    return named if len(named) == len(kept) else kept


def _has_values(node: Any) -> bool:
    if isinstance(node, Tensor) and (node.is_meta or compat.has_dispatch(compat.own_part(node))):
        return False  # a quantized subclass has few operators
    return shape_of(node) is not None and type(node) is not Ref


def numbers(*tensors: Side) -> Iterator[tuple[Tensor, ...]]:
    """Matching pieces of each tensor, in dtypes that have the usual operators."""
    values = []
    for loader, ref in tensors:
        with loader.checkpoint.naming_errors():
            # An expanded or sparse tensor may stand for any number of values.
            if isinstance(ref, Ref) and not isinstance(ref, Computed):
                loader.checkpoint.context.budget.check(math.prod(ref.shape), "a tensor")
            if isinstance(ref, Lazy):
                loader.reader.verify(ref.blobs())
            try:
                values.append(_in_pieces(loader, ref))
            except Unusable:  # saved from meta
                return
    for parts in pieces.split(*values):
        yield tuple(_read(loader, part) for (loader, _), part in zip(tensors, parts))


def _read(loader: ValueLoader, part: Lazy | Tensor) -> Tensor:
    with loader.checkpoint.naming_errors():
        return _computable(loader.reader.read(part).cpu())


def _in_pieces(loader: ValueLoader, ref: Ref | Tensor) -> Lazy | Tensor:
    """In a form that can be cut into pieces at no cost."""
    if isinstance(ref, Lazy) and not isinstance(ref, Computed):
        return ref
    is_live = isinstance(ref, Tensor) and not ref.is_meta
    tensor: Tensor = ref if is_live else loader.materialise(ref)  # type: ignore[assignment]
    if tensor.is_nested:
        return tensor.values()
    return tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()


def _computable(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    if "float4" in str(tensor.dtype) or "bits" in str(tensor.dtype):  # these have no values to torch
        return tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    return tensor.double() if tensor.is_floating_point() else tensor.long()
