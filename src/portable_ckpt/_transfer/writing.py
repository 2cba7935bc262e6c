"""Writing layouts, straight from tensor memory."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO

from torch import Tensor

from .._core import compat
from .._core.tree import Lazy
from .._storage import system
from .._storage.checksums import combine, crc32
from .._storage.progress import Progress
from .._storage.threads import others_may_be_training, requests_in_flight, run_all, thread_count
from .downloads import Downloads, Part, Task, fetch, is_on_accelerator
from .layout import Checksum, Layout, Record, parts
from .lazy import LiveCast
from .reading import Reader

_SMALL = 256 << 10  # smaller records are gathered, and written together
_BATCH = 2 << 20
_IN_MEMORY = 16 << 20  # a smaller record that may change is copied to memory, not to a file

_Bytes = bytes | bytearray | memoryview
_Write = Callable[[_Bytes, int], object]  # puts bytes at a position


def _may_change(record: Record, *, threaded: bool) -> bool:
    """Whether a record's tensor may be trained as it is written: by another thread, or in shared memory.

    Such bytes are copied first, as a checksum must be of the bytes that were written.
    """
    tensor = record.payload.tensor if isinstance(record.payload, LiveCast) else record.payload
    if not isinstance(tensor, Tensor):
        return False
    return threaded or (tensor.is_cpu and compat.has_memory(tensor) and tensor.untyped_storage().is_shared())


def write_to_stream(layout: Layout, stream: IO[bytes], progress: Progress) -> None:
    """Write in order, never seeking. A header precedes its payload, so each payload is read twice."""

    def send(view: _Bytes) -> None:
        data = bytes(view)  # a copy, as the stream may keep what it is given
        # An unbuffered stream may take only a part; a home-made one may return None.
        while data and (count := stream.write(data)) is not None:
            data = data[count:]
        progress.advance(len(view))

    def send_header(record: Record, checksum: Checksum) -> None:
        send(record.seal(checksum.value))

    if layout.start is not None:
        return _through_a_file(layout, send)
    downloads, threaded = Downloads(), others_may_be_training()
    for record in layout.records:
        if _may_change(record, threaded=threaded):
            send_once = _through_memory if record.nbytes < _IN_MEMORY else _through_a_file
            downloads.add(partial(send_once, Layout([record]), send))
            continue
        cut, checksum = [part for part, _ in parts(record.payload, downloads, layout.reader)], Checksum()
        if record.checked:
            for part in cut:
                downloads.add(checksum.add, part)
        downloads.add(partial(send_header, record, checksum))
        for part in cut:
            downloads.add(send, part)
        if isinstance(record.payload, Lazy):  # so that only one is in memory at a time
            downloads.run()
    downloads.run()
    return send(layout.trailer())


def _through_memory(layout: Layout, send: Callable[[_Bytes], None]) -> None:
    """Send a small record that would not be the same if it were read twice."""
    copy = memoryview(bytearray(layout.nbytes))

    def write(data: _Bytes, position: int) -> None:
        copy[position : position + len(data)] = data

    write_in_order(layout, write, Progress())
    send(copy)


def _through_a_file(layout: Layout, send: Callable[[bytes], None]) -> None:
    """Send what cannot be written in order, or would not be the same if it were read twice."""
    with tempfile.TemporaryFile() as file:
        write_to_file([layout], file.fileno(), Progress(), will_sync=False)
        file.seek(0)
        for block in iter(partial(file.read, _BATCH), b""):
            send(block)


def write_to_file(layouts: Sequence[Layout], descriptor: int, progress: Progress, *, will_sync: bool) -> None:
    """Write layouts back to back, each part at its final offset, from several threads."""

    def write(data: _Bytes, position: int) -> None:
        system.write_at(descriptor, data, position)
        if will_sync and len(data) >= _SMALL:
            system.start_writeback(descriptor, position, len(data))

    def prepare(nbytes: int) -> int:
        # Replacing a file makes ext4 write out the new one there and then, unless all its blocks are allocated.
        system.reserve(descriptor, nbytes + (0 if will_sync else len(layouts[-1].trailer())))
        return requests_in_flight(partial(write, b"\0"), (0, nbytes // 2))

    _Writer(write, progress).write_all(layouts, prepare)


def write_in_order(layout: Layout, write: _Write, progress: Progress) -> None:
    """Write each byte once. A header follows its own payload, and the start of the file may come last."""
    _Writer(write, progress).write_in_order(layout)


@dataclass(slots=True, eq=False)
class _Piece:
    """A part of a large record."""

    nbytes: int
    position: int
    crc: int | None  # None if it is not wanted
    may_change: bool


class _Writer:
    """Puts the bytes of layouts in their places."""

    def __init__(self, write: _Write, progress: Progress) -> None:
        self._write, self._progress = write, progress
        self._downloads, self._threaded = Downloads(), others_may_be_training()
        self._writes: dict[int, Task] = {}  # by position
        self._checksums: list[Task] = []

    def write_all(self, layouts: Sequence[Layout], prepare: Callable[[int], int]) -> None:
        """Live tensors in parallel, then lazy ones in order.

        `prepare` is told the size, and says how many writes should be on their way at once.
        A local file takes one write at a time, so one thread keeps it busy while the others take checksums.
        """
        placed, end = [], 0
        for layout in layouts:
            batches, large, end = _arrange(layout.records, end)
            for position, batch in batches.items():
                self._add(partial(self._write_batch, batch, position), position, *map(_whole, batch))
            live = ((record, at) for record, at in large if not isinstance(record.payload, Lazy))
            ready = {record: list(self._add_pieces(record, at, layout.reader)) for record, at in live}
            placed.append((layout, large, ready, end))
            end += len(layout.trailer()) if layout is not layouts[-1] else 0
        requests = prepare(end) if end >= _BATCH else 1
        # Small records are Python's work, which threads do not speed up.
        self._run(
            max(requests, thread_count(sum(record.nbytes for _, _, ready, _ in placed for record in ready)))
        )
        last = []  # what depends on the checksums
        for layout, large, ready, end in placed:
            for record, at in large:
                pieces = (
                    ready[record] if record in ready else self._write_by_pieces(record, at, layout.reader)
                )
                last.append((_sealed(record, pieces), at))
            last.append((layout.trailer(), end))
            if layout.start is not None:
                last.append((layout.start(), end - layout.nbytes))
        run_all(lambda each: self._write(*each), last, requests)

    def write_in_order(self, layout: Layout) -> None:
        held = layout.records[0].nbytes if layout.start is not None else 0
        batches, large, end = _arrange(layout.records[bool(held) :], held)
        steps: list[tuple[int, Record | list[Record]]] = [
            *batches.items(),
            *((at, each) for each, at in large),
        ]
        for at, step in sorted(steps, key=lambda each: each[0]):
            if isinstance(step, Record):
                self._write(_sealed(step, self._write_by_pieces(step, at, layout.reader)), at)
            else:
                self._add(partial(self._write_batch, step, at), at, *map(_whole, step))
                self._run()
        self._write(layout.trailer(), end)
        if layout.start is not None:
            self._write_counted(layout.start(), 0)

    def _add(self, write: Callable[..., None], position: int, *given: Part) -> None:
        if any(map(is_on_accelerator, given)):
            self._downloads.add(write, *given)
        else:
            self._writes[position] = lambda: write(*map(fetch, given))

    def _add_pieces(self, record: Record, start: int, reader: Reader) -> Iterator[_Piece]:
        position, is_live = start + len(record.header), _may_change(record, threaded=self._threaded)
        for part, size in parts(record.payload, self._downloads, reader):
            piece = _Piece(
                size, position, 0 if record.checked else None, is_live and not is_on_accelerator(part)
            )
            if isinstance(part, Tensor) or is_live:  # its bytes have to be fetched, which is done once
                self._add(partial(self._write_piece, piece), position, part)
            else:
                self._writes[position] = partial(self._write_counted, part, position)
                self._checksums.append(partial(_checksum, piece, part))
            yield piece
            position += size

    def _run(self, threads: int = 1) -> None:
        """Do all that has been added."""
        writes, checksums, self._writes, self._checksums = self._writes, self._checksums, {}, []
        self._downloads.run(threads, beside=[writes[at] for at in sorted(writes)], aside=checksums)

    def _write_by_pieces(self, record: Record, start: int, reader: Reader) -> list[_Piece]:
        pieces = []
        for piece in self._add_pieces(record, start, reader):
            pieces.append(piece)
            if self._writes or self._downloads.is_laden:  # the rows should not pile up in memory
                self._run()
        self._run()
        return pieces

    def _write_batch(self, records: list[Record], start: int, *payloads: memoryview) -> None:
        data = bytearray()
        for record, payload in zip(records, payloads):
            copy = bytes(payload)  # it may be changing
            data += record.seal(crc32(copy)) if record.checked else record.header
            data += copy
        self._write_counted(data, start)

    def _write_piece(self, piece: _Piece, data: _Bytes) -> None:
        data = bytes(data) if piece.may_change else data
        _checksum(piece, data)
        self._write_counted(data, piece.position)

    def _write_counted(self, data: _Bytes, position: int) -> None:
        self._write(data, position)
        self._progress.advance(len(data))


def _sealed(record: Record, pieces: Iterable[_Piece]) -> bytes:
    return record.seal(combine((piece.crc or 0, piece.nbytes) for piece in pieces))


def _whole(record: Record) -> Part:
    """The payload of a small record."""
    assert not isinstance(record.payload, Lazy)
    if not isinstance(record.payload, list):
        return record.payload
    return record.payload[0] if len(record.payload) == 1 else b"".join(record.payload)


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
