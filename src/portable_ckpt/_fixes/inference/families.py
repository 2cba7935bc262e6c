"""Layers that differ only in their numbers, such as the query of every block. They are paired as one."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from ..._matching.renaming import Segments
from .layers import Layer, squeezed
from .words import NUMBER, contradict, words_of

Index = tuple[int, ...]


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
