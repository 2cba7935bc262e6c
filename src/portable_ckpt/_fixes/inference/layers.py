"""A side's keys, grouped into layers: a weight with its bias and statistics."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ..._core.tree import Shape
from ..._matching.comparison import Shapes
from ..._matching.renaming import Segments
from .words import FUSED, NUMBER, Words, moment, words, words_of

COUNTER = "num_batches_tracked"
_ROLES = {name: name for name in ("weight", "bias", "running_mean", "running_var", COUNTER)}
_ROLES |= {"moving_mean": "running_mean", "moving_variance": "running_var"}
# These mean a weight and a bias only together. Alone, `gamma` is as often a layer of its own.
_WEIGHTS, _BIASES = ("gamma", "scale", "w", "g"), ("bias", "beta", "offset", "shift", "b")
_WEIGHT_NORM = {
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}
# A weight is computed from these, so they can stand only for their like.
_INGREDIENT = re.compile(r"weight_(g|v|u|orig|mask|scale.*)|original\d*|qweight|kernel")


@dataclass(eq=False)
class Layer:
    """The tensors of one module that go together, or any other tensor alone. Each has a role, such as "bias"."""

    path: Segments
    position: int
    keys: dict[str, str] = field(default_factory=dict)  # by role
    shapes: dict[str, Shape | None] = field(default_factory=dict)
    parts: Sequence[Layer] = ()  # if it is not there, but is what these would be if they were fused

    @cached_property
    def role(self) -> str:
        """That of its main tensor."""
        return "weight" if "weight" in self.shapes else min(self.shapes, key=lambda role: role == COUNTER)

    @cached_property
    def shape(self) -> Shape:
        return self.shapes[self.role] or ()

    @cached_property
    def leaf(self) -> str:
        return self.keys.get(self.role, "").rpartition(".")[2]

    @cached_property
    def kind(self) -> Hashable:
        """Equal for layers that may stand for each other."""
        ingredient = self.path[-1] if self.path and _INGREDIENT.fullmatch(self.path[-1]) else None
        return self.role, "running_mean" in self.shapes, ingredient, self.shapes[self.role] is None

    @cached_property
    def outline(self) -> Shape:
        """Its shape, whichever way a matrix is turned, and without the sizes that are 1."""
        sizes = squeezed(self.shape)
        return tuple(sorted(sizes)) if len(sizes) == 2 else sizes

    @property
    def is_input_first(self) -> bool:
        """Whether it is plainly a matrix that is stored the other way round than torch's `Linear` stores it."""
        by_bias = self.shapes.get("bias") == self.shape[1:] != self.shape[:1]
        return len(self.shape) == 2 and (self.leaf == "kernel" or by_bias)

    @cached_property
    def own_words(self) -> Words:
        if self.leaf == "in_proj_weight":  # torch's own attention
            return frozenset({"qkv"})
        if self.path and self.path[-1].isdecimal():  # a place in a `Sequential` is named after what it holds
            has_statistics = "running_mean" in self.shapes
            kind = "norm" if has_statistics or len(self.shape) == 1 else "conv" if len(self.shape) > 2 else ""
            return words(kind if self.leaf != self.path[-1] else "")
        return words_of(self.path[-1:])

    @cached_property
    def words(self) -> Words:
        return self.words_below(0)

    @property
    def last_words(self) -> Words:
        """Those of the last segment that has any: `output.dense` is an output."""
        found = self.own_words or next(filter(None, map(words, reversed(self.path))), frozenset())
        return found - {"emb"} if "bias" in self.shapes else found  # `class_embed` is no table

    @cached_property
    def moment(self) -> float | None:
        return moment(self.words_below(len(self.blocks[0]) if self.blocks else 0))

    def words_below(self, depth: int) -> Words:
        return words_of(self.path[depth:-1]) | self.own_words

    @cached_property
    def template(self) -> Segments:
        return tuple(NUMBER.sub("#", segment) for segment in self.path)

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        return tuple(map(int, NUMBER.findall(".".join(self.path))))

    @cached_property
    def ancestors(self) -> list[Segments]:
        """From the root down."""
        return [self.path[:depth] for depth in range(len(self.path))] or [()]

    @cached_property
    def blocks(self) -> list[Segments]:
        """The ancestors that are items of a list."""
        return [path for path in self.ancestors if path and path[-1].isdecimal()]


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def layers_in(shapes: Shapes) -> list[Layer]:
    """In the order of their keys."""
    found: dict[tuple[Segments, bool], Layer] = {}
    for key, shape in shapes.items():
        spelled = next(
            (key.removesuffix(x) + name for x, name in _WEIGHT_NORM.items() if key.endswith(x)), key
        )
        *parents, leaf = spelled.split(".")
        own, role = _place(spelled.removesuffix(leaf), leaf, shapes)
        path = (*parents, own) if own is not None else tuple(parents)
        layer = found.setdefault((path, own == leaf), Layer(path, len(found)))
        layer.keys[role], layer.shapes[role] = key, shape
    paths = {layer.path for layer in found.values()}
    for layer in (layer for layer in found.values() if layer.path):
        *parents, name = layer.path
        if (*parents, name + "_1") in paths and (*parents, name + "_0") not in paths:  # as Keras numbers them
            layer.path = (*parents, name + "_0")
    return list(found.values())


def _place(prefix: str, leaf: str, shapes: Shapes) -> tuple[str | None, str]:
    """A tensor's role, and the name of its layer within its module, unless that layer is the module."""
    if leaf in _ROLES:
        return None, _ROLES[leaf]
    if prefix + "weight" not in shapes:
        if leaf == "kernel" and len(shapes[prefix + leaf] or ()) == 2:
            return None, "weight"
        if leaf in (*_WEIGHTS, *_BIASES):
            weights, biases = ([x for x in names if prefix + x in shapes] for names in (_WEIGHTS, _BIASES))
            if len(weights) == len(biases) == 1:
                return None, "weight" if leaf in weights else "bias"
    name, _, role = leaf.rpartition("_")
    return (
        (name, role)
        if role in ("weight", "bias") and f"{prefix}{name}_weight" in shapes
        else (leaf, "weight")
    )


def fusions(layers: Iterable[Layer], word: str) -> Iterator[Layer]:
    """What each set of siblings, such as a query, a key and a value, would be as one matrix."""
    siblings: dict[Segments, dict[Words, Layer]] = defaultdict(dict)
    for layer in layers:
        if len(layer.shape) == 2 and not layer.is_input_first:
            own = layer.own_words - {"attn", "mlp"}
            siblings[layer.path[:-1]][words("gate") if layer.path[-1:] == ("w1",) else own] = (
                layer  # beside `w3`
            )
    for parent, named in siblings.items():
        parts = [named[name] for part in FUSED[word] if (name := frozenset({part})) in named]
        alike = {frozenset((role, (x or ())[1:], not x) for role, x in part.shapes.items()) for part in parts}
        if len(parts) == len(FUSED[word]) and len(alike) == 1 and all(parts[0].shapes.values()):
            rows = sum(part.shape[0] for part in parts)
            shapes: Shapes = {role: (rows, *(shape or ())[1:]) for role, shape in parts[0].shapes.items()}
            yield Layer((*parent, word), min(part.position for part in parts), {}, shapes, parts)
