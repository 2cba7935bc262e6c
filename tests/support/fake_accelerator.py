"""Two pretend devices, `fake:0` and `fake:1`, whose tensors hold values and refuse to be mixed.

Importing this changes torch for the whole process, so tests do it in a new one.
"""

import sys

import torch
from torch.utils import _pytree as pytree
from torch.utils import backend_registration


class Backend(backend_registration._DummyBackendModule):
    def device_count(self):
        return 2

    def get_amp_supported_dtype(self):
        return [torch.float16]


backend_registration._setup_privateuseone_for_python_backend("fake", Backend())
torch.autograd.set_multithreading_enabled(False)


class Fake(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, device):
        self = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, strides=held.stride(), dtype=held.dtype, device=device
        )
        self.held = held
        return self

    def __repr__(self):
        return f"Fake({self.held}, {self.device})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        devices = {t.device for t in tensors if isinstance(t, Fake) or t.dim()}
        if len(devices) > 1 and func is not torch.ops.aten.copy_.default:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found {sorted(map(str, devices))}"
            )
        device = kwargs.pop("device", None) or next(t.device for t in tensors if isinstance(t, Fake))
        plain_args, plain_kwargs = pytree.tree_map_only(Fake, lambda t: t.held, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if func._schema.is_mutable and isinstance(result, torch.Tensor):
            return args[0]
        return (
            result
            if device.type == "cpu"
            else pytree.tree_map_only(torch.Tensor, lambda t: Fake(t, device), result)
        )


def _empty(size, stride=None, dtype=None, device=None, **_):
    held = (
        torch.empty(size, dtype=dtype) if stride is None else torch.empty_strided(size, stride, dtype=dtype)
    )
    return Fake(held, torch.device("fake", device.index or 0))


_library = torch.library.Library("aten", "IMPL")
_library.impl("empty.memory_format", _empty, "PrivateUse1")
_library.impl("empty_strided", _empty, "PrivateUse1")


# The C++ scatter, gather and broadcast exist only for CUDA.
def _scatter(inputs, kwargs, devices, dim):
    chunks = inputs[0].chunk(len(devices), dim)
    return [(chunk.to(f"fake:{index}"),) for chunk, index in zip(chunks, devices)], [{}] * len(chunks)


def _gather(outputs, device, dim):
    return torch.cat([output.to(f"fake:{device}") for output in outputs], dim)


def _broadcast(tensors, devices, detach=False):
    return [[t.to(f"fake:{index}", copy=True) for t in tensors] for index in devices]


sys.modules["torch.nn.parallel.replicate"]._broadcast_coalesced_reshape = _broadcast
for _name in ("torch.nn.parallel.data_parallel", "portable_ckpt._wrap.data_parallel"):
    __import__(_name)
    sys.modules[_name].scatter_kwargs, sys.modules[_name].gather = _scatter, _gather
