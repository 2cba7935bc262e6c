"""A whole checkpoint compressed with gzip, bzip2 or xz."""

from __future__ import annotations

import bz2
import lzma
from collections.abc import Callable, Iterator
from typing import Any

from ..._tree import Source
from ..opened import Context
from .decompression import Decompression, Inflater

_KINDS: dict[str, tuple[bytes, Callable[[], Any]]] = {
    "gzip": (b"\x1f\x8b\x08", lambda: Inflater(31)),
    "bzip2": (b"BZh", bz2.BZ2Decompressor),
    "xz": (b"\xfd7zXZ\0", lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=1 << 30)),
}


def kind_of(head: bytes) -> str | None:
    return next((kind for kind, (magic, _) in _KINDS.items() if head.startswith(magic)), None)


def decompress(source: Source, kind: str, context: Context) -> tuple[Source, int]:
    """The data, in a temporary file, and where its compressed form ends."""
    magic, decompressor = _KINDS[kind]
    position = 0

    def chunks() -> Iterator[bytes]:
        nonlocal position
        while source.read(position, len(magic)) == magic:  # parallel compressors write many streams
            stream = Decompression(decompressor(), source, position, context.budget)
            yield from stream
            position = stream.position

    return context.files.spool.add(chunks()), position
