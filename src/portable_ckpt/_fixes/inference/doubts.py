"""Reasons not to print a fix: what it would leave out could have been loaded."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping

from ..._core.errors import quoted
from ..._core.tree import Shape
from ..._matching.advice import Doubt
from ..._matching.comparison import Comparison, Shapes
from ..._matching.folding import fold
from ..._matching.renaming import Segments
from .adaptation import is_embedding
from .layers import COUNTER, Layer, layers_in, squeezed
from .words import NUMBER

_MODIFIER = re.compile(r"weight_(scale\w*|zero_point|mask|g)$")


def doubt_about(c: Comparison, embeddings: Collection[str], grown: Mapping[int, int]) -> Doubt | None:
    """Why the keys that still do not fit must not simply be ignored.

    `grown` has the old and new sizes of vocabularies.
    """
    for advice in c.firm.values():
        return Doubt(advice)
    differing = {name: why.model for name, why in c.mismatched.items() if why.cause == "shape"}
    for layer in layers_in(differing):
        key = layer.keys[layer.role]
        if _could_be_adapted(layer, c.mismatched[key].file or (), embeddings):
            return Doubt(
                f"To keep the values of {quoted(key)}, say how in adapt; to start it afresh, ignore it."
            )
    for name in c.unexpected:
        if (weight := _MODIFIER.sub("weight", name)) != name and weight in c.model and weight in c.file:
            return Doubt(
                f"{quoted(name)} seems to scale or mask its weight, which the model has no place for."
            )
    if keys := _counterparts(c, embeddings, grown):
        return Doubt(
            "Some of these could be the same tensors. Say which in rename, or that none is, in ignore.", keys
        )
    if c.empty:
        return Doubt(
            f"{', '.join(fold(c.empty, 2))} would stay on meta, with no values. Build the model, or that part, on a "
            "real device. accelerate's init_empty_weights(include_buffers=False) puts only parameters on meta."
        )
    return None


def _could_be_adapted(layer: Layer, saved: Shape, embeddings: Collection[str]) -> bool:
    wanted = layer.shape
    rearranged = len(wanted) > 1 and math.prod(saved) == math.prod(wanted)
    other_inputs = min(len(saved), len(wanted)) > 2 and (saved[0], saved[-1]) == (wanted[0], wanted[-1])
    is_table = is_embedding(layer, embeddings) or "pos" in layer.own_words
    return rearranged or other_inputs or (is_table and bool(set(squeezed(saved)) & set(wanted)))


def _counterparts(c: Comparison, embeddings: Collection[str], grown: Mapping[int, int]) -> set[str]:
    """The keys, on both sides, of the layers that share a sign."""
    unfit = {name for name, why in c.mismatched.items() if why.cause == "shape"}
    unused, unfilled = unfit.union(c.unexpected) - c.other_heads, unfit.union(c.missing)
    if not unused or not unfilled:
        return set()
    origins = {name: key for key, name in c.names.items()}
    loaded = {origins[name]: name for name in c.model if name in origins and name not in unfit}
    twins = {_block(key): _block(name) for key, name in loaded.items()}
    olds = _Leftovers({origins.get(name, name): x for name, x in c.file.items() if name in unused}, loaded)
    news = _Leftovers({name: x for name, x in c.model.items() if name in unfilled}, loaded.values())

    sharing: dict[Hashable, tuple[list[Layer], list[Layer]]] = defaultdict(lambda: ([], []))
    for layer in olds.layers:
        rows = layer.shape[:1] and grown.get(layer.shape[0])
        regrown = [_outline((rows, *layer.shape[1:]))] if rows else []
        for sign in {*olds.signs(layer, twins.get(_block(layer.keys[layer.role]), ()), ()), *regrown}:
            sharing[sign][0].append(layer)
    for layer in news.layers:
        for sign in set(news.signs(layer, _block(layer.keys[layer.role]), embeddings)):
            sharing[sign][1].append(layer)
    keys: set[str] = set()
    for old, new in sharing.values():
        # A layer that has its namesake on the other side is refused for its shape, and is not looking for another.
        has_a_stranger = any(c.names.get(x.keys[x.role]) not in unfit for x in old) or any(
            x.keys[x.role] not in unfit for x in new
        )
        if (
            old
            and new
            and has_a_stranger
            and not olds.are_surplus(old, new)
            and not news.are_surplus(new, old)
        ):
            keys.update(key for layer in (*old, *new) for key in layer.keys.values())
    return keys


class _Leftovers:
    """The layers of one side that are not loaded."""

    def __init__(self, shapes: Shapes, loaded: Iterable[str]) -> None:
        self.layers = [layer for layer in layers_in(shapes) if layer.role != COUNTER]
        self._loaded = {NUMBER.sub("#", key) for key in loaded}
        self._siblings: dict[Hashable, list[int]] = defaultdict(list)
        for layer in self.layers:
            self._siblings[layer.path[:-1], layer.shape[1:]] += layer.shape[:1]
        self._totals = {group: sum(rows) for group, rows in self._siblings.items()}

    def signs(self, layer: Layer, block: Segments, embeddings: Collection[str]) -> Iterator[Hashable]:
        """What a layer has in common with anything that it could be, be a part of, or be made of."""
        shape, group = layer.shape, (layer.path[:-1], layer.shape[1:])
        yield _outline(shape) if layer.shapes[layer.role] is not None else None
        if len(shape) > 1:
            for count in range(2, 1 + min(4, len(self._siblings[group]))):  # fused with some siblings, or all
                yield _outline((count * shape[0], *shape[1:]))
            yield _outline((self._totals[group], *shape[1:]))
            yield "flattened", shape[0], math.prod(shape)
        elif shape and "bias" in layer.leaf:
            yield from ((count * shape[0],) for count in (2, 3))
        if is_embedding(layer, embeddings) or "pos" in layer.own_words:
            yield "table", shape[-1:]
        if len(shape) > 2 and shape[-1] > 1 and not layer.blocks:
            yield "convolution with other inputs", shape[0], shape[-1]
        if block:  # blocks that are each other's hold the same things, in whatever form
            yield from ((block, size) for size in squeezed(shape))

    def are_surplus(self, layers: list[Layer], others: list[Layer]) -> bool:
        """Whether these are just more of the blocks that are loaded, and the others are too few to be one."""
        repeats = all(x.blocks and NUMBER.sub("#", x.keys[x.role]) in self._loaded for x in layers)
        blocks = {layer.blocks[-1] for layer in layers} if repeats else ()
        return 0 < len(others) * len(blocks) < len(layers) and not any(other.blocks for other in others)


def _outline(shape: Shape) -> Shape:
    return tuple(sorted(squeezed(shape)))


def _block(key: str) -> Segments:
    """The path of the innermost item of a list that holds whole layers."""
    path = tuple(key.split(".")[:-2])
    return next((path[:end] for end in range(len(path), 0, -1) if path[end - 1].isdecimal()), ())
