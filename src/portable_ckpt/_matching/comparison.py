"""The facts about how one part of a checkpoint fits one target."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from .._tree import Shape

Shapes = dict[str, Shape | None]  # None for a value that is no tensor, or whose shape is not yet known


class Mismatch(NamedTuple):
    """Why a key that is on both sides cannot be loaded."""

    file: Shape | None
    model: Shape | None
    cause: str = "shape"


@dataclass
class Comparison:
    """The keys of one object of a target and of its entry in a checkpoint, sorted by how they fit."""

    kind: str  # the target's class
    file: Shapes = field(default_factory=dict)  # under the names that the keys were given
    model: Shapes = field(default_factory=dict)  # neither holds what is ignored
    matched: int = 0
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: dict[str, Mismatch] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    required: bool = False  # the missing keys cannot be done without, whatever `strict` says

    @property
    def ok(self) -> bool:
        return not (self.missing or self.unexpected or self.mismatched)

    @property
    def tolerable(self) -> bool:
        """Whether `strict=False` lets it pass."""
        return not self.mismatched and not self.required and (self.matched > 0 or not self.missing)
