"""`wrap` and `unwrap`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch
from torch import nn

from .._core import compat
from .._core.errors import DeviceError, listing, warn
from .._devices import DeviceLike, in_process_group, machine_for, make_current, resolve_all
from .._state import moving, wrappers
from .._state.model_keys import loose_tensors
from . import data_parallel

M = TypeVar("M", bound=nn.Module)


def wrap(
    model: M,
    devices: DeviceLike | Sequence[DeviceLike] = "auto",
    *,
    distributed: bool | None = None,
    **kwargs: Any,
) -> M:
    """Move a model to its devices, and wrap it as they require, so that one script serves any machine.

    Earlier parallel wrappers are removed first, at any depth. The result is the model itself on one
    device, a `DataParallel` on several, and a `DistributedDataParallel` within a process group. The
    wrappers forward reading and setting attributes to the model. Within a process group, the rank's
    device is also made the current one.

    Args:
        model: The module, changed in place.
        devices: One device or several. `"auto"` is this rank's accelerator within a process group,
            else all accelerators, else the CPU.
        distributed: `False` keeps the model out of the process group; `True` insists on one.
        **kwargs: For `DistributedDataParallel`. Otherwise checked by name, and ignored.

    Raises:
        DeviceError: A device is absent or cannot hold one of the tensors, or the ranks would train apart.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> wrap(nn.DataParallel(model), "cpu", find_unused_parameters=True) is model
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"wrap takes a module, not {type(model).__name__}.")
    _check_ddp_options(kwargs)
    in_group = _joins_group(distributed)
    chosen = resolve_all(devices, machine_for(devices), distributed=in_group)
    on_meta = [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor.is_meta]
    if on_meta and chosen[0].type != "meta":
        raise DeviceError(
            f"Some tensors are on meta, with no values to move: {listing(on_meta, 3)}. Use load_into first."
        )

    if in_group and not any(parameter.requires_grad for parameter in model.parameters()):
        raise DeviceError(
            "The model has nothing to train, so it cannot join the process group. Pass distributed=False."
        )

    for text in moving.check_device_holds(model, chosen[0], named=devices != "auto"):
        warn(text)
    if in_group:
        make_current(chosen[0])  # as NCCL expects
    bare, uncompiled = wrappers.remove_parallel(model, and_compiled=len(chosen) > 1)
    if uncompiled:
        warn(
            f"wrap removed torch.compile from {listing(uncompiled)}: compiled code stays bound to the module "
            "that it was made for. To run compiled on several devices, use a process group."
        )
    _move(bare, chosen[0])
    if in_group:
        return cast(M, data_parallel.DistributedDataParallel(bare, chosen[0], **kwargs))
    if len(chosen) == 1:
        return cast(M, bare)
    if hazards := data_parallel.hazards(bare):
        warn(
            f"Replicas may mix devices or overwrite each other's results: {listing(hazards)}. Or use a process group."
        )
    return cast(M, data_parallel.DataParallel(bare, chosen))


def unwrap(model: M) -> M:
    """Return the model inside any outer wrappers: parallel, compiled or checkpointing. Nothing is changed.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> unwrap(nn.DataParallel(model)) is unwrap(model) is model
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"unwrap takes a module, not {type(model).__name__}.")
    return cast(M, wrappers.peel(model))


def _joins_group(distributed: bool | None) -> bool:
    if distributed is not None and not distributed:
        return False
    if in_process_group():
        return True
    size = os.environ.get("WORLD_SIZE", "1")
    if distributed or (size.isdigit() and int(size) > 1):
        reason = "distributed=True" if distributed else f"WORLD_SIZE={size}, so the ranks would train apart"
        raise DeviceError(
            f"There is no process group, but {reason}. Call torch.distributed.init_process_group() first, "
            "or pass distributed=False for a model that is not trained."
        )
    return False


def _check_ddp_options(options: dict[str, Any]) -> None:
    known = inspect.signature(nn.parallel.DistributedDataParallel.__init__).parameters.keys()
    for name in options:
        if name in ("device_ids", "device"):
            raise TypeError(f"wrap() takes its devices as `devices`, not `{name}`.")
        if name not in known - {"self", "module"}:
            raise TypeError(f"wrap() got an argument {name!r}, which DistributedDataParallel does not take.")


def _move(model: nn.Module, device: torch.device) -> None:
    """Unlike `Module.to`, keep tied buffers tied, and bring plain tensor attributes, as replicas do."""
    moving.move((t for module in model.modules() for _, t, _ in compat.own_tensors(module)), device, [])
    for module in model.modules():
        loose = (
            (name, t) for name, t in loose_tensors(module) if not t.is_meta and moving.can_move(t, device)
        )
        vars(module).update({name: tensor.to(device) for name, tensor in loose})
    moving.settle(model)
