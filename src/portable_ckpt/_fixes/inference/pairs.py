"""The pairs of layers that are found so far, and what they tell about the modules around them."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from ..._matching.renaming import Segments
from .layers import Layer

Found = Literal["path", "likeness", "order", "resized"]


class Pair(NamedTuple):
    """A layer of the file, the layer of the model that it seems to be, and how that was found."""

    old: Layer
    new: Layer
    found: Found


class Tree:
    """The layers of one side.

    Two modules are *twins* if they hold the two ends of exactly the same pairs. To see that at once, each pair has
    a random number, and each module a mark: the sum of the numbers below it.

    Attributes:
        left: The layers that have no pair, in order.
        counts: How many pairs each module holds.
    """

    def __init__(self, layers: list[Layer]) -> None:
        self.layers, self.left = layers, dict.fromkeys(layers)
        self.marks: Counter[Segments] = Counter()
        self.counts: Counter[Segments] = Counter()

    def take(self, layer: Layer, number: int) -> None:
        for part in layer.parts or [layer]:
            del self.left[part]
        for path in layer.ancestors:
            self.marks[path] += number
            self.counts[path] += 1

    def is_free(self, layer: Layer) -> bool:
        return all(part in self.left for part in layer.parts or [layer])


class Pairs:
    """The two trees, and the pairs between them."""

    def __init__(self, file: list[Layer], model: list[Layer], pairs: Iterable[Pair] = ()) -> None:
        self.file, self.model = Tree(file), Tree(model)
        self.all: list[Pair] = []
        self._numbers = random.Random(0)
        for old, new, found in pairs:
            self.add([(old, new)], found)

    def add(self, pairs: list[tuple[Layer, Layer]], found: Found) -> bool:
        """Add all of them, or none if one is taken. Returns whether any was added."""
        if not all(self.file.is_free(old) and self.model.is_free(new) for old, new in pairs):
            return False
        for old, new in pairs:
            number = self._numbers.getrandbits(64)
            self.file.take(old, number)
            self.model.take(new, number)
            self.all.append(Pair(old, new, found))
        return bool(pairs)

    def twins_around(self, pair: Pair) -> Iterator[tuple[Segments, Segments]]:
        """From the innermost to the roots."""
        news = {self.model.marks[path]: path for path in pair.new.ancestors}
        for path in reversed(pair.old.ancestors):
            if (mark := self.file.marks[path]) in news:
                yield path, news.pop(mark)
