"""The largest magnitude in a tensor, which says whether a cast to a narrower floating type can overflow."""

from __future__ import annotations

import math

import torch
from torch import Tensor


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
