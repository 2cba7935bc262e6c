"""The values that differ between two checkpoints, ranked, and the lines that say so."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._core.errors import counted, printable, shortened
from .._core.tree import Shape
from .._matching.comparison import Mismatch
from .._matching.patterns import fold
from .._matching.text import Sides

_MOST_LINES = 24


@dataclass
class Difference:
    """How the values of two tensors differ. Each pair of numbers has the first tensor's, and then the second's.

    Attributes:
        largest: The largest gap between two values.
        gap: The norm of all gaps.
        norms: The norm of each tensor's finite values.
        nans: How many values are NaN in one tensor, and not in the other.
    """

    shape: Shape
    is_floating: bool
    differing: int = 0
    largest: float = 0.0
    gap: float = 0.0
    norms: tuple[float, float] = (0.0, 0.0)
    nans: tuple[int, int] = (0, 0)

    def add(self, left: Tensor, right: Tensor) -> None:
        """Take in one more piece of each tensor."""
        unequal = (left != right) & ~(left.isnan() & right.isnan())
        least = int(left.dtype is right.dtype is torch.int64)
        wide = torch.complex128 if left.is_complex() or right.is_complex() else torch.float64
        left, right = left.to(wide), right.to(wide)
        self.norms = (
            _grown(self.norms[0], left.nan_to_num(0, 0, 0)),
            _grown(self.norms[1], right.nan_to_num(0, 0, 0)),
        )
        if count := int(unequal.sum()):
            left, right = left[unequal], right[unequal]
            gaps = (left - right).abs().nan_to_num(0, math.inf).clamp(min=least)  # large integers round alike
            self.differing += count
            self.largest, self.gap = max(self.largest, float(gaps.max())), _grown(self.gap, gaps)
            self.nans = self.nans[0] + int(left.isnan().sum()), self.nans[1] + int(right.isnan().sum())

    @property
    def relative(self) -> float:
        return _relative([self])

    def text(self, sides: Sides) -> str:
        count = f"{self.differing:,} of {math.prod(self.shape):,}"
        if any(self.nans):
            where = (
                f"{n:,} NaN in the {side} only" for n, side in zip(self.nans, (sides.model, sides.file)) if n
            )
            return f"{count}, with {' and '.join(where)}"
        return f"{count}, by up to {self.largest:.3g}, relative change {self.relative:.2g}"

    def as_json(self) -> dict[str, Any]:
        """JSON has neither NaN nor infinity, so a size that is one of them is None."""
        is_finite = math.isfinite(self.relative)
        return {
            "differing": self.differing,
            "total": math.prod(self.shape),
            "largest": self.largest if is_finite else None,
            "relative": self.relative if is_finite else None,
            "nans": list(self.nans),
        }


def _grown(norm: float, values: Tensor) -> float:
    return math.hypot(norm, float(torch.linalg.vector_norm(values)))


def _relative(differences: Collection[Difference]) -> float:
    """The norm of the change, over the larger of the two sides' norms. Counters count only if there is nothing else."""
    if any(any(each.nans) for each in differences):
        return math.nan
    pooled = [each for each in differences if each.is_floating] or differences
    size = max(math.hypot(*(each.norms[side] for each in pooled)) for side in (0, 1))
    gap = math.hypot(*(each.gap for each in pooled))
    return gap if math.isinf(gap) or not size else gap / size


def _rank(name: str, differences: Collection[Difference]) -> tuple[bool, bool, float]:
    """An optimizer's state comes after the weights, as it changes wholly within a few steps."""
    relative = _relative(differences)
    return math.isfinite(relative), ".state." in f".{name}", -math.inf if math.isnan(relative) else -relative


@dataclass
class Differences:
    """The values that differ between two checkpoints. NaN equals NaN."""

    sides: Sides
    tensors: dict[str, Difference] = field(default_factory=dict)
    entries: dict[str, tuple[str, str]] = field(default_factory=dict)  # how each side's value reads
    not_compared: list[str] = field(default_factory=list)

    def layers(self) -> dict[str, dict[str, Difference]]:
        """The tensors by their layer. Layers, and the tensors within each, have the largest relative change first."""
        layers: dict[str, dict[str, Difference]] = defaultdict(dict)
        for name, each in sorted(self.tensors.items(), key=lambda item: _rank("", [item[1]])):
            layers[name.rpartition(".")[0] or name][name] = each
        return dict(sorted(layers.items(), key=lambda item: _rank(item[0], item[1].values())))

    def ranked(self) -> dict[str, Difference]:
        return {name: each for tensors in self.layers().values() for name, each in tensors.items()}

    def mismatched(self) -> dict[str, Mismatch]:
        found = {
            name: Mismatch(each.shape, each.shape, f"differs in {each.text(self.sides)}")
            for name, each in self.ranked().items()
        }
        return found | {name: Mismatch(None, None, f"{a} -> {b}") for name, (a, b) in self.entries.items()}

    def as_json(self) -> dict[str, Any]:
        values = {name: each.as_json() for name, each in self.ranked().items()}
        return {"values": values, "entries": self.entries, "not_compared": self.not_compared}

    def lines(self) -> list[str]:
        lines = []
        if self.not_compared:
            lines.append(f"Not compared, as one side lacks values: {', '.join(fold(self.not_compared, 3))}")
        if self.tensors:
            count = counted(len(self.tensors), "tensor")
            lines += [
                f"The values of {count} differ. By layer, the largest relative change first:",
                *self._rows(),
            ]
        if self.entries:
            rows = [f"  {printable(name)}: {a} -> {b}" for name, (a, b) in self.entries.items()]
            lines += ["Plain entries differ:", *shortened(rows)]
        return lines or ["The tensors that match in name and shape are equal."]

    def _rows(self) -> list[str]:
        rows: list[str] = []
        layers = self.layers()
        for at, (layer, tensors) in enumerate(layers.items()):
            if len(rows) >= _MOST_LINES:
                rest = list(layers)[at:]
                return [*rows, f"  and {counted(len(rest), 'more layer')}: {', '.join(fold(rest, 3))}"]
            own = [f"  {printable(name)}: {each.text(self.sides)}" for name, each in tensors.items()]
            if len(own) > 1:
                relative = _relative(tensors.values())
                change = "NaN" if math.isnan(relative) else f"relative change {relative:.2g}"
                own = [f"  {printable(layer)}: {change}", *(f"  {row}" for row in shortened(own, 8))]
            rows += own
        return rows
