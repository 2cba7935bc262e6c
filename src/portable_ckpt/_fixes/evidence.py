"""Judging the pairs of layers: which are sure enough to propose, on what evidence, and which need `adapt`."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator

from .._core.compat import COUNTER
from .._matching.comparison import Evidence
from .._matching.rules import Named, Segments
from .layers import Layer, squeezed
from .pairing import Pair, Pairs, Tree
from .words import ANY_HEAD, KINDS

_NEAREST = 4  # modules around a layer
_SUBSTANTIAL = 4  # pairs in a module, from which its likeness to another is no accident


def is_embedding(layer: Layer, embeddings: Collection[str]) -> bool:
    """A table with one row for each token or position. `embeddings` are the keys that are known to be one."""
    worded = layer.own_words & {"emb", "tok", "pos", "shar", "voca"} and "bias" not in layer.shapes
    is_table = len(layer.shape) == 2 and layer.own_words.isdisjoint({"cls", "labe", "head"})  # not of classes
    return is_table and (layer.keys.get("weight") in embeddings or bool(worded))


def _keeps_its_rows(pair: Pair) -> bool:
    """Not if positions count from the middle, or lie on a square grid, after up to two other tokens."""
    words, rows = pair.new.own_words, (pair.old.shape[0], pair.new.shape[0])
    is_grid = any(
        all(n > extra and math.isqrt(n - extra) ** 2 == n - extra for n in rows) for extra in range(3)
    )
    return words.isdisjoint({"rel", "rela", "dist"}) and not ("pos" in words and is_grid)


def _tables(pairs: Iterable[Pair], embeddings: Collection[str]) -> list[Pair]:
    return [x for x in pairs if is_embedding(x.new, embeddings) and x.old.shape[1:] == x.new.shape[1:]]


def vocabularies(pairs: Iterable[Pair], embeddings: Collection[str]) -> dict[int, int]:
    """The new number of words for each old one that differs."""
    tables = (x for x in _tables(pairs, embeddings) if x.new.own_words.isdisjoint({"pos", "type", "segm"}))
    return {old.shape[0]: new.shape[0] for old, new, _ in tables if old.shape != new.shape}


def adaptations(pairs: Collection[Pair], embeddings: Collection[str]) -> dict[str, Named]:
    """By the model's key."""
    tables, grown = set(_tables(pairs, embeddings)), vocabularies(pairs, embeddings)
    found: dict[str, Named] = {}
    for pair in _transposed(pair for pair in pairs if pair not in tables):
        found |= dict.fromkeys((part.keys["weight"] for part in pair.new.parts or [pair.new]), "transpose")
    for pair in pairs:
        old, new, _ = pair
        for role, key in new.keys.items():
            saved, wanted = old.shapes.get(role), new.shapes[role]
            if saved is None or not wanted or saved == wanted or key in found:
                continue
            has_more_or_fewer_rows = saved and saved[1:] == wanted[1:]
            is_over_words = saved and grown.get(saved[0]) == wanted[0] and "classif" not in key
            if squeezed(saved) == squeezed(wanted):
                found[key] = "reshape"
            elif has_more_or_fewer_rows and (_keeps_its_rows(pair) if pair in tables else is_over_words):
                found[key] = "overlap"
    return found


def _transposed(pairs: Iterable[Pair]) -> Iterable[Pair]:
    """A square matrix shows nothing, so it follows the others of its block or spelling, if all are transposed."""
    blocks: dict[Segments, list[Pair]] = defaultdict(list)
    for pair in pairs:
        old, new, _ = pair
        if (
            len(old.shape) == 2
            and old.role == new.role == "weight"
            and old.shape in (new.shape, new.shape[::-1])
        ):
            blocks[next(iter(new.blocks), ()) if old.leaf == new.leaf else (old.leaf, new.leaf)].append(pair)
    for block in blocks.values():
        turned = {pair: pair.old.shape != pair.new.shape for pair in block if len(set(pair.old.shape)) == 2}
        all_turned = set(turned.values()) == {True}
        for pair in block:
            kernels = [layer.leaf == "kernel" for layer in (pair.old, pair.new)]
            if turned.get(pair, kernels[0] != kernels[1] or (all_turned and not any(kernels))):
                yield pair


