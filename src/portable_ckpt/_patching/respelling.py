"""A state dict with the wrappers that one model has, as torch's own `load_state_dict` needs it."""

from __future__ import annotations

import inspect
import types
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from .._core import compat
from .._matching import keys
from .._matching.rules import Rules, strip
from .._state import wrappers
from .._state.closures import function_of, names_in
from .._state.model_keys import ModelKeys, overrides_loading
from .._state.wrappers import ModulePosition


def respelled(state: Mapping[str, Any], layout: Sequence[ModulePosition]) -> Mapping[str, Any]:
    """The same values in the same order. It is `state` itself, unless other wrappers let more of its keys match."""
    if not any(place.segment for place in layout) and all(strip(key) == key for key in state):
        return state
    spelled = wrappers.wrapped_keys(layout)
    if any(compat.has_loading_code(place.module) for place in layout):  # it has keys beside its tensors
        spelled |= wrappers.with_wrappers(ModelKeys.current_state(layout[0].module), layout)
    if not (lacking := set(spelled.values()) - state.keys()):
        return state
    names = keys.align(state, spelled, spelled, Rules()).names
    new_keys = wrappers.with_wrappers(names.values(), layout)
    result = OrderedDict((new_keys[names[key]], value) for key, value in state.items())
    if lacking.isdisjoint(result) or len(result) < len(state):
        return state
    if (versions := getattr(state, compat.METADATA, None)) is not None:
        versions = keys.align_metadata(versions, names, (place.prefix[:-1] for place in layout))
        setattr(result, compat.METADATA, wrappers.versions_with_wrappers(versions, layout))
    return result


def passes_an_override(model: nn.Module, given: Iterable[str], respelled: Iterable[str]) -> bool:
    """Whether the model's own `load_state_dict` would have treated the new keys otherwise than the given ones.

    torch never calls the method of a module within a wrapper. A bare model's method has run already, and is taken to
    have missed a key if its code spells that key, or tests for its start.
    """
    if (inner := wrappers.peel(model, loading=True)) is not model:
        return overrides_loading(inner)
    pairs = list(zip(given, respelled))
    for code, texts in _own_code(model, "load_state_dict"):
        is_named = str.startswith if names_in(code) & {"startswith", "removeprefix"} else str.__eq__
        if any(is_named(new, text) and not is_named(old, text) for text in texts for old, new in pairs):
            return True
    return False


def mends_wrappers(model: object, *methods: str) -> bool:
    """Whether one of these methods spells a wrapper's segment, and so expects the keys as they were saved."""
    texts = (text for name in methods for _, texts in _own_code(model, name) for text in texts)
    return any(not compat.WRAPPER_SEGMENTS.isdisjoint(text.split(".")) for text in texts)


def _own_code(model: object, name: str) -> Iterator[tuple[types.CodeType, list[str]]]:
    """The code of each override of a method, with the strings in it."""
    for owner in (model, *type(model).__mro__):
        method = None if owner is nn.Module else getattr(owner, "__dict__", {}).get(name)
        if method and (function := function_of(inspect.unwrap(method))):
            yield function.__code__, list(_texts_in(function.__code__))


def _texts_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, types.CodeType):
        yield from _texts_in(constant.co_consts)
    elif isinstance(constant, (tuple, frozenset)):
        for part in constant:
            yield from _texts_in(part)
