"""Comparing the values of two checkpoints: tensors a piece at a time, and plain entries."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._building import plain
from .._building.values import Unusable, ValueLoader
from .._core import compat
from .._core.errors import dotted
from .._core.tree import SCALARS, KeyPath, Lazy, Ref, walk
from .._formats.checkpoint import as_tensor
from .._matching.rules import Rules, strip
from .._matching.text import Sides
from .._state.model_keys import shape_of
from .._transfer import pieces
from .._transfer.lazy import Computed
from .differences import Difference, Differences

_ABSENT = object()

Side = tuple[ValueLoader, Any]  # a checkpoint, and one of its nodes


class Comparer:
    """Compares nodes of two checkpoints, and collects what differs in `found`."""

    def __init__(self, first: ValueLoader, second: ValueLoader, rules: Rules, sides: Sides) -> None:
        self._first, self._second, self._rules = first, second, rules.trial()
        self.found = Differences(sides)
        self._labels: dict[int, Mapping[Any, str]] = {}

    def label(self, node: Any, names: Mapping[Any, str]) -> None:
        """Have the members of a container, such as an optimizer's `state`, compared under these names."""
        self._labels[id(node)] = names

    def tensors(self, name: str, x: Any, y: Any) -> None:
        if shape_of(x) != shape_of(y) and None not in (shape_of(x), shape_of(y)):
            return  # the diff of shapes has it
        if not (_has_values(x) and _has_values(y)):
            self.found.not_compared.append(name)
            return
        difference = Difference(tuple(x.shape), x.dtype.is_floating_point or x.dtype.is_complex)
        for left, right in numbers((self._first, x), (self._second, y)):
            difference.add(left, right)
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
                ours = _by_name(ours, strip, self._labels.get(id(x)))
                theirs = _by_name(
                    theirs, lambda key: strip(self._rules.renamed(key)), self._labels.get(id(y))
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


def _by_name(
    entries: Mapping[Any, Any], name: Callable[[str], str], labels: Mapping[Any, str] | None
) -> dict[Any, Any]:
    """With the keys of a state dict as they are matched, or with its labels, unless two keys would then be one."""
    kept = {key: value for key, value in entries.items() if type(key) in (*SCALARS, tuple)}
    if labels is not None:
        named = {labels.get(key, key): value for key, value in kept.items()}
    else:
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
