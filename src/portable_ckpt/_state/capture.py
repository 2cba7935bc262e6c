"""Replacing the modules and other stateful objects in a nest of containers with their state."""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from torch import Tensor, nn
from torch.utils.data import DataLoader

from .. import _compat
from .._errors import USE_A_GROUP, CheckpointError
from .._tree import SCALARS, Path
from . import wrappers

_REBUILT = (dict, list, OrderedDict, defaultdict)  # any other subclass may be read-only, and becomes plain


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def is_stateful(obj: object) -> bool:
    if type(obj) in SCALARS or type(obj) in (dict, list, tuple) or isinstance(obj, (type, Tensor)):
        return False
    try:
        return callable(getattr(obj, "state_dict", None)) and callable(getattr(obj, "load_state_dict", None))
    except Exception:  # a config class whose __getattr__ raises KeyError
        return False


def peek(obj: Stateful) -> Any:
    """An object's present state, if asking for it is harmless and works."""
    if isinstance(obj, DataLoader):  # it would start its workers, and draw random numbers
        return None
    try:
        return obj.state_dict()
    except Exception:  # it has none until it is fitted or loaded
        return None


def members(obj: object) -> Iterable[tuple[Any, Any]]:
    if isinstance(obj, dict):
        return obj.items()
    return enumerate(obj) if isinstance(obj, (list, tuple)) else ()


class Capture:
    """`root` is the object with state in place of what is stateful. The original is not changed."""

    def __init__(
        self, obj: Any, *, keep_modules: bool = False, special: Callable[[Any], Any] | None = None
    ) -> None:
        self.stateful: dict[Path, Any] = {}
        self.wrappers: dict[int, list[tuple[str, str]]] = {}  # by the id of each module
        self.keeps_modules = keep_modules
        self._special = special  # gives the state of objects that it knows better, and else None
        self._done: dict[int, tuple[Any, Any]] = {}
        self.root = self._replace(obj, (), _holders(obj))

    @property
    def modules(self) -> dict[Path, nn.Module]:
        return {path: obj for path, obj in self.stateful.items() if isinstance(obj, nn.Module)}

    def _replace(self, obj: Any, path: Path, holders: set[int]) -> Any:
        if id(obj) not in holders or (self.keeps_modules and isinstance(obj, nn.Module)):
            return obj
        if stateful := is_stateful(obj):
            self.stateful[path] = obj
        if id(obj) in self._done:
            return self._done[id(obj)][1]
        result: Any
        if isinstance(obj, nn.Module):
            # Only those with children can be wrappers, and keeping the rest would feed the garbage collector.
            parents = [place for place in wrappers.places(obj) if _compat.children(place.module)]
            wrappers.refuse_fsdp1(parents)
            found = self.wrappers[id(obj)] = wrappers.describe(parents)
            result = wrappers.bare_state_dict(obj) if found else obj.state_dict()
        elif stateful:
            self._done[id(obj)] = obj, None  # its state may refer back to it
            if _compat.is_zero(obj) and self._special is None:
                raise CheckpointError(
                    f"A ZeroRedundancyOptimizer holds only this rank's share. {USE_A_GROUP}"
                )
            state = (self._special and self._special(obj)) or obj.state_dict()
            result = self._replace(state, path, _holders(state))
        elif isinstance(obj, tuple):
            values = [self._replace(value, (*path, key), holders) for key, value in members(obj)]
            result = type(obj)(*values) if hasattr(obj, "_fields") else type(obj)(values)
        else:
            result = copy.copy(obj) if type(obj) in _REBUILT else {**obj} if isinstance(obj, dict) else [*obj]
            self._done[id(obj)] = obj, result
            for key, value in members(obj):
                if id(value) in holders:
                    result[key] = self._replace(value, (*path, key), holders)
        self._done[id(obj)] = obj, result
        return result


def _holders(root: Any) -> set[int]:
    """The ids of the stateful objects, and of the containers that lead to one. Only these are rebuilt."""
    parents: dict[int, list[int]] = defaultdict(list)
    stack, found = [root], []
    while stack:
        obj = stack.pop()
        if is_stateful(obj):
            found.append(id(obj))
            continue
        for _, value in members(obj):
            if type(value) not in SCALARS and type(value) is not Tensor:
                if id(value) not in parents:
                    stack.append(value)
                parents[id(value)].append(id(obj))
    holders = set(found)
    while found:
        for parent in parents[found.pop()]:
            if parent not in holders:
                holders.add(parent)
                found.append(parent)
    return holders
