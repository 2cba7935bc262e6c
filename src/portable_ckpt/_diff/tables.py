"""Comparing two checkpoints, when there is no model to ask."""

from __future__ import annotations

from typing import Any

from .._formats.checkpoint import Checkpoint, as_path, as_tensor, names_of
from .._load_into import find_weights
from .._load_into.find_weights import Weights
from .._matching import keys
from .._matching.advice import Advice, advise
from .._matching.comparison import Comparison, Mismatch
from .._matching.rules import Rules, strip
from .._state.inventory import shape_of


def pair_up(a: Checkpoint, b: Checkpoint, key: Any, rules: Rules) -> tuple[Weights, Weights]:
    """The weights to compare. Where both hold several sets, all of them, each under its path."""
    path = as_path(key)
    for checkpoint, other in ((a, b), (b, a)):
        entries = other.root if isinstance(other.root, dict) else ()
        checkpoint.enter_sole_member([path] if path else [(name,) for name in entries])
    starts = [path if checkpoint.has(path) else () for checkpoint in (a, b)]
    if path and not any(starts):
        b.select(path)
    ours, theirs = find_weights.candidates(a, starts[0]), find_weights.candidates(b, starts[1])
    everything = [checkpoint.tensors(start) for checkpoint, start in zip((a, b), starts)]
    sizes = [sum(as_tensor(node) is not None for node in found[0].table.values()) for found in (ours, theirs)]
    same_layout = {w.path for w in ours} & {w.path for w in theirs} - {starts[0], starts[1]}
    # A bare tensor, or a list of them, has no names.
    unnamed = any(tensors and not size for tensors, size in zip(everything, sizes))
    beyond = [len(tensors) > size for tensors, size in zip(everything, sizes)]
    if unnamed or all(beyond) or (same_layout and any(beyond)):
        below = [
            {path[len(at) :]: node for path, node in each.items()} for each, at in zip(everything, starts)
        ]
        spelled = names_of(*below)
        first, second = (
            Weights((), {spelled[path] or "tensor": each[path] for path in each}) for each in below
        )
        return first, second
    trial = rules.trial()
    if len(ours) == 1:
        return ours[0], find_weights.choose(
            b, starts[1] or None, ours[0].table, rules, lambda w: compare(ours[0], w, trial)
        )
    names = [trial.renamed(name) for name in theirs[0].table]
    return find_weights.choose(
        a, starts[0] or None, names, Rules(), lambda w: compare(w, theirs[0], trial)
    ), theirs[0]


def _tensors(found: Weights) -> dict[str, Any]:
    """A table without the side data that lies among its tensors."""
    table = {key: node for key, node in found.table.items() if "." in key or as_tensor(node) is not None}
    return table or found.table


def matched_values(
    a: Weights, b: Weights, rules: Rules
) -> tuple[dict[str, Any], dict[str, Any], keys.Alignment]:
    """Both tables under the same names."""
    ours, theirs = _tensors(a), _tensors(b)
    bare = {strip(key): key for key in ours}
    wrapped_keys = bare if len(bare) == len(ours) else {}
    ours = {name: ours[key] for name, key in wrapped_keys.items()} or ours
    alignment = keys.align(theirs, ours, wrapped_keys, rules)
    kept = {name: node for name, node in ours.items() if not rules.ignores(name)}
    return kept, {name: theirs[key] for key, name in alignment.names.items()}, alignment


def compare(a: Weights, b: Weights, rules: Rules) -> Comparison:
    ours, theirs, alignment = matched_values(a, b, rules)
    c = Comparison("")
    c.file, c.model = ({name: shape_of(node) for name, node in table.items()} for table in (theirs, ours))
    c.missing = [name for name in ours if name not in theirs]
    c.unexpected = [name for name in theirs if name not in ours]
    both = [name for name in theirs if name in ours]
    c.mismatched = {
        name: Mismatch(c.file[name], c.model[name]) for name in both if c.file[name] != c.model[name]
    }
    c.mismatched |= {
        name: Mismatch(None, None, "is what rename makes of two keys") for name in alignment.clashes
    }
    c.matched = sum(name not in c.mismatched for name in both)
    c.renamed = {key: name for key, name in alignment.names.items() if key != name and name in ours}
    dtypes = ((getattr(ours[name], "dtype", None), getattr(theirs[name], "dtype", None)) for name in both)
    for first, second in dict.fromkeys(pair for pair in dtypes if pair[0] != pair[1]):
        c.notes.append(
            f"some tensors are {first} in the first and {second} in the second".replace("torch.", "")
        )
    return c


def advice_for(a: Weights, b: Weights, rules: Rules, comparison: Comparison) -> Advice:
    return (
        Advice(comparison) if comparison.ok else advise(comparison, rules, lambda other: compare(a, b, other))
    )
