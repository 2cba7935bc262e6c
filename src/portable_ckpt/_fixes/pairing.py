"""Pairing the layers of a file with those of a model, from the surest kind of likeness to the least sure.

No score is added up. Two families are paired only if each has *everything* in common with the other that it has in
common with any rival. Where the signs point two ways, nothing is paired.
Siblings of one shape whose names have nothing in common are told apart by their order.
"""

from __future__ import annotations

import itertools
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Literal, NamedTuple

from .._matching.rules import Segments
from .layers import Family, Layer, families_in, fusions, member_pairs
from .words import FIRST, FUSED, LAST, has_a_set_role

Traits = dict[Family, set[Hashable]]
Members = Callable[[Family, Family], list[tuple[Layer, Layer]]]

_MOST_ROUNDS = 8  # each one reads all that is left
_DEEPEST = 4  # lists within lists
Siblings = list[Family]
Found = Literal["path", "likeness", "order", "position", "resized"]


def align(
    file: list[Layer], model: list[Layer], *, ordered: bool, copies: Callable[[Tree], set[Layer]]
) -> Pairs:
    """`ordered` says that position is evidence. `copies` gives the layers that are tied to others."""
    pairs = Pairs(file, model)
    pairs.add(_same_paths(file, model), "path")
    deepest = min(
        _DEEPEST, *(max((len(x.numbers) for x in tree.left), default=0) for tree in (pairs.file, pairs.model))
    )
    depths = range(deepest, -1, -1)
    for _ in range(_MOST_ROUNDS):
        if not pairs.file.left or not pairs.model.left:
            break
        count = len(pairs.all)
        for depth in depths[:-1]:
            _pair_alike(pairs, pairs.file.left, pairs.model.left, depth, need_a_word=True)
        _pair_fused(pairs, depths)
        for depth in depths[:-1]:
            _pair_alike(pairs, pairs.file.left, pairs.model.left, depth)
        if len(pairs.all) == count and deepest:
            _pair_flattened(pairs)
        if len(pairs.all) == count:
            _pair_alike(pairs, pairs.file.left, pairs.model.left, 0)
        if len(pairs.all) == count and not pair_in_order(pairs, depths, by_position=ordered):
            break
    if shifted := _maybe_shifted(pairs):
        pairs = Pairs(file, model, (pair for pair in pairs.all if pair not in shifted))
        pair_in_order(pairs, (), by_position=ordered)
    olds, news = (tree.left.keys() - copies(tree) for tree in (pairs.file, pairs.model))
    if len(olds) + len(news) < len(pairs.file.left) + len(pairs.model.left):
        _pair_alike(pairs, [x for x in file if x in olds], [x for x in model if x in news], 0)
    _pair_resized(pairs)
    return pairs


def _same_paths(file: list[Layer], model: list[Layer]) -> list[tuple[Layer, Layer]]:
    """Not in a list that has been numbered anew, where `3` on one side may be `2` on the other."""
    olds, news = ({(x.path, x.leaf in x.path[-1:]): x for x in side} for side in (file, model))
    both = {path: (old, news[path]) for path, old in olds.items() if path in news}
    unlike = {old.template for old, new in both.values() if old.outline != new.outline}
    only_old, only_new = (
        {x.template for path, x in side.items() if path not in both} for side in (olds, news)
    )
    renumbered = (only_old & only_new) | (unlike & (only_old | only_new))
    return [(old, new) for old, new in both.values() if old.template not in renumbered]


def _maybe_shifted(pairs: Pairs) -> set[Pair]:
    """The pairs that rest on equal numbers, in a list of like layers that the other side divides or reorders.

    If `blocks.{0-3}` become `first` and `blocks.{0-2}`, the numbers pair the wrong ones, and leave `3` for `first`.
    """
    lists: dict[Hashable, list[tuple[Layer, Layer, Pair]]] = defaultdict(list)
    if any(pair.old.path != pair.new.path for pair in pairs.all):
        for pair in pairs.all:
            for side, (one, other) in enumerate([(pair.old, pair.new), (pair.new, pair.old)]):
                for at in range(len(one.numbers)):
                    rest = one.numbers[:at], one.numbers[at + 1 :]
                    lists[side, one.template, one.kind, one.shape, rest].append((one, other, pair))
    found: set[Pair] = set()
    for members in lists.values():
        homes: dict[Hashable, list[tuple[int, ...]]] = defaultdict(list)
        for _, other, _ in sorted(members, key=lambda member: member[0].numbers):
            homes[other.template].append(other.numbers)
        by_number = any(
            not pair.is_by_order and (len(homes[other.template]) > 1 or one.template == other.template)
            for one, other, pair in members
        )
        if by_number and (len(homes) > 1 or any(numbers != sorted(numbers) for numbers in homes.values())):
            found.update(pair for _, _, pair in members)
    return found


def _pair_alike(
    pairs: Pairs, olds: Iterable[Layer], news: Iterable[Layer], depth: int, *, need_a_word: bool = False
) -> None:
    families = (list(families_in(side, depth)) for side in (olds, news))
    for rivals in _grouped(*families, key=lambda family: (family.first.kind, family.first.outline)):
        _choose(pairs, *rivals, need_a_word=need_a_word)


