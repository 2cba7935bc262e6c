"""Writing a layout, straight from tensor memory."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO

from torch import Tensor

from .._storage import system
from .._storage.checksums import combine, crc32
from .._storage.progress import Progress
from .._storage.threads import run_all, thread_count
from .._tree import Lazy
from .layout import Layout, Part, Record, fetch, may_change, parts
from .reading import Reader
from .staging import Staging

_SMALL = 256 << 10  # smaller records are gathered, and written together
_BATCH = 2 << 20

_Bytes = bytes | bytearray | memoryview


def write_to_stream(layout: Layout, stream: IO[bytes], progress: Progress) -> None:
    """Write in order, never seeking. A header precedes its payload, so each payload is read twice."""

    def send(data: bytes) -> None:
        # An unbuffered stream may take only a part; a home-made one may return None.
        while data and (count := stream.write(data)) is not None:
            data = data[count:]

    with Staging(layout.devices) as stage:
        for record in layout.records:
            if may_change(record.payload):
                for block in _through_a_file(record, progress):
                    send(block)
                continue
            cut = list(parts(record.payload, stage, layout.reader))
            checked = cut if record.crc_at is not None else ()
            send(record.seal(combine((crc32(fetch(part, stage)), size) for part, size in checked)))
            progress.advance(len(record.header))
            for part, size in cut:
                send(bytes(fetch(part, stage)))  # a copy, as the stream may keep what it is given
                progress.advance(size)
    send(layout.trailer())


def _through_a_file(record: Record, progress: Progress) -> Iterator[bytes]:
    """A finished record, for a payload that would not be the same if it were read twice."""
    with tempfile.TemporaryFile() as file:
        write_to_file(Layout([record]), file.fileno(), progress)
        file.seek(0)
        yield from iter(partial(file.read, _BATCH), b"")


def write_to_file(layout: Layout, descriptor: int, progress: Progress, start: int = 0) -> int:
    """Write each part at its final offset, from several threads. Returns how many bytes that was."""
    with Staging(layout.devices) as stage:
        return _FileWriter(descriptor, stage, layout.reader, progress).write_all(layout, start) - start


@dataclass(slots=True, eq=False)
class _Piece:
    """A part of a large record."""

    part: Part
    nbytes: int
    position: int
    crc: int | None  # None if it is not wanted


class _FileWriter:
    """Writes one layout into an open file: live tensors in parallel, then lazy ones in order."""

    def __init__(self, descriptor: int, stage: Staging, reader: Reader, progress: Progress) -> None:
        self._descriptor, self._stage, self._reader, self._progress = descriptor, stage, reader, progress
        self._lock = threading.Lock()

    def write_all(self, layout: Layout, start: int) -> int:
        batches, large, end = _arrange(layout.records, start)
        ready = {
            record: list(self._cut(record, at))
            for record, at in large
            if not isinstance(record.payload, Lazy)
        }
        if large:
            system.reserve(self._descriptor, end)
        self._write_together(batches, [piece for pieces in ready.values() for piece in pieces])
        for record, at in large:
            pieces = ready[record] if record in ready else map(self._write_piece, self._cut(record, at))
            self._write(record.seal(combine((piece.crc or 0, piece.nbytes) for piece in pieces)), at)
        trailer = layout.trailer()
        self._write(trailer, end)
        return end + len(trailer)

    def _cut(self, record: Record, start: int) -> Iterator[_Piece]:
        position = start + len(record.header)
        for part, size in parts(record.payload, self._stage, self._reader):
            yield _Piece(part, size, position, None if record.crc_at is None else 0)
            position += size

    def _write_together(self, batches: dict[int, list[Record]], pieces: list[_Piece]) -> None:
        """A file takes one write at a time, so one thread keeps it busy while the others take checksums."""
        writes: dict[int, Callable[[], object]] = {
            position: partial(self._write_batch, batch, position) for position, batch in batches.items()
        }
        checksums: list[Callable[[], object]] = []
        for piece in pieces:
            if isinstance(piece.part, Tensor):  # its bytes have to be fetched, which is done once
                writes[piece.position] = partial(self._write_piece, piece)
            else:
                writes[piece.position] = partial(self._write_back, piece.part, piece.position)
                checksums.append(partial(_checksum, piece, piece.part))
        # Small records are Python's work, which threads do not speed up.
        threads = thread_count(sum(piece.nbytes for piece in pieces))
        run_all(lambda task: task(), [writes[at] for at in sorted(writes)], threads, aside=checksums)

    def _write_batch(self, records: list[Record], start: int) -> None:
        data = bytearray()
        for record in records:
            assert not isinstance(record.payload, Lazy)
            payload = fetch(record.payload, self._stage)
            data += record.header if record.crc_at is None else record.seal(crc32(payload))
            data += payload
        self._write_back(data, start)

    def _write_piece(self, piece: _Piece) -> _Piece:
        data = fetch(piece.part, self._stage)
        _checksum(piece, data)
        self._write_back(data, piece.position)
        return piece

    def _write_back(self, data: _Bytes, position: int) -> None:
        """Write, and set the disk to work on it."""
        self._write(data, position)
        if len(data) >= _SMALL:
            system.start_writeback(self._descriptor, position, len(data))
        self._progress.advance(len(data))

    def _write(self, data: _Bytes, position: int) -> None:
        data = memoryview(data)
        while data:
            if hasattr(os, "pwrite"):
                count = os.pwrite(self._descriptor, data, position)
            else:  # Windows
                with self._lock:
                    os.lseek(self._descriptor, position, os.SEEK_SET)
                    count = os.write(self._descriptor, data)
            data, position = data[count:], position + count


def _checksum(piece: _Piece, data: _Bytes) -> None:
    if piece.crc is not None:
        piece.crc = crc32(data)


def _arrange(
    records: Iterable[Record], position: int
) -> tuple[dict[int, list[Record]], list[tuple[Record, int]], int]:
    """Runs of small records by where they start, the others each with its start, and where the last ends."""
    batches: dict[int, list[Record]] = {}
    large, batch_start = [], None
    for record in records:
        if record.nbytes >= _SMALL or isinstance(record.payload, Lazy):
            large.append((record, position))
            batch_start = None
        elif batch_start is None or position - batch_start >= _BATCH:
            batch_start, batches[position] = position, [record]
        else:
            batches[batch_start].append(record)
        position += len(record.header) + record.nbytes
    return batches, large, position
