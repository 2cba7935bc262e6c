"""Reading ranges of bytes from files into memory on any device, in parallel, with their checksums."""

from __future__ import annotations

import ctypes
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import torch
from torch import Tensor

from .._core.errors import truncated
from .._core.tree import Blob, Source
from .._devices import CPU
from .._storage.checksums import combine, crc32
from .._storage.prefetching import FEW
from .._storage.progress import Progress
from .._storage.sources import FileSource, outermost
from .._storage.threads import in_this_thread, run_all, thread_count
from .bus import BUFFER, THREADS, Bus
from .memory import allocate, as_buffer, as_bytes
from .pieces import PIECE
from .uploads import OnArrival, Uploads, in_loads

_CHUNK = BUFFER  # the most that one thread takes at a time
_STEP = 1 << 20  # checksummed while still in the cache; smaller steps contend for the interpreter lock
_SCRATCH = 40 << 20  # for what all threads together are casting or checking
_SMALL = 64 << 10  # below this, threads would mostly wait for the interpreter lock
_GAP = 256  # a zip's header and padding between two members take less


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
    """The object that carries out read requests. It keeps each thread's scratch memory from one pass to the next."""

    def __init__(self) -> None:
        self._local = threading.local()

    def perform(self, requests: Sequence[ReadRequest], progress: Progress) -> None:
        """Afterwards each request's bytes have arrived, and its `crc`, if wanted, is set."""
        if not requests:
            return
        file = _file_to_time(requests)
        in_flight = 1 if file is None else _requests_in_flight(file, requests)
        size = _CHUNK if in_flight == 1 else _fair_chunk(requests, in_flight)
        large = {request: request.chunks(size) for request in requests if request.nbytes >= _SMALL}
        to_host = partial(self._to_host, progress, min(_STEP, _SCRATCH // in_flight))
        small: list[ReadRequest] = []
        tasks: list[Callable[[], None]] = []
        by_device: dict[torch.device, list[ReadRequest]] = defaultdict(list)
        used: list[ReadRequest] = []
        for request in requests:
            if not request.nbytes:
                continue
            device = CPU if request.memory is None else request.memory.device
            if device != CPU and device.type != "cpu":  # the first test is enough as a rule, and is quicker
                by_device[device] += large.get(request) or [request]
            elif type(request.memory) is OnArrival:
                used.append(request)
            elif request in large:
                tasks += (partial(to_host, [chunk]) for chunk in large[request])
            else:
                small.append(request)
        loads = in_loads(used) if in_flight == 1 else [[request] for request in used]
        tasks += (partial(to_host, load) for load in loads)
        threads = max(in_flight, thread_count(sum(request.nbytes for request in large)))
        threads = min(threads, THREADS if by_device else _SCRATCH // PIECE if used else threads)
        with Bus(by_device) as bus:
            uploads = Uploads(bus)
            for device, chunks in by_device.items():
                tasks += (partial(_to_device, uploads, device, load, progress) for load in in_loads(chunks))
            tasks = _in_turns(tasks, threads)
            runs = _neighbours(small, _STEP if in_flight == 1 else _SMALL)
            tasks += (partial(_small_to_host, runs[at::in_flight], progress) for at in range(in_flight))
            run_all(lambda task: task(), tasks, threads)
        if file is not None:
            file.forget_latency()
        for request, chunks in large.items():
            if request.crc is not None:
                request.crc = combine([(chunk.crc or 0, chunk.nbytes) for chunk in chunks])

    def _to_host(self, progress: Progress, step: int, requests: Sequence[ReadRequest]) -> None:
        for request in requests:
            if isinstance(request.memory, torch.UntypedStorage):
                request.read_into(as_buffer(request.memory, request.at + request.nbytes)[request.at :])
            elif isinstance(request.memory, OnArrival):
                storage, buffer = self._scratch()
                request.read_into(buffer[: request.nbytes])
                with torch.inference_mode(), in_this_thread():
                    request.memory.function(as_bytes(storage, 0, request.nbytes))
            else:
                _, buffer = self._scratch()
                for done in range(0, request.nbytes, step):
                    request.read_step(buffer[: min(step, request.nbytes - done)], done)
            progress.advance(request.nbytes * request.passes)

    def _scratch(self) -> tuple[torch.UntypedStorage, memoryview]:
        if not hasattr(self._local, "storage"):
            self._local.storage = allocate(PIECE)
            self._local.buffer = as_buffer(self._local.storage, PIECE)
        return self._local.storage, self._local.buffer


def _neighbours(requests: Sequence[ReadRequest], most: int) -> list[list[ReadRequest]]:
    """Runs of requests that one read of at most so many bytes can serve."""
    runs: list[list[ReadRequest]] = []
    source, end, limit = None, 0, 0
    for request in requests:
        if request.source is source and end <= request.start <= end + _GAP and request.start < limit:
            runs[-1].append(request)
        else:
            runs.append([request])
            source, limit = request.source, request.start + most
        end = request.start + request.nbytes
    return runs


def _small_to_host(runs: Sequence[Sequence[ReadRequest]], progress: Progress) -> None:
    for run in runs:
        start, end = run[0].start, run[-1].start + run[-1].nbytes
        if len(data := run[0].source.read(start, end - start)) < end - start:
            raise truncated(end - start - len(data), at_least=True)
        for request in run:
            part = data[request.start - start : request.start - start + request.nbytes]
            if request.crc is not None:
                request.crc = crc32(part)
            if isinstance(request.memory, torch.UntypedStorage):
                ctypes.memmove(request.memory.data_ptr() + request.at, part, request.nbytes)
        progress.advance(sum(request.nbytes * request.passes for request in run))


def with_checks(
    blob: Blob, requests: Sequence[ReadRequest], add: Callable[[ReadRequest], object]
) -> list[ReadRequest]:
    """Requests that cover a blob once, in order, and take its checksum. `add` gets the new ones that fill the gaps."""
    source, position = blob.locate()
    if not requests:
        add(whole := ReadRequest(source, position, blob.nbytes, None, 0, 0))
        return [whole]
    chain, end = [], position + blob.nbytes
    if len(requests) > 1:
        requests = sorted(requests, key=attrgetter("start"))
    for request in requests:
        if request.nbytes and request.start >= position:
            if request.start > position:
                chain.append(gap := ReadRequest(source, position, request.start - position, None, 0, 0))
                add(gap)
            request.crc, request.passes, position = 0, request.passes + 1, request.start + request.nbytes
            chain.append(request)
    if position < end:
        chain.append(gap := ReadRequest(source, position, end - position, None, 0, 0))
        add(gap)
    return chain


def _file_to_time(requests: Sequence[ReadRequest]) -> FileSource | None:
    """The file whose latency stands for all, as they lie side by side. None if there is too little to read."""
    source, _ = outermost(requests[len(requests) // 2].source, 0)
    is_little = len(requests) < FEW and sum(request.nbytes for request in requests) <= _CHUNK
    return source if type(source) is FileSource and not is_little else None


def _requests_in_flight(file: FileSource, requests: Sequence[ReadRequest]) -> int:
    middle = requests[len(requests) // 2]
    _, shift = outermost(middle.source, 0)
    sample = [each for each in requests[:: -(-len(requests) // FEW)] if each.source is middle.source] or [
        middle
    ]
    return file.requests_in_flight(
        [shift + each.start + each.nbytes * n // 4 for n in (1, 2, 3) for each in sample]
    )


def _fair_chunk(requests: Sequence[ReadRequest], threads: int) -> int:
    """A size that gives each thread a few turns, so that at the end none waits long for the others."""
    return max(
        PIECE, min(_CHUNK, sum(request.nbytes for request in requests) // (4 * threads) // _STEP * _STEP)
    )


def _to_device(
    uploads: Uploads, device: torch.device, load: Sequence[ReadRequest], progress: Progress
) -> None:
    with uploads.sending(device, load) as places:
        for request, buffer in places:
            request.read_into(buffer)
    progress.advance(sum(request.nbytes * request.passes for request in load))


def _in_turns(tasks: list[Callable[[], None]], threads: int) -> list[Callable[[], None]]:
    """Advance through a few stretches of the file in turn.

    Threads on neighbouring chunks would each restart the system's readahead, which costs a cold load a fifth.
    """
    stretch = -(-len(tasks) // (2 * threads)) if threads > 1 else 1
    return [task for turn in range(stretch) for task in tasks[turn::stretch]]


def is_narrower(new: torch.dtype, old: torch.dtype) -> bool:
    return new != old and torch.finfo(new).max < torch.finfo(old).max


class Peak:
    """The largest magnitude among the pieces that it is shown, by any thread. A NaN counts as infinite."""

    def __init__(self) -> None:
        self._on_host: list[float] = [0.0]
        self._on_device: list[Tensor] = []  # fetching each would stall its stream

    def note(self, piece: Tensor) -> None:
        if piece.is_cpu:
            self._on_host += map(float, torch.aminmax(piece))
        else:
            self._on_device.append(piece.abs().max())

    @property
    def value(self) -> float:
        return _worst(self._on_host + (torch.stack(self._on_device).tolist() if self._on_device else []))


def _worst(values: list[float]) -> float:
    return math.inf if any(map(math.isnan, values)) else max(map(abs, values))