def _pair_fused(pairs: Pairs, depths: Sequence[int]) -> None:
    for word in FUSED:
        for whole, split in ((pairs.file, pairs.model), (pairs.model, pairs.file)):
            fused = [layer for layer in whole.left if layer.own_words == {word} and len(layer.shape) == 2]
            made = list(fusions(split.left, word)) if fused else []
            if made:
                for depth in depths:
                    sides = list(filter(whole.is_free, fused)), list(filter(split.is_free, made))
                    _pair_alike(pairs, *(sides if whole is pairs.file else sides[::-1]), depth)


def _pair_flattened(pairs: Pairs) -> None:
    """One side has stages of blocks, and the other one long list."""
    families = (
        [family for depth in range(1, _DEEPEST + 1) for family in families_in(tree.left, depth)]
        for tree in (pairs.file, pairs.model)
    )
    groups = _grouped(*families, key=lambda family: (family.first.kind, family.shapes))
    for rivals in sorted(groups, key=lambda rivals: -len(rivals[0][0].layers)):
        _choose(pairs, *rivals)


def _pair_resized(pairs: Pairs) -> None:
    """Layers of other shapes: those that end in the same name, then matrices with the same inputs."""
    keys: list[Callable[[Family], Hashable]] = [
        lambda family: (family.first.kind, family.name[-1:]),
        lambda family: (
            (family.first.kind, family.first.shape[1:]) if len(family.first.shape) == 2 else family
        ),
    ]
    for key in keys:
        singles = (list(families_in(tree.left, 0)) for tree in (pairs.file, pairs.model))
        for rivals in _grouped(*singles, key=key):
            _choose(pairs, *rivals, members=_if_resized, found="resized")


def _if_resized(old: Family, new: Family) -> list[tuple[Layer, Layer]]:
    return [] if old.first.outline == new.first.outline else [(old.first, new.first)]


def _grouped(
    olds: list[Family], news: list[Family], *, key: Callable[[Family], Hashable]
) -> Iterator[tuple[list[Family], list[Family]]]:
    groups: dict[Hashable, tuple[list[Family], list[Family]]] = defaultdict(lambda: ([], []))
    for side, families in enumerate((olds, news)):
        for family in families:
            groups[key(family)][side].append(family)
    return (group for group in groups.values() if all(group))


def _choose(
    pairs: Pairs,
    file: list[Family],
    model: list[Family],
    *,
    need_a_word: bool = False,
    members: Members = member_pairs,
    found: Found = "likeness",
) -> None:
    """Pair those that are each other's best. That leaves fewer rivals for the rest, so go on."""
    has_rivals = len(file) + len(model) > 2
    olds = {family: _traits(family, pairs.file) if has_rivals else set() for family in file}
    news = {family: _traits(family, pairs.model) if has_rivals else set() for family in model}
    for _ in range(_MOST_ROUNDS):
        count = len(olds)
        for old, new in _agreed(olds, news):
            worded = old.first.words & new.first.words or old.name[-1:] == new.name[-1:] != ("#",)
            if (worded or not need_a_word) and pairs.add(members(old, new), found):
                del olds[old], news[new]
        if len(olds) == count or not olds or not news:
            return


def _agreed(olds: Traits, news: Traits) -> list[tuple[Family, Family]]:
    """Those that choose each other. With none, one side's choice will do, if the choices pair off every family."""
    forth, back = _best(olds, news), _best(news, olds)
    if mutual := [(old, new) for old, new in forth.items() if back.get(new) is old]:
        return mutual
    choices = [*forth.items(), *((old, new) for new, old in back.items())]
    return (
        choices
        if len(olds) == len(news) == len(choices) == len({x for pair in choices for x in pair}) // 2
        else []
    )


def _traits(family: Family, tree: Tree) -> set[Hashable]:
    """All that a family can have in common with one on the other side."""
    first, name = family.first, family.name
    # A number alone is no name.
    endings = (
        name[at:] for at in range(len(name)) if name[at] != "#" and not ".".join(name[at:]).isdecimal()
    )
    return {
        *first.words,
        *endings,
        *filter(None, (tree.marks[path] for path in first.ancestors)),
        (None, "path", name),
        (None, "shapes", family.shapes),
        (None, "ranks", family.ranks),
        (None, "bias", "bias" in first.shapes),
    }


def _best(choosers: Traits, rivals: Traits) -> dict[Family, Family]:
    """For each chooser, the only rival that has all of those of its traits that any rival has."""
    having: dict[Hashable, set[Family]] = defaultdict(set)
    for rival, traits in rivals.items():
        for trait in traits:
            having[trait].add(rival)
    answers: dict[frozenset[Hashable], set[Family]] = {}
    best = {}
    for chooser, traits in choosers.items():
        if (shared := frozenset(trait for trait in traits if trait in having)) not in answers:
            sets = sorted((having[trait] for trait in shared), key=len)
            answers[shared] = set.intersection(*sets) if sets else set(rivals)
        if len(answers[shared]) == 1:
            (best[chooser],) = answers[shared]
    return best


