"""What an object leads to, and so what its code is able to see and to change."""

from __future__ import annotations

import contextlib
import enum
import functools
import gc
import io
import logging
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import compat
from ..._core.tree import SCALARS
from ..._state import closures
from ..._state.model_keys import all_tensors
from ..._transfer.views import MemoryRanges, storage_key

LOCKS = (type(threading.Lock()), type(threading.RLock()))
CODE = (types.FunctionType, types.MethodType, functools.partial, weakref.ref)
_LONGEST = 10_000  # a container of more items is data, such as a vocabulary, and is not looked into
_MOST_FUNCTIONS = 300  # code that calls into a large library leads to the whole program
ANYTHING = object()  # stands for all that `reachable` has not followed, and so may be any part of the target
# Code that uses one of these may take any member of a class or of a Python module, by a name that it computes.
# So may code that calls `getattr` with a name that is no constant.
_TAKES_ANY_MEMBER = frozenset({"vars", "__dict__", "__getattribute__", "attrgetter", "methodcaller"})
# Code that uses one of these may find any object of the program.
_FINDS_ANYTHING = frozenset({"import_module", "_getframe", "currentframe", "get_objects", "get_referrers"})
_BUILTINS_THAT_FIND_ANYTHING = frozenset({"globals", "eval", "exec", "__import__"})
# These are part of the program, and hold nothing that a load could change.
_INERT = (
    type, types.ModuleType, types.BuiltinFunctionType, types.CodeType, enum.Enum, logging.Logger,
    logging.LoggerAdapter, torch.device, torch.layout, torch.memory_format, torch.qscheme, range, slice,
)  # fmt: skip
# These are reached, but not looked into: inside is machinery, or the whole program.
_ENDS = (io.IOBase, types.FrameType, types.GeneratorType, types.TracebackType)


def reachable(roots: Iterable[Any], *, through_code: bool = False) -> Iterator[Any]:
    """The roots, and each object that their attributes and items lead to, once, the nearest first.

    `through_code` also follows what copying does not copy: weak references, what functions hold on to, and the
    members of classes and Python modules that those functions name. The walk ends in `ANYTHING` if that is too
    much code, or code that may find any object. A module's empty tables of hooks are left out, for speed.
    """
    queue, seen, members = deque(roots), {}, _NamedMembers()
    followed: set[types.CodeType] = set()
    while queue and len(followed) <= _MOST_FUNCTIONS:
        obj = queue.popleft()
        cls: type = type(obj)
        if through_code and cls not in SCALARS:
            queue += members.of(obj if issubclass(cls, (type, types.ModuleType)) else cls)
        kind = "end" if through_code and cls is types.ModuleType and not is_torchs(obj) else _kind(cls)
        if kind is None or id(obj) in seen:
            continue
        seen[id(obj)] = obj
        if through_code and (obj is sys.modules or (kind == "function" and _may_find_anything(obj))):
            yield ANYTHING
            return
        if kind != "proxy":
            yield obj
        if kind == "object" or (kind == "collection" and len(obj) <= _LONGEST):
            queue += gc.get_referents(obj)
        elif kind == "module":
            queue += [value for name, value in vars(obj).items() if name not in compat.BOOKKEEPING or value]
            queue += (*compat.children(obj).values(), *class_data(type(obj)).values())
        elif kind == "tensor":
            queue += vars(obj).values()
        elif through_code and kind == "function":
            queue += closures.held_by(obj)
            if not is_torchs(obj):
                followed.add(obj.__code__)
                queue += (*vars(obj).values(), *closures.used_from_elsewhere(obj), *members.named_by(obj))
        elif kind == "array":  # it may be a view of a tensor
            queue.append(obj.base)
        elif through_code and kind in ("reference", "proxy"):
            with contextlib.suppress(ReferenceError):
                queue.append(obj() if kind == "reference" else obj.__repr__.__self__)
    if queue:
        yield ANYTHING


def _may_find_anything(function: types.FunctionType) -> bool:
    if is_torchs(function):
        return False
    names = closures.names_in(function.__code__)
    # `model.eval()` is no such use.
    builtins = _BUILTINS_THAT_FIND_ANYTHING & closures.loaded_globals(function)
    uses_sys_modules = "modules" in names and closures.reads_sys_modules(function.__code__)
    return bool(builtins or names & _FINDS_ANYTHING or uses_sys_modules)


