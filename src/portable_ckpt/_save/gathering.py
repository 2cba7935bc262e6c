"""Capturing state that is spread over a process group, without bringing it together yet."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from .. import _compat
from .._errors import USE_A_GROUP, CheckpointError, dotted, quoted
from .._ranks import Ranks
from .._state import optimizers
from .._state.capture import Capture, members
from .._state.randomness import RandomState
from .._transfer.layout import Pending
from .._tree import Path, Shape

BY_RANK = "portable_ckpt.by_rank"  # the only key of a data loader's state, if several ranks saved it


@dataclass
class _Owned:
    """A tensor of ZeRO's state, as other ranks know it."""

    shape: Shape
    dtype: torch.dtype


class GroupCapture:
    """`capture.root` is the same on every rank, with a `Pending` for each tensor that no rank has whole."""

    def __init__(self, obj: Any, ranks: Ranks, *, keep_modules: bool) -> None:
        self._ranks = ranks
        self._pending: dict[Any, Pending] = {}
        self._sharded: list[tuple[Path, Shape, torch.dtype]] = []
        self._placed: dict[int, tuple[Any, dict[Any, Any]]] = {}
        with ranks.together():
            self.capture = Capture(obj, keep_modules=keep_modules, special=self._state_of)
            self.capture.root = self._replace(self.capture.root, ())
            shared = [
                (path, self._share(each))
                for path, each in self.capture.stateful.items()
                if id(each) in self._placed
            ]
            outline = hashlib.sha256(repr(self._outline()).encode()).digest()
        everyone = ranks.gather((outline, shared))
        if odd := [
            ranks.members[index] for index, (other, _) in enumerate(everyone) if other != everyone[0][0]
        ]:
            raise CheckpointError(
                f"Rank {odd[0]} was given other entries, keys or shapes than rank {ranks.members[0]}, or in another "
                "order. Every rank must pass the same state; save the stages of a pipeline each to its own file."
            )
        for rank, (_, contributions) in enumerate(everyone):
            for path, contribution in contributions:
                self._merge(self.capture.stateful[path], rank, contribution)

    def _state_of(self, obj: Any) -> Any:
        """The state of what each rank has its own part of. It is completed once the ranks have talked."""
        if isinstance(obj, RandomState):
            state = obj.state_dict()
        elif isinstance(obj, DataLoader) and self._ranks.size > 1:
            state = {BY_RANK: {dist.get_rank(): obj.state_dict()}}  # type: ignore[attr-defined]
        elif _compat.is_zero(obj):
            state = Optimizer.state_dict(obj)  # its groups; its own method needs a collective first
        else:
            return None
        self._placed[id(obj)] = obj, state
        return state

    def _share(self, obj: Any) -> Any:
        if not isinstance(obj, Optimizer):
            (by_rank,) = self._placed[id(obj)][1].values()
            return by_rank
        if set(dist.get_process_group_ranks(vars(obj)["process_group"])) != set(self._ranks.members):
            raise CheckpointError(
                "A ZeroRedundancyOptimizer is saved by its own process group. Pass that as group=."
            )

        def described(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return _Owned(tuple(value.shape), value.dtype) if value.dim() else value.cpu()

        own = optimizers.holder(obj).state
        return {
            n: {k: described(v) for k, v in own[p].items()}
            for n, p in enumerate(_parameters(obj))
            if p in own
        }

    def _merge(self, obj: Any, rank: int, contribution: Mapping[Any, Any]) -> None:
        state = self._placed[id(obj)][1]
        if not isinstance(obj, Optimizer):
            (key,) = state
            state[key] = dict(sorted({**state[key], **contribution}.items()))
            return
        parameters, merged = _parameters(obj), dict(state["state"])
        for number, values in contribution.items():
            merged[number] = dict(values)
            for name, value in values.items():
                if isinstance(value, _Owned):
                    device = parameters[number].device
                    own = (
                        optimizers.holder(obj).state[parameters[number]][name]
                        if rank == self._ranks.rank
                        else None
                    )
                    fetch = partial(self._broadcast, value, device, own, rank)
                    merged[number][name] = Pending(value.shape, value.dtype, device, fetch, own)
        state["state"] = dict(sorted(merged.items()))

    def _broadcast(self, described: _Owned, device: torch.device, own: Tensor | None, rank: int) -> Tensor:
        tensor = (
            torch.empty(described.shape, dtype=described.dtype, device=device)
            if own is None
            else own.contiguous()
        )
        if self._ranks.size > 1:
            dist.broadcast(tensor, self._ranks.members[rank], self._ranks.group)
        return tensor

    def _replace(self, value: Any, path: Path, trail: tuple[int, ...] = ()) -> Any:
        if _compat.is_dtensor(value):
            if not set(value.device_mesh.mesh.flatten().tolist()) <= set(self._ranks.members):
                raise CheckpointError(
                    f"{quoted(dotted(path))} is sharded across ranks that are not all in the group that is saving. "
                    + USE_A_GROUP
                )
            if value.is_meta:
                raise CheckpointError(f"{quoted(dotted(path))} is on meta, and holds no data to save.")
            self._sharded.append((path, tuple(value.shape), value.dtype))
            local, value = _compat.local_part(value), value.detach()
            tie = (
                _compat.storage_id(local.untyped_storage()),
                local.storage_offset(),
                value.shape,
                value.stride(),
            )
            fetch: Callable[[], Tensor] = value.full_tensor
            return self._pending.setdefault(
                tie, Pending(tuple(value.shape), value.dtype, local.device, fetch, value)
            )
        if id(value) in trail:
            return value
        changes = {
            key: new
            for key, old in members(value)
            if (new := self._replace(old, (*path, key), (*trail, id(value)))) is not old
        }
        if changes and isinstance(value, tuple):
            return tuple(changes.get(key, old) for key, old in enumerate(value))
        value = copy.copy(value) if changes else value  # it may be an optimizer's live table
        for key, new in changes.items():
            value[key] = new
        return value

    def _outline(self) -> list[Any]:
        """What must be equal on all ranks for them to be saving one thing."""
        outline: list[Any] = [
            self._sharded,
            len(self._pending),
            [str(key) for key, _ in members(self.capture.root)],
        ]
        for path, obj in self.capture.stateful.items():
            outline.append((path, type(obj).__name__))
        for module in self.capture.modules.values():
            outline += [(name, tuple(parameter.shape)) for name, parameter in module.named_parameters()]
        return outline


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
