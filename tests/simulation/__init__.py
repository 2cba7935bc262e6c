"""A simulated accelerator: `start` gives this process the devices `sim:0` and `sim:1`, for good.

- Their storages are real, and touching one from the host crashes.
- Like "cuda", there are streams and pinned memory, and work lands only when somebody waits for it.
- Like "mps", there is one device, with no streams and no float64.
- Neither has sparse, nested or quantized tensors.
- The process group backends "simccl" and "simgloo" stand for NCCL and gloo.

`number` reads these counters. Each has its greatest value so far under "peak NAME".

| name | counts |
|---|---|
| memory 0, memory 1, pinned | the bytes that are allocated |
| ever pinned | the same, whether or not they were freed since |
| transfers, transferred | the copies between the host and a device, and their bytes |
| in flight | those of them that are queued |
| kernels | the operators that a device has computed |
| context 0, context 1 | 1, once the device has been used |
| freed in use | the tensors that were freed while another stream than their own still had work on them |

After `set_number("free copies", 1)` no copy moves a byte, which leaves the caller's own overhead to be timed.
The simulation says nothing else about speed, and is no substitute for a run on a GPU.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

VARIABLE = "SIMULATED_DEVICE"  # "cuda" or "mps". Child processes inherit it.
_HERE, _TORCH = Path(__file__).parent, Path(torch.__file__).parent


def obstacle():
    """Why the simulation cannot be built here, or None."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return "the simulated device needs Linux and g++"
    return "the simulated device needs torch 2.11 or later" if torch.__version__ < "2.11" else None


def build():
    """The path of the compiled backend, which is kept until torch or the source changes."""
    import fcntl

    sources = b"".join(path.read_bytes() for path in sorted([*_HERE.glob("*.h"), *_HERE.glob("*.cpp")]))
    digest = hashlib.sha256(sources + f"{_TORCH} {torch.__version__}".encode()).hexdigest()[:16]
    library = _HERE / "build" / f"{digest}.so"
    library.parent.mkdir(exist_ok=True)
    with open(library.parent / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            unfinished = library.with_suffix(".tmp")
            command = [
                "g++",
                "-std=c++20",
                "-O1",
                "-shared",
                "-fPIC",
                _HERE / "backend.cpp",
                "-o",
                unfinished,
            ]
            command += [f"-I{_TORCH}/include", f"-L{_TORCH}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(command, check=True)
            unfinished.rename(library)
    return library


def start():
    """Start the simulation that the environment names, if it names one. Returns that name."""
    like = os.environ.get(VARIABLE)
    if like and not hasattr(torch, "sim"):
        torch.utils.rename_privateuse1_backend("sim")
        torch.ops.load_library(build())
        set_number("like mps", like == "mps")
        set_number("devices", {"cuda": 2, "mps": 1}[like])
        from . import collectives, device_module, operators

        device_module.register(streams=like == "cuda")
        operators.register()
        collectives.register()
    return like


def number(name):
    return torch.ops.simulation.number(name)


def set_number(name, value):
    torch.ops.simulation.set_number(name, int(value))
