"""Writing a layout, straight from tensor memory."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO

from . import system
from .checksums import combine, crc32
from .layout import Layout, Part, Pending, Record, fetch, parts
from .parallel import run_all, thread_count
from .progress import Progress
from .staging import Staging, staging

_STEP = 2 << 20  # written right after it is checksummed, while it is still in the cache
_SMALL = 256 << 10  # smaller records are gathered, and written together

_Sums = list[tuple[int, int]]  # the checksum and the size of each part of a record


def write_to_stream(layout: Layout, stream: IO[bytes], progress: Progress) -> None:
    """Write in order, never seeking. A header precedes its payload, so each payload is read twice."""

    def send(data: bytes) -> None:
        # An unbuffered stream may take only a part; a home-made one may return None.
        while data and (count := stream.write(data)) is not None:
            data = data[count:]

    with staging(layout.devices) as stage:
        for record in layout.records:
            cut = list(parts(record.payload, stage))
            checked = cut if record.crc_at is not None else ()
            send(record.seal(combine((crc32(fetch(part, stage)), size) for part, size in checked)))
            progress.advance(len(record.header))
            for part, size in cut:
                send(bytes(fetch(part, stage)))  # a copy, as the stream may keep what it is given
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
        tasks: list[Callable[[], None]] = []
        large: list[tuple[Record, int, _Sums]] = []  # their headers wait for their checksums
        batch: list[Record] = []
        position = batch_start = start
        parallel_bytes = 0  # small records are Python's work, which threads do not speed up
        for record in layout.records:
            if record.nbytes < _SMALL and type(record.payload) is not Pending:
                if not batch or position - batch_start >= _STEP:
                    batch, batch_start = [], position
                    tasks.append(partial(self._write_batch, batch, position))
                batch.append(record)
            else:
                batch = []
                sums: _Sums = []
                large.append((record, position, sums))
                if type(record.payload) is not Pending:
                    tasks += self._tasks(record, position, sums)
                    parallel_bytes += record.nbytes
            position += len(record.header) + record.nbytes
        if large:
            system.reserve(self._descriptor, position)
        run_all(lambda task: task(), tasks, thread_count(parallel_bytes))
        for record, at, sums in large:
            if type(record.payload) is Pending:
                for task in self._tasks(record, at, sums):
                    task()
            self._write(memoryview(record.seal(combine(sums))), at)
        trailer = layout.trailer()
        self._write(memoryview(trailer), position)
        return position + len(trailer)

    def _tasks(self, record: Record, start: int, sums: _Sums) -> Iterator[Callable[[], None]]:
        """What writes a record's payload, and fills `sums`."""

        def write(part: Part, position: int, index: int) -> None:
            sums[index] = self._write_part(part, position, checksum=record.crc_at is not None)

        position = start + len(record.header)
        for part, size in parts(record.payload, self._stage):
            sums.append((0, size))
            yield partial(write, part, position, len(sums) - 1)
            position += size

    def _write_batch(self, records: list[Record], start: int) -> None:
        data = bytearray()
        for record in records:
            assert not isinstance(record.payload, Pending)
            payload = fetch(record.payload, self._stage)
            data += record.seal(crc32(payload))
            data += payload
        self._write(memoryview(data), start)
        self._finish(start, len(data))

    def _write_part(self, part: Part, start: int, *, checksum: bool) -> tuple[int, int]:
        buffer, crc = fetch(part, self._stage), 0
        for at in range(0, len(buffer), _STEP):
            step = buffer[at : at + _STEP]
            if checksum:
                crc = crc32(step, crc)
            self._write(step, start + at)
        self._finish(start, len(buffer))
        return crc, len(buffer)

    def _finish(self, start: int, nbytes: int) -> None:
        if nbytes >= _SMALL:
            system.start_writeback(self._descriptor, start, nbytes)
        self._progress.advance(nbytes)

    def _write(self, data: memoryview, position: int) -> None:
        while data:
            if hasattr(os, "pwrite"):
                count = os.pwrite(self._descriptor, data, position)
            else:  # Windows
                with self._lock:
                    os.lseek(self._descriptor, position, os.SEEK_SET)
                    count = os.write(self._descriptor, data)
            data, position = data[count:], position + count
