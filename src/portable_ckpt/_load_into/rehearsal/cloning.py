"""Copying a module for a rehearsal, with its tensors on `meta` or in full."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
import types
import weakref
from collections import ChainMap, OrderedDict
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ... import _compat
from ..._errors import log, summarised
from ..._state import closures
from ..._state.inventory import all_tensors
from .reach import LOCKS, LiveTarget, attributes_of, class_data, reachable, seen_by_code
from .tensor_watch import ReachesOutside


def twin_of(tensor: Tensor, *, on_meta: bool) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        lazy: Any = type(tensor)
        twin: Tensor = lazy(tensor.requires_grad, device="meta" if on_meta else "cpu", dtype=tensor.dtype)
        return twin
    if on_meta:
        twin = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    elif tensor.is_meta:
        twin = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    else:
        twin = tensor.detach().clone()
    if not _compat.has_dispatch(tensor):
        return _compat.as_class_of(tensor, twin)
    return nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin


class Unavailable:
    """Stands in a copy for an attribute that cannot be copied, such as an open file. It notes any use."""

    used = False

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        vars(self)["used"] = True
        raise ReachesOutside

    __getattr__ = __setattr__ = __repr__ = __call__ = __bool__ = __enter__ = __exit__ = __eq__ = __hash__ = (
        _refuse
    )
    __iter__ = __next__ = __len__ = __contains__ = __getitem__ = __setitem__ = __delitem__ = _refuse


class Clone:
    """A deep copy of a module that leads back to no live part of the target.

    `copy.copy` would not do: its hooks would still receive the original.

    Attributes:
        module: The copy.
        originals: By the id of each of its tensors, that tensor and the one that it stands for.
        stand_ins: By the id of each attribute that could not be copied, what it has in its place.

    Raises:
        ReachesOutside: There can be no such copy.
    """

    def __init__(self, module: nn.Module, live: LiveTarget, *, on_meta: bool) -> None:
        self.originals: dict[int, tuple[Tensor, Tensor]] = {}
        self.stand_ins: dict[int, Unavailable] = {}
        self._live, seen = live, list(seen_by_code(module))
        try:
            memo = self._twins(module, seen, on_meta)
            try:
                self.module = self._copy(module, seen, dict(memo))
            except Exception:
                self.stand_ins |= _stand_ins(module, memo)
                self.module = self._copy(module, seen, memo | self.stand_ins)
        except Exception as error:
            log.debug("%s cannot be copied: %s", type(module).__name__, summarised(error))
            raise ReachesOutside from None
        if live.any_in(seen_by_code(self.module)):
            self.discard()
            raise ReachesOutside

    def discard(self) -> None:
        """Free the copy's tensors now. Hooks often put a module in a cycle, which would keep them."""
        for module in list(self.module.modules()):
            if id(module) not in self._live.parts:
                vars(module).clear()

    def _twins(self, module: nn.Module, seen: list[Any], on_meta: bool) -> dict[int, Any]:
        """What `deepcopy` is to use for the tensors and the locks, by their ids."""
        # Most of its time would go into the modules' empty tables of hooks.
        tables = (vars(inner).get(name) for inner in module.modules() for name in _compat.BOOKKEEPING)
        memo: dict[int, Any] = {
            id(t): type(t)() for t in tables if type(t) in (OrderedDict, dict, set) and not t
        }
        others = (obj for obj in seen if on_meta and isinstance(obj, Tensor) and id(obj) in self._live.parts)
        for tensor in (*all_tensors(module), *others):
            if id(tensor) not in memo:
                plain = (
                    nn.parameter.is_lazy(tensor) or _compat.has_memory(tensor) or _compat.is_dtensor(tensor)
                )
                twin = memo[id(tensor)] = twin_of(tensor, on_meta=on_meta) if plain else copy.deepcopy(tensor)
                self.originals[id(twin)] = twin, tensor
        for lock in (obj for obj in seen if type(obj) in LOCKS):
            memo[id(lock)] = threading.RLock()
        for obj in seen:
            if hasattr(type(obj), "__del__") and not isinstance(obj, Tensor):
                if isinstance(obj, nn.Module):
                    raise ReachesOutside
                # The end of its copy might close or delete something that the original still needs.
                memo[id(obj)] = self.stand_ins[id(obj)] = Unavailable()
            elif _is_singleton(obj):  # `deepcopy` would put the copies of its attributes into the original
                memo[id(obj)] = obj
        return memo

    def _copy(self, module: nn.Module, seen: list[Any], memo: dict[int, Any]) -> nn.Module:
        # `deepcopy` shares functions and weak references. Those that lead to the target must lead to the copy.
        functions = [obj for obj in seen if type(obj) is types.FunctionType and self._leads_back(obj)]
        cells = {
            id(cell): (cell, types.CellType())
            for function in functions
            for cell in function.__closure__ or ()
            if self._leads_back(cell)
        }
        twins: dict[int, Any] = {}
        for function in functions:
            closure = tuple(
                cells[id(cell)][1] if id(cell) in cells else cell for cell in function.__closure__ or ()
            )
            named = closures.named_globals(function).values()
            space = dict(function.__globals__) if any(map(self._leads_back, named)) else function.__globals__
            twins[id(function)] = types.FunctionType(
                function.__code__, space, function.__name__, None, closure
            )
        memo |= twins
        for inner in module.modules():  # copying a DDP would build a second reducer, which is collective
            if isinstance(inner, nn.parallel.DistributedDataParallel):
                memo[id(inner)] = stand_in = nn.DataParallel.__new__(nn.DataParallel)
                nn.Module.__init__(stand_in)
                stand_in.module = copy.deepcopy(inner.module, memo)
        clone = copy.deepcopy(module, memo)

        def followed(value: Any) -> Any:
            return twins.get(id(value)) or (copy.deepcopy(value, memo) if self._leads_back(value) else value)

        for old, new in cells.values():
            new.cell_contents = followed(old.cell_contents)
        for function in functions:
            twin = twins[id(function)]
            twin.__defaults__ = tuple(map(followed, function.__defaults__ or ()))
            twin.__kwdefaults__ = {
                name: followed(value) for name, value in (function.__kwdefaults__ or {}).items()
            }
            twin.__globals__.update(
                {name: followed(v) for name, v in closures.named_globals(function).items()}
            )
        for twin, tensor in self.originals.values():
            if not _compat.has_dispatch(tensor):
                vars(twin).update({name: copy.deepcopy(value, memo) for name, value in vars(tensor).items()})
        for original in seen:
            if isinstance(original, nn.Module) and isinstance(twin := memo.get(id(original)), type(original)):
                self._complete(twin, original, memo)
        if twins:
            for part in _made_anew(seen, memo):
                _swap_functions(part, twins)
        return clone

    def _complete(self, twin: nn.Module, original: nn.Module, memo: dict[int, Any]) -> None:
        """Give one module of the copy the attributes that `deepcopy` shares or loses."""
        own = vars(twin)
        for name, value in class_data(type(original)).items():
            own.setdefault(name, copy.deepcopy(value, memo))
        for name, value in vars(original).items():
            if type(value) is weakref.ref and isinstance(target := memo.get(id(value())), nn.Module):
                own[name] = weakref.ref(target)
            elif (
                own.get(name) is None and value is not None and not callable(value)
            ):  # `__getstate__` left it out
                own[name] = self.stand_ins.setdefault(id(value), Unavailable())

    def _leads_back(self, obj: Any) -> bool:
        return self._live.any_in(reachable([obj], through_code=True))


