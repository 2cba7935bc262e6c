"""Grouping one side's keys into layers, and layers into families.

A layer is a weight with its bias and statistics. A family is the layers that differ only in their numbers, such as
the query of every block. The layers of a family are paired together.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from .._core.compat import COUNTER
from .._core.tree import Shape
from .._matching.comparison import Shapes
from .._matching.rules import Segments
from .words import FUSED, NUMBER, Words, contradict, moment, words, words_of

Index = tuple[int, ...]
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
class Family:
    """Layers of one template, in the order of their numbers.

    Attributes:
        places: Which of the numbers in their paths tell them apart. With none, it is a single layer.
    """

    layers: list[Layer]
    places: tuple[int, ...]

    @property
    def first(self) -> Layer:
        return self.layers[0]

    @cached_property
    def name(self) -> Segments:
        """Their path, with `#` for the numbers that differ."""
        if not self.places:
            return self.first.path
        count = itertools.count()

        def blank(number: re.Match[str]) -> str:
            return "#" if next(count) in self.places else number[0]

        return tuple(NUMBER.sub(blank, segment) for segment in self.first.path)

    @cached_property
    def indexes(self) -> list[Index]:
        return [tuple(layer.numbers[place] for place in self.places) for layer in self.layers]

    @cached_property
    def _values(self) -> list[list[int]]:
        return [sorted(set(column)) for column in zip(*self.indexes)]

    @cached_property
    def ranks(self) -> tuple[Index, ...]:
        """The indexes, as if each list were numbered from 0 without gaps."""
        if not self.places:
            return ((),)
        ranks = [{value: rank for rank, value in enumerate(values)} for values in self._values]
        return tuple(tuple(map(dict.__getitem__, ranks, index)) for index in self.indexes)

    @property
    def has_no_gaps(self) -> bool:
        return all(values[0] <= 1 and _counts_up(values) for values in self._values)

    @property
    def is_in_order(self) -> bool:
        """Whether its numbers are places in a list, or count up. Others, as in `w1` and `w3`, are mere names."""
        in_list = [segment.isdecimal() for segment in self.first.path for _ in NUMBER.findall(segment)]
        return all(in_list[place] or _counts_up(values) for place, values in zip(self.places, self._values))

    @cached_property
    def shapes(self) -> Hashable:
        """With each matrix turned as torch's `Linear` has it."""
        return tuple(layer.shape[::-1] if layer.is_input_first else layer.shape for layer in self.layers)


def _counts_up(values: list[int]) -> bool:
    return values[-1] - values[0] == len(values) - 1


def families_in(layers: Iterable[Layer], depth: int) -> Iterator[Family]:
    """Those in which `depth` numbers differ. Where more would, each value of the later ones makes a family."""
    if not depth:
        yield from (Family([layer], ()) for layer in layers)
        return
    alike: dict[Hashable, list[Layer]] = defaultdict(list)
    for layer in layers:
        alike[layer.template, len(layer.numbers), layer.kind, len(layer.shape)].append(layer)
    for group in alike.values():
        columns = zip(*(layer.numbers for layer in group))
        places = tuple(place for place, column in enumerate(columns) if len(set(column)) > 1)
        parts: dict[Index, list[Layer]] = defaultdict(list)
        if len(places) >= depth:
            for layer in sorted(group, key=lambda layer: layer.numbers):
                parts[tuple(layer.numbers[place] for place in places[depth:])].append(layer)
        yield from (Family(part, places[:depth]) for part in parts.values() if len(part) > 1)


def member_pairs(old: Family, new: Family) -> list[tuple[Layer, Layer]]:
    """Which layer is which, if these are one family. It is empty if they cannot be."""
    a, b = old.first, new.first
    if contradict(
        last=(a.last_words, b.last_words), parents=(words_of(a.path[:-1]), words_of(b.path[:-1]))
    ) or _differ_in_number(old, new):
        return []
    moments = [layer.moment for layer in (a, b) if layer.moment is not None]
    # A block's first norm and its last.
    if len(a.shape) == 1 and moments and min(moments) <= 0 and max(moments) >= 2:
        return []
    pairs = _by_number(old, new)
    turned = {x.shape != y.shape for x, y in pairs if len(x.shape) == len(set(x.shape)) == len(y.shape) == 2}
    return pairs if len(turned) <= 1 and all(_could_be(*pair) for pair in pairs) else []


def _differ_in_number(old: Family, new: Family) -> bool:
    """As `bn1` and `bn2` do. Only a whole list can be numbered anew."""
    a, b = (family.name[-1] if family.name else "" for family in (old, new))
    return a != b and NUMBER.sub("0", a) == NUMBER.sub("0", b) != "0"


def _by_number(old: Family, new: Family) -> list[tuple[Layer, Layer]]:
    one_is_flat = len(old.places) != len(new.places)
    if old.indexes == new.indexes or (
        old.is_in_order and new.is_in_order and (one_is_flat or old.ranks == new.ranks)
    ):
        return list(zip(old.layers, new.layers))
    # One side may have more blocks. But of two `norm#` and three `ln#`, nothing tells which are the same.
    shorter = min(len(old.name), len(new.name))
    if one_is_flat or ("#" in old.name[-1] + new.name[-1] and old.name[-shorter:] != new.name[-shorter:]):
        return []
    counted = old.has_no_gaps and new.has_no_gaps
    olds, news = (dict(zip(each.ranks if counted else each.indexes, each.layers)) for each in (old, new))
    nested = olds.keys() <= news.keys() or news.keys() <= olds.keys()
    return (
        [(layer, news[index]) for index, layer in olds.items() if index in news] if counted or nested else []
    )


def _could_be(old: Layer, new: Layer) -> bool:
    others = old.shapes.keys() & new.shapes.keys() - {old.role}
    fits = squeezed(old.shape) == squeezed(new.shape) or (
        len(old.shape) == 2 and old.shape == new.shape[::-1]
    )
    return fits and all(old.shapes[role] == new.shapes[role] for role in others)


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
            # Beside `w3`, `w1` is the gate.
            siblings[layer.path[:-1]][words("gate") if layer.path[-1:] == ("w1",) else own] = layer
    for parent, named in siblings.items():
        parts = [named[name] for part in FUSED[word] if (name := frozenset({part})) in named]
        alike = {frozenset((role, (x or ())[1:], not x) for role, x in part.shapes.items()) for part in parts}
        if len(parts) == len(FUSED[word]) and len(alike) == 1 and all(parts[0].shapes.values()):
            rows = sum(part.shape[0] for part in parts)
            shapes: Shapes = {role: (rows, *(shape or ())[1:]) for role, shape in parts[0].shapes.items()}
            yield Layer((*parent, word), min(part.position for part in parts), {}, shapes, parts)
