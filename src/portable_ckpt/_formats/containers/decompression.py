"""Decompressing in bounded steps, within the file's budget."""

from __future__ import annotations

import lzma
import zlib
from collections.abc import Iterator
from typing import Any

from ..._errors import damaged, truncated
from ..._limits import Budget
from ..._tree import Source

_STEP = 1 << 20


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
