"""A record of live objects, to undo what the caller's own loading code does to them, or to say that we cannot."""

from __future__ import annotations

import array
import contextlib
import functools
import io
import pickle
import random
import sys
import types
import typing
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import compat
from ..._state import closures
from ..._state.model_keys import all_tensors
from ..._transfer.pieces import collapsed
from ..._transfer.views import view_key
from .reach import (
    CODE,
    LOCKS,
    attributes_of,
    has_unseen_items,
    is_numpy_generator,
    is_torchs,
    reachable,
)

CHEAP = 8 << 20  # bytes that are copied without asking whether it is needed

_CONTAINERS = (dict, list, set, deque, bytearray, array.array)
# What a parallel wrapper holds to talk to devices and to other ranks. No load changes these.
_CHANNELS = (torch.Stream, torch.cuda.Event, torch.cpu.Stream, getattr(torch.distributed, "ProcessGroup", ()))
_NO_STATE = (tuple, frozenset, types.CellType, *CODE, *LOCKS, *_CHANNELS)
_SETS_ANY_MEMBER = frozenset({"setattr", "delattr", "vars", "__dict__"})
_SAMPLED = 256
_ABSENT = object()
_IMMUTABLE = 1 << 8  # a flag of CPython's that most classes written in C have, and no others


class CannotUndo(Exception):
    """Loading code has run, and may have changed objects of the classes named, which cannot be put back."""


class Snapshot:
    """The state of all that some objects lead to: tensors, arrays, generators, containers and attributes.

    What the code does elsewhere, to a file on disk or to a global, is not the target's, and is not covered.

    Args:
        copied: The ids of tensors to copy whatever their size. Others are copied while that is cheap.
        skip: Says of a tensor that the caller restores its values, or has no need of them.
    """

    def __init__(
        self, roots: Iterable[Any], *, copied: Collection[int] = (), skip: Callable[[Tensor], bool]
    ) -> None:
        self._copied, self._skip, self._room = copied, skip, CHEAP
        self._steps: list[Callable[[], object]] = []
        # For each object that is not copied, its class and a way to tell whether it is still as it was.
        self._checks: list[tuple[str, Callable[[], bool]]] = []
        for obj in reachable(roots):
            self._add(obj)

    def restore(self) -> None:
        for step in self._steps:
            step()
        if lost := {name for name, is_same in self._checks if not is_same()}:
            raise CannotUndo(*sorted(lost))

    def _add(self, obj: Any) -> None:
        if has_unseen_items(obj):
            self._checks.append((f"long {type(obj).__name__}", _cannot_tell))
        numpy = sys.modules.get("numpy")
        if type(obj) in (dict, list, set):
            self._steps.append(partial(_refill, obj, obj.copy()))
        elif isinstance(obj, Tensor):
            self._add_tensor(obj)
        elif isinstance(obj, _NO_STATE):
            pass
        elif isinstance(obj, torch.Generator):
            self._steps.append(partial(obj.set_state, obj.get_state()))
        elif isinstance(obj, random.Random) and not isinstance(obj, random.SystemRandom):
            self._steps.append(partial(obj.setstate, obj.getstate()))
        elif numpy is not None and isinstance(obj, numpy.ndarray):
            if obj.flags.writeable and self._affords(obj.nbytes):
                self._steps.append(partial(numpy.copyto, obj, obj.copy()))
            elif obj.flags.writeable:
                self._checks.append(("ndarray", _cannot_tell))
        elif is_numpy_generator(type(obj)):
            self._add_numpy_generator(obj)
        else:
            self._add_attributes(obj)
            if isinstance(obj, _CONTAINERS):
                self._steps.append(partial(_refill, obj, dict(obj) if isinstance(obj, dict) else list(obj)))
            elif isinstance(obj, torch.jit.ScriptModule):
                for tensor in all_tensors(obj):
                    self._add_tensor(tensor)
            elif _has_hidden_state(type(obj)):  # type: ignore[arg-type]
                self._checks.append((type(obj).__name__, partial(_pickles_as, obj, _pickled(obj))))

    def _add_numpy_generator(self, obj: Any) -> None:
        if hasattr(obj, "set_state"):
            self._steps.append(partial(obj.set_state, obj.get_state(legacy=False)))
        elif hasattr(bits := getattr(obj, "bit_generator", obj), "random_raw"):
            self._steps.append(partial(setattr, bits, "state", bits.state))

    def _add_attributes(self, obj: Any) -> None:
        if isinstance(obj, nn.Module):  # a lazy module changes class
            self._steps.append(partial(_set_class, obj, type(obj)))
            tables = (vars(obj).get(name) for name in compat.BOOKKEEPING)
            self._steps += (table.clear for table in tables if isinstance(table, (dict, set)) and not table)
        if (attributes := attributes_of(obj)) is not None:
            self._steps.append(partial(_refill, attributes, dict(attributes)))
        cls: type = type(obj)
        self._steps += (partial(_set_slot, obj, slot, _get_slot(obj, slot)) for slot in _slots(cls))

    def _add_tensor(self, tensor: Tensor) -> None:
        needed, skipped = id(tensor) in self._copied, self._skip(tensor)
        if tensor.is_leaf and not nn.parameter.is_lazy(tensor):
            self._steps.append(partial(_set_gradient, tensor, tensor.requires_grad, tensor.grad))
        if compat.is_dtensor(tensor):
            tensor = compat.local_part(tensor)
        memory = compat.data_of(tensor)
        self._steps += partial(_set_class, tensor, type(tensor)), partial(_rebind, tensor, memory)
        if skipped or compat.holds_no_data(memory):
            return
        if needed or self._affords(memory.numel() * memory.itemsize):
            self._steps.append(partial(_overwrite, memory, memory.to("cpu", copy=True)))
        else:
            self._checks.append(("Tensor", partial(_has_marks, tensor, _marks(tensor))))

    def _affords(self, nbytes: int) -> bool:
        if nbytes > self._room:
            return False
        self._room -= nbytes
        return True


