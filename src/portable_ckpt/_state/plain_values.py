"""Restoring the entries of a state that have no `load_state_dict`: numbers, text, lists, arrays and other data."""

from __future__ import annotations

import enum
import pickle
import sys
from collections import deque
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from .._core import compat
from .._core.errors import dotted, quoted
from .._core.nests import members, rebuilt, walk_nest
from .._core.tree import SCALARS, KeyPath
from .capture import is_stateful
from .randomness import is_generator

# The keys that tell the state dicts of torch's objects. These are copies, so filling one changes no object.
_STATE_DICTS = {
    "optimizer": {"state", "param_groups"},
    "scheduler": {"last_epoch", "_last_lr"},
    "scaler": {"scale", "growth_factor"},
}


class PlainValue:
    """Stands for such an entry in a target. A load hands it the saved value, and `put_back` then applies that."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def state_dict(self) -> Any:
        return self.value

    def load_state_dict(self, state: Any) -> None:
        self.value = state


def as_target(state: Any, path: KeyPath = ()) -> Any:
    """A target for `load_into` with the same paths as `state`, and a `PlainValue` for each entry that needs one."""
    for kind, keys in _STATE_DICTS.items():
        if isinstance(state, dict) and state.keys() >= keys:
            raise TypeError(
                f"{quoted(dotted(path) or 'The state')} is the state dict of the {kind}, and filling it would not "
                f"change the {kind}. Pass the {kind} itself."
            )
    is_container = isinstance(state, (dict, list, tuple) if path else (Mapping, list, tuple))
    if is_stateful(state) or (not is_container and _must_fit(state)):
        return state
    if not is_container:
        # A scalar may have become a number, and an empty tensor may have grown.
        has_a_shape = isinstance(state, Tensor) and state.dim() > 0 and state.numel() > 0
        return state if has_a_shape or not path else PlainValue(state)
    if path and not any(_must_fit(value) for _, value in walk_nest(state)):
        return PlainValue(state)
    entries = state.items() if isinstance(state, Mapping) else members(state)
    target = {key: as_target(value, (*path, key)) for key, value in entries}
    is_fixed = not path and not isinstance(state, (MutableMapping, list))
    if is_fixed and any(
        isinstance(entry, PlainValue) and not torch.is_tensor(entry.value) for entry in target.values()
    ):
        raise TypeError(
            f"Numbers and other plain values cannot be restored into a {type(state).__name__}. Use a dict."
        )
    return target


def _must_fit(value: Any) -> bool:
    """Whether other objects depend on a value, so that it is loaded in place or the load is refused."""
    if isinstance(value, Tensor):
        return (value.requires_grad and value.is_leaf) or type(value) is not Tensor or value.is_meta
    if isinstance(value, dict) and (
        hasattr(value, compat.METADATA)
        or any("." in str(key) and torch.is_tensor(x) for key, x in value.items())
    ):
        return True  # a module's state dict
    return is_stateful(value) or is_generator(value)


def put_back(state: Any, target: Any, filled: set[int]) -> Any:
    """Give `state` the values that its target was loaded with. Returns `state`, or what must take its place.

    `filled` holds the ids of the objects that have their values already.
    """
    if isinstance(target, PlainValue):
        return _refilled(state, target.value, filled)
    if target is state:
        return state
    new = {key: put_back(state[key], entry, filled) for key, entry in target.items()}
    changes = {key: value for key, value in new.items() if value is not state[key]}
    if isinstance(state, tuple) and changes:
        return rebuilt(state, changes)
    for key, value in changes.items():
        state[key] = value
    return state


def _refilled(old: Any, new: Any, filled: set[int]) -> Any:
    """`old` with the contents of `new`, so that other names for it see them. Or `new`, if that cannot be done."""
    if old is new or type(old) is not type(new) or type(old) in SCALARS or isinstance(old, enum.Enum):
        return new
    if id(old) in filled:  # two entries have started as one object, and may have parted since
        return old if pickle.dumps(old) == pickle.dumps(new) else new
    filled.add(id(old))
    if isinstance(old, dict):
        values = {
            key: _refilled(old[key], value, filled) if key in old else value for key, value in new.items()
        }
        old.clear()
        for key, value in values.items():  # a `Counter` would add in `update`
            old[key] = value
    elif isinstance(old, (list, deque, tuple)):
        items = [*(_refilled(ours, theirs, filled) for ours, theirs in zip(old, new)), *list(new)[len(old) :]]
        if isinstance(old, tuple):
            return rebuilt(new, dict(enumerate(items)))
        old.clear()
        old.extend(items)
    elif isinstance(old, set):
        old.clear()
        old.update(new)
    elif not (_fill_array(old, new) or _fill_object(old, new, filled)):
        return new
    return old


def _fill_array(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and old.is_leaf and compat.has_memory(old) and compat.has_memory(new):
        if fits := (old.shape, old.dtype) == (new.shape, new.dtype) and 0 not in old.stride():
            with torch.inference_mode():
                old.copy_(new)
        return fits
    if (numpy := sys.modules.get("numpy")) is not None and isinstance(old, numpy.ndarray):
        if fits := (old.shape, old.dtype) == (new.shape, new.dtype) and old.flags.writeable:
            old[...] = new
        return bool(fits)
    return False


def _fill_object(old: Any, new: Any, filled: set[int]) -> bool:
    """An attribute that the file lacks keeps its value: the class has gained it since."""
    if callable(old) or hasattr(old, "__array__"):
        return False
    if hasattr(old, "__setstate__"):  # as for `random.Random`
        if has_state := (state := [*new.__reduce_ex__(2), None][2]) is not None:
            old.__setstate__(state)
        return has_state
    if not getattr(old, "__dict__", None) or hasattr(old, "__slots__"):
        return False
    vars(old).update(
        {name: _refilled(vars(old).get(name), value, filled) for name, value in vars(new).items()}
    )
    return True
