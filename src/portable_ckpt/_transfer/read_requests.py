"""Reading runs of bytes from files into memory on any device, in parallel, with their checksums."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from .._core.tree import Blob, Source
from .._storage.checksums import combine, crc32
from .._storage.parallelism import in_this_thread, thread_count
from .._storage.prefetching import FEW
from .._storage.progress import Progress
from .._storage.sources import FileSource, outermost
from .._storage.threads import run_all
from .bus import BUFFER, THREADS, Bus
from .memory import allocate, as_buffer, as_bytes
from .pieces import PIECE
from .uploads import OnArrival, Uploads, in_loads

_CHUNK = BUFFER  # the most that one thread takes at a time
_STEP = 1 << 20  # checksummed while still in the cache; smaller steps contend for the interpreter lock
_SCRATCH = 40 << 20  # for what all threads together are casting or checking
_SMALL = 64 << 10  # below this, threads would mostly wait for the interpreter lock


@dataclass(slots=True, eq=False)
class ReadRequest:
    """Some bytes to read, and where to."""

    source: Source
    start: int
    nbytes: int
    memory: torch.UntypedStorage | OnArrival | None  # on any device; None if the bytes are only checked
    at: int  # within `memory`
    crc: int | None  # None if it is not wanted
    passes: int = 1  # how many it counts for, in the progress

    def chunks(self, size: int) -> list[ReadRequest]:
        if self.nbytes <= size or isinstance(self.memory, OnArrival):
            return [self]
        return [
            ReadRequest(
                self.source,
                self.start + at,
                min(size, self.nbytes - at),
                self.memory,
                self.at + at,
                self.crc,
                self.passes,
            )
            for at in range(0, self.nbytes, size)
        ]

    def read_into(self, buffer: memoryview) -> None:
        if self.crc is None:
            return self.source.read_into(buffer, self.start)
        for done in range(0, self.nbytes, _STEP):
            self.read_step(buffer[done : done + _STEP], done)
        return None

    def read_step(self, buffer: memoryview, done: int) -> None:
        self.source.read_into(buffer, self.start + done)
        self.crc = crc32(buffer, self.crc or 0)


class Runner:
    """Performs runs. It keeps each thread's scratch memory from one time to the next."""

    def __init__(self) -> None:
        self._local = threading.local()

    def perform(self, runs: Sequence[ReadRequest], progress: Progress) -> None:
        """Afterwards each run's bytes have arrived, and its `crc`, if wanted, is set."""
        if not runs:
            return
        requests = _requests_in_flight(runs)
        size = _CHUNK if requests == 1 else _fair_chunk(runs, requests)
        large = {run: run.chunks(size) for run in runs if run.nbytes >= _SMALL}
        to_host = partial(self._to_host, progress, min(_STEP, _SCRATCH // requests))
        small: list[ReadRequest] = []
        tasks: list[Callable[[], None]] = []
        by_device: dict[torch.device, list[ReadRequest]] = defaultdict(list)
        used: list[ReadRequest] = []
        for run in runs:
            if not run.nbytes:
                continue
            if run.memory is not None and (device := run.memory.device).type != "cpu":
                by_device[device] += large.get(run) or [run]
            elif run in large and isinstance(run.memory, OnArrival):
                used.append(run)
            elif run in large:
                tasks += (partial(to_host, [chunk]) for chunk in large[run])
            else:
                small.append(run)
        tasks += (partial(to_host, load) for load in in_loads(used))
        threads = max(requests, thread_count(sum(run.nbytes for run in large)))
        threads = min(threads, THREADS if by_device else _SCRATCH // PIECE if used else threads)
        with Bus(by_device) as bus:
            uploads = Uploads(bus)
            for device, chunks in by_device.items():
                tasks += (partial(_to_device, uploads, device, load, progress) for load in in_loads(chunks))
            tasks = _in_turns(tasks, threads)
            tasks += (partial(to_host, small[at::requests]) for at in range(requests))
            run_all(lambda task: task(), tasks, threads)
        for run, chunks in large.items():
            if run.crc is not None:
                run.crc = combine([(chunk.crc or 0, chunk.nbytes) for chunk in chunks])

    def _to_host(self, progress: Progress, step: int, runs: Sequence[ReadRequest]) -> None:
        for run in runs:
            if isinstance(run.memory, torch.UntypedStorage):
                run.read_into(as_buffer(run.memory, run.at + run.nbytes)[run.at :])
            elif isinstance(run.memory, OnArrival):
                storage, buffer = self._scratch()
                run.read_into(buffer[: run.nbytes])
                with torch.inference_mode(), in_this_thread():
                    run.memory.function(as_bytes(storage, 0, run.nbytes))
            elif run.nbytes < _SMALL:
                run.crc = crc32(run.source.read(run.start, run.nbytes))
            else:
                _, buffer = self._scratch()
                for done in range(0, run.nbytes, step):
                    run.read_step(buffer[: min(step, run.nbytes - done)], done)
            progress.advance(run.nbytes * run.passes)

    def _scratch(self) -> tuple[torch.UntypedStorage, memoryview]:
        if not hasattr(self._local, "storage"):
            self._local.storage = allocate(PIECE)
            self._local.buffer = as_buffer(self._local.storage, PIECE)
        return self._local.storage, self._local.buffer


def with_checks(blob: Blob, runs: Iterable[ReadRequest]) -> list[ReadRequest]:
    """Runs that cover a blob once, in order, and take its checksum: these wherever they can, and others between."""
    source, position = blob.locate()
    chain, end = [], position + blob.nbytes
    for run in sorted((run for run in runs if run.nbytes), key=lambda run: run.start):
        if run.start > position:
            chain.append(ReadRequest(source, position, run.start - position, None, 0, 0))
        if run.start >= position:
            run.crc, run.passes, position = 0, run.passes + 1, run.start + run.nbytes
            chain.append(run)
    return [*chain, ReadRequest(source, position, end - position, None, 0, 0)] if position < end else chain


def _requests_in_flight(runs: Sequence[ReadRequest]) -> int:
    """One file stands for all, as they lie side by side."""
    middle = runs[len(runs) // 2]
    source, shift = outermost(middle.source, 0)
    if type(source) is not FileSource or (len(runs) < FEW and sum(run.nbytes for run in runs) <= _CHUNK):
        return 1
    sample = [run for run in runs[:: -(-len(runs) // FEW)] if run.source is middle.source] or [middle]
    return source.requests_in_flight(
        [shift + run.start + run.nbytes * n // 4 for n in (1, 2, 3) for run in sample]
    )


def _fair_chunk(runs: Sequence[ReadRequest], threads: int) -> int:
    """A size that gives each thread a few turns, so that at the end none waits long for the others."""
    return max(PIECE, min(_CHUNK, sum(run.nbytes for run in runs) // (4 * threads) // _STEP * _STEP))


def _to_device(
    uploads: Uploads, device: torch.device, load: Sequence[ReadRequest], progress: Progress
) -> None:
    with uploads.sending(device, load) as places:
        for run, buffer in places:
            run.read_into(buffer)
    progress.advance(sum(run.nbytes * run.passes for run in load))


def _in_turns(tasks: list[Callable[[], None]], threads: int) -> list[Callable[[], None]]:
    """Advance through a few stretches of the file in turn.

    Threads on neighbouring chunks would each restart the system's readahead, which costs a cold load a fifth.
    """
    stretch = -(-len(tasks) // (2 * threads)) if threads > 1 else 1
    return [task for turn in range(stretch) for task in tasks[turn::stretch]]