def is_sorted(keys: Collection[str]) -> bool:
    """Whether keys have lost the order of their model, in which a weight comes before its bias."""
    places = {key: place for place, key in enumerate(keys)}
    biases = (
        (key.removesuffix("bias") + "weight", place) for key, place in places.items() if key.endswith("bias")
    )
    if any(places.get(weight, -1) > place for weight, place in biases):
        return True
    padded = [re.sub(r"\d+", lambda number: number[0].zfill(9), key) for key in keys]
    return any(order == sorted(order) for order in (list(keys), padded))


def pair_in_order(pairs: Pairs, depths: Sequence[int], *, by_position: bool) -> bool:
    """Returns whether any pair was added."""
    for depth, homes in itertools.product(depths, (attrgetter("blocks"), attrgetter("ancestors"))):
        if sum(
            pairs.add(_zipped(olds, news), "order")
            for file, model in list(_ties(pairs, depth, homes))
            if (olds := _in_named_order(file)) and (news := _in_named_order(model))
        ):
            return True
    if not by_position:
        return False
    found = [
        pair
        for file, model in _ties(pairs, 0, attrgetter("blocks"))
        if not _differ_in_role(file) and not _differ_in_role(model)
        for pair in _zipped(file, model)
    ]
    # Position counts only between models that keep to one order throughout.
    places = sorted((pair[0].position, pair[1].position) for each in (pairs.all, found) for pair in each)
    return [new for _, new in places] == sorted(new for _, new in places) and pairs.add(found, "position")


def _differ_in_role(siblings: Siblings) -> bool:
    names = {family.first.own_words for family in siblings}
    return len(names) > 1 and any(map(has_a_set_role, names))


def _ties(
    pairs: Pairs, depth: int, homes: Callable[[Layer], list[Segments]]
) -> Iterator[tuple[Siblings, Siblings]]:
    """As many families on each side, with the same shapes, in twin `homes`, and with the same words in common."""
    groups: dict[Hashable, tuple[Siblings, Siblings]] = defaultdict(lambda: ([], []))
    for side, (tree, other) in enumerate([(pairs.file, pairs.model), (pairs.model, pairs.file)]):
        marks = {other.marks[path] for layer in other.left for path in homes(layer)}
        for family in families_in(tree.left, depth):
            key = family.first.kind, family.shapes, family.ranks, _home(homes(family.first), tree, marks)
            groups[key][side].append(family)
    for group in groups.values():
        old_words, new_words = ([family.first.words for family in side] or [frozenset()] for side in group)
        # A word that a whole side has tells none of them apart.
        olds, news = (
            frozenset.union(*side) - frozenset.intersection(*side) for side in (old_words, new_words)
        )
        common = olds & news
        parts: dict[Hashable, tuple[Siblings, Siblings]] = defaultdict(lambda: ([], []))
        for side, families in enumerate(group):
            for family in families:
                parts[family.first.words & common][side].append(family)
        yield from (part for part in parts.values() if len(part[0]) == len(part[1]) > 1)


def _home(paths: list[Segments], tree: Tree, other_marks: Collection[int]) -> int:
    """The mark of the innermost of these modules that has a twin."""
    return next((mark for path in reversed(paths) if (mark := tree.marks[path]) in other_marks), 0)


def _in_named_order(siblings: Siblings) -> Siblings | None:
    """By their numbers, as `norm1` and `norm2`, or by their words, as `attention_norm` and `final_norm`."""
    firsts = [family.first for family in siblings]
    if len({layer.template for layer in firsts}) == 1:
        whole = next(families_in(firsts, 1), None)
        counts = whole is not None and len(whole.layers) == len(firsts) and whole.is_in_order
        return sorted(siblings, key=lambda family: family.first.numbers) if counts else None
    if len(firsts[0].shape) > 1 and (len(firsts) > 2 or not firsts[0].blocks):
        return None
    moments = [layer.moment for layer in firsts]
    # Any other comes after the first, or before the last.
    if len(moments) == 2 and {FIRST, LAST} & set(moments):
        moments = [1.0 if each is None else each for each in moments]
    if None in moments or len(set(moments)) < len(moments):
        return None
    return [siblings[at] for at in sorted(range(len(moments)), key=lambda at: moments[at] or 0)]


def _zipped(olds: Siblings, news: Siblings) -> list[tuple[Layer, Layer]]:
    found = [member_pairs(old, new) for old, new in zip(olds, news)]
    return [pair for members in found for pair in members] if all(found) else []


class Pair(NamedTuple):
    """A layer of the file, the layer of the model that it seems to be, and how that was found."""

    old: Layer
    new: Layer
    found: Found

    @property
    def is_by_order(self) -> bool:
        """Whether it rests on the order of siblings: that of their numbers and words, or their mere position."""
        return self.found in ("order", "position")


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
