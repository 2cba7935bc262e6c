"""Sending objects between ranks. torch's own functions for this need numpy, and use whichever device is current."""

from __future__ import annotations

import ctypes
import pickle
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_SHORT = 56  # a message up to this size travels with its length


class Post:
    """The collectives of one group, on one device."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group, self._device, self._size = group, device, dist.get_world_size(group)
        self._first, self._is_first = dist.get_global_rank(group, 0), dist.get_rank(group) == 0

    def all_gather(self, value: Any) -> list[Any]:
        data = pickle.dumps(value)
        sizes, messages = self._announce(data)
        if max(sizes) > _SHORT:
            dist.all_gather(tensors := self._empty(max(sizes)), self._tensor(data, max(sizes)), self._group)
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

    def _announce(self, data: bytes) -> tuple[list[int], list[bytes]]:
        """The length of every rank's message, and its start."""
        own = self._tensor(len(data).to_bytes(8, "little") + data[:_SHORT], 8 + _SHORT)
        dist.all_gather(tensors := self._empty(8 + _SHORT), own, self._group)
        heads = list(map(_bytes, torch.stack(tensors).cpu()))
        return [int.from_bytes(head[:8], "little") for head in heads], [head[8:] for head in heads]

    def _empty(self, size: int) -> list[Tensor]:
        return list(torch.empty(self._size, size, dtype=torch.uint8, device=self._device))

    def _tensor(self, data: bytes, size: int) -> Tensor:
        """Padded, as pickle stops at its own end."""
        return torch.frombuffer(bytearray(data).ljust(size), dtype=torch.uint8).to(self._device)


def _bytes(tensor: Tensor) -> bytes:
    on_host = tensor.cpu()
    return bytes((ctypes.c_char * len(on_host)).from_address(on_host.data_ptr()))
