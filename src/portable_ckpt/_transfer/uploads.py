"""Sending bytes to accelerators. While one buffer is being filled, the others are on their way."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from .bus import BUFFER, BUFFERS, SMALL, Bus, Wait, padded
from .memory import as_buffer, as_bytes


@dataclass(slots=True, eq=False)
class OnArrival:
    """A function that is given bytes once they are on a device, and must not keep them. It runs on a thread of ours."""

    device: torch.device
    function: Callable[[Tensor], object]


class Parcel(Protocol):
    """At most `BUFFER` bytes, and where they go: to the offset `at` of a storage, or to a function."""

    nbytes: int
    at: int

    @property
    def memory(self) -> torch.UntypedStorage | OnArrival | None: ...


P = TypeVar("P", bound=Parcel)


def in_loads(parcels: Sequence[P]) -> list[list[P]]:
    """Runs of parcels for one device that fit into one buffer."""
    loads: list[list[P]] = []
    room = 0
    for parcel in parcels:
        if padded(parcel.nbytes) > room:
            loads.append([])
            room = BUFFER
        loads[-1].append(parcel)
        room -= padded(parcel.nbytes)
    return loads


class Uploads:
    """The buffers of one call, which its threads share."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._sent: deque[tuple[Tensor, Wait] | None] = deque([None] * BUFFERS)  # the oldest first

    @contextlib.contextmanager
    def sending(self, device: torch.device, load: Sequence[P]) -> Iterator[list[tuple[P, memoryview]]]:
        """Yield each parcel of a load with the memory to fill for it, and then send them."""
        link = self._bus.links[device]
        if oldest := self._sent.popleft():
            buffer, wait = oldest
            wait()
        else:
            buffer = link.buffer()
        memory, end, places, copies = as_buffer(buffer, BUFFER), 0, [], []
        for group in _groups(load, joins=link.joins):
            start = end = padded(end)
            for parcel in group:
                places.append((parcel, memory[end : end + parcel.nbytes]))
                end += padded(parcel.nbytes) if isinstance(parcel.memory, OnArrival) else parcel.nbytes
            copies.append((group, start, end))
        yield places
        self._sent.append((buffer, link.queue(partial(_deliver, buffer, device, copies))))


def _groups(load: Sequence[P], *, joins: bool) -> Iterator[list[P]]:
    """The parcels that cross in one copy."""
    used: list[P] = []
    small: list[P] = []
    for parcel in load:
        if isinstance(parcel.memory, OnArrival):
            used.append(parcel)
        elif joins and parcel.nbytes < SMALL:
            small.append(parcel)
        else:
            yield [parcel]
    yield from filter(None, (used, small))


def _deliver(
    buffer: Tensor,
    device: torch.device,
    copies: Sequence[tuple[Sequence[Parcel], int, int]],
    non_blocking: bool,
) -> None:
    for group, start, end in copies:
        data, stored = buffer[start:end], ((each, each.memory) for each in group)
        places = [
            as_bytes(to, each.at, each.nbytes) for each, to in stored if isinstance(to, torch.UntypedStorage)
        ]
        if len(places) == 1:
            places[0].copy_(data, non_blocking)
        elif places:
            sizes = [each.nbytes for each in group]
            torch.split_with_sizes_copy(data.to(device, non_blocking=non_blocking), sizes, out=places)
        else:
            parts = data.to(device, non_blocking=non_blocking).split([padded(each.nbytes) for each in group])
            for each, part in zip(group, parts):
                assert isinstance(each.memory, OnArrival)
                each.memory.function(part)
