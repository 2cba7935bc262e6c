"""Decompressing gzip, zlib, bzip2, xz, zstd and the members of a zip: in bounded steps, within the file's budget."""

from __future__ import annotations

import bz2
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from ..._core.errors import damaged, import_extra, truncated
from ..._core.limits import Budget
from ..._core.tree import Source
from ..._storage.sources import as_stream
from ..opened import ReadState

_STEP = 1 << 20
_KINDS: dict[str, tuple[bytes | tuple[bytes, ...], Callable[[], Any]]] = {
    "gzip": (b"\x1f\x8b\x08", lambda: Inflater(31)),
    "bzip2": (b"BZh", bz2.BZ2Decompressor),
    "zlib": ((b"x\x01", b"x^", b"x\x9c", b"x\xda"), lambda: Inflater(15)),  # joblib's default
    "xz": (b"\xfd7zXZ\0", lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=1 << 30)),
}


def kind_of(head: bytes) -> str | None:
    return next((kind for kind, (magic, _) in _KINDS.items() if head.startswith(magic)), None)


def decompress(source: Source, kind: str, context: ReadState) -> tuple[Source, int]:
    """The data, in a temporary file, and where its compressed form ends."""
    magic, decompressor = _KINDS[kind]
    position = 0

    def chunks() -> Iterator[bytes]:
        nonlocal position
        while source.read(position, 8).startswith(magic):  # parallel compressors write many streams
            stream = Decompression(decompressor(), source, position, context.budget)
            yield from stream
            position = stream.position

    return context.files.spool.add(chunks()), position


def decompress_zstd(source: Source, context: ReadState) -> Source:
    zstandard = import_extra("zstandard", "zstd", "A compressed sharded folder")

    def chunks() -> Iterator[bytes]:
        stream = zstandard.ZstdDecompressor().stream_reader(as_stream(source), read_across_frames=True)
        try:
            while chunk := stream.read(_STEP):
                context.budget.spend(len(chunk), "its compressed data")
                yield chunk
        except zstandard.ZstdError as error:
            raise damaged(f"its compressed data is invalid ({error})") from error

    return context.files.spool.add(chunks())


class Inflater:
    """zlib's decompressor, with the interface of bz2's and lzma's."""

    def __init__(self, window_bits: int) -> None:
        self._inner = zlib.decompressobj(window_bits)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        chunk = self._inner.decompress(self._inner.unconsumed_tail + data, max_length)
        self.needs_input = not self._inner.unconsumed_tail and len(chunk) < max_length
        self.eof, self.unused_data = self._inner.eof, self._inner.unused_data
        return chunk


class Decompression:
    """One compressed stream as chunks. Afterwards `position` is where the stream ended."""

    def __init__(self, decompressor: Any, source: Source, position: int, budget: Budget) -> None:
        self._decompressor, self._source, self._budget = decompressor, source, budget
        self.position = position

    def __iter__(self) -> Iterator[bytes]:
        decompressor, step = self._decompressor, 1 << 12
        while not decompressor.eof:
            data = b""
            if decompressor.needs_input:
                data = self._source.read(self.position, step)
                self.position, step = self.position + len(data), min(2 * step, _STEP)
                if not data:
                    raise truncated()
            try:
                chunk = decompressor.decompress(data, _STEP)
            except (zlib.error, lzma.LZMAError, OSError, EOFError) as error:  # bz2 raises OSError
                raise damaged(f"its compressed data is invalid ({error})") from error
            self._budget.spend(len(chunk), "its compressed data")
            yield chunk
        self.position -= len(decompressor.unused_data)
