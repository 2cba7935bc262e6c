"""What torch has for CUDA and not for other backends: autocast, and the copies behind `DataParallel`."""

import torch
from torch.cuda import nccl
from torch.library import Library, fallthrough_kernel

_libraries = [Library("aten", "IMPL"), Library("_", "IMPL")]  # what they register lasts as long as they do


def register():
    aten, everything = _libraries
    for key in ("Conjugate", "Negative"):  # our copy reads these bits itself
        aten.impl("_copy_from", fallthrough_kernel, key)
    aten.impl("_nested_view_from_buffer", _absent, "PrivateUse1")
    everything.fallback(fallthrough_kernel, "AutocastPrivateUse1")
    aten.impl("linear", _linear_in_low_precision, "AutocastPrivateUse1")
    torch._C._scatter, torch._C._gather, torch._C._broadcast_coalesced = _scatter, _gather, _broadcast
    nccl.is_available = lambda tensors: False


def _absent(*_):
    raise NotImplementedError("the simulated device has no nested tensors")


def _linear_in_low_precision(*tensors):
    dtype = torch.get_autocast_dtype("sim")
    with torch.autocast("sim", enabled=False):
        return torch.nn.functional.linear(*(None if each is None else each.to(dtype) for each in tensors))


def _scatter(tensor, devices, sizes, dim, streams):
    return [chunk.to(f"sim:{index}") for chunk, index in zip(tensor.chunk(len(devices), dim), devices)]


def _gather(tensors, dim, destination):
    return torch.cat(
        [tensor.to("cpu" if destination == -1 else f"sim:{destination}") for tensor in tensors], dim
    )


def _broadcast(tensors, devices, buffer_size):
    return [[tensor.to(f"sim:{index}") for tensor in tensors] for index in devices]
