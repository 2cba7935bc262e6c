"""Finding the values of a model that no state dict holds, and that building the model again will not bring back."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from .._core import compat
from .._formats.manifest import Settings
from .._state import wrappers
from .settings import attributes_of, tensors_in

ADVICE = "Keep layers in an nn.ModuleList, and tensors in an nn.Parameter or with register_buffer."

_WINDOW = 16  # so many values along each dimension are looked at
_FEWEST = 8  # fewer values were probably written by hand


def unsaved_in(model: nn.Module, settings: Settings, saved: Collection[nn.Module]) -> Iterator[str]:
    """The names of the model's plain lists of layers, and of its random tensors that are plain attributes.

    `settings` are the model's own. What belongs to one of the `saved` modules under another name does not count.
    """
    sampled = {path for path, layer in settings.items() if dict in map(type, layer.values())}
    if not sampled:
        return
    kept = {
        tensor.data_ptr()
        for each in saved
        for tensor in (*each.parameters(), *each.buffers())
        if compat.has_dense_values(tensor)
    }
    for place in wrappers.places(model, loading=True):
        if place.segment is None and place.prefix[:-1] in sampled:
            for name, value in attributes_of(place.module):
                lost = [
                    tensor
                    for tensor in tensors_in(value)
                    if compat.has_dense_values(tensor) and tensor.data_ptr() not in kept
                ]
                if lost and (not isinstance(value, Tensor) or _looks_random(value)):
                    yield place.prefix + name


def _looks_random(tensor: Tensor) -> bool:
    """A table that a formula gives has repeated or round values, or changes smoothly along some dimension."""
    if tensor.numel() < _FEWEST or not (tensor.is_floating_point() or tensor.dtype is torch.int64):
        return False
    window = tensor.detach()[(slice(_WINDOW),) * tensor.dim()].cpu().double().squeeze()
    is_round = tensor.is_floating_point() and torch.allclose(window, window.round(decimals=3), 0, 1e-6)
    if is_round or not window.isfinite().all() or 2 * len(window.unique()) <= min(window.numel(), 256):
        return False
    # Between random neighbours, the mean square of the difference is twice the variance.
    steps = (window.diff(dim=dim).square().mean() for dim, size in enumerate(window.shape) if size > 2)
    return all(step > 0.6 * window.var() for step in steps)
