"""A state dict with the wrappers that one model has, as torch's own `load_state_dict` needs it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from .._core import compat
from .._matching import keys
from .._matching.rules import Rules
from .._state import wrappers
from .._state.wrappers import ModulePosition


def respelled(state: Mapping[str, Any], layout: Sequence[ModulePosition]) -> Mapping[str, Any]:
    """The same values in the same order. It is `state` itself, unless other wrappers let more of its keys match."""
    spelled = wrappers.wrapped_keys(layout)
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
