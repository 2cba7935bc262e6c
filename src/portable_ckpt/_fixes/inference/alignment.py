"""Pairing the layers of a file with those of a model, from the surest kind of likeness to the least sure.

No score is added up. Two families are paired only if each has *everything* in common with the other that it has in
common with any rival. Where the signs point two ways, nothing is paired.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from .families import Family, families_in, member_pairs
from .layers import Layer, fusions
from .ordering import pair_in_order
from .pairs import Found, Pair, Pairs, Tree
from .words import FUSED

Traits = dict[Family, set[Hashable]]
Members = Callable[[Family, Family], list[tuple[Layer, Layer]]]

_MOST_ROUNDS = 8  # each one reads all that is left
_DEEPEST = 4  # lists within lists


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
            pair.found != "order" and (len(homes[other.template]) > 1 or one.template == other.template)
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
