"""Matching weights to the parts of a module that load through code of their own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..._building.values import Live, Unusable
from ..._core import compat
from ..._matching import keys
from ..._matching.comparison import Comparison
from ..._matching.patterns import fold
from ..._matching.rules import Rules, prefixes
from ..._state.model_keys import ModelKeys, shape_of
from ..own_code.trial import HookedModule, Trial
from .copies import Copies, has_values

if TYPE_CHECKING:
    from .module_match import MatchInput


def match_hooked_modules(
    given: MatchInput, copies: Copies, entries: dict[str, Any], tried: Sequence[HookedModule]
) -> list[HookedModule]:
    """Take each hooked module's share out of `entries`, and try its code on that. Returns the modules to load."""
    model_keys, c = given.model_keys, copies.comparison
    shares = _share_out(entries, model_keys.hooked_modules)
    expected = _share_out(dict(model_keys.shapes), model_keys.hooked_modules)
    metadata, earlier = _metadata(given), {hooked.prefix: hooked for hooked in tried}
    hooked_modules = []
    for prefix, module in model_keys.hooked_modules.items():
        share = {name: node for name, node in shares[prefix].items() if _is_usable(given, c, name, node)}
        absent = [name for name in expected[prefix] if name not in shares[prefix]]
        if (hooked := earlier.get(prefix)) is None:
            ignored = {name for name in expected[prefix] if name not in c.model}
            hooked = HookedModule(
                module, prefix, share, metadata, expected[prefix], ignored, model_keys.overridden
            )
            _rehearse(given, hooked, absent)
        absent = [name for name in absent if name in c.model]
        if hooked.trial is None:
            _compare_by_keys(given, copies, hooked, absent)
        elif errors := hooked.trial.outcome.errors:
            c.missing += [name for name in absent if name not in c.mismatched]
            if not any(name in c.mismatched for name in shares[prefix]):
                for name in shares[prefix]:
                    c.refuse(name, f"is refused by {type(module).__name__}'s own code: {errors[0]}")
            continue
        else:
            foreign = [name for name in shares[prefix] if name not in model_keys.shapes]
            _compare_by_trial(given.rules, copies, hooked.trial, {*foreign, *absent})
        hooked_modules.append(hooked)
    return hooked_modules


def without_bridgeable(
    c: Comparison, model_keys: ModelKeys, hooked_modules: Sequence[HookedModule]
) -> Comparison:
    """A comparison without the differences that loading code which has not run yet may bridge."""
    untried = {
        id(inner) for hooked in hooked_modules if hooked.trial is None for inner in hooked.module.modules()
    }
    # Code that gets the state first may bridge any difference below it. Code that runs after only excuses keys.
    bridging = {""} if model_keys.overridden else set()
    excusing = set(bridging)
    for module, prefix, *_ in model_keys.places:
        if id(module) in untried and compat.may_change_state(module):
            bridging.add(prefix)
        if id(module) in untried and (prefix in bridging or compat.load_hooks(module)):
            excusing.add(prefix)
    given = {name for hooked in hooked_modules for name in hooked.entries}
    missing = [name for name in c.missing if excusing.isdisjoint(prefixes(name))]
    unexpected = [name for name in c.unexpected if name not in given or excusing.isdisjoint(prefixes(name))]
    mismatched = {
        name: why
        for name, why in c.mismatched.items()
        if name not in given or name in model_keys.packed or bridging.isdisjoint(prefixes(name))
    }
    matched, required = max(c.matched, 1 if given else 0), c.required and bool(missing)
    return replace(
        c, matched=matched, missing=missing, unexpected=unexpected, mismatched=mismatched, required=required
    )


