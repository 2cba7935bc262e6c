"""The advice on a refused load: the arguments with which it would succeed, and the reasons for them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .comparison import Comparison
from .renaming import Side
from .rules import How, Named, Rename, Rules

Evidence = Literal["name", "order", "shape"]


@dataclass
class Move:
    """One inferred rule, the keys that it moves, and what speaks for it."""

    old: Side
    new: Side
    keys: list[str] = field(default_factory=list)
    evidence: set[Evidence] = field(default_factory=set)


class Doubt(NamedTuple):
    """What the caller has to settle, and the keys that it concerns most."""

    advice: str
    keys: Collection[str] = ()


@dataclass
class Advice:
    """The arguments with which a refused load would succeed, if that is `possible`."""

    after: Comparison  # how the file fits with `rename` and `adapt`
    rename: Rename = None
    ignore: list[str] = field(default_factory=list)
    adapt: dict[str, How] = field(default_factory=dict)
    lenient: bool = False  # needs strict=False
    possible: bool = True
    doubt: Doubt | None = None  # why it is not
    final: Comparison | None = None  # how it fits with `ignore` too
    moves: list[Move] = field(default_factory=list)  # the rules of `rename` that were inferred
    adapted: dict[str, Named] = field(default_factory=dict)  # the keys for which `adapt` was
    grown: dict[int, int] = field(default_factory=dict)  # the old and new sizes of vocabularies
    drops_rules: bool = False  # some of the caller's own `rename`
    rivals: list[str] = field(default_factory=list)

    @classmethod
    def as_given(cls, comparison: Comparison, rules: Rules) -> Advice:
        return cls(comparison, rules.rename, list(rules.ignore), dict(rules.adapt))

    @property
    def rules(self) -> Rules:
        return Rules(self.rename, self.ignore, self.adapt)

    @property
    def options(self) -> dict[str, Any]:
        options = {"rename": self.rename, "adapt": self.adapt, "ignore": self.ignore}
        return {name: value for name, value in options.items() if value}
