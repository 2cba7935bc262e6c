"""Checked constructors for the standard library's plain data."""

from __future__ import annotations

import collections
import datetime
import os
import pathlib
from collections.abc import Callable
from typing import Any

from ..opened import ReadState


def expect(value: Any, *types: type) -> Any:
    if type(value) not in types:
        raise TypeError(f"expected {types[0].__name__}, found {type(value).__name__}")
    return value


def of(make: Callable[..., Any], *types: type) -> Callable[..., Any]:
    """`make`, for arguments of exactly these types."""
    return lambda *args: make(*(expect(arg, *types) for arg in args))


def raw_bytes(value: Any) -> bytes:
    """Python 2 pickled bytes as text."""
    return value.encode("latin-1") if type(value) is str else bytes(expect(value, bytes, bytearray))


def encoded(text: Any = b"", encoding: Any = "latin1") -> Any:
    """How protocol 2 spells bytes. Any other codec would be looked up, and imported, by name."""
    return raw_bytes(text) if encoding in ("latin1", "latin-1") else NotImplemented


def byte_array(*args: Any) -> Any:
    data = encoded(*args)
    return data if data is NotImplemented else bytearray(data)


def ordered_dict(context: ReadState, pairs: Any = ()) -> collections.OrderedDict[Any, Any]:
    if pairs == ():
        return collections.OrderedDict()
    context.checked_keys(pair[0] for pair in expect(pairs, list, tuple))
    return collections.OrderedDict(pairs)


def a_set(cls: type, context: ReadState, members: Any = ()) -> Any:
    context.checked_keys(expect(members, list, tuple))
    return cls(members)


def default_dict(factory: Any = None) -> collections.defaultdict[Any, Any]:
    """A factory that is not trusted stays an `Opaque`, which raises when a missing key calls it."""
    return collections.defaultdict(factory)


def deque(members: Any = (), maxlen: Any = None) -> collections.deque[Any]:
    return collections.deque(expect(members, list, tuple), expect(maxlen, int, type(None)))


def moment(cls: Any, packed: Any, zone: Any = None) -> Any:
    zones = () if zone is None else (zone,)
    value = cls(raw_bytes(packed), *zones)
    return value.replace()  # the packed form is taken on trust; this checks each field


def timezone(offset: Any, *name: Any) -> datetime.timezone:
    return datetime.timezone(expect(offset, datetime.timedelta), *(expect(part, str) for part in name))


def decimal(text: Any) -> Any:
    from decimal import Decimal

    return Decimal(expect(text, str))


def path(flavour: str, *parts: Any) -> pathlib.PurePath:
    """A concrete path of another system cannot exist here, so it comes back pure."""
    if flavour == os.name:
        return pathlib.Path(*(expect(part, str) for part in parts))
    pure = pathlib.PureWindowsPath if flavour == "nt" else pathlib.PurePosixPath
    return pure(*(expect(part, str) for part in parts))


def plain_attributes(state: Any, cls: type) -> bool:
    """Whether `state` holds only names that are data, and cannot shadow what the class defines."""
    return type(state) is dict and all(
        type(name) is str
        and not name.startswith("__")
        and not any(name in vars(base) for base in cls.__mro__)
        for name in state
    )