def judge(found: Pairs, spare: Collection[Layer]) -> dict[Pair, Evidence]:
    """`spare` layers need no counterpart."""
    pairs = _without_crossings(found)
    olds, news = ([layer for layer in tree.left if layer not in spare] for tree in (pairs.file, pairs.model))
    named = {pair for pair in pairs.all if not pair.is_by_order and _names_agree(pairs, pair, not news)}
    # One head with other classes explains why something is left. More of them explain nothing.
    resized = [pair for pair in pairs.all if pair.found == "resized" and pair not in named]
    if len(resized) > 1:
        olds, news = [*olds, *(pair.old for pair in resized)], [*news, *(pair.new for pair in resized)]
    open_old, open_new = ({path for layer in side for path in layer.ancestors} for side in (olds, news))
    # A `dense` is known only by the module around it, and two modules with other things in them are not the same.
    unlike = (
        open_old.union(*(x.old.ancestors for x in resized)),
        open_new.union(*(x.new.ancestors for x in resized)),
    )
    named -= {x for x in named if not x.old.own_words and not x.old.blocks and _in_open_strangers(x, *unlike)}
    vouched = {path for pair in named for path in pair.old.ancestors}

    def explains_all(pair: Pair) -> bool:
        """All that is left, or all of a module that is known by the names in it."""
        if not olds and not news:
            return True
        old, new = _twins(pairs, pair)
        closed = [old not in open_old, new not in open_new]
        is_block = old in pair.old.blocks and new in pair.new.blocks
        return old in vouched and (any(closed) if is_block else bool(old or new) and all(closed))

    verdicts: dict[Pair, Evidence] = {}
    for pair in pairs.all:
        if pair in named:
            verdicts[pair] = "name"
        elif pair.found != "resized" and _is_plain_copy(pair) and explains_all(pair):
            verdicts[pair] = "order" if pair.is_by_order else "shape"
    renamed = [pair for pair in verdicts if pair.old.path[-1:] != pair.new.path[-1:]]
    if len(renamed) == 1 and verdicts[renamed[0]] == "shape" and _is_head_for_another_task(renamed[0]):
        del verdicts[renamed[0]]
    return verdicts


def _is_head_for_another_task(pair: Pair) -> bool:
    """As `qa_outputs` is to a `classifier`. Where no other layer has a new name, that is likelier than a rename."""
    words = pair.old.own_words | pair.new.own_words
    return len(pair.old.shape) == 2 and not pair.old.blocks and "head" in words and not words <= ANY_HEAD


def _in_open_strangers(pair: Pair, open_old: Collection[Segments], open_new: Collection[Segments]) -> bool:
    old, new = pair.old.path[:-1], pair.new.path[:-1]
    return bool(old and new) and old[-1] != new[-1] and old in open_old and new in open_new


def _without_crossings(pairs: Pairs) -> Pairs:
    """Modules may be merged or divided, but two that both sides have do not swap some of their layers."""
    crossing = {*_between_blocks(pairs), *_strays(pairs)}
    kept = [pair for pair in pairs.all if pair.found == "path" or pair not in crossing]
    return Pairs(pairs.file.layers, pairs.model.layers, kept) if crossing else pairs


def _between_blocks(pairs: Pairs) -> Iterator[Pair]:
    """The pairs between two blocks that each have pairs with another block too."""
    links = {x: (x.old.blocks[-1], x.new.blocks[-1]) for x in pairs.all if x.old.blocks and x.new.blocks}
    olds, news = (Counter(link[side] for link in set(links.values())) for side in (0, 1))
    return (pair for pair, (old, new) in links.items() if olds[old] > 1 and news[new] > 1)


def _strays(pairs: Pairs) -> Iterator[Pair]:
    """In repeated parts, the pairs that are the only one between two modules which each have several others."""

    def modules(layer: Layer, tree: Tree) -> list[Segments]:
        # Not lists.
        named = (path for path, child in zip(layer.ancestors, layer.path) if not child.isdecimal())
        return [path for path in named if tree.counts[path] > 2][-_NEAREST:]

    repeated = [x for x in pairs.all if x.old.numbers and x.new.numbers and x.found != "path"]
    around = {
        x: list(itertools.product(modules(x.old, pairs.file), modules(x.new, pairs.model))) for x in pairs.all
    }
    between = Counter(link for links in around.values() for link in links)
    return (x for x in repeated if around[x] and between[around[x][-1]] == 1 and x.old.words != x.new.words)


def _twins(pairs: Pairs, pair: Pair) -> tuple[Segments, Segments]:
    """The innermost twins around a pair that hold several pairs, or most of one side."""
    enough = min(_SUBSTANTIAL, max(2, min(len(pairs.file.layers), len(pairs.model.layers)) // 2 + 1))
    return next(
        (twins for twins in pairs.twins_around(pair) if pairs.file.counts[twins[0]] >= enough), ((), ())
    )


def _names_agree(pairs: Pairs, pair: Pair, fills_model: bool) -> bool:
    """Below their twins, the two paths are equal, or the words of one are all in the other."""
    old, new, found = pair
    if found == "path":
        return True
    above_old, above_new = map(len, _twins(pairs, pair))
    if old.path[above_old:] == new.path[above_new:]:
        return True
    if _is_turned_on_a_guess(pair) and old.own_words != new.own_words:
        return False
    a, b = old.words_below(above_old), new.words_below(above_new)
    telling = a & b if a == b or (fills_model and found != "resized") else a & b - KINDS
    return bool(telling) and (a <= b or b <= a)


def _is_turned_on_a_guess(pair: Pair) -> bool:
    old, new, _ = pair
    return old.shape == new.shape[::-1] != new.shape and old.is_input_first == new.is_input_first


def _is_plain_copy(pair: Pair) -> bool:
    """Without names that agree, the shapes must agree in full."""
    old, new, _ = pair
    same_roles = old.shapes.keys() - {COUNTER} == new.shapes.keys() - {COUNTER}
    turned = old.shape == new.shape[::-1] and old.is_input_first != new.is_input_first
    return same_roles and (squeezed(old.shape) == squeezed(new.shape) or turned)
