"""Working out the arguments with which a load would succeed, and proving them by trying.

No fix is printed if the keys that it would leave out could have been loaded.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from .._core.compat import COUNTER
from .._core.errors import quoted
from .._core.tree import Shape
from .._matching import patterns
from .._matching.comparison import Advice, Comparison, Doubt, Evidence, Hints, Shapes
from .._matching.patterns import fold
from .._matching.rules import Named, Rename, RenamedKey, Rules, Segments, strip
from .evidence import is_embedding
from .guessing import about_leaving_out
from .layers import Layer, layers_in, squeezed
from .proposal import Proposal, propose, written
from .reparametrized import explain
from .words import NUMBER

Compare = Callable[[Rules], Comparison]

_MOST_PATTERNS = 24
_MODIFIER = re.compile(r"weight_(scale\w*|zero_point|mask|g)$")


def advise(before: Comparison, rules: Rules, compare: Compare, hints: Hints) -> Advice:
    """`compare` matches the same file and model again, under other rules."""
    advice = start = Advice.as_given(before, rules)
    for rival in _attempts(start, compare, hints):
        if rival.after.matched > advice.after.matched:
            advice = rival
        if advice.after.ok:
            break
    advice.drops_rules = not _includes(advice.rename, start.rename)
    return advice if advice.after.ok else _leaving_out_the_rest(advice, compare, hints)


def with_pairs(
    start: Advice,
    keys: Mapping[str, str],
    transposed: Collection[str],
    asked: Rules,
    compare: Compare,
    hints: Hints,
) -> Advice | None:
    """Advice that fills some names of the model from these `keys` of the file, and otherwise does as `start` does."""
    found: dict[str, tuple[RenamedKey, Evidence]] = {
        strip(key): (RenamedKey((strip(name),)), "outputs") for name, key in keys.items()
    }
    adapt = {name: how for name, how in start.adapted.items() if name not in keys}
    adapt |= dict.fromkeys(transposed, "transpose")
    if (proposal := written(found, adapt, start.after, start.rules, hints)) is None:
        return None
    moved = {move.old for move in proposal.moves}
    proposal.moves += [move for move in start.moves if move.old not in moved]
    for advice in _with_proposal(replace(start, adapt=dict(asked.adapt)), proposal, compare, hints):
        if advice.rename is proposal.rename:
            advice.drops_rules = not _includes(advice.rename, asked.rename)
            return advice if advice.after.ok else _leaving_out_the_rest(advice, compare, hints)
    return None


def _includes(rename: Rename, given: Rename) -> bool:
    if isinstance(rename, Mapping) and isinstance(given, Mapping):
        return all(old in rename for old in given)
    return not given or rename is given


def _attempts(start: Advice, compare: Compare, hints: Hints) -> Iterator[Advice]:
    """From the smallest change to the caller's arguments to the largest."""
    yield from _inferred(start, compare, hints)
    # The caller's own rule may be what is wrong.
    if start.rename and (start.after.missing or start.after.firm):
        without = replace(start, rename=None, after=compare(Rules(None, start.ignore, start.adapt)))
        yield without
        yield from _inferred(without, compare, hints)


def _inferred(start: Advice, compare: Compare, hints: Hints) -> Iterator[Advice]:
    before = start.after
    if not (before.mismatched or (before.missing and before.unexpected)):
        return
    if (proposal := propose(before, start.rules, hints)) is not None:
        yield from _with_proposal(start, proposal, compare, hints)


def _with_proposal(start: Advice, proposal: Proposal, compare: Compare, hints: Hints) -> Iterator[Advice]:
    before = start.after
    by_way: dict[Named, dict[str, None]] = defaultdict(dict)
    for key, how in proposal.adapt.items():
        by_way[how][key] = None
    adapt = dict(start.adapt)
    for how, keys in by_way.items():
        adapt |= dict.fromkeys(patterns.covering(keys, [key for key in before.model if key not in keys]), how)
    renames: list[Mapping[Any, Any]] = [proposal.rename]
    if hints.has_own_code and len(proposal.moves) > 1:  # given the right prefix, that code may do the rest
        widest = max(proposal.moves, key=lambda move: len(move.keys))
        renames.insert(0, {widest.old: widest.new})
    for rename in renames:
        after = compare(Rules(rename, start.ignore, adapt))
        # A few layers line up by chance between any two models, and more biases do.
        spoilt = {name.rpartition(".")[0] for name in after.mismatched} - {""}
        halves = sum(
            name.rpartition(".")[0] in spoilt for name in after.file.keys() - after.mismatched.keys()
        )
        if 2 * (after.matched - halves) >= min(len(after.file), len(after.model)):
            unfit = {strip(key) for key, name in after.names.items() if name in after.mismatched}
            moves = [replace(x, keys=[key for key in x.keys if key not in unfit]) for x in proposal.moves]
            moves = [move for move in moves if move.old in rename and move.keys]
            if rename is not proposal.rename and moves:
                alone = Rules(rename)
                moves[0].keys = [strip(key) for key in hints.keys if alone.renamed(key) != key]
            inferred = replace(
                start, after=after, rename=rename, adapt=adapt, moves=moves, guess=proposal.guess
            )
            yield replace(inferred, adapted=proposal.adapt, grown=proposal.grown, rivals=proposal.rivals)


def _leaving_out_the_rest(advice: Advice, compare: Compare, hints: Hints) -> Advice:
    after = advice.after
    steps, keeps_weights = (None if after.firm else explain(after)) or ("", True)
    advice = replace(advice, steps=steps)
    if not keeps_weights:
        return replace(advice, possible=False, doubt=Doubt(steps))
    # Another model, or another size of it.
    if after.matched < max(1, len(after.mismatched)) and not after.firm:
        return replace(advice, possible=False)
    if doubt := doubt_about(after, hints.embeddings, advice.grown):
        return replace(advice, possible=False, doubt=doubt._replace(advice=f"{doubt.advice} {steps}".strip()))
    unwanted = dict.fromkeys([*after.mismatched, *after.missing, *after.unexpected])
    kept = [key for key in (*after.file, *after.model) if key not in unwanted]
    if hints.has_own_code:  # `ignore` sees a key before the model's library has renamed it
        rules = advice.rules.trial()
        kept += (strip(rules.renamed(key)) for key, name in after.names.items() if name not in unwanted)
    extra = patterns.covering(unwanted, kept)
    if lenient := len(extra) > _MOST_PATTERNS:
        extra = patterns.covering(after.mismatched, kept)
    guess = "; and ".join(filter(None, [advice.guess, about_leaving_out(after, hints)]))
    advice = replace(advice, ignore=advice.ignore + extra, lenient=lenient, guess=guess)
    # Leaving keys out may upset a module's own loading code.
    final = compare(advice.rules) if extra else after
    works = final.tolerable if lenient else final.ok
    return replace(
        advice,
        final=final,
        possible=works and final.matched >= after.matched and len(extra) <= _MOST_PATTERNS,
    )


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
    origins = c.origins()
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
