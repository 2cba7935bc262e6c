"""Handing a checkpoint's values to the code that loads them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._core import compat
from .._core.errors import listing
from .._core.opaque import WAYS_TO_TRUST, Opaque, runs_anything
from .._core.tree import SCALARS, Lazy, Ref, walk
from .._formats.checkpoint import Checkpoint
from .._formats.opened import Kind
from .._transfer.views import overlapping
from .builder import Builder
from .devices import Placement
from .trust import Classes, Trust


class Unusable(Exception):
    """A value of the checkpoint cannot be handed to a target."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause}: {advice}" if advice else cause)
        self.cause = cause


@dataclass
class Live:
    """A value that stands among a checkpoint's, but is the target's own."""

    value: Any


class ValueLoader:
    """Makes real objects from the nodes of one checkpoint, with the classes that the caller trusts."""

    def __init__(self, checkpoint: Checkpoint, *, classes: Classes = ()) -> None:
        self.checkpoint, self.reader = checkpoint, checkpoint.reader
        self._trust = Trust(classes, checkpoint.context.names)

    def builder(self, tensors: Callable[[Ref], Any] | None = None) -> Builder:
        return Builder(self.checkpoint, Placement(self.checkpoint), self._trust, tensors)

    def materialise(self, node: Any, tensors: Callable[[Ref], Any] | None = None) -> Any:
        """A real, verified object on the CPU that nothing else refers to, or raise `Unusable`.

        `tensors`, if given, makes the tensors inside it.
        """
        if type(node) in SCALARS:
            return node
        if isinstance(node, Live):
            return copy.deepcopy(node.value)
        if isinstance(node, Lazy):
            return self.reader.read(node)
        parts = list(walk(node))
        if any(
            type(part) is Ref or (isinstance(part, Tensor) and compat.holds_no_data(part)) for part in parts
        ):
            raise Unusable("was saved from meta, with no data")
        opaque = [part.class_name for part in parts if isinstance(part, Opaque)]
        if self.checkpoint.contents.kind is Kind.MEMORY:
            value = (
                None if opaque else copy.deepcopy(node, _copies([x for x in parts if isinstance(x, Tensor)]))
            )
        else:
            builder = self.builder(tensors)
            value = builder.build(node)
            opaque = [*builder.opaque, *builder.simplified, *builder.flattened]
        if any(map(runs_anything, opaque)):
            raise Unusable("holds a method or a function", "leave that out of the state when you save it")
        if opaque:
            raise Unusable(f"holds a {listing(opaque, 2)}", WAYS_TO_TRUST.partition(",")[0])
        return value


def _copies(tensors: list[Tensor]) -> dict[int, Tensor]:
    """By id, a copy of each live tensor on the CPU. There, those that share memory still do."""
    copies: dict[int, Tensor] = {}
    for group in overlapping(tensors, lambda tensor: tensor):
        if all(tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg() for tensor in group):
            copies |= zip(map(id, group), copy.deepcopy([tensor.detach() for tensor in group]))
    return copies | {id(t): _copy_of(t.detach()) for t in tensors if id(t) not in copies}


def _copy_of(tensor: Tensor) -> Tensor:
    """A subclass may keep its inner tensors in `to(copy=True)`, as torchao's do."""
    return tensor.clone().cpu() if compat.has_dispatch(tensor) else tensor.to("cpu", copy=True)
