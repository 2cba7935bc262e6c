"""Sending bytes to accelerators. While one buffer is being filled, the others are on their way."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from .bus import BUFFER, BUFFERS, SMALL, Bus, Wait
from .memory import as_buffer, as_bytes

_ALIGNMENT = 16  # suits any dtype


@dataclass(slots=True, eq=False)
class Use:
    """A function that is given bytes once they are on a device. It runs on our stream, and must not keep them."""

    device: torch.device
    function: Callable[[Tensor], object]


class Parcel(Protocol):
    """At most `BUFFER` bytes, and where they go: to the offset `at` of a storage, or to a function."""

    nbytes: int
    at: int

    @property
    def memory(self) -> torch.UntypedStorage | Use | None: ...


P = TypeVar("P", bound=Parcel)


def in_loads(parcels: Sequence[P]) -> list[list[P]]:
    """Runs of parcels for one device that fit into one buffer, each in the order in which `Uploads` packs them."""
    loads: list[list[P]] = []
    room = 0
    for parcel in parcels:
        if _space(parcel) > room:
            loads.append([])
            room = BUFFER
        loads[-1].append(parcel)
        room -= _space(parcel)
    return [sorted(load, key=_way) for load in loads]


def _space(parcel: Parcel) -> int:
    return parcel.nbytes + -parcel.nbytes % _ALIGNMENT if isinstance(parcel.memory, Use) else parcel.nbytes


_USED, _JOINED, _ALONE = range(3)


def _way(parcel: Parcel) -> int:
    return _USED if isinstance(parcel.memory, Use) else _JOINED if parcel.nbytes < SMALL else _ALONE


class Uploads:
    """The buffers of one call, which its threads share."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._sent: deque[tuple[Tensor, Wait] | None] = deque([None] * BUFFERS)  # the oldest first

    @contextlib.contextmanager
    def sending(self, device: torch.device, load: Sequence[Parcel]) -> Iterator[list[memoryview]]:
        """Yield the memory to fill for each parcel of a load, and then send it."""
        link = self._bus.links[device]
        if oldest := self._sent.popleft():
            buffer, wait = oldest
            wait()
        else:
            buffer = link.buffer()
        memory, starts = as_buffer(buffer, BUFFER), itertools.accumulate(map(_space, load), initial=0)
        yield [memory[start : start + parcel.nbytes] for parcel, start in zip(load, starts)]
        self._sent.append((buffer, link.queue(partial(_deliver, buffer, device, load))))


def _deliver(buffer: Tensor, device: torch.device, load: Sequence[Parcel], non_blocking: bool) -> None:
    end = 0
    for way, group in itertools.groupby(load, _way):
        parcels = list(group)
        sizes = list(map(_space, parcels))
        data = buffer[end : (end := end + sum(sizes))]
        places = [
            as_bytes(each.memory, each.at, each.nbytes)
            for each in parcels
            if isinstance(each.memory, torch.UntypedStorage)
        ]
        if way == _USED:
            for parcel, part in zip(parcels, data.to(device, non_blocking=non_blocking).split(sizes)):
                assert isinstance(parcel.memory, Use)
                parcel.memory.function(part)
        elif way == _JOINED and non_blocking and len(places) > 1:  # without streams there is no bus to spare
            torch.split_with_sizes_copy(data.to(device, non_blocking=True), sizes, out=places)
        else:
            for place, part in zip(places, data.split_with_sizes(sizes)):
                place.copy_(part, non_blocking=non_blocking)