def _rehearse(given: MatchInput, hooked: HookedModule, absent: list[str]) -> None:
    model_keys = given.model_keys
    # Code such as a quantized layer's fails on any absent key, so ignored ones keep their values.
    if kept := [name for name in absent if name in hooked.ignored and name not in model_keys.tensors]:
        current = model_keys.current_state(hooked.module)
        hooked.entries |= {name: Live(current[name[len(hooked.prefix) :]]) for name in kept}
    if given.weights.from_module and not absent:
        hooked.metadata = model_keys.current_versions(hooked.prefix)
    # A copy would show the code those objects as they are now, or would share them.
    hooked.sees_others = given.live.others_seen_from(model_keys.model, hooked.module)
    if hooked.sees_others:
        return
    hooked.rehearse(given.loader, given.live)
    has_failed = hooked.trial and hooked.trial.outcome.errors
    if has_failed and not absent and hooked.prefix[:-1] not in hooked.metadata:
        # The file has no versions, as safetensors has none, but it has exactly today's keys.
        hooked.metadata = model_keys.current_versions(hooked.prefix)
        hooked.rehearse(given.loader, given.live)


def _is_usable(given: MatchInput, c: Comparison, name: str, node: Any) -> bool:
    try:
        if not has_values(node):
            given.loader.materialise(node)
    except Unusable as error:
        if name in c.model:
            c.refuse(
                name, str(error), "" if str(error) == error.cause else "Pass classes= if you trust the file."
            )
        else:
            c.unexpected.append(name)
        return False
    if name in given.model_keys.packed and c.file[name] != c.model[name]:
        c.refuse(name, "shape")
    return True


def _compare_by_trial(rules: Rules, copies: Copies, trial: Trial, one_sided: set[str]) -> None:
    """For code that has run. `one_sided` are the keys that only the file or only the module has."""
    c, outcome = copies.comparison, trial.outcome
    c.missing += [
        name for name in dict.fromkeys(outcome.missing) if not (name in c.mismatched or rules.ignores(name))
    ]
    c.unexpected += [name for name in dict.fromkeys(outcome.unexpected) if not rules.ignores(name)]
    for name, target, value in trial.copies:
        copies.add(name, target, value, by_own_code=True)
    if bridged := one_sided - {*outcome.missing, *outcome.unexpected}:
        c.notes.append(f"accepted by the model's own loading code: {', '.join(fold(sorted(bridged), 3))}")


def _compare_by_keys(given: MatchInput, copies: Copies, hooked: HookedModule, absent: list[str]) -> None:
    """For code that has not run: what torch's own code would find."""
    c, tensors = copies.comparison, given.model_keys.tensors
    for name, node in hooked.entries.items():
        if name in tensors and shape_of(tensors[name]) is not None:
            copies.add(name, tensors[name], node, by_own_code=True)
        elif name not in given.model_keys.shapes:
            c.unexpected.append(name)
    c.missing += absent
    c.notes.append(
        f"{type(hooked.module).__name__}'s own loading code cannot be tried on a copy, and may accept or "
        "refuse more than is shown"
    )


def _metadata(given: MatchInput) -> dict[str, Any]:
    """The versions of the saved modules, by their paths in the model."""
    metadata = {}
    with contextlib.suppress(Unusable):
        metadata = given.loader.materialise(given.weights.metadata)
    if not isinstance(metadata, dict):
        return {}
    paths = (place.prefix[:-1] for place in given.model_keys.places)
    aligned = keys.align_metadata(metadata, given.arranged.names, paths)
    # A flag that an earlier `load_state_dict(assign=True)` left in a mapping would untie weights.
    return {
        path: {k: v for k, v in entry.items() if k != compat.ASSIGN_FLAG} for path, entry in aligned.items()
    }


def _share_out(entries: dict[str, Any], hooked_modules: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Take from `entries` those that lie under each hooked module's prefix."""
    shares: dict[str, dict[str, Any]] = {prefix: {} for prefix in hooked_modules}
    for name in list(entries):
        owners = [prefix for prefix in prefixes(name) if prefix in shares]
        if owners:
            shares[owners[-1]][name] = entries.pop(name)
    return shares
