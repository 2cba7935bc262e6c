"""Moving a model's tensors between devices, and off `meta`, keeping their identity and their ties."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat, _devices
from .._errors import DeviceError
from .._transfer.memory import view_storage, with_bits
from .._transfer.views import view_key
from . import wrappers

Undo = list[Callable[[], None]]


def check_wrappers_allow(places: Iterable[wrappers.Place], device: torch.device) -> None:
    """A parallel wrapper is bound to its devices, and fails or trains wrongly if its model leaves them."""
    for module, *_ in places:
        if isinstance(module, nn.DataParallel):
            home = module.src_device_obj if module.device_ids else device
        elif isinstance(module, wrappers.PARALLEL):
            home = next((parameter.device for parameter in module.parameters()), device)
        elif sharded := [
            p for p in module.parameters(recurse=False) if _compat.is_dtensor(p) and not p.is_meta
        ]:
            home = sharded[0].device
        else:
            continue
        if home != device:
            raise DeviceError(
                f"The model is in a {type(module).__name__} on {home}, so it cannot move to {device}. Leave "
                "out device=, or load into unwrap(model) and wrap it again."
            )


def move(
    tensors: Iterable[Tensor], device: torch.device | None, undo: Undo, filled: Collection[int] = ()
) -> None:
    """Move tensors to `device`; with None, only those on `meta` move, to the CPU.

    One from `meta` is zeroed, unless its id is in `filled`, which says that it is about to be overwritten.
    """
    moved: dict[Any, Tensor] = {}  # by view. `undo` keeps the old memory alive, so its address is not reused.
    storages: dict[int, torch.UntypedStorage] = {}
    pending = {id(tensor): tensor for tensor in tensors}
    pending |= {id(t.grad): t.grad for t in pending.values() if t.is_leaf and t.grad is not None}
    wanted = device or _devices.CPU
    for tensor in pending.values():
        if tensor.device == wanted or (device is None and not tensor.is_meta):
            continue
        if _compat.is_dtensor(tensor) and device is None:
            with torch.inference_mode(False):
                old = tensor.detach()
                _compat.rebind(tensor, torch.zeros_like(old, device=tensor.device_mesh.device_type))  # type: ignore[attr-defined]
            undo.append(partial(_compat.rebind, tensor, old))
            continue
        with torch.inference_mode(False):
            old = _compat.data_of(tensor)
            tie = view_key(tensor)
            if tie not in moved:
                moved[tie] = (
                    _materialise(old, wanted, storages, id(tensor) in filled)
                    if old.is_meta
                    else old.to(wanted)
                )
            _compat.rebind(tensor, moved[tie])
        undo.append(partial(_compat.rebind, tensor, old))


def _materialise(tensor: Tensor, device: torch.device, storages: dict[int, Any], filled: bool) -> Tensor:
    if not _compat.has_memory(tensor):
        return torch.zeros_like(tensor, device=device)
    old = tensor.untyped_storage()
    if _compat.storage_id(old) not in storages:
        make = torch.empty if filled and tensor.nbytes == old.nbytes() else torch.zeros
        memory = make(old.nbytes(), dtype=torch.uint8, device=device)
        if not _compat.has_memory(memory):  # a backend whose tensors have no storage
            return torch.zeros_like(tensor, device=device)
        storages[_compat.storage_id(old)] = old, memory.untyped_storage()
    _, storage = storages[_compat.storage_id(old)]
    view = view_storage(
        storage, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
    )
    return with_bits(view, conj=tensor.is_conj(), neg=tensor.is_neg())


def settle(model: nn.Module) -> None:
    """Let recurrent layers and `fully_shard` pack their moved weights again, as `Module.to` would."""
    _compat.reshard(model.modules())
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def retarget(wrapper: nn.DataParallel[Any], device_for: Callable[[str], torch.device]) -> None:
    """Point an unpickled `DataParallel` at the devices that its tensors were mapped to."""
    saved = getattr(wrapper, "src_device_obj", None)
    kind = saved.type if saved is not None else "cuda"
    first = next((t.device for t in (*wrapper.parameters(), *wrapper.buffers())), None)
    if first is None and wrapper.device_ids:
        first = device_for(f"{kind}:{wrapper.device_ids[0]}")
    if first is None or first.index is None or first.type == "mps":  # DataParallel does not run there
        vars(wrapper).update(device_ids=[], output_device=None, src_device_obj=first or _devices.CPU)
        return
    mapped = [first, *(device_for(f"{kind}:{index}") for index in wrapper.device_ids)]
    ids = list(dict.fromkeys(device.index for device in mapped if device.type == first.type))
    output = getattr(wrapper, "output_device", None)
    if output != -1:  # -1 means that outputs are gathered on the CPU
        output = device_for(f"{kind}:{output or 0}").index
        output = output if output in ids else ids[0]
    vars(wrapper).update(
        device_ids=ids, output_device=output, src_device_obj=first, dim=getattr(wrapper, "dim", 0)
    )
