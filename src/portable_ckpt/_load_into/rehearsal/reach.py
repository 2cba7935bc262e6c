"""What an object leads to, and so what its code is able to see and to change."""

from __future__ import annotations

import enum
import functools
import gc
import logging
import threading
import types
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from ... import _compat
from ..._state import closures
from ..._transfer.views import Footprint, storage_key
from ..._tree import SCALARS

LOCKS = (type(threading.Lock()), type(threading.RLock()))
# These are part of the program, and hold nothing that a load could change.
_INERT = (
    type, types.ModuleType, types.BuiltinFunctionType, types.CodeType, enum.Enum, logging.Logger,
    logging.LoggerAdapter, torch.device, torch.layout, torch.memory_format, torch.qscheme, range, slice,
)  # fmt: skip
# These are reached, but not looked into: they lead to a whole data set, every parameter or the whole program.
_ENDS = (Tensor, Dataset, Optimizer, types.FrameType, types.GeneratorType, types.TracebackType)
CODE = (types.FunctionType, types.MethodType, functools.partial, weakref.ref)


def reachable(roots: Iterable[Any], *, through_code: bool = False) -> Iterator[Any]:
    """The roots, and each object that their attributes and items lead to, once.

    `through_code` also follows weak references, and what functions hold on to, which copying does not copy.
    """
    stack, seen = list(roots), {}
    while stack:
        obj = stack.pop()
        if type(obj) in SCALARS or id(obj) in seen or issubclass(type(obj), _INERT):
            continue
        seen[id(obj)] = obj
        yield obj
        if type(obj) is types.FunctionType:
            stack += closures.held_by(obj) if through_code else ()
        elif issubclass(type(obj), weakref.ref):
            stack += [obj()] if through_code else ()
        elif issubclass(type(obj), nn.Module) or not (
            issubclass(type(obj), _ENDS) or is_numpy_generator(obj)
        ):
            stack += gc.get_referents(obj)


def is_numpy_generator(obj: Any) -> bool:
    return str(type(obj).__module__).startswith("numpy.random")


def seen_by_code(module: nn.Module) -> Iterator[Any]:
    """All that a module's loading code can get at, as far as can be told without running it."""
    classes = {type(inner): inner for inner in module.modules()}
    methods = [method for inner in classes.values() for method in _compat.loading_methods(inner)]
    return reachable([module, *methods], through_code=True)


class LiveModules:
    """The modules of a target, to ask whether an object is a part of one. Nothing is looked at until then."""

    def __init__(self, models: Collection[nn.Module]) -> None:
        self._models = models

    @functools.cached_property
    def parts(self) -> dict[int, Any]:
        """By id, all that they lead to and that code could change."""
        return {id(obj): obj for obj in reachable(self._models) if type(obj) not in (tuple, frozenset, *CODE)}

    @functools.cached_property
    def _memory(self) -> Footprint:
        return Footprint(part for part in self.parts.values() if isinstance(part, Tensor))

    @functools.cached_property
    def _modules(self) -> set[int]:
        return {id(module) for model in self._models for module in model.modules()}

    def any_in(self, objects: Iterable[Any]) -> bool:
        """Whether any of these is a part of the modules, or a tensor on their memory."""
        return any(
            id(obj) in self.parts or (isinstance(obj, Tensor) and self._memory.touches(obj))
            for obj in objects
        )

    def weights_in(self, objects: Iterable[Any]) -> bool:
        """Whether any of these is one of the modules, or a tensor on their memory."""
        return any(
            id(obj) in self._modules or (isinstance(obj, Tensor) and self._memory.touches(obj))
            for obj in objects
        )

    def others_seen_from(self, model: nn.Module, unit: nn.Module) -> bool:
        """Whether a unit of one model leads to another of the models."""
        if len(self._models) == 1:
            return False
        foreign = [obj for obj in seen_by_code(unit) if id(obj) in self._modules]
        own = {id(module) for module in unit.modules()}
        if all(id(module) in own for module in foreign):
            return False
        own = {id(module) for module in model.modules()}
        return not all(id(module) in own for module in foreign)


def sees_outside(units: Collection[nn.Module], model: nn.Module) -> bool:
    """Whether the code of any unit can see weights of the model outside that unit, by a reference or a tie."""
    owners: dict[Any, set[int]] = {}
    for module in model.modules():
        owners[id(module)] = {id(module)}
        for _, tensor, _ in _compat.own_tensors(module):
            owners.setdefault(storage_key(tensor), set()).add(id(module))
    for unit in units:
        inside = {id(module) for module in unit.modules()}
        for obj in seen_by_code(unit):
            key = storage_key(obj) if isinstance(obj, Tensor) else id(obj)
            if key in owners and not owners[key] <= inside:
                return True
    return False
