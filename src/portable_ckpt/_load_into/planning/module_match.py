"""Matching a set of weights to a module: what is copied where, what is excused, and what does not fit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..._building.arranging import RenamedWeights
from ..._building.values import ValueLoader
from ..._building.weight_sets import Weights
from ..._core import compat
from ..._core.errors import listing, printable
from ..._core.tree import Frozen, Ref
from ..._libraries import library_rules
from ..._libraries.library_rules import LibraryKeyRules
from ..._matching import keys
from ..._matching.comparison import Comparison, Mismatch
from ..._matching.patterns import fold
from ..._matching.rules import Rules
from ..._state.model_keys import ModelKeys, shape_of
from ..._transfer.views import view_key
from ..own_code.reach import LiveTarget
from . import harmless_keys
from .copies import Copies, Copy

if TYPE_CHECKING:
    from ..own_code.trial import HookedModule

_BASE_NOTES = {
    (True, True): "and the same in the model",
    (True, False): "and the same in the model but for rounding",
    (None, True): "and not compared, as it had or has no plain values",
    (None, False): "and not compared, as the model has another dtype",
}


@dataclass(frozen=True)
class MatchInput:
    """One module, and one set of weights under that module's names.

    Attributes:
        arranged: The weights, after the caller's rules and those of the model's library.
        declared: The rules of the model's library.
        on_meta: The tensors that had no values when the load began, by name.
    """

    model_keys: ModelKeys
    weights: Weights
    rules: Rules
    loader: ValueLoader
    live: LiveTarget
    arranged: RenamedWeights
    declared: Sequence[LibraryKeyRules]
    on_meta: Mapping[str, Tensor]


@dataclass
class ModuleMatch:
    """Which of the weights go where in the module.

    Attributes:
        hooked_modules: The modules that load through code of their own.
        left_on_meta: The names of the tensors that are on meta and are ignored.
        side_data: What lay among the weights, but is not the model's.
        excused: By the reason why that is harmless, the keys that only one side has.
    """

    comparison: Comparison
    copies: Copies
    hooked_modules: list[HookedModule] = field(default_factory=list)
    left_on_meta: list[str] = field(default_factory=list)
    side_data: dict[str, Any] = field(default_factory=dict)
    excused: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


def arrange(
    model_keys: ModelKeys, weights: Weights, rules: Rules, loader: ValueLoader, live: LiveTarget
) -> MatchInput:
    """Apply the caller's `rename` and `ignore`, then the rules of the model's library, then `adapt`."""
    known = model_keys.shapes.keys() | model_keys.transient.keys()
    alignment = keys.align(weights.table, known, model_keys.wrapped_keys, rules)
    arranged = RenamedWeights(weights.table, alignment, rules, model_keys.shapes, loader.reader)
    declared = []
    for each in library_rules.declarations(model_keys, lambda: arranged.entries):
        arranged.move(each.moved, each.made, f"converted as {each.library} does")
        declared.append(each)
    arranged.adapt(model_keys.tensors)
    return MatchInput(model_keys, weights, rules, loader, live, arranged, declared, model_keys.on_meta())


def match_module(given: MatchInput, tried: Sequence[HookedModule] = ()) -> ModuleMatch:
    """Compare the weights with the module, without changing it. Hooked modules that were `tried` do not run again."""
    model_keys, arranged = given.model_keys, given.arranged
    c = arranged.start_comparison(type(model_keys.root).__name__)
    match = ModuleMatch(c, copies := Copies(c, given.loader))
    entries = dict(arranged.entries)
    frozen = {name: entries.pop(name) for name, node in arranged.entries.items() if type(node) is Frozen}
    if frozen:
        _check_base(given, match, frozen, entries)
    for name, tensor in model_keys.plain.items():
        if name in entries:
            copies.add(name, tensor, entries.pop(name))
        elif name in c.model:
            c.missing.append(name)
    if model_keys.hooked_modules:
        from .hooked_match import match_hooked_modules

        match.hooked_modules = match_hooked_modules(given, copies, entries, tried)
    c.unexpected += entries
    c.missing = [name for name in c.missing if name not in arranged.problems and name not in frozen]
    _excuse_unexpected(given, match)

    lacking = [name for name in model_keys.shapes if name not in c.file or name not in c.model]
    views: set[Hashable] = set()  # of the tensors that get values
    if lacking or c.missing or given.on_meta:
        views.update(view_key(copy.target) for copy in (*copies.kept, *copies.plain, *copies.hooked))
        views.update(view_key(tensor) for tensor, _ in copies.wrappers.values())
    # These get new values though the file has no such key: through a tie, or the model's own code.
    filled = {
        name
        for name in {*lacking, *c.missing}
        if name in model_keys.tensors and view_key(model_keys.tensors[name]) in views
    }
    _excuse_missing(given, match, filled)
    _check_unset(given, c)
    _check_meta(given, match, views)
    _sum_up(given, match, lacking, filled)
    return match


def _check_base(
    given: MatchInput, match: ModuleMatch, frozen: Mapping[str, Frozen], entries: dict[str, Any]
) -> None:
    """The model must have the values that the file leaves out. Its own code gets them among the `entries`."""
    from ..._transfer import fingerprints

    c, by_outcome = match.comparison, defaultdict(list)
    refuse = partial(c.refuse, advice="Load the base that it was trained on first.")
    for name, saved in frozen.items():
        if (tensor := given.model_keys.tensors.get(name)) is None:
            c.unexpected.append(name)
            continue
        are_floats = tensor.is_floating_point() and saved.dtype.is_floating_point
        is_quantized = tensor.dtype != saved.dtype and not are_floats  # which may have changed its shape
        if compat.holds_no_data(tensor):
            refuse(name, "was frozen and left out of the file, and has no values in the model")
        elif shape_of(tensor) != saved.shape and not is_quantized:
            refuse(name, "shape")
        elif (outcome := fingerprints.is_same(saved, tensor)) is False:
            refuse(name, "was frozen and left out of the file, and had other values: this is another base")
        else:
            by_outcome[_BASE_NOTES[outcome, tensor.dtype == saved.dtype]].append(name)
            if name not in given.model_keys.plain:
                entries[name] = tensor.detach()
            elif compat.has_memory(tensor) or compat.is_dtensor(tensor):
                match.copies.kept.append(Copy(name, tensor, tensor.detach()))
    for how, names in by_outcome.items():
        c.notes.append(f"frozen, so not in the file, {how}: {', '.join(fold(names, 3))}")


def _excuse_unexpected(given: MatchInput, match: ModuleMatch) -> None:
    c, buffers, remaining = match.comparison, given.model_keys.transient, []
    origins = c.origins() if c.unexpected else {}
    for name in c.unexpected:
        node = given.arranged.entries.get(name)
        if name in buffers and name in given.on_meta and c.file.get(name) == shape_of(buffers[name]):
            match.copies.add(name, buffers[name], node)
        elif name in buffers and harmless_keys.differs(node, buffers[name], given.loader.reader):
            c.refuse(
                name,
                "is a non-persistent buffer in the model, and has other values in the file",
                "Build the model with the saved one's settings, or ignore the key to keep its own values.",
            )
        elif why := harmless_keys.for_unexpected(name, given.model_keys, given.declared):
            match.excused[why].append(name)
        elif name in origins and _is_side_data(origins[name], node):
            match.side_data[origins[name]] = node
            del c.file[name]
        else:
            remaining.append(name)
    c.unexpected = remaining


def _excuse_missing(given: MatchInput, match: ModuleMatch, filled: set[str]) -> None:
    c, remaining = match.comparison, []
    modules_in_file = {name.rpartition(".")[0] for name in c.file} if c.missing else set()
    for name in c.missing:
        declared = [] if name in given.on_meta else given.declared  # it has no value to keep
        if name in filled:
            match.excused[harmless_keys.TIED].append(name)
        elif why := harmless_keys.for_missing(name, modules_in_file, declared):
            match.excused[why].append(name)
        else:
            remaining.append(name)
    c.missing = remaining


def _check_unset(given: MatchInput, c: Comparison) -> None:
    """No fix may drop a tensor that the model registers as None, unless its whole layer is left out."""
    if not c.unexpected:
        return
    unfit = {name.rpartition(".")[0] for name in (*c.missing, *c.mismatched)}
    places = (place for place in given.model_keys.places if place.prefix[:-1] not in unfit)
    unset = {place.prefix + name for place in places for name in compat.unset_tensors(place.module)}
    if names := [name for name in c.unexpected if name in unset]:
        c.notes.append(f"None in the model, and a tensor in the file: {', '.join(fold(names, 3))}")
        advice = (
            f"Build the model as the saved one was built, or assign a tensor of the shape {c.file.get(names[0])} to "
            f"{printable(names[0])}, and load again."
        )
        c.firm |= {name: advice for name in names if not name.endswith("bias")}  # a bias gets a guess


def _check_meta(given: MatchInput, match: ModuleMatch, filled: set[Hashable]) -> None:
    """A tensor on meta has no values to keep, so it must be filled, or be left there on purpose."""
    c, missing = match.comparison, set(match.comparison.missing)
    for name, tensor in given.on_meta.items():
        if view_key(tensor) in filled:
            continue
        if name in c.mismatched:
            c.empty.append(name)
        elif given.rules.ignores(name):
            match.left_on_meta.append(name)
        elif name in missing:
            c.required = True
            c.empty.append(name)
        elif name not in given.model_keys.tensors:
            cause = "is on meta, and no checkpoint holds it: build it on a real device"
            c.mismatched[name] = Mismatch(c.file.get(name), shape_of(tensor), cause)
            c.empty.append(name)
        elif name not in c.file:  # a counter, or a key that a hook excused
            match.excused["not in the file, and was on meta, so starts at zero"].append(name)
    if match.left_on_meta:
        c.notes.append(f"ignored, so still on meta: {', '.join(fold(match.left_on_meta, 3))}")
    if c.required:
        c.notes.append(
            "the model is on meta, so what is missing would have no values, even with strict=False"
        )


def _sum_up(given: MatchInput, match: ModuleMatch, lacking: list[str], filled: set[str]) -> None:
    c = match.comparison
    ignored = [name for name in lacking if name not in c.model]
    c.ignored = {name: given.model_keys.shapes[name] for name in ignored if name not in filled}
    if tied := [name for name in ignored if name in filled]:
        c.notes.append(f"ignored, but changed by being tied to a loaded tensor: {listing(tied, 3)}")
    failed = {*c.unexpected, *c.mismatched, *(name for names in match.excused.values() for name in names)}
    unfilled = {*c.missing, *c.mismatched}
    taken = [name for name in c.file if name not in failed]
    # A module's own code may also fill tensors by itself, unseen.
    at_least = min(len(taken), sum(name not in unfilled for name in c.model))
    c.matched = max(at_least, sum(name in c.model for name in taken) + len(filled - unfilled))
    c.renamed = {key: name for key, name in c.names.items() if key != name and name not in failed}
    for declared in given.declared:
        c.other_heads |= declared.other_heads
        if declared.failure and not c.fits:
            c.changes.insert(0, declared.failure)
        for name in c.mismatched.keys() & {*declared.moved.values(), *declared.made}:
            if (
                c.mismatched[name].cause == "shape"
                and name in given.model_keys.plain
                and name not in given.on_meta
            ):
                c.unasked.add(name)
        if moved := [name for name in declared.moved.values() if name in c.file]:
            c.notes.append(f"renamed as {declared.library} does: {', '.join(fold(moved, 3))}")
    c.notes += [f"{why}: {', '.join(fold(names, 3))}" for why, names in match.excused.items()]


def _is_side_data(key: str, node: Any) -> bool:
    """Such as the epoch in `{**model.state_dict(), "epoch": 3}`."""
    return "." not in key and key != compat.EXTRA_STATE and not isinstance(node, (Ref, Tensor))
