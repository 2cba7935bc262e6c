"""Replacing the modules and other stateful objects in a nest of containers with their state."""

from __future__ import annotations

from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from .._core import compat
from .._core.errors import USE_A_GROUP, CheckpointError
from .._core.nests import map_nest, walk_nest
from .._core.tree import SCALARS, KeyPath
from . import loaders, randomness, wrappers
from .randomness import RandomState

_STATELESS = SCALARS | {dict, list, tuple, Tensor}


class Stateful(Protocol):
    """An object that can give its state, and take it back."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def is_stateful(obj: object) -> bool:
    if type(obj) in _STATELESS or isinstance(obj, (type, Tensor)):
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


def modules_in(state: Any, *, within_objects: bool) -> dict[KeyPath, nn.Module]:
    """The modules in a nest, by the paths that `Capture` would give them. `within_objects` asks each for its state."""
    modules, seen, unsearched = {}, set[int](), [(KeyPath(), state)]
    for at, nest in unsearched:
        for path, obj in walk_nest(nest):
            if isinstance(obj, nn.Module):
                modules[(*at, *path)] = obj
            elif within_objects and is_stateful(obj) and id(obj) not in seen:
                seen.add(id(obj))
                unsearched.append(((*at, *path), peek(obj)))
    return modules


class Capture:
    """A nest with the state of each stateful object in that object's place. The original is not changed.

    Objects of the classes `whole` stay as they are. So do generators, if modules do.

    Attributes:
        root: The new nest.
        stateful: The objects that were replaced, by their paths.
        wrappers: By the id of each module, where it had wrappers, and their classes.
    """

    def __init__(self, obj: Any, *, whole: tuple[type, ...] = (), in_group: bool = False) -> None:
        self.stateful: dict[KeyPath, Any] = {}
        self.wrappers: dict[int, list[tuple[str, str]]] = {}
        self._whole, self._in_group = whole, in_group
        self._states: dict[int, Any] = {}
        self._generators: dict[int, randomness.Generator] = {}
        self._has_loader = False
        self.root = self._replace(obj, (), is_callers=True)
        if self._has_loader:  # asking for its state may have drawn numbers since
            for each in self.stateful.values():
                if isinstance(each, (RandomState, randomness.Generator)):
                    self._states[id(each)].update(each.state_dict())

    @property
    def modules(self) -> dict[KeyPath, nn.Module]:
        return {path: obj for path, obj in self.stateful.items() if isinstance(obj, nn.Module)}

    def state_of(self, obj: Any) -> Any:
        return self._states[id(obj)]

    def _replace(self, nest: Any, at: KeyPath, *, is_callers: bool = False) -> Any:
        """A generator in an object's own state stays as it is, as that object will expect one back."""

        def state_for(path: KeyPath, obj: Any) -> Any:
            if (
                is_callers
                and type(obj) not in _STATELESS
                and not isinstance(obj, self._whole)
                and nn.Module not in self._whole
                and randomness.is_generator(obj)
            ):
                obj = self._generators.setdefault(id(obj), randomness.Generator(obj))
            if not is_stateful(obj) or isinstance(obj, self._whole):
                return obj
            self.stateful[(*at, *path)] = obj
            if id(obj) not in self._states:
                self._states[id(obj)] = None  # its state may refer back to it
                self._states[id(obj)] = self._take(obj, (*at, *path))
            return self._states[id(obj)]

        return map_nest(state_for, nest, plain=True)

    def _take(self, obj: Any, path: KeyPath) -> Any:
        if isinstance(obj, nn.Module):
            # Only those with children can be wrappers, and keeping the rest would feed the garbage collector.
            parents = [place for place in wrappers.places(obj) if compat.children(place.module)]
            wrappers.refuse_fsdp1(parents)
            found = self.wrappers[id(obj)] = wrappers.describe(parents)
            return wrappers.bare_state_dict(obj) if found else obj.state_dict()
        if isinstance(obj, DataLoader):
            self._has_loader = True
            return self._replace(loaders.state_of(obj), path)
        if not compat.is_zero(obj):
            return self._replace(obj.state_dict(), path)
        if not self._in_group:
            raise CheckpointError(f"A ZeroRedundancyOptimizer holds only this rank's share. {USE_A_GROUP}")
        return Optimizer.state_dict(obj)  # only its groups: the ranks fill in the rest together
