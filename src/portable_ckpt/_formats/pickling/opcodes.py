"""Spelling values in pickle's protocol 2, with only the opcodes that torch's restricted unpickler knows."""

from __future__ import annotations

import functools
import pickle
import struct

from ..._core.tree import Shape

CALL_WITH_NOTHING = pickle.EMPTY_TUPLE + pickle.REDUCE
CALL_WITH_MARKED = pickle.TUPLE + pickle.REDUCE

_short = struct.Struct("<cB").pack
_long = struct.Struct("<cI").pack
_TUPLES = (pickle.EMPTY_TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)


def text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    return _long(pickle.BINUNICODE, len(data)) + data


@functools.lru_cache(maxsize=256)
def natural(value: int) -> bytes:
    if value < 256:
        return _short(pickle.BININT1, value)
    if value < 1 << 31:
        return _long(pickle.BININT, value)
    return _short(pickle.LONG1, 8) + value.to_bytes(8, "little")


def naturals(values: Shape) -> bytes:
    spelled = b"".join(map(natural, values))
    return spelled + _TUPLES[len(values)] if len(values) < 4 else pickle.MARK + spelled + pickle.TUPLE


def name(module: str, attribute: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{attribute}\n".encode()


def put(index: int) -> bytes:
    return _short(pickle.BINPUT, index) if index < 256 else _long(pickle.LONG_BINPUT, index)


def get(index: int) -> bytes:
    return _short(pickle.BINGET, index) if index < 256 else _long(pickle.LONG_BINGET, index)
