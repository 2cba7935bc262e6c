"""Filling an optimizer's state where it lies, so that it takes no more memory and a captured graph sees it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._core import compat
from ..._core.tree import Shape, is_dense
from ..._state import optimizers
from ..._transfer.views import has_span, overlapping


def unshared_state(owners: Sequence[Optimizer], others: Iterable[Tensor]) -> set[int]:
    """The ids of the optimizers' tensors that can be overwritten without touching each other or the `others`.

    torch's `load_state_dict` keeps the tensors that it is given, so two optimizers may well share some.
    """
    own = [tensor for optimizer in owners for tensor in _state_tensors(optimizer) if _is_fillable(tensor)]
    if not own:
        return set()
    memories = ((id(tensor), compat.own_part(tensor)) for tensor in (*own, *others))
    return set(map(id, own)) - {
        number for group in overlapping(memories, itemgetter(1)) for number, _ in group
    }


def suits(live: Any, parameter: Tensor, dtype: torch.dtype, shape: Shape) -> bool:
    """Whether a tensor of the present state is as a new one for these values would be."""
    if (live.dtype, live.shape, live.device) != (dtype, shape, parameter.device):
        return False
    if (
        shape == parameter.shape
        and has_span(own := compat.own_part(parameter))
        and compat.own_part(live).stride() != own.stride()
    ):
        return False  # a fused step pairs their elements by their places in memory
    if compat.is_dtensor(live) and compat.is_dtensor(parameter):
        return shape == parameter.shape and compat.sharding_of(live) == compat.sharding_of(parameter)
    return not compat.is_dtensor(live) and not (compat.is_dtensor(parameter) and shape)


def reads_its_state(optimizer: Optimizer) -> bool:
    """Whether `load_state_dict` leads to code that is not torch's, and that may compute with the values."""
    return not type(optimizers.holder(optimizer)).__setstate__.__module__.startswith("torch.")


def _state_tensors(optimizer: Optimizer) -> Iterator[Tensor]:
    for state in optimizers.holder(optimizer).state.values():
        if isinstance(state, dict):
            yield from (value for value in state.values() if isinstance(value, Tensor))


def _is_fillable(tensor: Tensor) -> bool:
    memory = compat.own_part(tensor)
    if (
        type(memory) is not Tensor
        or tensor.requires_grad
        or memory.is_inference()
        or compat.holds_no_data(memory)
    ):
        return False
    return has_span(memory) and (memory.is_contiguous() or is_dense(memory.shape, memory.stride()))
