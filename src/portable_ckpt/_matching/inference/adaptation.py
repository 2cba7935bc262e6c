"""Which tensors of paired layers need `adapt`, and in what way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

from ..renaming import Segments
from ..rules import Named
from .layers import Layer, squeezed
from .pairs import Pair


def is_embedding(layer: Layer, embeddings: Collection[str]) -> bool:
    """A table with one row for each token or position. `embeddings` are the keys that are known to be one."""
    worded = layer.own_words & {"emb", "tok", "pos", "shar", "voca"} and "bias" not in layer.shapes
    is_table = (
        len(layer.shape) == 2 and "rela" not in layer.own_words
    )  # relative positions count from the middle
    return is_table and (layer.keys.get("weight") in embeddings or bool(worded))


def vocabularies(pairs: Iterable[Pair], embeddings: Collection[str]) -> dict[int, int]:
    """The new number of rows for each old one, of the embeddings that differ only in that."""
    tables = ((old.shape, new.shape) for old, new, _ in pairs if is_embedding(new, embeddings))
    return {old[0]: new[0] for old, new in tables if old != new and old[1:] == new[1:]}


def adaptations(pairs: Collection[Pair], embeddings: Collection[str]) -> dict[str, Named]:
    """By the model's key."""
    tables, grown = (
        {pair for pair in pairs if is_embedding(pair.new, embeddings)},
        vocabularies(pairs, embeddings),
    )
    found: dict[str, Named] = {}
    for pair in _transposed(pair for pair in pairs if pair not in tables):
        found |= dict.fromkeys((part.keys["weight"] for part in pair.new.parts or [pair.new]), "transpose")
    for pair in pairs:
        old, new, _ = pair
        for role, key in new.keys.items():
            saved, wanted = old.shapes.get(role), new.shapes[role]
            if saved is None or not wanted or saved == wanted or key in found:
                continue
            if squeezed(saved) == squeezed(wanted):
                found[key] = "reshape"
            elif saved and saved[1:] == wanted[1:] and (pair in tables or grown.get(saved[0]) == wanted[0]):
                found[key] = "overlap"  # an embedding, or a head over the same words
    return found


def _transposed(pairs: Iterable[Pair]) -> Iterable[Pair]:
    """A square matrix shows nothing, so it goes with the others of its block, if they are all transposed."""
    blocks: dict[Segments, list[Pair]] = defaultdict(list)
    for pair in pairs:
        old, new, _ = pair
        if (
            len(old.shape) == 2
            and old.role == new.role == "weight"
            and old.shape in (new.shape, new.shape[::-1])
        ):
            blocks[next(iter(new.blocks), ())].append(pair)
    for block in blocks.values():
        turned = {pair: pair.old.shape != pair.new.shape for pair in block if len(set(pair.old.shape)) == 2}
        all_turned = set(turned.values()) == {True}
        for pair in block:
            kernels = [layer.leaf == "kernel" for layer in (pair.old, pair.new)]
            if turned.get(pair, kernels[0] != kernels[1] or (all_turned and not any(kernels))):
                yield pair
