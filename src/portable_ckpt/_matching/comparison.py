"""How one part of a checkpoint fits one target, and the advice if it does not fit."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .._core.tree import Shape
from .rules import How, Named, Rename, Rules, Side

Shapes = dict[str, Shape | None]  # None for a value that is no tensor, or whose shape is not yet known
Evidence = Literal["name", "order", "shape", "outputs"]


class Mismatch(NamedTuple):
    """Why a key that is on both sides cannot be loaded."""

    file: Shape | None
    model: Shape | None
    cause: str = "shape"


@dataclass(frozen=True)
class OutputCheck:
    """The result of running a checkpoint's example through a module.

    Attributes:
        text: What was proven, where the outputs differ, or why nothing was checked.
        layer: The first layer whose output differs. The empty name stands for the module's own output.
        is_gross: Whether that difference is as large as other weights would make it.
        has_run: The layers that ran, if no difference counts.
        covers_output: Whether the module's own output is among those that agree.
    """

    text: str
    layer: str | None = None
    is_gross: bool = False
    has_run: Set[str] = frozenset()
    covers_output: bool = False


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
    changes: list[str] = field(default_factory=list)  # notes on what the rules did, or failed to do
    required: bool = False  # the missing keys cannot be done without, whatever `strict` says
    is_uncertain: bool = False  # loading code that has not run may bridge all the differences
    # Mismatched keys that `strict=False` lets pass, such as those that only a library's rule brought together.
    unasked: set[str] = field(default_factory=set)
    ignored: Shapes = field(default_factory=dict)  # the model's keys that `ignore` leaves as they are
    total: int = 0  # how many keys the whole model has
    changed: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # settings: the file's, the model's
    check: OutputCheck | None = None  # if the checkpoint has an example
    # The rest is for working out a fix.
    names: Mapping[str, str] = field(default_factory=dict)  # the name that each key was given
    made_from: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the keys behind each other name
    # The keys that no fix may ignore, and what to do instead.
    firm: dict[str, str] = field(default_factory=dict)
    empty: list[str] = field(default_factory=list)  # the keys that would stay on meta if they were ignored
    contradicting: list[str] = field(default_factory=list)  # keys that differ from others in their memory
    other_heads: set[str] = field(default_factory=set)  # unexpected keys that are known to be no counterpart

    def origins(self) -> dict[str, str]:
        """The file's key for each name."""
        return {name: key for key, name in self.names.items()}

    def refuse(self, name: str, cause: str, advice: str = "") -> None:
        """Record why a key cannot be loaded. With `advice` on what to do, no fix may simply ignore that key."""
        self.mismatched.setdefault(name, Mismatch(self.file.get(name), self.model.get(name), cause))
        if advice:
            self.firm[name] = advice

    @property
    def fits(self) -> bool:
        """Whether all keys, shapes and values can be loaded."""
        return not (self.missing or self.unexpected or self.mismatched)

    @property
    def computes_otherwise(self) -> bool:
        return self.check is not None and self.check.layer is not None

    @property
    def ok(self) -> bool:
        return self.fits and not self.computes_otherwise

    @property
    def tolerable(self) -> bool:
        """Whether `strict=False` lets it pass."""
        refused = self.mismatched.keys() - self.unasked
        return (
            not refused and not self.required and (self.matched > 0 or not (self.missing or self.mismatched))
        )


@dataclass
class Hints:
    """What is known of a file and a model beyond names and shapes. It is gathered only if they do not fit."""

    keys: Collection[str]  # all of the file's
    ordered: bool  # whether its format keeps the order of keys
    file_ties: Mapping[str, Hashable]  # equal for keys that are one tensor
    model_ties: Mapping[str, Hashable]
    embeddings: Collection[str] = ()
    optional: Shapes = field(default_factory=dict)  # the model's keys that a file may have or not
    has_own_code: bool = False  # a load hook, or a library, may bridge some differences
    of_two_files: bool = False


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
    # Why the model may compute something else with these arguments. Without one, they are a fix.
    guess: str = ""
    steps: str = ""  # what to do about a difference that no renaming can mend
    untie: list[str] = field(default_factory=list)  # parameters that need only a tensor of their own
    proof: str = ""  # what the checkpoint's example has shown, if it reached the model's output
    partial_proof: str = ""  # the same, if it did not
    changed: dict[str, tuple[Any, Any]] | None = None  # settings that differ under these rules, if compared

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