@contextlib.contextmanager
def remember_surroundings(shared: Collection[Any], classes: Collection[type]) -> Iterator[None]:
    """After the block, put back some objects, the variables that the functions among them can assign, and classes."""
    functions = [obj for obj in shared if type(obj) is types.FunctionType and not is_torchs(obj)]
    held = (value for function in functions for value in closures.held_by(function))
    bases = {base for cls in (*classes, *held) if isinstance(cls, type) for base in cls.__mro__}
    steps: list[Callable[[], object]] = [
        partial(_set_class_data, cls, dict(vars(cls))) for cls in bases if not is_torchs(cls)
    ]
    for function in functions:
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                steps.append(partial(setattr, cell, "cell_contents", cell.cell_contents))
        steps.append(partial(_refill, vars(function), dict(vars(function))))
        space = function.__globals__
        steps.append(partial(_set_variables, space, dict(space), closures.assigned_globals(function)))
    # Any of the functions may be given any of the Python modules, and assign its variables.
    assigned = {name for function in functions for name in closures.assigned_attributes(function)}
    sets_any = any(_SETS_ANY_MEMBER & closures.names_in(function.__code__) for function in functions)
    for space in (vars(obj) for obj in shared if isinstance(obj, types.ModuleType)):
        steps.append(partial(_set_variables, space, dict(space), None if sets_any else assigned))
    snapshot = Snapshot([obj for obj in shared if not is_torchs(obj)], skip=lambda _: False)
    try:
        yield
    finally:
        for step in steps:
            step()
        with contextlib.suppress(CannotUndo):  # the real run is still compared with the rehearsal
            snapshot.restore()