class _NamedMembers:
    """The members of some classes and Python modules that some functions name, such as `Registry.model`.

    Both grow during a walk. Each method returns the members that its argument adds.
    """

    def __init__(self) -> None:
        self._names = {"__call__"}
        self._takes_any = False
        self._spaces: dict[int, Any] = {}

    def of(self, space: Any) -> list[Any]:
        if id(space) in self._spaces:
            return []
        owners = [
            owner for owner in (space.__mro__ if isinstance(space, type) else [space]) if not is_torchs(owner)
        ]
        self._spaces[id(space)] = owners
        return self._named_in(owners)

    def named_by(self, function: types.FunctionType) -> list[Any]:
        names = closures.names_in(function.__code__)
        constant = closures.constant_getattr_names(function.__code__) if "getattr" in names else frozenset()
        new = names.union(constant or ()) - self._names
        self._names |= new
        owners = (owner for each in self._spaces.values() for owner in each)
        if not self._takes_any and (constant is None or new & _TAKES_ANY_MEMBER):
            self._takes_any = True
            return self._named_in(owners)
        return [table[name] for table in map(vars, owners) for name in new if name in table]

    def _named_in(self, owners: Iterable[Any]) -> list[Any]:
        return [
            value
            for owner in owners
            for name, value in list(vars(owner).items())
            if name in self._names or (self._takes_any and not name.startswith("__"))
        ]


def is_torchs(obj: Any) -> bool:
    """Whether a function, a class or a module is torch's or Python's own, and so keeps nothing of the caller's."""
    if not issubclass(type(obj), (types.FunctionType, type, types.ModuleType)):
        return False
    return _is_known_package(str(obj.__name__ if isinstance(obj, types.ModuleType) else obj.__module__))


@functools.lru_cache(maxsize=1024)
def _is_known_package(module: str) -> bool:
    package = module.partition(".")[0]
    return package in ("torch", "portable_ckpt", "numpy") or package in sys.stdlib_module_names


@functools.lru_cache(maxsize=1024)
def _kind(cls: type) -> str | None:
    """How `reachable` treats the objects of a class. None: not at all."""
    if cls in SCALARS or issubclass(cls, _INERT):
        return None
    if issubclass(cls, _ENDS) or is_numpy_generator(cls):
        return "end"
    if cls.__name__ == "ndarray":
        return "array"
    kinds: dict[str, Any] = {
        "module": nn.Module,
        "tensor": Tensor,
        "collection": (dict, list, set, tuple, frozenset, deque),
        "function": types.FunctionType,
        "reference": weakref.ref,
        "proxy": weakref.ProxyTypes,
    }
    return next((kind for kind, bases in kinds.items() if issubclass(cls, bases)), "object")


def attributes_of(obj: Any) -> dict[str, Any] | None:
    """An object's own `__dict__`. A proxy's `__getattr__`, which would give another's, is not asked."""
    with contextlib.suppress(AttributeError):
        if type(attributes := object.__getattribute__(obj, "__dict__")) is dict:
            return attributes
    return None


def has_unseen_items(obj: Any) -> bool:
    """Whether it is a container that is too long for `reachable` to look into, and holds more than scalars."""
    cls: type = type(obj)
    is_long = _kind(cls) == "collection" and len(obj) > _LONGEST
    return is_long and not SCALARS.issuperset(map(type, obj.values() if isinstance(obj, dict) else obj))


def is_numpy_generator(cls: type) -> bool:
    return str(cls.__module__).startswith("numpy.random")


@functools.lru_cache(maxsize=256)
def _class_data_names(cls: type) -> list[str]:
    own = (base for base in cls.__mro__ if base.__module__.partition(".")[0] != "torch")
    pairs = (pair for base in own for pair in vars(base).items())
    return [
        name
        for name, value in pairs
        if isinstance(value, (dict, list, set, deque)) and not name.startswith("__")
    ]


def class_data(cls: type) -> dict[str, Any]:
    """The containers that a class keeps for all its instances, which `self.name` finds too."""
    return {name: getattr(cls, name, None) for name in _class_data_names(cls)}


