"""Filling what is on `meta` during the first pass, so that its bytes are read only once.

The memory is new, and the model gets it only when the load is committed. So a refusal still changes nothing.
"""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .._core import compat
from .._core.errors import CheckpointError
from .._core.tree import TensorRef, TiledRef
from .._state import moving
from .._state.model_keys import tensors_of
from .._transfer.fitting import collapsed
from .._transfer.lazy import Values
from .._transfer.reading import converts
from .commit import with_target_state
from .planning.plan import Plan


def preload(plan: Plan, device: torch.device | None) -> None:
    if any(job.given.on_meta for job in plan.modules.values()):
        try:
            plan.loader.reader.fill(list(_pairs(plan, device)), are_new=True)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold a model's worth of memory
            if isinstance(error, RuntimeError) and not isinstance(error, CheckpointError):  # a device is full
                raise with_target_state(error, plan.checkpoint.label, None) from None
            raise


def release(plan: Plan) -> None:
    """An error keeps its plan alive, and whoever handles it may need the memory for another try."""
    for job in plan.modules.values():
        job.new_memory = moving.NewMemory()


def _pairs(plan: Plan, device: torch.device | None) -> Iterator[tuple[Tensor, Values]]:
    # Memory that another object has too, or that loading code can see, is filled in torch's order.
    hooked_modules = [hooked.module for job in plan.modules.values() for hooked in job.hooked_modules]
    owners = Counter(
        key for obj in (*plan.objects.values(), *hooked_modules) for key in set(map(_memory, tensors_of(obj)))
    )
    for job in plan.modules.values():
        homes = moving.fixed_homes(job.model_keys.model)
        for copy in job.copies.plain:
            target, values = copy.target, copy.values
            if (key := _memory(target)) and owners[key] == 1 and isinstance(values, (TensorRef, TiledRef)):
                home = moving.destination(target, homes.get(id(target), device))
                if values.dtype == target.dtype or converts(home, values, target.dtype):
                    job.preloaded.add(copy.key)
                    yield collapsed(job.new_memory.for_tensor(target, home, filled=True), values)


def _memory(tensor: Tensor) -> int | None:
    """The id of its storage, if it is a plain tensor on `meta`, or its shard is."""
    part = compat.own_part(tensor)
    is_plain = part.is_meta and not nn.parameter.is_lazy(part) and compat.has_memory(part)
    return compat.storage_id(part.untyped_storage()) if is_plain else None