def _is_singleton(obj: Any) -> bool:
    """Whether the new object that `deepcopy` would ask its class for has the very same attributes."""
    cls: Any = type(obj)
    if (
        isinstance(cls.__new__, types.FunctionType)
        and not hasattr(cls, "__deepcopy__")
        and attributes_of(obj)
    ):
        with contextlib.suppress(Exception):  # it needs arguments
            return attributes_of(cls.__new__(cls)) is attributes_of(obj)
    return False


def _made_anew(seen: list[Any], memo: dict[int, Any]) -> list[Any]:
    """The copies of these objects and their tables of attributes, less those that an original shares."""
    live = {id(part): part for obj in seen for part in (obj, attributes_of(obj))}
    copies = (memo[id(obj)] for obj in seen if id(obj) in memo)
    return [part for obj in copies for part in (obj, attributes_of(obj)) if id(part) not in live]


def _swap_functions(copied: Any, twins: dict[int, types.FunctionType]) -> None:
    """From Python 3.14 on, `deepcopy` keeps a function whatever its memo says."""

    def swapped(value: Any) -> Any:
        return twins.get(id(value), value)

    if type(copied) is list:
        copied[:] = map(swapped, copied)
    elif type(copied) is functools.partial:
        copied.__setstate__(  # type: ignore[attr-defined]
            (swapped(copied.func), tuple(map(swapped, copied.args)), copied.keywords, vars(copied))
        )
    elif isinstance(copied, dict):
        for name in [name for name, value in copied.items() if id(value) in twins]:
            copied[name] = swapped(copied[name])


def _stand_ins(module: nn.Module, memo: dict[int, Any]) -> dict[int, Unavailable]:
    """By id, something to put in the place of each attribute that cannot be copied."""
    known = memo | {id(inner): inner for inner in module.modules()}
    found = {}
    for inner in module.modules():
        for value in vars(inner).values():
            try:
                copy.deepcopy(value, ChainMap({}, known))  # type: ignore[arg-type]
            except Exception:
                found[id(value)] = Unavailable()
    return found
