"""Sending objects between ranks. torch's own functions for this need numpy, and use whichever device is current."""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import os
import pickle
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._core import compat
from .._core.errors import CheckpointError, summarised

_SHORT = 56  # a message up to this size travels with its length
_MOST_AT_ONCE = 8 << 20  # bytes that a rank receives in one collective
_CONNECTING = 60  # seconds for a rank to reach the others, in a small group


class ObjectChannel:
    """The collectives of one group, on one device.

    It uses only `all_gather` and `broadcast`. For `gather` and `scatter`, NCCL would open a connection to each rank,
    and keep memory on the first rank's GPU for each.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group, self._device, self._size = group, device, dist.get_world_size(group)
        self._first, self._is_first = dist.get_global_rank(group, 0), dist.get_rank(group) == 0

    def aside(self, together: Callable[[], contextlib.AbstractContextManager[None]]) -> ObjectChannel:
        """A post for another thread, as the collectives of two threads on one group would get mixed up.

        `together` makes a block fail on all ranks if it fails on one.
        """
        if self._group not in _side_posts:
            name = self.from_first(os.urandom(6).hex())  # the store may have served an earlier group
            with together():
                post = _SidePost(self._group, name)
            _side_posts[self._group] = post
        return _side_posts[self._group]

    def all_gather(self, value: Any, *, keeps: bool = True) -> list[Any]:
        """Every rank's value, or nothing for a rank that does not keep them.

        Long messages travel in slices, so that the device needs little memory.
        """
        data = pickle.dumps(value)
        sizes, messages = self._announce(data)
        step = max(_SHORT, _MOST_AT_ONCE // self._size)
        for start in range(_SHORT, max(sizes), step):
            length = min(step, max(sizes) - start)
            self._exchange(tensors := self._empty(length), self._tensor(data[start : start + length], length))
            for message, size, tensor in zip(messages, sizes, tensors):
                if keeps and start < size:
                    message += _bytes(tensor)
        return list(map(pickle.loads, messages)) if keeps else []

    def from_first(self, value: Any) -> Any:
        """The first rank's value."""
        data = pickle.dumps(value) if self._is_first else b""
        sizes, (message, *_) = self._announce(data)
        for start in range(_SHORT, sizes[0], _MOST_AT_ONCE):
            length = min(_MOST_AT_ONCE, sizes[0] - start)
            dist.broadcast(
                tensor := self._tensor(data[start : start + length], length), self._first, self._group
            )
            message += _bytes(tensor)
        return pickle.loads(message)

    def broadcast(self, data: Tensor, sender: int, *, sends: bool, keeps: bool) -> None:
        on_host = self._device.type == "cpu"
        carrier = data.to(self._device) if sends or on_host else torch.empty_like(data, device=self._device)
        dist.broadcast(carrier, sender, self._group)
        if keeps and not on_host:
            data.copy_(carrier)

    def _announce(self, data: bytes) -> tuple[list[int], list[bytearray]]:
        """The length of every rank's message, and its start."""
        own = self._tensor(len(data).to_bytes(8, "little") + data[:_SHORT], 8 + _SHORT)
        self._exchange(tensors := self._empty(8 + _SHORT), own)
        heads = list(map(_bytes, torch.stack(tensors).cpu()))
        return [int.from_bytes(head[:8], "little") for head in heads], [bytearray(head[8:]) for head in heads]

    def _exchange(self, everyones: list[Tensor], own: Tensor) -> None:
        dist.all_gather(everyones, own, self._group)

    def _empty(self, size: int) -> list[Tensor]:
        return list(torch.empty(self._size, size, dtype=torch.uint8, device=self._device))

    def _tensor(self, data: bytes, size: int) -> Tensor:
        """Padded, as pickle stops at its own end."""
        return torch.frombuffer(bytearray(data).ljust(size), dtype=torch.uint8).to(self._device)


class _SidePost(ObjectChannel):
    """Sends over gloo, between the ranks of a group of any backend. Unlike `new_group`, it needs no other rank."""

    def __init__(self, group: dist.ProcessGroup, name: str) -> None:
        self._device, self._size = torch.device("cpu"), dist.get_world_size(group)
        self._timeout = datetime.timedelta(seconds=_CONNECTING + self._size // 4)
        try:
            self._gloo = compat.private_gloo(group, f"portable_ckpt/{name}", self._timeout)
            self.all_gather(None)  # gloo may connect only now
        except RuntimeError as error:
            raise CheckpointError(
                f"Background saves need gloo connections between the ranks, and these failed ({summarised(error)}). "
                "Set GLOO_SOCKET_IFNAME to the network interface that joins the hosts, such as eth0: gloo does not "
                "read NCCL_SOCKET_IFNAME."
            ) from error
        self._timeout = dist.default_pg_timeout

    def from_first(self, value: Any) -> Any:
        return self.all_gather(value)[0]

    def _exchange(self, everyones: list[Tensor], own: Tensor) -> None:
        # Kept, because gloo's thread would abort the process if it freed the tensors while Python exits.
        self._work = compat.start_all_gather(self._gloo, everyones, own, self._timeout)
        self._work.wait()


_side_posts: weakref.WeakKeyDictionary[dist.ProcessGroup, ObjectChannel] = weakref.WeakKeyDictionary()


def _bytes(tensor: Tensor) -> bytes:
    on_host = tensor.cpu()
    return bytes((ctypes.c_char * len(on_host)).from_address(on_host.data_ptr()))
