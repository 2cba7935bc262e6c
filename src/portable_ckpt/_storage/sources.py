"""Files, bytes and streams behind one interface: read at any offset, from any thread."""

from __future__ import annotations

import bisect
import contextlib
import io
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import IO, Any

from .._core.errors import changed_while_read, truncated
from .._core.tree import Source
from .system import expect_read, expect_sequential_reads
from .threads import requests_in_flight, run_all

_PROBES = 6
_MOST_READS = 64  # at once. Unlike a write or a request to a URL, a read needs next to no memory.
_READ_AHEAD = 1 << 20  # the system fetches a smaller file in a few requests by itself
_TAIL = 64 << 10  # enough for the directory of a zip with 1,000 tensors
Range = tuple[int, int]  # a start and an end


def read_bytes(source: Source, offset: int, nbytes: int) -> bytes:
    """`Source.read`, for a source that has only `read_into` to work with."""
    data = bytearray(max(0, min(nbytes, source.size - offset)))
    if data:
        source.read_into(memoryview(data), offset)
    return bytes(data)


class BytesSource:
    """Bytes in memory."""

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        self._data = memoryview(data).cast("B")
        self.size = len(self._data)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if offset + len(buffer) > self.size:
            raise truncated(offset + len(buffer) - self.size, at_least=True)
        buffer[:] = self._data[offset : offset + len(buffer)]

    def read(self, offset: int, nbytes: int) -> bytes:
        return bytes(self._data[offset : offset + nbytes])

    def changed(self) -> bool:
        return False


class StreamSource:
    """A stream that can seek, from its current position on."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.start = stream.tell()
        stream.seek(0, os.SEEK_END)
        self.size = max(0, stream.tell() - self.start)
        self._lock = threading.Lock()

    def _read_some(self, buffer: memoryview, position: int) -> int:
        with self._lock:
            self.stream.seek(position)
            data = self.stream.read(min(len(buffer), 4 << 20))
        buffer[: len(data)] = data
        return len(data)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if offset + len(buffer) > self.size:
            raise truncated(offset + len(buffer) - self.size, at_least=True)
        position = self.start + offset
        while buffer:
            count = self._read_some(buffer, position)
            if not count:
                raise changed_while_read()
            buffer, position = buffer[count:], position + count

    def read(self, offset: int, nbytes: int) -> bytes:
        return read_bytes(self, offset, nbytes)

    def changed(self) -> bool:
        return False


def stamp_of(file: int | str) -> tuple[int, int, int]:
    """Differs between two files, even copies, and after a write. It is the same on every host that mounts it."""
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns, status.st_ino


class FileSource(StreamSource):
    """A regular file. It is read, not mapped, so shortening it gives an error and not a crash."""

    def __init__(self, stream: IO[bytes], *, is_spool: bool = False) -> None:
        self.descriptor = stream.fileno()
        self.is_spool = is_spool  # our own temporary file, which grows while it is read
        self.stamp = stamp_of(self.descriptor)
        expect_sequential_reads(self.descriptor)
        super().__init__(stream)
        if self.size > _READ_AHEAD:  # on far storage, the file's end then arrives together with its start
            expect_read(self.descriptor, self.start + self.size - _TAIL, _TAIL)
        self._requests = 1
        self._held: list[tuple[int, bytes]] = []  # what `read_ahead` has read, by offset

    def requests_in_flight(self, offsets: Sequence[int]) -> int:
        """How many reads should be on their way at once. `offsets` are some that are about to be read."""
        if self._requests == 1 and self.size > _READ_AHEAD and not self.is_spool:
            probes = offsets[:: -(-len(offsets) // _PROBES)]
            self._requests = requests_in_flight(partial(self.read, nbytes=1), probes, _MOST_READS)
        return self._requests

    def forget_latency(self) -> None:
        """After a pass over the file, the next one may find it in the system's cache."""
        self._requests = 1

    def read_ahead(self, ranges: Sequence[Range]) -> None:
        """On far storage, make these small reads all at once, rather than each when it is asked for."""
        if (requests := self.requests_in_flight(sorted(start for start, _ in ranges))) > 1:
            found: list[tuple[int, bytes]] = []
            run_all(lambda at: found.append((at[0], self.read(at[0], at[1] - at[0]))), ranges, requests)
            self._held = sorted(self._held + found)

    def _read_some(self, buffer: memoryview, position: int) -> int:
        if not hasattr(os, "preadv"):  # Windows
            return super()._read_some(buffer, position)
        return os.preadv(self.descriptor, [buffer[: 1 << 30]], position)

    def read(self, offset: int, nbytes: int) -> bytes:
        if self._held and (after := bisect.bisect_left(self._held, (offset + 1,))):
            start, data = self._held[after - 1]
            if offset + nbytes <= start + len(data):
                return data[offset - start : offset - start + nbytes]
        if hasattr(os, "pread") and 0 < nbytes <= self.size - offset:  # one call, and no copy
            data = os.pread(self.descriptor, nbytes, self.start + offset)
            if len(data) == nbytes:
                return data
        return super().read(offset, nbytes)

    def changed(self) -> bool:
        """Whether it was written in place. Renaming another file over it does not affect a reader."""
        return not self.is_spool and stamp_of(self.descriptor) != self.stamp


