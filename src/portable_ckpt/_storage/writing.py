"""Writing a file whose layout is fixed in advance, straight from tensor memory."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import IO

import torch
from torch import Tensor

from . import pieces
from .checksums import combine, crc32
from .memory import as_buffer
from .parallel import run_all, thread_count
from .progress import Progress

_CHUNK = 4 << 20
_STEP = 512 << 10  # written right after it is checksummed, while it is still in the core's cache
_SMALL = 256 << 10  # smaller records are gathered, and written together


@dataclass(slots=True)
class Record:
    """A header and its payload. A tensor is written in row-major order, from any device."""

    payload: bytes | Tensor
    nbytes: int
    header_size: int = 0
    header: Callable[[int], bytes] | None = None  # from the payload's CRC-32, which `crc` then holds
    crc: int = 0


@dataclass
class Layout:
    """A whole file: records back to back, then a trailer that may depend on their checksums."""

    records: Sequence[Record]
    trailer: Callable[[], bytes] = field(default=bytes)

    @property
    def nbytes(self) -> int:
        return sum(record.header_size + record.nbytes for record in self.records)


def write_to_stream(layout: Layout, stream: IO[bytes], progress: Progress) -> None:
    """Write in order, never seeking. A header precedes its payload, so each payload is read twice."""

    def send(data: bytes | memoryview) -> None:
        view = memoryview(data)
        while view:  # an unbuffered stream may take only a part; a home-made one may return None
            count = stream.write(view)
            view = view[len(view) if count is None else count :]

    progress.expect(layout.nbytes)
    for record in layout.records:
        if record.header is not None:
            record.crc = combine((crc32(_fetch(part)), size) for part, size in _parts(record))
            send(record.header(record.crc))
            progress.advance(record.header_size)
        for part, size in _parts(record):
            send(bytes(_fetch(part)))  # a copy, as the stream may keep what it is given
            progress.advance(size)
    send(layout.trailer())


def write_to_file(layout: Layout, descriptor: int, progress: Progress) -> None:
    """Write each part at its final offset, from several threads."""
    file = _File(descriptor)
    tasks: list[Callable[[], None]] = []
    large: list[tuple[Record, int, list[tuple[int, int]]]] = []
    batch: list[Record] = []
    position = batch_start = 0

    def write_batch(records: list[Record], start: int) -> None:
        data = bytearray()
        for record in records:
            payload = _fetch(record.payload)
            if record.header is not None:
                record.crc = crc32(payload)
                data += record.header(record.crc)
            data += payload
        file.write(memoryview(data), start)
        progress.advance(len(data))

    def write_part(part: bytes | Tensor, start: int, sums: list[tuple[int, int]] | None, index: int) -> None:
        buffer, crc = _fetch(part), 0
        for at in range(0, len(buffer), _STEP):
            step = buffer[at : at + _STEP]
            if sums is not None:
                crc = crc32(step, crc)
            file.write(step, start + at)
        if sums is not None:
            sums[index] = (crc, len(buffer))
        progress.advance(len(buffer))

    for record in layout.records:
        if batch and (record.nbytes >= _SMALL or position - batch_start >= _CHUNK):
            tasks.append(partial(write_batch, batch, batch_start))
            batch = []
        if record.nbytes < _SMALL:
            batch_start = batch_start if batch else position
            batch.append(record)
            position += record.header_size + record.nbytes
            continue
        sums: list[tuple[int, int]] = []
        large.append((record, position, sums))
        position += record.header_size
        for part, size in _parts(record):
            tasks.append(partial(write_part, part, position, sums if record.header else None, len(sums)))
            sums.append((0, 0))
            position += size
    if batch:
        tasks.append(partial(write_batch, batch, batch_start))

    progress.expect(position)
    run_all(lambda task: task(), tasks, thread_count(sum(record.nbytes for record, _, _ in large)))
    for record, start, sums in large:
        if record.header is not None:
            record.crc = combine(sums)
            file.write(memoryview(record.header(record.crc)), start)
    file.write(memoryview(layout.trailer()), position)


class _File:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lock = threading.Lock()

    def write(self, data: memoryview, position: int) -> None:
        while data:
            if hasattr(os, "pwrite"):
                count = os.pwrite(self._descriptor, data, position)
            else:  # Windows
                with self._lock:
                    os.lseek(self._descriptor, position, os.SEEK_SET)
                    count = os.write(self._descriptor, data)
            data, position = data[count:], position + count


def _parts(record: Record) -> Iterator[tuple[bytes | Tensor, int]]:
    if isinstance(record.payload, bytes):
        yield record.payload, record.nbytes
        return
    for (part,) in pieces.split(record.payload, limit=_CHUNK):
        yield pieces.read(part), part.nbytes


def _fetch(part: bytes | Tensor) -> memoryview:
    if isinstance(part, bytes):
        return memoryview(part)
    if not (part.is_cpu and part.is_contiguous()):
        part = torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part)
    return as_buffer(part, part.nbytes)
