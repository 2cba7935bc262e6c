"""Bringing tensors' bytes to the host. From an accelerator, several buffers are on their way while one is used."""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from .._core import compat
from .._storage.threads import in_this_thread, run_all
from . import pieces
from .bus import BUFFER, BUFFERS, SMALL, THREADS, Bus, Wait, padded
from .memory import as_buffer

Part = bytes | memoryview | Tensor
Task = Callable[[], object]

_CHUNK = 4 << 20  # one thread's share of the host's memory at a time


def is_on_accelerator(part: object) -> bool:
    """Whether its bytes have to cross a bus. Those of a backend without storages are copied plainly instead."""
    return isinstance(part, Tensor) and not part.is_cpu and part.numel() > 0 and compat.has_memory(part)


def fetch(part: Part) -> memoryview:
    """The bytes of a part that is not on an accelerator, in row-major order."""
    if not isinstance(part, Tensor):
        return memoryview(part)
    if part.is_cpu and part.is_contiguous():
        return as_buffer(part, part.nbytes)
    flat = torch.empty(part.shape, dtype=part.dtype, device="cpu")
    if part.is_cpu:
        with in_this_thread():
            flat.copy_(part)
    elif part.numel():
        flat.copy_(part.cpu())
    return as_buffer(flat, flat.nbytes)


@dataclass(eq=False)
class _DownloadBatch:
    """The tensors that travel in one buffer, and the functions that wait for them."""

    tensors: list[Tensor] = field(default_factory=list)
    # Each function with its parts. A number stands for that one of the tensors.
    jobs: list[tuple[Callable[..., object], list[Part | int]]] = field(default_factory=list)
    room: int = BUFFER
    buffer: Tensor | None = None
    arrived: dict[int, memoryview] = field(default_factory=dict)  # by the same numbers
    waits: list[Wait] = field(default_factory=list)

    def hand_over(self) -> None:
        for wait in self.waits:
            wait()
        for function, parts in self.jobs:
            function(*[self.arrived[part] if isinstance(part, int) else fetch(part) for part in parts])


def _send(loads: Sequence[_DownloadBatch], bus: Bus, buffers: Iterator[Tensor | None]) -> None:
    """Queue the copies of some loads, each into the next of the buffers, or into a new one."""
    shares: dict[torch.device, list[tuple[_DownloadBatch, int, list[int]]]] = defaultdict(list)
    for load in loads:
        by_device = defaultdict(list)
        for number, tensor in enumerate(load.tensors):
            by_device[tensor.device].append(number)
        start = 0
        for device, numbers in by_device.items():
            if not start:
                load.buffer = (
                    spare if (spare := next(buffers, None)) is not None else bus.links[device].buffer()
                )
            shares[device].append((load, start, numbers))
            start += sum(padded(load.tensors[number].nbytes) for number in numbers)
    for device, own in shares.items():
        wait = bus.links[device].queue(partial(_copy, own, bus.links[device].joins))
        for load, _, _ in own:
            load.waits.append(wait)


def _copy(shares: Iterable[tuple[_DownloadBatch, int, list[int]]], joins: bool, non_blocking: bool) -> None:
    """Copy these tensors of each load to that place in its buffer."""
    for load, end, numbers in shares:
        assert load.buffer is not None
        memory = as_buffer(load.buffer, BUFFER)
        small = dict.fromkeys(number for number in numbers if joins and load.tensors[number].nbytes < SMALL)
        for group in filter(None, [list(small), *([number] for number in numbers if number not in small)]):
            sources = [_flat(load.tensors[number]) for number in group]
            start = end = padded(end)
            for number, source in zip(group, sources):
                load.arrived[number] = memory[end : (end := end + source.nbytes)]
            load.buffer[start:end].copy_(torch.cat(sources) if len(group) > 1 else sources[0], non_blocking)


def _flat(tensor: Tensor) -> Tensor:
    """Its bytes in row-major order: a view, if it is contiguous."""
    if tensor.stride() != (1,):
        tensor = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return tensor if tensor.dtype is torch.uint8 else tensor.view(torch.uint8)


class Downloads:
    """Functions to be called with the bytes of some parts, wherever those are. `add` them, then `run` them."""

    def __init__(self) -> None:
        self._loads = deque([_DownloadBatch()])

    @property
    def is_laden(self) -> bool:
        """Whether there is enough to keep a bus busy."""
        return len(self._loads) > BUFFERS // 2

    def cut(self, payload: Part) -> Iterator[Part]:
        """Parts of a bounded size. If each is added before the next is cut, they fill the buffers without gaps."""
        if not isinstance(payload, Tensor) or (payload.is_cpu and payload.is_contiguous()):
            whole = fetch(payload)
            yield from (whole[at : at + _CHUNK] for at in range(0, len(whole), _CHUNK))
        elif payload.is_cpu or (not payload.is_contiguous() and is_on_accelerator(payload)):
            yield from (part for (part,) in pieces.split(payload))
        elif (
            payload.nbytes < SMALL or payload.nbytes <= self._loads[-1].room or not is_on_accelerator(payload)
        ):
            yield payload
        else:
            flat, at = _flat(payload), 0
            while at < flat.nbytes:
                room = self._loads[-1].room
                yield flat[at : (at := at + (room if room >= SMALL else BUFFER))]

    def add(self, function: Callable[..., object], *parts: Part) -> None:
        """The function will get each part's bytes, and must not keep them. Together they must fit into a buffer."""
        far = {
            at: part for at, part in enumerate(parts) if isinstance(part, Tensor) and is_on_accelerator(part)
        }
        nbytes = sum(padded(tensor.nbytes) for tensor in far.values())
        if nbytes > self._loads[-1].room:
            self._loads.append(_DownloadBatch())
        load, given = self._loads[-1], list[Part | int](parts)
        load.room -= nbytes
        for at, tensor in far.items():
            given[at] = len(load.tensors)
            load.tensors.append(tensor)
        load.jobs.append((function, given))

    def run(self, threads: int = 1, *, beside: Iterable[Task] = (), aside: Sequence[Task] = ()) -> None:
        """Call the functions, in their order if there is one thread. The threads also do those other tasks."""
        sent: deque[_DownloadBatch] = deque()
        free: list[Tensor | None] = [None] * BUFFERS
        lock = threading.Lock()

        def serve() -> None:
            with lock:
                while waiting and free:
                    sent.append(waiting.popleft())
                    _send([sent[-1]], bus, iter([free.pop()]))
                load = sent.popleft()
            load.hand_over()
            free.append(load.buffer)

        with self._taken() as (bus, waiting):
            threads = min(threads, THREADS) if bus.links else threads
            run_all(lambda task: task(), [*[serve] * len(waiting), *beside], threads, aside=aside)

    @contextlib.contextmanager
    def keeping(self, spare: Iterator[Tensor]) -> Iterator[list[Tensor]]:
        """Send everything now, and call the functions after the block. Yields the buffers, in which the bytes stay."""
        with self._taken() as (bus, loads):
            _send(loads, bus, spare)
            yield [load.buffer for load in loads if load.buffer is not None]
            for load in loads:
                load.hand_over()

    @contextlib.contextmanager
    def _taken(self) -> Iterator[tuple[Bus, deque[_DownloadBatch]]]:
        """All that has been added. Its tensors stay alive until their copies have ended."""
        loads, self._loads = self._loads, deque([_DownloadBatch()])
        with Bus(tensor.device for load in loads for tensor in load.tensors) as bus:
            yield bus, deque(load for load in loads if load.jobs)
