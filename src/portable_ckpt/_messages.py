"""Sending objects between ranks. torch's own functions for this need numpy, and use whichever device is current."""

from __future__ import annotations

import ctypes
import os
import pickle
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _compat

_SHORT = 56  # a message up to this size travels with its length


class Post:
    """The collectives of one group, on one device."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group, self._device, self._size = group, device, dist.get_world_size(group)
        self._first, self._is_first = dist.get_global_rank(group, 0), dist.get_rank(group) == 0

    def aside(self) -> Post:
        """A post for another thread, as the collectives of two threads on one group would get mixed up."""
        if self._group not in _side_posts:
            name = self.all_gather(os.urandom(6).hex())[0]  # the store may have served an earlier group
            _side_posts[self._group] = _SidePost(self._group, name)
        return _side_posts[self._group]

    def all_gather(self, value: Any) -> list[Any]:
        data = pickle.dumps(value)
        sizes, messages = self._announce(data)
        if max(sizes) > _SHORT:
            self._exchange(tensors := self._empty(max(sizes)), self._tensor(data, max(sizes)))
            messages = list(map(_bytes, tensors))
        return list(map(pickle.loads, messages))

    def gather(self, value: Any) -> list[Any]:
        """On the first rank every rank's value, and on the others nothing."""
        data = pickle.dumps(value)
        size = max(self._announce(data)[0])
        tensors = self._empty(size) if self._is_first else []
        dist.gather(self._tensor(data, size), tensors or None, self._first, self._group)
        return [pickle.loads(_bytes(tensor)) for tensor in tensors]

    def scatter(self, values: Sequence[Any]) -> Any:
        messages = list(map(pickle.dumps, values)) if self._is_first else []
        size = max(self._announce(max(messages, key=len, default=b""))[0])
        own = self._tensor(b"", size)
        dist.scatter(own, [self._tensor(data, size) for data in messages] or None, self._first, self._group)
        return pickle.loads(_bytes(own))

    def broadcast(self, data: Tensor, sender: int, *, sends: bool, keeps: bool) -> None:
        on_host = self._device.type == "cpu"
        carrier = data.to(self._device) if sends or on_host else torch.empty_like(data, device=self._device)
        dist.broadcast(carrier, sender, self._group)
        if keeps and not on_host:
            data.copy_(carrier)

    def _announce(self, data: bytes) -> tuple[list[int], list[bytes]]:
        """The length of every rank's message, and its start."""
        own = self._tensor(len(data).to_bytes(8, "little") + data[:_SHORT], 8 + _SHORT)
        self._exchange(tensors := self._empty(8 + _SHORT), own)
        heads = list(map(_bytes, torch.stack(tensors).cpu()))
        return [int.from_bytes(head[:8], "little") for head in heads], [head[8:] for head in heads]

    def _exchange(self, everyones: list[Tensor], own: Tensor) -> None:
        dist.all_gather(everyones, own, self._group)

    def _empty(self, size: int) -> list[Tensor]:
        return list(torch.empty(self._size, size, dtype=torch.uint8, device=self._device))

    def _tensor(self, data: bytes, size: int) -> Tensor:
        """Padded, as pickle stops at its own end."""
        return torch.frombuffer(bytearray(data).ljust(size), dtype=torch.uint8).to(self._device)


class _SidePost(Post):
    """Sends over gloo, between the ranks of a group of any backend. Unlike `new_group`, it needs no other rank."""

    def __init__(self, group: dist.ProcessGroup, name: str) -> None:
        self._device, self._size = torch.device("cpu"), dist.get_world_size(group)
        self._rank, self._gloo = dist.get_rank(group), _compat.private_gloo(group, f"portable_ckpt/{name}")

    def scatter(self, values: Sequence[Any]) -> Any:
        return self.all_gather(values if self._rank == 0 else None)[0][self._rank]

    def _exchange(self, everyones: list[Tensor], own: Tensor) -> None:
        # Kept, because gloo's thread would abort the process if it freed the tensors while Python exits.
        self._work = self._gloo.allgather([everyones], [own])
        self._work.wait()


_side_posts: weakref.WeakKeyDictionary[dist.ProcessGroup, Post] = weakref.WeakKeyDictionary()


def _bytes(tensor: Tensor) -> bytes:
    on_host = tensor.cpu()
    return bytes((ctypes.c_char * len(on_host)).from_address(on_host.data_ptr()))
