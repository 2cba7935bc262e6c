"""The accelerator that `tests/devices` runs on: the simulation if the environment asks for one, else a real one."""

import contextlib

import pytest
import torch

import simulation

SIMULATED = simulation.start()
_REAL = (kind for kind in ("cuda", "xpu", "mps") if getattr(getattr(torch, kind), "is_available", bool)())
KIND = "sim" if SIMULATED else next(_REAL, None)
BACKEND = getattr(torch, KIND or "cpu")
COUNT = BACKEND.device_count() if KIND else 0
FIRST, LAST = (torch.device(KIND or "cpu", index) for index in (0, max(0, COUNT - 1)))
LIKE_CUDA = "cuda" in (KIND, SIMULATED)
NCCL, GLOO = ("simccl", "simgloo") if SIMULATED else ("nccl", "gloo")

like_cuda = pytest.mark.skipif(not LIKE_CUDA, reason="needs CUDA, or its simulation")
two_devices = pytest.mark.skipif(COUNT < 2, reason="needs two devices")
counted = pytest.mark.skipif(SIMULATED != "cuda", reason="only the simulation of CUDA counts this")


def stall():
    """Hold up the current stream, so that the work which is queued next is pending. In the simulation it always is."""
    if KIND == "cuda":
        torch.cuda._sleep(10**9)


def holds(tensor):
    """Whether the accelerator has tensors of this kind."""
    try:
        tensor.to(FIRST).cpu()
    except (TypeError, RuntimeError):
        return False
    return True


def has_context(index):
    return bool(
        simulation.number(f"context {index}") if SIMULATED else torch._C._cuda_hasPrimaryContext(index)
    )


@contextlib.contextmanager
def growth(*names):
    """Yield a dict that gets, for each of the simulation's counters, how far it rose during the block.

    On CUDA, "memory 0" is known too.
    """
    if not SIMULATED:
        torch.cuda.reset_peak_memory_stats(0)
        before, result = torch.cuda.memory_allocated(0), {}
        yield result
        result["memory 0"] = torch.cuda.max_memory_allocated(0) - before
        return
    before, result = {name: simulation.number(name) for name in names}, {}
    for name in names:
        simulation.set_number(f"peak {name}", before[name])
    yield result
    result |= {name: simulation.number(f"peak {name}") - before[name] for name in names}
