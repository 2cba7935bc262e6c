"""CRC-32, by the fastest implementation installed, in pieces that can be computed apart."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterable

from typing_extensions import Buffer

_POLYNOMIAL = 0xEDB88320  # bit-reversed, so the top bit of a word is the coefficient of x^0
_ONE = 1 << 31


@functools.cache
def _implementation() -> Callable[[Buffer, int], int]:
    try:
        from isal import isal_zlib
    except ImportError:
        return zlib.crc32
    return isal_zlib.crc32


def crc32(data: Buffer, value: int = 0) -> int:
    return _implementation()(data, value)


def combine(pieces: Iterable[tuple[int, int]]) -> int:
    """The CRC of a whole, from the CRC and length of each of its pieces in order."""
    total = 0
    for crc, nbytes in pieces:
        total = _multiply(total, _shift(nbytes)) ^ crc if total else crc
    return total


def _multiply(a: int, b: int) -> int:
    product = 0
    while a:
        if a & _ONE:
            product ^= b
        a = (a << 1) & 0xFFFFFFFF
        b = (b >> 1) ^ _POLYNOMIAL if b & 1 else b >> 1
    return product


@functools.lru_cache(maxsize=1024)
def _shift(nbytes: int) -> int:
    """x^(8 * nbytes): appending that many bytes multiplies a CRC by this."""
    if nbytes <= 1:
        return _ONE >> (8 * nbytes)
    half = _shift(nbytes // 2)
    return _multiply(_multiply(half, half), _shift(nbytes % 2))