class ClosedFile:
    """A file that is open only while it is read, as a folder may hold more than a process may open."""

    def __init__(self, path: str) -> None:
        self._path, self.stamp = os.path.abspath(path), stamp_of(path)
        self.size = self.stamp[0]

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if offset + len(buffer) > self.size:
            raise truncated(offset + len(buffer) - self.size, at_least=True)
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            file.seek(offset)
            if file.readinto(buffer) == len(buffer) and stamp_of(file.fileno()) == self.stamp:
                return
        raise changed_while_read()

    def read(self, offset: int, nbytes: int) -> bytes:
        return read_bytes(self, offset, nbytes)

    def changed(self) -> bool:
        return False  # each read has checked


class Window:
    """A part of another source."""

    def __init__(self, source: Source, start: int, size: int) -> None:
        self.source, self.start, self.size = source, start, size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if offset + len(buffer) > self.size:
            raise truncated(offset + len(buffer) - self.size, at_least=True)
        self.source.read_into(buffer, self.start + offset)

    def read(self, offset: int, nbytes: int) -> bytes:
        return self.source.read(self.start + offset, max(0, min(nbytes, self.size - offset)))

    def changed(self) -> bool:
        return self.source.changed()


def outermost(source: Source, offset: int) -> tuple[Source, int]:
    """The same position, outside all windows."""
    while isinstance(source, Window):
        offset += source.start
        source = source.source
    return source, offset


class Spool:
    """One temporary file, made on first use, for all the bytes that cannot be read where they are."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._source: FileSource | None = None

    def add(self, chunks: Iterable[bytes]) -> Window:
        if self._file is None or self._source is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
            self._source = FileSource(self._file, is_spool=True)
        start = self._source.size
        for chunk in chunks:
            # The chunks may come from an earlier part of this same file, so seek each time.
            self._file.seek(self._source.size)
            self._file.write(chunk)
            self._source.size += len(chunk)
        self._file.flush()
        return Window(self._source, start, self._source.size - start)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class _Cursor(io.RawIOBase):
    """A source as a file that can be read in order."""

    def __init__(self, source: Source, position: int) -> None:
        self._source, self._position = source, position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._source.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._source.size - self._position))
        if count:
            self._source.read_into(memoryview(buffer)[:count], self._position)
        self._position += count
        return count


def as_stream(source: Source, position: int = 0) -> io.BufferedReader:
    return io.BufferedReader(_Cursor(source, position), 1 << 16)


class RangeSet:
    """Some ranges of bytes. Those that touch are one."""

    def __init__(self, ranges: Iterable[Range] = ()) -> None:
        self._edges: list[int] = []  # starts and ends in turn, so an even position among them is outside all
        for start, end in sorted(ranges):
            self.add(start, end)

    def __iter__(self) -> Iterator[Range]:
        return zip(self._edges[::2], self._edges[1::2])

    def add(self, start: int, end: int) -> None:
        if start < end:
            first, last = bisect.bisect_left(self._edges, start), bisect.bisect_right(self._edges, end)
            self._edges[first:last] = [edge for edge, at in ((start, first), (end, last)) if at % 2 == 0]

    def gaps(self, start: int, end: int) -> list[Range]:
        """The parts of a range that are not among them."""
        first, last = bisect.bisect_right(self._edges, start), bisect.bisect_left(self._edges, end)
        points = [start] * (first % 2 == 0) + self._edges[first:last] + [end] * (last % 2 == 0)
        return list(zip(points[::2], points[1::2])) if start < end else []


def cut(ranges: Iterable[Range], most: int) -> list[Range]:
    return [(at, min(at + most, end)) for start, end in ranges for at in range(start, end, most)]
