"""Moving a model's tensors between devices, and off `meta`, keeping their identity and their ties."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from .. import _devices
from .._core import compat
from .._core.errors import DeviceError, listing
from .._transfer.memory import allocate, as_bytes, view_storage, with_bits
from .._transfer.views import view_key
from . import wrappers
from .model_keys import loose_tensors

Undo = list[Callable[[], None]]


def check_wrappers_allow(places: Iterable[wrappers.ModulePosition], device: torch.device) -> None:
    """A parallel wrapper is bound to its devices, and fails or trains wrongly if its model leaves them."""
    inside_fsdp: set[int] = set()
    for module, *_ in places:
        if sharding := compat.fsdp_places(module):
            home = device if sharding.offloaded and device.type == "cpu" else sharding.device
            inside_fsdp.update(map(id, module.modules()))
        elif id(module) in inside_fsdp:
            continue
        elif isinstance(module, nn.DataParallel):
            home = module.src_device_obj if module.device_ids else device
        elif isinstance(module, wrappers.PARALLEL):
            home = next((parameter.device for parameter in module.parameters()), device)
        elif sharded := [
            p for p in module.parameters(recurse=False) if compat.is_dtensor(p) and not p.is_meta
        ]:
            home = sharded[0].device
        else:
            continue
        if home != device:
            raise DeviceError(
                f"The model is in a {type(module).__name__} on {home}, so it cannot move to {device}. Leave "
                "out device=, or load into unwrap(model) and wrap it again."
            )


def fixed_homes(model: nn.Module) -> dict[int, torch.device]:
    """By id, where `fully_shard` needs its modules' tensors: on its device, but offloaded parameters on the CPU."""
    homes: dict[int, torch.device] = {}
    offloaded: set[int] = set()
    for module in model.modules():
        if sharding := compat.fsdp_places(module):
            homes |= dict.fromkeys(map(id, (*module.parameters(), *module.buffers())), sharding.device)
            offloaded.update(map(id, sharding.offloaded))
    return homes | dict.fromkeys(offloaded, _devices.CPU)


def can_move(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device == device or _devices.can_hold(device, tensor.dtype, compat.layout_of(tensor))


def check_device_holds(model: nn.Module, device: torch.device, *, named: bool) -> list[str]:
    """A warning of the tensors that will stay on the CPU. If the caller has `named` the device, it is an error."""
    unable = {}
    if device.type != "cpu":
        for module, prefix, *_ in wrappers.places(model):
            own = ((name, tensor) for name, tensor, _ in compat.own_tensors(module))
            for name, tensor in (*own, *loose_tensors(module)):
                if not nn.parameter.is_lazy(tensor) and not can_move(tensor, device):
                    unable[prefix + name] = _devices.kind_name(tensor.dtype, compat.layout_of(tensor))
    if not unable:
        return []
    cause = (
        f"{device} has no {' or '.join(dict.fromkeys(unable.values()))} tensors, such as {listing(unable, 3)}"
    )
    if named:
        raise DeviceError(f'{cause}. Convert them first, or pass "auto", which leaves them on the CPU.')
    return [f"{cause}. They stay on the CPU."]


def move(
    tensors: Iterable[Tensor],
    device: torch.device | None,
    undo: Undo,
    filled: Collection[int] = (),
    homes: Mapping[int, torch.device] | None = None,
    memory: NewMemory | None = None,
) -> None:
    """Move tensors to `device`; with None, only those on `meta` move, to the CPU. `homes` has exceptions, by id.

    One from `meta` is zeroed, unless its id is in `filled`, which says that it is about to be overwritten.
    """
    moved: dict[Any, Tensor] = {}  # by view. `undo` keeps the old memory alive, so its address is not reused.
    memory = memory or NewMemory()
    pending = {
        id(tensor): (tensor, destination(tensor, (homes or {}).get(id(tensor), device)))
        for tensor in tensors
        if device is not None or tensor.is_meta
    }
    gradients = [
        (tensor, tensor.grad) for tensor, _ in pending.values() if tensor.is_leaf and tensor.grad is not None
    ]
    pending |= {id(gradient): (gradient, pending[id(tensor)][1]) for tensor, gradient in gradients}
    undo.append(partial(_attach, gradients))
    for tensor, wanted in pending.values():
        if tensor.device == wanted:
            continue
        with torch.inference_mode(False):
            if compat.is_dtensor(tensor) and tensor.is_meta:
                old = tensor.detach()
                new = memory.for_tensor(tensor, wanted, filled=False)
            else:
                old, tie = compat.data_of(tensor), view_key(tensor)
                if tie not in moved:
                    is_filled = id(tensor) in filled
                    moved[tie] = (
                        memory.for_tensor(old, wanted, filled=is_filled) if old.is_meta else old.to(wanted)
                    )
                new = moved[tie]
            compat.rebind(tensor, new)
        undo.append(partial(compat.rebind, tensor, old))
    _attach(gradients)


def destination(tensor: Any, device: torch.device | None) -> torch.device:
    if device is None:
        return torch.device(tensor.device_mesh.device_type) if compat.is_dtensor(tensor) else _devices.CPU
    return device if nn.parameter.is_lazy(tensor) or can_move(tensor, device) else _devices.CPU


def _attach(gradients: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Between some kinds of device, a tensor that is given other memory loses its gradient."""
    for tensor, gradient in gradients:
        if tensor.grad is not gradient:
            tensor.grad = gradient


class NewMemory:
    """The memory that tensors on `meta` are to get. Those that share a storage there will share one still."""

    def __init__(self) -> None:
        self._storages: dict[int, tuple[Any, torch.UntypedStorage]] = {}  # by the old one's id, with that one
        self._sharded: dict[int, Tensor] = {}

    def for_tensor(self, tensor: Tensor, device: torch.device, *, filled: bool) -> Tensor:
        """The same memory each time. It is zeroed, unless it is about to be `filled`."""
        with torch.inference_mode(False):
            if compat.is_dtensor(tensor):
                if id(tensor) not in self._sharded:
                    self._sharded[id(tensor)] = torch.zeros_like(tensor.detach(), device=device)
                return self._sharded[id(tensor)]
            if hasattr(subclass := cast("Any", tensor), "__tensor_flatten__"):
                names, rest = subclass.__tensor_flatten__()
                parts = {name: self.for_tensor(getattr(tensor, name), device, filled=False) for name in names}
                return cast(
                    "Tensor", subclass.__tensor_unflatten__(parts, rest, tensor.shape, tensor.stride())
                )
            if not compat.has_memory(tensor):
                return torch.zeros_like(tensor, device=device)
            old = tensor.untyped_storage()
            if compat.storage_id(old) not in self._storages:
                memory = allocate(old.nbytes(), device)
                if not (filled and tensor.nbytes == old.nbytes()):
                    as_bytes(memory, 0, old.nbytes()).zero_()
                self._storages[compat.storage_id(old)] = old, memory
            _, storage = self._storages[compat.storage_id(old)]
            view = view_storage(
                storage, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
            )
            return with_bits(view, conj=tensor.is_conj(), neg=tensor.is_neg())


def settle(model: nn.Module) -> None:
    """Let recurrent layers and `fully_shard` pack their moved weights again, as `Module.to` would."""
    compat.reshard(model.modules())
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
