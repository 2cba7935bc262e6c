"""Copying a module for a rehearsal, with its tensors on `meta` or in full."""

from __future__ import annotations

import contextlib
import copy
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import compat
from ..._core.errors import log, summarised
from ..._state import closures
from ..._state.model_keys import all_tensors
from .reach import ANYTHING, LOCKS, LiveTarget, attributes_of, is_torchs, seen_by_code
from .run_hooks import ReachesOutside
from .snapshot import remember_surroundings

# By the id of each tensor of a copy: that tensor, and the live one.
Originals = dict[int, tuple[Tensor, Tensor]]

# Code that names one of these may work on another thread, which a rehearsal does not see, or change the environment.
_UNWATCHED = frozenset({"Thread", "ThreadPool", "ThreadPoolExecutor", "submit", "environ"})


@contextlib.contextmanager
def cloned(module: nn.Module, live: LiveTarget, *, on_meta: bool) -> Iterator[tuple[nn.Module, Originals]]:
    """Yield a deep copy of a module that leads back to no live part of the target.

    A copy shares its closures, globals and classes with the original. They are put back afterwards, so that a hook
    which acts only once still acts in the real load.

    Raises:
        ReachesOutside: There can be no such copy.
    """
    seen = {id(obj): obj for obj in live.seen_by(module)}
    if id(ANYTHING) in seen or any(
        _is_unsafe_to_copy(obj) or _cannot_be_watched(obj) for obj in seen.values()
    ):
        raise ReachesOutside
    try:
        clone, originals = _copy(module, list(seen.values()), live, on_meta)
    except Exception as error:
        log.debug("%s cannot be copied: %s", type(module).__name__, summarised(error))
        raise ReachesOutside from None
    try:
        reached = list(seen_by_code(clone))
        shared = [obj for obj in reached if id(obj) in seen]
        # Nothing can put back what code has taken from an iterator, or written to a file.
        if live.any_in(reached) or any(hasattr(type(obj), "__next__") for obj in shared):
            raise ReachesOutside
        # Putting a shared container back would also undo what another thread has written to it.
        if threading.active_count() > 1 and any(isinstance(obj, (dict, list, set, deque)) for obj in shared):
            raise ReachesOutside
        with remember_surroundings(shared, set(map(type, reached))):
            yield clone, originals
    finally:  # free the copy's tensors now: hooks often put a module in a cycle, which would keep them
        for inner in list(clone.modules()):
            if id(inner) not in seen:
                vars(inner).clear()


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
    if not compat.has_dispatch(tensor):
        return compat.as_class_of(tensor, twin)
    return nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin


def _cannot_be_watched(obj: Any) -> bool:
    is_own_code = type(obj) is types.FunctionType and not is_torchs(obj)
    return is_own_code and not _UNWATCHED.isdisjoint(closures.names_in(obj.__code__))


def _is_unsafe_to_copy(obj: Any) -> bool:
    """Whether a copy of an object could harm the original, or could lack some of its attributes."""
    cls: Any = type(obj)
    if isinstance(obj, Tensor) or cls.__module__.partition(".")[0] in ("builtins", "collections", "torch"):
        return False
    may_be_a_singleton = isinstance(cls.__new__, types.FunctionType) and bool(attributes_of(obj))
    get_state = getattr(getattr(cls, "__getstate__", None), "__module__", None) or "torch"
    chooses_its_state = isinstance(obj, nn.Module) and not get_state.startswith(("torch", "portable_ckpt"))
    return hasattr(cls, "__del__") or may_be_a_singleton or chooses_its_state


def _copy(module: nn.Module, seen: list[Any], live: LiveTarget, on_meta: bool) -> tuple[nn.Module, Originals]:
    # Most of `deepcopy`'s time would go into the modules' empty tables of hooks.
    tables = (vars(inner).get(name) for inner in module.modules() for name in compat.BOOKKEEPING)
    memo: dict[int, Any] = {id(t): type(t)() for t in tables if type(t) in (OrderedDict, dict, set) and not t}
    memo |= {id(obj): threading.RLock() for obj in seen if type(obj) in LOCKS}
    originals: Originals = {}
    others = (obj for obj in seen if on_meta and isinstance(obj, Tensor) and id(obj) in live.parts)
    for tensor in (*all_tensors(module), *others):
        if id(tensor) not in memo:
            is_plain = nn.parameter.is_lazy(tensor) or compat.has_memory(tensor) or compat.is_dtensor(tensor)
            twin = memo[id(tensor)] = twin_of(tensor, on_meta=on_meta) if is_plain else copy.deepcopy(tensor)
            originals[id(twin)] = twin, tensor
    for inner in module.modules():  # copying a DDP would build a second reducer, which is collective
        if isinstance(inner, nn.parallel.DistributedDataParallel):
            memo[id(inner)] = stand_in = nn.DataParallel.__new__(nn.DataParallel)
            nn.Module.__init__(stand_in)
            stand_in.module = copy.deepcopy(inner.module, memo)
    clone = copy.deepcopy(module, memo)
    for twin, tensor in originals.values():
        if not compat.has_dispatch(tensor):
            vars(twin).update(copy.deepcopy(dict(vars(tensor)), memo))
    return clone, originals
