"""Restoring the entries of a state that have no `load_state_dict`: numbers, text, lists, arrays and settings."""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections import deque
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from .._errors import dotted, quoted
from .._nests import is_nest, members, rebuilt, walk_nest
from .._tree import KeyPath
from .capture import is_stateful
from .generators import is_generator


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
    if _is_loaded_in_place(state) or not (path or isinstance(state, (Mapping, list, tuple))):
        return state
    if isinstance(state, dict) and state.keys() >= {"state", "param_groups"}:
        raise TypeError(
            f"{quoted(dotted(path) or 'The state')} is an optimizer's state dict. Filling that would not change the "
            "optimizer: pass the optimizer itself."
        )
    if path and not any(_is_loaded_in_place(value) for _, value in walk_nest(state)):
        return PlainValue(state)
    entries = state.items() if isinstance(state, Mapping) else members(state)
    target = {key: as_target(value, (*path, key)) for key, value in entries}
    if not path and not isinstance(state, (MutableMapping, list)) and any(map(_is_plain, target.values())):
        raise TypeError(
            f"Numbers and other plain values cannot be restored into a {type(state).__name__}. Use a dict."
        )
    return target


def _is_loaded_in_place(value: Any) -> bool:
    return is_stateful(value) or isinstance(value, Tensor) or is_generator(value)


def _is_plain(entry: Any) -> bool:
    return isinstance(entry, PlainValue)


def data_classes_in(target: Any) -> list[type]:
    """The dataclasses, enums and named tuples among the plain values. A caller who wants them back trusts them."""
    values = [entry.value for _, entry in walk_nest(target) if _is_plain(entry)]
    return list(dict.fromkeys(_data_classes(values, set())))


def _data_classes(nest: Any, seen: set[int]) -> Iterator[type]:
    for _, value in walk_nest(nest):
        if isinstance(value, enum.Enum) or (isinstance(value, tuple) and hasattr(value, "_fields")):
            yield type(value)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type) and id(value) not in seen:
            seen.add(id(value))
            yield type(value)
            yield from _data_classes(
                [getattr(value, each.name, None) for each in dataclasses.fields(value)], seen
            )


def put_back(state: Any, target: Any) -> Any:
    """Give `state` the values that its target was loaded with. Returns `state`, or what must take its place."""
    if _is_plain(target):
        return _refilled(state, target.value)
    if target is state:
        return state
    new = {key: put_back(state[key], entry) for key, entry in target.items()}
    changes = {key: value for key, value in new.items() if value is not state[key]}
    if isinstance(state, tuple) and changes:
        return rebuilt(state, changes)
    for key, value in changes.items():
        state[key] = value
    return state


def _refilled(old: Any, new: Any) -> Any:
    """`old` with the contents of `new`, so that other names for it see them. Or `new`, if that cannot be done."""
    if old is new or type(old) is not type(new):
        return new
    if (numpy := sys.modules.get("numpy")) is not None and isinstance(old, numpy.ndarray):
        if (old.shape, old.dtype) != (new.shape, new.dtype) or not old.flags.writeable:
            return new
        old[...] = new
    elif isinstance(old, dict):
        values = {key: _refilled(old[key], value) if key in old else value for key, value in new.items()}
        old.clear()
        for key, value in values.items():
            old[key] = value
    elif isinstance(old, (list, deque, bytearray)):
        values_in_order = [*map(_refilled, old, new), *list(new)[len(old) :]]
        old.clear()
        old.extend(values_in_order)
    elif isinstance(old, set):
        old.clear()
        old.update(new)
    elif hasattr(old, "__dict__") and not (
        callable(old) or is_nest(old) or isinstance(old, (enum.Enum, Tensor))
    ):
        _refilled(vars(old), vars(new))
    else:
        return new
    return old
