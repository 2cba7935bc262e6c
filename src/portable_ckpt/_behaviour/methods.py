"""Reading from a layer's own code which of its attributes and weights it changes after it has been built."""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Iterable, Iterator

from .._core import compat
from .._state import closures

# Methods that a training loop calls, such as Lightning's `training_step`.
_OF_TRAINING = re.compile(r"^(on_|train|fit|eval|valid|update|log)|_(step|epoch)(_end)?$")


def _own(cls: type, names: Iterable[str]) -> Iterator[types.FunctionType]:
    """Those methods of these names that are not torch's."""
    for name in names:
        method = getattr(cls, name, None)
        method = getattr(method, "__wrapped__", method)
        if isinstance(method, types.FunctionType) and not str(method.__module__).startswith("torch."):
            yield method


def _running(cls: type) -> list[types.FunctionType]:
    """`forward`, and the methods that it calls."""
    called = {name for forward in _own(cls, ["forward"]) for name in closures.names_in(forward.__code__)}
    return list(_own(cls, {"forward", *called} - {"__init__"}))


def _assigned(methods: Iterable[types.FunctionType]) -> frozenset[str]:
    return frozenset().union(*map(closures.assigned_attributes, methods))


@functools.lru_cache(maxsize=512)
def set_while_running(cls: type) -> frozenset[str]:
    """The attributes that a class assigns while it runs, trains or loads."""
    names = (
        "set_extra_state",
        "load_state_dict",
        compat.LOADING_METHOD,
        *filter(_OF_TRAINING.search, dir(cls)),
    )
    return _assigned([*_running(cls), *_own(cls, names)])


@functools.lru_cache(maxsize=512)
def set_by_train(cls: type) -> frozenset[str]:
    return _assigned(_own(cls, ["train"]))


@functools.lru_cache(maxsize=512)
def may_write(cls: type, parameter: str) -> bool:
    """Whether `forward` may change a parameter: it assigns to it, uses `.data`, or calls an in-place method."""
    names = {name for method in _running(cls) for name in closures.names_in(method.__code__)}
    in_place = any(name == "data" or re.fullmatch(r"[a-z]\w*_", name) for name in names)
    return parameter in _assigned(_running(cls)) or (parameter in names and in_place)
