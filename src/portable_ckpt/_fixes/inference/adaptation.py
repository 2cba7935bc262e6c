"""Which tensors of paired layers need `adapt`, and in what way."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable

from ..._matching.renaming import Segments
from ..._matching.rules import Named
from .layers import Layer, squeezed
from .pairs import Pair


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