def _set_variables(space: dict[str, Any], before: dict[str, Any], names: Iterable[str] | None) -> None:
    """Put some variables of a Python module back, or with no `names`, all. A submodule that was imported stays."""
    if names is None:
        names = {*space, *before}
    for name in names:
        if name in before:
            space[name] = before[name]
        elif not isinstance(space.get(name), types.ModuleType):
            space.pop(name, None)


def _set_class_data(cls: type, before: dict[str, Any]) -> None:
    for name in vars(cls).keys() - before.keys():
        if not name.startswith("__"):
            delattr(cls, name)
    for name, value in before.items():
        if vars(cls).get(name, _ABSENT) is not value:
            setattr(cls, name, value)


@functools.lru_cache(maxsize=256)
def _slots(cls: type) -> list[Any]:
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


@functools.lru_cache(maxsize=256)
def _has_hidden_state(kind: type) -> bool:
    """Whether a class has a base written in C, so that its objects may hold more than their attributes."""
    classes = (cls for cls in kind.__mro__ if cls not in (object, types.SimpleNamespace))
    return any(
        cls.__flags__ & _IMMUTABLE or isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
        for cls in classes
        if cls is not typing.Generic
    )


def _pickled(obj: Any) -> bytes | None:
    try:
        return pickle.dumps(obj.closed or obj.tell() if isinstance(obj, io.IOBase) else obj)
    except Exception:
        return None


def _pickles_as(obj: Any, before: bytes | None) -> bool:
    return before is not None and _pickled(obj) == before


def _cannot_tell() -> bool:
    return False


def _marks(tensor: Tensor) -> Any:
    """Torch's count of a tensor's changes, and a sample of its values, as a write through `.data` is not counted."""
    if (version := compat.version_of(tensor)) is None or not compat.has_memory(tensor):
        return version
    flat = tensor.detach().view(-1) if tensor.is_contiguous() else tensor.detach()[(0,) * (tensor.dim() - 1)]
    return version, flat[:: max(1, len(flat) // _SAMPLED)].clone()


def _has_marks(tensor: Tensor, before: Any) -> bool:
    now = _marks(tensor)
    from ..._formats.pickling import pickler  # few loads get here

    return before is not None and pickler.fingerprint(now) == pickler.fingerprint(before)


def _set_gradient(tensor: Tensor, required: bool, gradient: Tensor | None) -> None:
    if tensor.requires_grad != required:
        tensor.requires_grad_(required)
    if tensor.grad is not gradient:
        tensor.grad = gradient


def _refill(container: Any, contents: Any) -> None:
    """Put a container's contents back. One that is as it was is left alone, as another thread may be using it."""
    now, before = ([*x, *x.values()] if isinstance(x, dict) else list(x) for x in (container, contents))
    numbers = isinstance(container, (bytearray, array.array))
    if len(now) == len(before) and all(a == b if numbers else a is b for a, b in zip(now, before)):
        return
    if numbers:
        del container[:]
    else:
        container.clear()
    if isinstance(container, dict):
        for key, value in contents.items():  # a Counter's `update` would add
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _set_class(obj: Any, cls: type) -> None:
    if type(obj) is not cls:
        obj.__class__ = cls


def _get_slot(obj: Any, slot: Any) -> Any:
    try:
        return slot.__get__(obj)
    except AttributeError:
        return _ABSENT


def _set_slot(obj: Any, slot: Any, value: Any) -> None:
    if _get_slot(obj, slot) is not value:
        if value is _ABSENT:
            slot.__delete__(obj)
        else:
            slot.__set__(obj, value)


def _rebind(tensor: Tensor, memory: Tensor) -> None:
    if view_key(compat.data_of(tensor)) != view_key(memory) and not compat.has_dispatch(tensor):
        with torch.inference_mode(memory.is_inference()), torch.no_grad():
            compat.rebind(tensor, memory)


def _overwrite(memory: Tensor, values: Tensor) -> None:
    with torch.inference_mode(memory.is_inference()), torch.no_grad():
        target, source = collapsed(memory, values)
        target.copy_(source)  # type: ignore[arg-type]
