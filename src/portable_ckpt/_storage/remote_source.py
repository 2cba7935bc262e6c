"""Reading an object behind a URL: each byte is fetched at most once, into a temporary file."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from .._core.errors import changed_while_read, truncated
from . import system
from .remote import MOST_REQUESTS, StorageOptions, for_transfers, identity_at, retried, shown
from .sources import Range, RangeSet, cut, read_bytes
from .threads import run_all

_LEAST = 4 << 10  # a request costs more than this many bytes
_SHARE, _MOST = 1 << 20, 4 << 20  # the bounds of one request within a large transfer
_ENDS = 1 / 8192  # of a large file, about so much at each end says what is in it


class RemoteSource:
    """An object behind a URL, with a local copy of the parts that have been fetched.

    Attributes:
        identity: What tells one version of the object from another. It is looked up, unless it is given.
    """

    def __init__(self, url: str, options: StorageOptions, identity: Mapping[str, Any] | None = None) -> None:
        self.url = url
        self._filesystem, self._path = for_transfers(url, options)
        # The hub's backend would read 5 MB ahead of each range.
        self._exactly = {"cache_type": "none"} if url.startswith("hf:") else {}
        self.identity = identity or self._current_identity()
        self.stamp = shown(url), repr(self.identity)
        self._copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed by `close`)
        self._lock, self._fetch_lock = threading.Lock(), threading.Lock()
        self._fetched = RangeSet()
        self._last: Range = (0, 0)  # what the last read that found nothing has asked for
        self._unchecked = False
        self.size: int = self.identity.get("size") or 0
        if not self.size:  # a server that does not say
            retried(url, self._fetch_whole)

    def close(self) -> None:
        self._copy.close()

    def _fetch_whole(self) -> None:
        self.size = 0
        with self._filesystem.open(self._path, "rb") as stream:
            while chunk := stream.read(_MOST):
                self.store(self.size, chunk)
                self.size += len(chunk)

    def _current_identity(self) -> dict[str, Any]:
        return identity_at(self.url, self._filesystem, self._path)

    def changed(self) -> bool:
        """Whether what was fetched may be a mixture of two objects."""
        try:
            self._unchecked = self._unchecked and self._current_identity() != self.identity
        except FileNotFoundError:
            return True
        return self._unchecked

    def fetched(self) -> list[Range]:
        with self._lock:
            return list(self._fetched)

    def lacking(self, ranges: Iterable[Range]) -> list[Range]:
        """What has yet to be fetched of some ranges, and of the small gaps between them."""
        merged: list[list[int]] = []
        for start, end in sorted((start, min(end, self.size)) for start, end in ranges):
            if merged and start <= merged[-1][1] + _LEAST:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        with self._lock:
            return [gap for start, end in merged for gap in self._fetched.gaps(start, end)]

    def fetch(self, request: Range) -> None:
        start, end = request

        def get() -> Any:
            self._unchecked = True
            try:
                data = self._filesystem.cat_file(self._path, start=start, end=end, **self._exactly)
                if len(data) not in (end - start, self.size):  # a server without ranges sends it all
                    raise ConnectionError("the server sent a part of what was asked for")
            except Exception:
                if self.changed():
                    raise changed_while_read() from None
                raise
            return data

        data = retried(self.url, get)
        self.store(start if len(data) == end - start else 0, data)

    def store(self, start: int, data: bytes | memoryview) -> None:
        self._unchecked = True
        system.write_at(self._copy.fileno(), data, start)
        with self._lock:
            self._fetched.add(start, start + len(data))

    def read_into(self, buffer: memoryview, offset: int) -> None:
        end = offset + len(buffer)
        if end > self.size:
            raise truncated(end - self.size, at_least=True)
        if self.lacking([(offset, end)]):
            with self._fetch_lock:
                prefetch({self: self._around(offset, end)})
        system.read_at(self._copy.fileno(), buffer, offset)

    def _around(self, start: int, end: int) -> list[Range]:
        """What to fetch for a read: more and more while the reads are in order, and both ends of the file at first."""
        (before, after), least = self._last, max(_LEAST, int(self.size * _ENDS))
        tail = max(0, self.size - least), self.size
        if end > tail[0]:
            return [(start, end), tail]
        is_in_order = before <= start <= after
        ahead = min(2 * (after - before), MOST_REQUESTS * _MOST) if is_in_order else 0
        self._last = start, max(end, start + max(ahead, _LEAST if start else least))
        # A web server may know no ranges, and would send everything for each.
        return [self._last] if start or self.url.startswith("http") else [self._last, tail]

    def read(self, offset: int, nbytes: int) -> bytes:
        return read_bytes(self, offset, nbytes)


def prefetch(wanted: Mapping[RemoteSource, Iterable[Range]]) -> None:
    """Fetch ranges of several objects, in requests of a size that keeps all connections busy to the end."""
    gaps = {source: source.lacking(ranges) for source, ranges in wanted.items()}
    total = sum(end - start for ranges in gaps.values() for start, end in ranges)
    rounds = max(1, -(-total // (MOST_REQUESTS * _MOST)))
    size = max(_SHARE, -(-total // (MOST_REQUESTS * rounds)))
    requests = [(source, request) for source, ranges in gaps.items() for request in cut(ranges, size)]
    run_all(lambda each: each[0].fetch(each[1]), requests, MOST_REQUESTS)
