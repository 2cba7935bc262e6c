"""Writing a file whose layout is fixed in advance, straight from tensor memory."""

from __future__ import annotations

import ctypes
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import IO

import torch
from torch import Tensor

from .. import _compat
from . import pieces, system
from .checksums import combine, crc32
from .memory import as_buffer
from .parallel import run_all, thread_count
from .progress import Progress
from .staging import SLOT, Staging, staging

_CHUNK = 8 << 20
_STEP = 2 << 20  # written right after it is checksummed, while it is still in the cache
_SMALL = 256 << 10  # smaller records are gathered, and written together

Part = bytes | memoryview | Tensor


@dataclass(eq=False)
class Pending:
    """A tensor that is made only when it is written. Writers take these one at a time, in the file's order."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    fetch: Callable[[], Tensor | Iterable[Tensor]]  # whole, or in pieces in row-major order
    local: Tensor | None = None  # this process's part of it
    taken: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def take(self) -> Iterable[Tensor]:
        self.taken = True
        made = self.fetch()
        return [made] if isinstance(made, Tensor) else made


@dataclass(slots=True)
class Record:
    """A header and its payload. A tensor is written in row-major order, from any device."""

    payload: Part | Pending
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

    @property
    def tensors(self) -> list[Record]:
        return [record for record in self.records if isinstance(record.payload, Tensor)]

    @property
    def pending(self) -> list[Pending]:
        return [record.payload for record in self.records if isinstance(record.payload, Pending)]

    @property
    def devices(self) -> set[torch.device]:
        return {record.payload.device for record in self.records if isinstance(record.payload, Tensor)}


def write_to_stream(layout: Layout, stream: IO[bytes], progress: Progress) -> None:
    """Write in order, never seeking. A header precedes its payload, so each payload is read twice."""

    def send(data: bytes) -> None:
        # An unbuffered stream may take only a part; a home-made one may return None.
        while data and (count := stream.write(data)) is not None:
            data = data[count:]

    with staging(layout.devices) as stage:
        for record in layout.records:
            parts = list(_parts(record, stage))
            if record.header is not None:
                record.crc = combine((crc32(_fetch(part, stage)), size) for part, size in parts)
                send(record.header(record.crc))
                progress.advance(record.header_size)
            for part, size in parts:
                send(bytes(_fetch(part, stage)))  # a copy, as the stream may keep what it is given
                progress.advance(size)
    send(layout.trailer())


def write_to_file(layout: Layout, descriptor: int, progress: Progress, start: int = 0) -> int:
    """Write each part at its final offset, from several threads. Returns how many bytes that was."""
    with staging(layout.devices) as stage:
        return _FileWriter(descriptor, stage, progress).write_all(layout, start) - start


class _FileWriter:
    def __init__(self, descriptor: int, stage: Staging, progress: Progress) -> None:
        self._descriptor, self._stage, self._progress = descriptor, stage, progress
        self._lock = threading.Lock()

    def write_all(self, layout: Layout, start: int) -> int:
        batches: list[tuple[list[Record], int]] = []
        large: list[tuple[Record, int]] = []
        pending: list[tuple[Record, int]] = []
        position, batch_end = start, -1
        for record in layout.records:
            if isinstance(record.payload, Pending):
                pending.append((record, position))
            elif record.nbytes >= _SMALL:
                large.append((record, position))
            else:
                if position != batch_end or position - batches[-1][1] >= _STEP:
                    batches.append(([], position))
                batches[-1][0].append(record)
                batch_end = position + record.header_size + record.nbytes
            position += record.header_size + record.nbytes
        if large or pending:
            system.reserve(self._descriptor, position)
        self._write_records(large, [partial(self._write_batch, *batch) for batch in batches])
        for record, at in pending:
            self._write_pending(record, at)
        trailer = layout.trailer()
        self._write(memoryview(trailer), position)
        return position + len(trailer)

    def _write_records(self, records: list[tuple[Record, int]], tasks: list[Callable[[], None]]) -> None:
        sums: list[list[tuple[int, int]]] = [[] for _ in records]
        for (record, start), own in zip(records, sums):
            position = start + record.header_size
            for part, size in _parts(record, self._stage):
                tasks.append(
                    partial(self._write_part, part, position, own if record.header else None, len(own))
                )
                own.append((0, 0))
                position += size
        run_all(lambda task: task(), tasks, thread_count(sum(record.nbytes for record, _ in records)))
        for (record, start), own in zip(records, sums):
            self._write_header(record, start, own)

    def _write_pending(self, record: Record, start: int) -> None:
        sums: list[tuple[int, int]] = []
        position = start + record.header_size
        for part, size in _parts(record, self._stage):
            sums.append((0, 0))
            self._write_part(part, position, sums if record.header else None, len(sums) - 1)
            position += size
        self._write_header(record, start, sums)

    def _write_header(self, record: Record, start: int, sums: list[tuple[int, int]]) -> None:
        if record.header is not None:
            record.crc = combine(sums)
            self._write(memoryview(record.header(record.crc)), start)

    def _write_batch(self, records: list[Record], start: int) -> None:
        data = bytearray()
        for record in records:
            assert not isinstance(record.payload, Pending)
            payload = _fetch(record.payload, self._stage)
            if record.header is not None:
                record.crc = crc32(payload)
                data += record.header(record.crc)
            data += payload
        self._write(memoryview(data), start)
        self._progress.advance(len(data))

    def _write_part(self, part: Part, start: int, sums: list[tuple[int, int]] | None, index: int) -> None:
        buffer, crc = _fetch(part, self._stage), 0
        for at in range(0, len(buffer), _STEP):
            step = buffer[at : at + _STEP]
            if sums is not None:
                crc = crc32(step, crc)
            self._write(step, start + at)
        if len(buffer) >= _SMALL:
            system.start_writeback(self._descriptor, start, len(buffer))
        if sums is not None:
            sums[index] = (crc, len(buffer))
        self._progress.advance(len(buffer))

    def _write(self, data: memoryview, position: int) -> None:
        while data:
            if hasattr(os, "pwrite"):
                count = os.pwrite(self._descriptor, data, position)
            else:  # Windows
                with self._lock:
                    os.lseek(self._descriptor, position, os.SEEK_SET)
                    count = os.write(self._descriptor, data)
            data, position = data[count:], position + count


def detach(layout: Layout, memory: memoryview) -> None:
    """Copy the layout's tensors into `memory`, and make it refer to the copies."""
    tasks, position = [], 0

    def copy(task: tuple[Part, memoryview]) -> None:
        part, target = task
        data = _fetch(part, stage)
        if len(data) < _SMALL:
            target[:] = data
        else:  # unlike `copy_`, this is safe after a fork, and unlike assignment it frees the interpreter lock
            ctypes.memmove(_address(target), _address(data), len(data))

    with staging(layout.devices) as stage:
        for record in layout.tensors:
            start = position
            for part, size in _parts(record, stage):
                tasks.append((part, memory[position : position + size]))
                position += size
            record.payload = memory[start:position]
        run_all(copy, tasks, thread_count(position))


def _address(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def _is_flat(tensor: Tensor, stage: Staging) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not stage.serves(tensor.device)


def _parts(record: Record, stage: Staging) -> Iterator[tuple[Part, int]]:
    payload = record.payload
    if isinstance(payload, Pending):
        for piece in payload.take():
            yield from _parts(Record(piece, piece.nbytes), stage)
        return
    if isinstance(payload, Tensor) and not _is_flat(payload, stage):
        for (part,) in pieces.split(payload, limit=SLOT):
            yield pieces.read(part), part.nbytes
        return
    whole = _fetch(payload, stage)
    for at in range(0, record.nbytes, _CHUNK):
        yield whole[at : at + _CHUNK], min(_CHUNK, record.nbytes - at)


def _fetch(part: Part, stage: Staging) -> memoryview:
    if not isinstance(part, Tensor):
        return memoryview(part)
    if not _is_flat(part, stage):
        if stage.serves(part.device) and _compat.has_memory(part) and part.numel():
            return stage.download(part)
        part = torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part)
    return as_buffer(part, part.nbytes)
