"""Telling apart siblings of one shape whose names have nothing in common, by the order that they come in."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from operator import attrgetter

from ..._matching.renaming import Segments
from .families import Family, families_in, member_pairs
from .layers import Layer
from .pairs import Pairs, Tree
from .words import FIRST, LAST, has_a_set_role

Siblings = list[Family]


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
    return [new for _, new in places] == sorted(new for _, new in places) and pairs.add(found, "order")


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
