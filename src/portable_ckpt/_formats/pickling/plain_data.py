"""Checked constructors for plain data: numpy's dtypes, arrays and scalars, and the standard library's values.

numpy's own `__setstate__` methods trust their input, so they are never called.
"""

from __future__ import annotations

import collections
import datetime
import math
import os
import pathlib
import re
from collections.abc import Callable
from typing import Any

import torch

from ..._core.tree import Blob, Instance, TensorRef, contiguous_strides
from ..._storage.sources import BytesSource
from ..opened import ReadState
from .torch_values import sizes

_MOST_FIELDS = 1000
_TORCH_DTYPES = {
    "b1": torch.bool, "u1": torch.uint8, "u2": torch.uint16, "u4": torch.uint32, "u8": torch.uint64,
    "i1": torch.int8, "i2": torch.int16, "i4": torch.int32, "i8": torch.int64,
    "f2": torch.float16, "f4": torch.float32, "f8": torch.float64,
    "c8": torch.complex64, "c16": torch.complex128,
}  # fmt: skip


def _text(value: Any) -> str:
    return raw_bytes(value).decode("ascii")


def _numpy() -> Any:
    import numpy  # optional: without it these values stay opaque

    return numpy


def dtype(state: Any, code: Any, align: Any = False, copy: Any = True) -> Any:
    numpy, code = _numpy(), _text(code)
    order, subarray, names, members, itemsize = state[1:6]
    order = _text(order)
    if not re.fullmatch(r"[biufcmMOSUV]\d{1,9}", code) or order not in ("<", ">", "|", "="):
        raise ValueError("not a dtype")
    if subarray is not None:
        return numpy.dtype((_dtype(subarray[0]), sizes(subarray[1])))
    if names is not None:
        formats = [_dtype(members[expect(name, str)][0]) for name in names]
        offsets = [expect(members[name][1], int) for name in names]
        if _count_fields(formats) > _MOST_FIELDS or any(len(members[name]) > 2 for name in names):
            raise ValueError("too many fields, or fields with titles")
        return numpy.dtype(
            {
                "aligned": bool(state[7] & 0x80),
                "names": list(names),
                "formats": formats,
                "offsets": offsets,
                "itemsize": itemsize,
            }
        )
    if code[0] in "mM":
        unit, count = _text(state[8][1][0]), expect(state[8][1][1], int)
        if not unit.isalpha():
            raise ValueError("not a unit of time")
        code += "" if unit == "generic" else f"[{count}{unit}]"
    return numpy.dtype("O" if code[0] == "O" else order + code)


def _count_fields(kinds: list[Any]) -> int:
    """Fields may share a nested dtype, so that copying a tiny array takes exponential time."""
    stack, count = list(kinds), 0
    while stack and count <= _MOST_FIELDS:
        count += 1
        stack += [field[0] for field in (stack.pop().base.fields or {}).values()]
    return count


def _dtype(value: Any) -> Any:
    if not isinstance(value, _numpy().dtype):
        raise TypeError("not a dtype")
    return value


def array(state: Any, cls: Any, *blank: Any) -> Any:
    numpy = _numpy()
    shape, kind, fortran, data = state[-4:]
    if cls is not numpy.ndarray:
        raise TypeError("a subclass of ndarray")
    if not _dtype(kind).hasobject:
        values = from_buffer(data, kind, shape, "F" if fortran else "C")
        return values if kind.isnative else values.astype(kind.newbyteorder("="))  # as numpy does
    if len(expect(data, list)) != math.prod(sizes(shape)) or kind != numpy.dtype("O"):
        raise ValueError("not a plain array of objects")
    values = numpy.empty(len(data), kind)
    for position, value in enumerate(data):
        values[position] = value
    return values.reshape(shape)


def from_buffer(data: Any, kind: Any, shape: Any, order: Any, axes: Any = None) -> Any:
    numpy, data, shape = _numpy(), raw_bytes(data), sizes(shape)
    if _dtype(kind).hasobject or not kind.itemsize or len(data) != math.prod(shape) * kind.itemsize:
        raise ValueError("an array's data does not fit its shape")
    flat = numpy.frombuffer(data, kind)
    if axes is not None:
        return flat.reshape(shape).transpose(sizes(axes)).copy(order="K")
    return flat.reshape(shape, order=expect(order, str)).copy(order="K")


def scalar(kind: Any, data: Any) -> Any:
    if _dtype(kind).kind in "SU" and not kind.itemsize:
        return kind.type()
    return from_buffer(data, kind, (), "C")[()]


def scalar_type(name: str) -> Any:
    numpy = _numpy()
    return numpy.ndarray if name == "ndarray" else numpy.dtype(name.rstrip("_")).type


def as_tensor(node: Instance) -> TensorRef | None:
    """Describe a pickled array of numbers as a tensor. This needs no numpy."""
    if not node.class_name.startswith("numpy."):
        return None
    try:
        if node.maker.name == "_reconstruct":
            shape, kind, fortran, data = node.state[-4:]
        elif node.maker.name == "_frombuffer":
            data, kind, shape, order = node.args
            fortran = order == "F"
        else:
            return None
        torch_dtype, shape, data = _TORCH_DTYPES[_text(kind.args[0])], sizes(shape), raw_bytes(data)
        big_endian = _text(kind.state[1]) == ">"
    except (TypeError, ValueError, LookupError, AttributeError):
        return None
    if len(data) != math.prod(shape) * torch_dtype.itemsize:
        return None
    strides = contiguous_strides(shape[::-1])[::-1] if fortran else contiguous_strides(shape)
    blob = Blob(BytesSource(data), 0, len(data), big_endian=big_endian)
    return TensorRef(torch_dtype, shape, strides, blob=blob)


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
