"""`nn.Module.load_state_dict` within `patched`.

torch's own method makes every load that it can, so hooks, `assign` and the result keep their meaning. It is given the
keys with the model's wrappers. A load that torch would refuse, or that would load nothing, goes to `load_into`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._building.values import ValueLoader
from .._core import compat
from .._core.errors import CheckpointError, MismatchError, dotted, listing, log, quoted
from .._formats.pickling import pickler
from .._libraries.peft import loads_prompt_by_itself
from .._load_into.api import LoadOptions, load_for
from .._load_into.commit import roll_back
from .._load_into.own_code.snapshot import Snapshot
from .._load_into.planning.arguments import describe, open_any
from .._load_into.planning.plan import Plan
from .._matching.fix import Call
from .._matching.report import Report
from .._matching.rules import Rules
from .._state import wrappers
from .._state.model_keys import ModelKeys, all_tensors, shape_of
from .._state.wrappers import ModulePosition
from .._transfer import fingerprints
from .._transfer.views import view_key
from .respelling import passes_an_override, respelled


def load_state_dict(
    torchs: Callable[..., Any], /, self: nn.Module, state_dict: Any, strict: bool = True, assign: bool = False
) -> Any:
    """`torchs` is the method that has been replaced."""
    layout = list(wrappers.places(self, loading=True))
    is_state_dict = isinstance(state_dict, Mapping) and all(isinstance(key, str) for key in state_dict)
    if not is_state_dict or compat.is_being_loaded(self) or wrappers.has_fsdp1(layout):
        return torchs(self, state_dict, strict, assign)

    state, snapshot = respelled(state_dict, layout), None
    refer = partial(_load_or_refuse, self, state_dict, strict=strict, assign=assign)
    if state is not state_dict and passes_an_override(self, state_dict, state):
        return (
            refer()
            if layout[0].segment
            else refer(why_not="its own load_state_dict got the keys with wrappers")
        )
    has_own_code = any(compat.has_loading_code(place.module) for place in layout)
    if _has_other_shapes(state, layout) or (strict and _has_other_keys(state, layout)):
        if not has_own_code:
            return refer()
        # Only a run tells whether the model's own code bridges the difference.
        snapshot = Snapshot([self], copied=set(map(id, all_tensors(self))), skip=lambda _: False)
    # Such code may also load from a key, and leave that key among the unexpected ones.
    is_doubtful = (
        has_own_code and not strict and state.keys().isdisjoint(wrappers.wrapped_keys(layout).values())
    )
    before = _fingerprint(self) if is_doubtful else None
    try:
        result = torchs(self, state, strict, assign)
    except Exception as error:
        is_undone = snapshot is not None and roll_back([snapshot.restore]) is None
        if not is_undone or type(error) is not RuntimeError:
            raise
        result = None
    if result is None:
        return refer()
    if state.keys() <= set(result.unexpected_keys) and (result.missing_keys or (state and is_doubtful)):
        is_unchanged = not is_doubtful or before == _fingerprint(self)
        if is_unchanged and not loads_prompt_by_itself(self, state):
            return refer()
    given_keys = dict(zip(state, state_dict))
    result.unexpected_keys[:] = [given_keys.get(key, key) for key in result.unexpected_keys]
    return result


def _fingerprint(model: nn.Module) -> object:
    """Differs after a change to any of the model's tensors, or to other state that can be pickled."""
    state = ModelKeys.current_state(model).values()
    tensors = [*all_tensors(model), *(value for value in state if isinstance(value, Tensor))]
    distinct = {view_key(tensor): tensor for tensor in tensors}  # most are in both
    found: list[object] = list(map(fingerprints.checksums, distinct.values()))
    for value in state:
        if not isinstance(value, Tensor):
            with contextlib.suppress(CheckpointError):
                found.append(pickler.fingerprint(value))
    return found


def _has_other_shapes(state: Mapping[str, Any], layout: Sequence[ModulePosition]) -> bool:
    """Whether torch's own loading code would refuse one of the values."""
    for place in layout:
        for name, tensor, is_persistent in compat.own_tensors(place.module):
            value, shape = state.get(place.wrapped + name, tensor), shape_of(tensor)
            if not is_persistent or shape is None:
                continue
            if not torch.overrides.is_tensor_like(value):
                return True
            if shape_of(value) not in (shape, None) and (shape or value.dim() != 1):  # (1,) fills a scalar
                return True
    return False


def _has_other_keys(state: Mapping[str, Any], layout: Sequence[ModulePosition]) -> bool:
    """Whether torch's own loading code would find a key missing or unexpected."""
    expected, optional = set(wrappers.wrapped_keys(layout).values()), set()
    versions = getattr(state, compat.METADATA, None) or {}
    absent_children: list[str] = []
    for module, _, prefix, full, _ in layout:
        if compat.has_extra_state(module):
            expected.add(prefix + compat.EXTRA_STATE)
        if versions.get(full[:-1], {}).get("version", 1) < 2:  # a BatchNorm of that version had no counter
            optional.add(prefix + compat.COUNTER)
        absent_children += [f"{prefix}{name}." for name, x in compat.children(module).items() if x is None]
    unexpected = [key for key in state.keys() - expected if not key.startswith(tuple(absent_children))]
    return bool(unexpected or expected - optional - state.keys())


def _load_or_refuse(
    model: nn.Module, state_dict: Mapping[str, Any], *, strict: bool, assign: bool, why_not: str = ""
) -> Any:
    """`why_not` is a reason to refuse even if `load_into` could load it."""
    call = Call("load_into", ["model", "state_dict"], {} if strict else {"strict": False})
    is_nested = any(
        isinstance(x, Mapping) and not key.endswith(compat.EXTRA_STATE) for key, x in state_dict.items()
    )
    if assign or is_nested or why_not:
        with open_any(state_dict, None) as checkpoint:
            plan = Plan(describe(model, None), ValueLoader(checkpoint), Rules(), call)
            report = plan.report("The model was not changed.")
        if entry := plan.jobs[()].path:
            why_not = f"the weights lie in the entry {quoted(dotted(entry))}, and not at the top"
        elif assign:
            why_not = "load_into copies, and assign=True does not"
        if why_not:
            advice = f"\nThe model was not changed, as {why_not}. To load it:\n  load_into(model, state_dict)"
            _refuse(model, f"{report}{advice if report.ok else ''}", report)
    try:
        report = load_for(call, model, state_dict, LoadOptions(strict=bool(strict)))
    except MismatchError as error:
        if error.target_changed:
            raise
        _refuse(model, str(error), error.report)
    return compat.incompatible_keys(report.missing_keys, report.unexpected_keys)


def _refuse(model: nn.Module, text: str, report: Report) -> NoReturn:
    """The diff follows one line in torch's own words, which some callers look for."""
    kind = type(model).__name__
    resized = [key for key, mismatch in report.mismatched.items() if mismatch.cause == "shape"]
    findings = {
        "Missing key(s) in state_dict:": list(map(quoted, report.missing_keys)),
        "Unexpected key(s) in state_dict:": list(map(quoted, report.unexpected_keys)),
        "size mismatch for": resized,
    }
    words = "".join(f" {start} {listing(keys, 2)}." for start, keys in findings.items() if keys)
    # A caller that catches this error may count on torch, which loads the keys that fit before it raises.
    log.warning("load_state_dict has refused a state dict for %s, and has loaded no part of it.", kind)
    raise MismatchError(f"Error(s) in loading state_dict for {kind}:{words}\n{text}", report) from None
