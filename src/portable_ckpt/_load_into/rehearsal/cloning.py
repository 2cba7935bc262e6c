"""Copying a module for a rehearsal, with its tensors on `meta` or in full."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ... import _compat
from ..._state.inventory import all_tensors

Originals = Mapping[int, tuple[Tensor, Tensor]]  # by the id of a tensor's twin: the twin and the tensor


def twin_of(tensor: Tensor, *, on_meta: bool) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        lazy: Any = type(tensor)
        twin: Tensor = lazy(tensor.requires_grad, device="meta" if on_meta else "cpu", dtype=tensor.dtype)
        return twin
    if on_meta:
        twin = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    elif tensor.is_meta:
        twin = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    else:
        twin = tensor.detach().clone()
    if isinstance(tensor, nn.Parameter):
        twin = nn.Parameter(twin, tensor.requires_grad)
    if not _compat.has_dispatch(tensor):
        vars(twin).update(vars(tensor))
    return twin


def clone(module: nn.Module, *, on_meta: bool) -> tuple[nn.Module, Originals]:
    """A deep copy. `copy.copy` would not do: its hooks would still receive the original."""
    memo: dict[int, Any] = {}
    originals = {}
    for tensor in all_tensors(module):
        if id(tensor) not in memo:
            plain = nn.parameter.is_lazy(tensor) or _compat.has_memory(tensor) or _compat.is_dtensor(tensor)
            twin = memo[id(tensor)] = twin_of(tensor, on_meta=on_meta) if plain else copy.deepcopy(tensor)
            originals[id(twin)] = twin, tensor
    for inner in module.modules():  # copying a DDP would build a second reducer, which is collective
        if isinstance(inner, nn.parallel.DistributedDataParallel):
            memo[id(inner)] = stand_in = nn.DataParallel.__new__(nn.DataParallel)
            nn.Module.__init__(stand_in)
            stand_in.module = copy.deepcopy(inner.module, memo)
    return copy.deepcopy(module, memo), originals
