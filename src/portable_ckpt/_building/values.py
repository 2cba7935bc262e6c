"""Handing a checkpoint's values to the code that loads them."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._errors import listing
from .._formats.checkpoint import Checkpoint
from .._load_into.copy_checks import Unusable
from .._opaque import WAYS_TO_TRUST, Opaque
from .._transfer import pieces
from .._transfer.reading import Reader
from .._tree import SCALARS, Ref, blobs_in, walk
from .builder import Builder
from .devices import Placement
from .trust import Classes, Trust


@dataclass
class Live:
    """A value among a checkpoint's that is not from it, but is the target's own."""

    value: Any


class CheckpointSupply:
    def __init__(self, checkpoint: Checkpoint, *, classes: Classes = (), verify: bool = True) -> None:
        self.checkpoint = checkpoint
        self.reader = Reader(verify=verify)
        self._trust = Trust(classes, checkpoint.context.names)

    def builder(self) -> Builder:
        return Builder(self.checkpoint, Placement(self.reader), self._trust)

    def realise(self, node: Any) -> Any:
        if type(node) in SCALARS:
            return node
        if isinstance(node, Live):
            return copy.deepcopy(node.value)
        if isinstance(node, pieces.STORED):
            self.checkpoint.context.budget.check(node.nbytes, "a tensor")
            self.reader.verify(blobs_in(node))
            return pieces.read(node)
        parts = list(walk(node))
        if any(type(part) is Ref or (isinstance(part, Tensor) and part.is_meta) for part in parts):
            raise Unusable("was saved from meta, with no data")
        opaque = [part.class_name for part in parts if isinstance(part, Opaque)]
        if self.checkpoint.contents.format == "memory":
            with torch.no_grad():
                memo = {
                    id(part): part.detach().to("cpu", copy=True) for part in parts if isinstance(part, Tensor)
                }
            value = None if opaque else copy.deepcopy(node, memo)
        else:
            builder = self.builder()
            value = builder.build(node)
            opaque = [*builder.opaque, *builder.simplified, *builder.flattened]
        if opaque:
            raise Unusable(f"holds a {listing(opaque, 2)}: {WAYS_TO_TRUST.partition(',')[0]}")
        return value
