"""Process groups for the simulated devices. gloo moves the data.

Like NCCL, "simccl" takes no CPU tensors, and no two ranks may use one device. "simgloo" allows both, as gloo does.
"""

import functools
import warnings

import torch
import torch.distributed as dist
from torch.library import Library
from torch.utils._pytree import tree_leaves, tree_map_only

_COLLECTIVES = (
    "allgather_ _allgather_base_ allgather_into_tensor_coalesced_ allreduce_ barrier broadcast_ gather_ "
    "_reduce_scatter_base_ reduce_scatter_tensor_coalesced_ scatter_"
)
_library = Library("c10d", "IMPL")


def register():
    dist.Backend.register_backend("simccl", dist.ProcessGroupGloo, devices=["sim"])
    dist.Backend.register_backend("simgloo", dist.ProcessGroupGloo, devices=["cpu", "sim"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that we replace torch's kernels
        for name in _COLLECTIVES.split():
            _library.impl(name, functools.partial(_run, getattr(torch.ops.c10d, name).default), "PrivateUse1")


def _for_the_host(group):
    """A group that sends CPU tensors over the same connections."""
    twin = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    gloo = dist.ProcessGroup.BackendType.GLOO
    twin._register_backend(torch.device("cpu"), gloo, group._get_backend(torch.device("sim")))
    twin._set_default_backend(gloo)
    return twin


def _run(operator, *arguments):
    position = [each.name for each in operator._schema.arguments].index("process_group")
    given = dist.ProcessGroup.unbox(arguments[position])
    group = _for_the_host(given)
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
    (device,) = {tensor.device for tensor in tensors}
    if len(given._device_types) == 1 and operator is not torch.ops.c10d.barrier.default:
        _refuse_duplicates(group, device)
    torch.accelerator.current_stream(device).synchronize()
    on_host = list(tree_map_only(torch.Tensor, torch.ops.simulation.on_host, arguments))
    on_host[position] = group.boxed()
    result = operator(*on_host)
    has_outputs = isinstance(result, tuple)
    work = result[-1] if has_outputs else result
    dist.Work.unbox(work).wait()
    return (arguments[0], work) if has_outputs else work


def _refuse_duplicates(group, device):
    users = torch.zeros(torch.accelerator.device_count(), device="cpu")
    users[device.index] = 1
    group.allreduce([users]).wait()
    if users.max() > 1:
        raise dist.DistBackendError(f"Duplicate GPU detected: two ranks use sim:{int(users.argmax())}")
