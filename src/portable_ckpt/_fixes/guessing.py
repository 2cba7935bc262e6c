"""Telling a guess from a fix. After a fix the model computes what the saved one did. After a guess it may not."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from .._core.compat import COUNTER
from .._core.errors import listing, quoted
from .._matching.comparison import Comparison, Evidence, Hints, Shapes
from .._matching.patterns import fold
from .._matching.rules import Named, prefixes, strip
from .layers import Layer, layers_in
from .pairing import Pair, is_sorted
from .words import NUMBER

# Such layers are numbered in running order by some, and by their level by others.
_EITHER_WAY = re.compile(r"(?<![a-z])(up|dec|expan|lateral|fpn|level|top_?down)")
_HEAD = re.compile(
    r"head|classif|^(fc|linear|dense|out|cls)$|^(fc|linear|proj)_(out|final|last)|^(out|final|last)\w*_(fc|layer|conv|"
    r"linear|proj\w*)$|output|logit|pool|predict|score|regress|^aux|^lm_|^decoder$|proj(ector|ection)|class_|bbox|"
    r"seq_relationship"
)
# What is used only in training, or lies beside the model.
_BESIDE = re.compile(r"(?<![a-z])(ema|teacher|disc|criterion|loss|metric|queue)|_k$")
# Buffers that a model can compute for itself, and that libraries have stopped saving.
_DERIVED = re.compile(
    r"(^|_)(mask|masked_bias|position_ids|inv_freq|position_index|total_ops|total_params|tril)$"
)
_ADAPTER = re.compile(r"lora|adapter|ia3")


def about_pairs(
    verdicts: Mapping[Pair, Evidence],
    adapt: Mapping[str, Named],
    embeddings: Collection[str],
    *,
    ordered: bool,
) -> str:
    """Why these pairs may be wrong though all shapes fit, or an empty text."""
    return next(_doubts_about_pairs(verdicts, adapt, embeddings, ordered), "")


def _doubts_about_pairs(
    pairs: Collection[Pair], adapt: Mapping[str, Named], embeddings: Collection[str], ordered: bool
) -> Iterator[str]:
    if placed := [pair.new for pair in pairs if pair.found == "position"]:
        yield f"{_names(placed)} have equal shapes, and are paired by their position alone"
    lists: dict[object, list[Pair]] = defaultdict(list)
    for pair in pairs:
        old, new = (".".join(("", *layer.path)) for layer in pair[:2])
        if pair.old.numbers and pair.new.numbers and not (old.endswith(new) or new.endswith(old)):
            lists[pair.old.template, pair.new.template, pair.old.shape].append(pair)
    for members in (each for each in lists.values() if len(each) > 1):
        olds, news = [pair.old for pair in members], [pair.new for pair in members]
        if _may_run_backwards(olds, ordered) or _may_run_backwards(news, True):
            yield f"{_names(news)} are paired by their numbers, which may run the other way in the file"
    if "transpose" in adapt.values():
        matrices = [
            pair
            for pair in pairs
            if len(pair.new.shape) == 2 and "kernel" not in (pair.old.leaf, pair.new.leaf)
        ]
        # Within a block, the layers of one module, such as its attention, are of one class.
        turned = {x.old.path[:-1] for x in matrices if x.old.blocks and x.old.shape != x.new.shape}
        squares = [
            layer
            for pair in matrices
            for layer in pair.new.parts or [pair.new]
            if len(set(pair.new.shape)) == 1 and (key := layer.keys[layer.role]) not in embeddings
            if not (
                key in adapt and pair.old.path[:-1] in turned and pair.old.path[:-1] not in pair.old.blocks
            )
        ]
        if squares:
            yield f"other matrices are transposed, and a square one ({_names(squares)}) does not show whether it is"


def _may_run_backwards(layers: list[Layer], has_order: bool) -> bool:
    path = layers[0].path
    numbered = [at for at, segment in enumerate(path) if NUMBER.search(segment)]
    # The name of a list is in the segment with the number, or in the one before it.
    names = (path[at - 1] if path[at].isdecimal() and at else path[at] for at in numbered)
    declared = [layer.numbers for layer in sorted(layers, key=lambda layer: layer.position)]
    return any(_EITHER_WAY.search(name.lower()) for name in names) or (
        has_order and declared != sorted(declared)
    )


def _names(layers: Collection[Layer]) -> str:
    return listing([quoted(".".join(layer.path)) for layer in layers], 3)


def about_leaving_out(c: Comparison, hints: Hints) -> str:
    """Why ignoring the keys that do not fit may change what the model computes, or an empty text."""
    origins = c.origins()

    def in_file(name: str) -> str:
        return strip(origins.get(name, name))

    unused = {in_file(name) for name in (*c.unexpected, *c.mismatched) if name not in c.other_heads}
    others = set(map(in_file, c.other_heads))
    file = {key: shape for name, shape in c.file.items() if (key := in_file(name)) not in others}
    # A layer with another number of outputs is a head, unless it lies in a block.
    resized = {name for name, why in c.mismatched.items() if _has_other_outputs(why.file, why.model)}
    sides = (
        (c.model, {*c.missing, *c.mismatched}, True),
        (
            file,
            unused - set(map(in_file, resized)),
            hints.ordered and not is_sorted(file),
        ),
    )
    inside = dict.fromkeys(
        key for shapes, left, ordered in sides for key in _inside(shapes, left, resized, ordered)
    )
    if not inside:
        return ""
    return f"{', '.join(fold(inside, 3))} would be left out, and may lie inside the model"


def _has_other_outputs(old: tuple[int, ...] | None, new: tuple[int, ...] | None) -> bool:
    return bool(old and new and old != new and old[1:] == new[1:])


def _inside(shapes: Shapes, left: Collection[str], resized: Collection[str], ordered: bool) -> Iterator[str]:
    """Of one side's keys that are left out, those that belong to no head, and to nothing beside the loaded model."""
    loaded = [key for key in shapes if key not in left and key not in resized]
    around = {prefix for key in loaded for prefix in prefixes(key)}
    # The innermost module that holds all that is loaded.
    model = (
        max((x for x in prefixes(loaded[0]) if all(key.startswith(x) for key in loaded)), key=len)
        if loaded
        else ""
    )
    blocks = {NUMBER.sub("#", key) for key in loaded}
    leaves = {key.rpartition(".")[0] + "." for key in loaded if key.endswith(".weight")}
    order = {key: position for position, key in enumerate(shapes)}
    # By the outermost module, or the key, of which nothing is loaded.
    parts: dict[str, Shapes] = defaultdict(dict)
    for key in shapes:
        if key in left and not _is_derived(key, shapes[key]):
            parts[next((x for x in prefixes(key) if x and x not in around), key)][key] = shapes[key]
    for part, own in parts.items():
        *parents, name = part.rstrip(".").lower().split(".")
        parent = part[: len(".".join([*parents, ""]))]
        matrices = [layer for layer in layers_in(own) if len(layer.shape) > 1]
        is_last = ordered and min(map(order.__getitem__, own)) > order[loaded[-1]] if loaded else True
        is_in_a_block = any(map(str.isdecimal, parents)) and not is_last
        if _BESIDE.search(name):
            continue
        if (
            parent in leaves
            or is_in_a_block
            or not matrices
            or any(map(_ADAPTER.search, map(str.lower, own)))
        ):
            yield from own
        elif own.keys() & resized:
            continue
        elif any(NUMBER.sub("#", key) in blocks for key in own) and not _narrows(matrices[-1], is_last):
            yield from own  # more of the blocks that are loaded
        elif not (_HEAD.search(name) or _narrows(matrices[-1], is_last) or not part.startswith(model)):
            yield from own


def _narrows(layer: Layer, is_last: bool) -> bool:
    """Whether a last layer changes the width, and so could not be put in between two others."""
    return is_last and not layer.blocks and layer.shape[0] != layer.shape[1]


def _is_derived(key: str, shape: tuple[int, ...] | None) -> bool:
    leaf = key.rpartition(".")[2]
    is_causal_mask = leaf == "bias" and len(shape or ()) == 4
    return leaf == COUNTER or is_causal_mask or (_DERIVED.search(leaf) is not None and "weight" not in leaf)
