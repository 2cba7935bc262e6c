"""`torch.sim`, which is to the simulated devices what `torch.cuda` is to GPUs."""

import contextlib
import sys

import torch
from torch import accelerator

from . import number

Event = torch.Event
_started = False


def register(*, streams):
    module = sys.modules[__name__]
    if not streams:
        del module.Stream, module.stream, module.current_stream
    torch._register_device_module("sim", module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def _lazy_init():
    global _started
    _started = True


def _is_in_bad_fork():
    return False


def is_initialized():
    return _started


def is_available():
    return True


def device_count():
    return number("devices")


def current_device():
    return accelerator.current_device_index()


def set_device(device):
    accelerator.set_device_index(_index(device))


def device(device):
    return accelerator.device_index(_index(device))


def synchronize(device=None):
    accelerator.synchronize(_index(device))


def memory_reserved(device=None):
    return number(f"memory {_index(device)}")


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def Stream(device=None, priority=0):
    return torch.Stream(torch.device("sim", _index(device)))


def current_stream(device=None):
    return accelerator.current_stream(_index(device))


@contextlib.contextmanager
def stream(stream):
    """As in CUDA, setting a stream sets its device. So going back starts a context on the device that was current."""
    before = [current_stream(stream.device), current_stream()]
    accelerator.set_stream(stream)
    try:
        yield
    finally:
        for each in before:
            accelerator.set_stream(each)


def get_rng_state(device=None):
    return torch.ops.simulation.random_state(_index(device))


def set_rng_state(state, device=None):
    torch.ops.simulation.set_random_state(_index(device), state)


def manual_seed_all(seed):
    for index in range(device_count()):
        set_rng_state(torch.Generator().manual_seed(seed).get_state(), index)
