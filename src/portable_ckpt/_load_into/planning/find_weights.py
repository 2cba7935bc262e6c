"""Finding the part of a checkpoint that holds a target's weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from ..._building.weight_sets import Weights, candidates, elements
from ..._core.errors import MismatchError, counted
from ..._core.tree import KeyPath, Shape
from ..._formats.checkpoint import Checkpoint, as_key, as_tensor
from ..._matching.comparison import Comparison
from ..._matching.fix import option
from ..._matching.report import Report
from ..._matching.rules import Rules, prefixes, strip
from ..._state.model_keys import shape_of

_LISTED = 8
_USUAL = [(), ("model",), ("state_dict",), ("model_state_dict",)]  # where weights are no surprise


def choose(
    checkpoint: Checkpoint,
    start: KeyPath | None,
    names: Collection[str],
    rules: Rules,
    compare: Callable[[Weights], Comparison],
    *,
    has_hooks: bool = False,
    entry: KeyPath = (),
    with_frozen: bool = False,
    calls: Callable[[Weights], list[str]] | None = None,
) -> Weights:
    """The only candidate that fits completely, else the only one that shares a key, else the largest.

    A candidate under an unusual name is refused if another nearly fits. `calls` gives the lines that would load one.
    """
    found = candidates(checkpoint, start or (), with_frozen=with_frozen)
    if len(found) == 1 and not checkpoint.unrecoverable:
        return found[0]
    known = {strip(name) for name in names}
    trial = rules.trial()

    def shares(weights: Weights) -> bool:
        renamed = map(trial.renamed, weights.table)
        return any(strip(name) in known and not trial.ignores(strip(name)) for name in renamed)

    sharing = [weights for weights in found if shares(weights)]
    if sharing and sharing[0].path == start:  # the caller chose it
        sharing = sharing[:1]
    # A load hook may accept keys that the model does not have.
    others = sorted(
        (w for w in found if not any(w is s for s in sharing[:_LISTED])), key=elements, reverse=True
    )
    hopeful = [*sharing, *(w for w in others[:_LISTED] if has_hooks and not shares(w))]
    if len(hopeful) > 1 or checkpoint.unrecoverable:
        complete = [weights for weights in hopeful if compare(weights).ok]
        if not complete and checkpoint.unrecoverable:
            raise checkpoint.unrecoverable[0]
        sharing = complete or sharing

    def key_for(weights: Weights) -> str:
        return option("key", {as_key(entry): as_key(weights.path)} if entry else as_key(weights.path))

    if len(sharing) > 1:
        lines = [f"  {key_for(w)}  ({counted(_size(w), 'tensor')})" for w in sharing[:_LISTED]]
        if len(sharing) > _LISTED:
            lines.append(f"  and {len(sharing) - _LISTED:,} more")
        notes = (f"Note: {each}." for each in checkpoint.contents.caveats[:3])
        head = f"{checkpoint.label} holds {len(sharing)} sets of weights that could be meant. Choose one:"
        text = "\n".join(
            [
                head,
                *lines,
                *notes,
                "Nothing was changed.",
            ]
        )
        raise MismatchError(text, Report(missing_keys=list(names), _text=text))
    chosen = sharing[0] if sharing else max(found, key=elements)
    keys = {strip(key) for key in chosen.table}
    chosen.rivalled = any(strip(key) in keys for w in found if w is not chosen for key in w.table)
    is_usual = chosen.path[len(start or ()) :] in _USUAL
    if sharing and not is_usual and (near := near_rivals(chosen, found)):
        lines = [
            f"{checkpoint.label} holds more than one set of weights for this model. {key_for(chosen)} fits as it is, "
            "but may be an average, a teacher or a statistic of the real weights. Nothing was changed. Choose one:",
            *(
                f"  {line}"
                for each in (*near[:3], chosen)
                for line in (calls(each) if calls else [key_for(each)])
            ),
        ]
        raise MismatchError(text := "\n".join(lines), Report(missing_keys=list(names), _text=text))
    return chosen


def near_rivals(chosen: Weights, found: Iterable[Weights]) -> list[Weights]:
    """The others that have most of the chosen tensors, in their shapes, and in their names but for a prefix.

    For an entry under a usual name, the shapes are enough.
    """
    large = [
        other for other in found if other.path != chosen.path and 2 * len(other.table) >= len(chosen.table)
    ]
    ours = _without_prefix(chosen) if large else set()

    def in_common(short: set[tuple[str, Shape]], long: set[tuple[str, Shape]]) -> int:
        return len(short & {(key[len(prefix) :], shape) for key, shape in long for prefix in prefixes(key)})

    def has_the_shapes(other: Weights) -> bool:
        shapes = (Counter(filter(None, map(shape_of, each.table.values()))) for each in (chosen, other))
        return other.path[-1:] in _USUAL[1:] and 2 * (next(shapes) & next(shapes)).total() > len(ours) > 0

    theirs = zip(large, map(_without_prefix, large))
    return [
        other
        for other, keys in theirs
        if 2 * max(in_common(ours, keys), in_common(keys, ours)) >= len(ours) > 0 or has_the_shapes(other)
    ]


def _without_prefix(weights: Weights) -> set[tuple[str, Shape]]:
    """Its tensors' keys and shapes, without the first segment if they all have the same."""
    tensors = {(strip(key), shape) for key, value in weights.table.items() if (shape := shape_of(value))}
    has_prefix = len({key.partition(".")[0] for key, _ in tensors}) == 1
    return {(key.split(".", has_prefix)[-1], shape) for key, shape in tensors}


def _size(weights: Weights) -> int:
    return sum(as_tensor(value) is not None for value in weights.table.values())