def seen_by_code(module: nn.Module) -> Iterator[Any]:
    """All that a module's loading code can get at, as far as can be told without running it."""
    classes = {type(inner): inner for inner in module.modules()}
    methods = [method for inner in classes.values() for method in compat.loading_methods(inner)]
    return reachable([module, *methods], through_code=True)


class LiveTarget:
    """The objects of a target, to ask whether something is a part of one. Nothing is looked at until then."""

    def __init__(self, objects: Collection[Any]) -> None:
        self._models = [obj for obj in objects if isinstance(obj, nn.Module)]
        self._others = [obj for obj in objects if not isinstance(obj, nn.Module)]
        self._seen: dict[int, list[Any]] = {}  # by the id of a hooked module

    def seen_by(self, hooked: nn.Module) -> list[Any]:
        """`seen_by_code`, walked once for each hooked module."""
        if id(hooked) not in self._seen:
            self._seen[id(hooked)] = list(seen_by_code(hooked))
        return self._seen[id(hooked)]

    @functools.cached_property
    def parts(self) -> dict[int, Any]:
        """By id, all that the modules lead to and that code could change. A class's own data is no part."""
        found = {
            id(obj): obj for obj in reachable(self._models) if type(obj) not in (tuple, frozenset, *CODE)
        }
        for cls in {type(obj) for obj in found.values() if isinstance(obj, nn.Module)}:
            for shared in reachable(class_data(cls).values()):
                found.pop(id(shared), None)
        return found

    @functools.cached_property
    def weights(self) -> MemoryRanges:
        return MemoryRanges(tensor for model in self._models for tensor in all_tensors(model))

    @functools.cached_property
    def _modules(self) -> set[int]:
        return {id(module) for model in self._models for module in model.modules()}

    @functools.cached_property
    def _of_others(self) -> set[int]:
        """The ids of the objects that are no modules, and of the containers and tensors in their attributes."""
        values = (value for obj in self._others for value in getattr(obj, "__dict__", {}).values())
        held = (value for value in values if issubclass(type(value), (dict, list, deque, Tensor)))
        return set(map(id, (*self._others, *held)))

    def moved(self) -> None:
        """Forget where the weights lie, as they may have moved to another device, or off `meta`."""
        vars(self).pop("weights", None)

    def any_in(self, objects: Iterable[Any]) -> bool:
        """Whether any of these is a part of the modules, or a tensor on their memory."""
        return any(
            obj is ANYTHING
            or id(obj) in self.parts
            or (isinstance(obj, Tensor) and self.weights.touches(obj))
            for obj in objects
        )

    def is_seen_by(self, obj: Any) -> bool:
        """Whether the code of an object that is no module may get at any part of the modules."""
        classes = (cls for cls in type(obj).__mro__ if not is_torchs(cls))
        methods = [member for cls in classes for name, member in vars(cls).items() if name != "__init__"]
        seen = list(reachable([obj, *methods], through_code=True))
        may_hide_weights = (has_unseen_items(each) or type(each) is types.GeneratorType for each in seen)
        return self.any_in(seen) or any(may_hide_weights)

    def others_seen_from(self, model: nn.Module, hooked: nn.Module) -> bool:
        """Whether a hooked module of one model leads to another object of the target, such as an optimizer."""
        if len(self._models) == 1 and not self._others:
            return False
        seen = self.seen_by(hooked)
        if seen[-1] is ANYTHING:
            return True
        if any(id(obj) in self._of_others and not isinstance(obj, nn.Parameter) for obj in seen):
            return True
        outside = {id(obj) for obj in seen if id(obj) in self._modules} - set(map(id, hooked.modules()))
        return bool(outside) and not outside <= set(map(id, model.modules()))

    def sees_outside(self, hooked_modules: Collection[nn.Module], model: nn.Module) -> bool:
        """Whether the code of any hooked module can see weights outside that module, by a reference or a tie."""
        owners: dict[Any, set[int]] = {}
        for module in model.modules():
            owners[id(module)] = {id(module)}
            for _, tensor, _ in compat.own_tensors(module):
                owners.setdefault(storage_key(tensor), set()).add(id(module))
        for hooked in hooked_modules:
            inside = {id(module) for module in hooked.modules()}
            for obj in self.seen_by(hooked):
                key = storage_key(obj) if isinstance(obj, Tensor) else id(obj)
                if obj is ANYTHING or (key in owners and not owners[key] <= inside):
                    return True
        return False
