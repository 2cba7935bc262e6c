"""Which device to use: pure functions of what was asked for and what the machine has."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from ._core import compat
from ._core.errors import DeviceError, quoted

DeviceLike = torch.device | str | int
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Machine:
    """The accelerators that a process can see, and its place among the ranks of its host."""

    counts: Mapping[str, int] = field(default_factory=dict)  # by kind, the preferred kind first
    current: int = 0  # the current index of the preferred kind
    local_rank: int | None = None

    @property
    def kind(self) -> str | None:
        return next(iter(self.counts), None)

    def __str__(self) -> str:
        present = [f"{kind}:{index}" for kind, count in self.counts.items() for index in range(count)]
        return ", ".join(["cpu", *present])


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if in_process_group() else (0, 1)


def machine_for(wanted: DeviceLike | Sequence[DeviceLike]) -> Machine:
    """As much of this machine as it takes to find these devices: for the CPU, none of it.

    After `torch.cuda.is_available()`, a forked child can no longer use CUDA.
    """
    return Machine() if needs_no_accelerator(wanted) else this_machine()


def needs_no_accelerator(wanted: DeviceLike | Sequence[DeviceLike]) -> bool:
    kinds = {str(device).partition(":")[0] for device in _as_sequence(wanted)}
    return bool(kinds) and kinds <= {"cpu", "meta"}


def _as_sequence(wanted: DeviceLike | Sequence[DeviceLike]) -> Sequence[DeviceLike]:
    return wanted if isinstance(wanted, Sequence) and not isinstance(wanted, str) else [wanted]


def this_machine(*, only_started: bool = False) -> Machine:
    """Look at the hardware, without starting a context on it. With `only_started`, just at what is in use."""
    counts: dict[str, int] = {}
    current = 0
    for kind in compat.accelerator_kinds():
        backend = getattr(torch, kind, None)
        if backend is None or (only_started and not getattr(backend, "is_initialized", lambda: True)()):
            continue
        available = torch.backends.mps.is_available() if kind == "mps" else backend.is_available()
        if available:
            if not counts and getattr(backend, "is_initialized", bool)():
                current = backend.current_device()
            counts[kind] = backend.device_count()
    local_rank = None
    if in_process_group() and (bound := getattr(dist.group.WORLD, "bound_device_id", None)):
        local_rank = bound.index
    elif os.environ.get("LOCAL_RANK", "").isdigit():
        local_rank = int(os.environ["LOCAL_RANK"])
    elif in_process_group():  # started without a launcher: the script has set its device, or has not
        local_rank = current or dist.get_rank()
    return Machine(counts, current, local_rank)


def own_device(kind: str) -> torch.device:
    """This rank's accelerator, also where the script has only moved its model there, and not made it current."""
    machine, backend = this_machine(), getattr(torch, kind)
    count = machine.counts[kind]
    held = (
        [backend.memory_reserved(index) for index in range(count)]
        if hasattr(backend, "memory_reserved")
        else []
    )
    index = (machine.current or machine.local_rank or 0) % count
    if any(held) and not machine.current and not held[index]:
        index = held.index(max(held))
    return torch.device(kind, index)


def make_current(device: torch.device) -> None:
    if device.index is not None and hasattr(backend := getattr(torch, device.type), "set_device"):
        backend.set_device(device.index)


def remap(saved: str, machine: Machine) -> torch.device:
    """Where a tensor goes when the caller has not said."""
    kind, _, index = saved.partition(":")
    if kind not in machine.counts:
        return CPU
    number = int(index) if index.isdecimal() and len(index) < 10 else 0
    return torch.device(kind, number % machine.counts[kind])


def resolve(wanted: DeviceLike, machine: Machine) -> torch.device:
    """The device that the caller named. Never a substitute."""
    if isinstance(wanted, bool) or not isinstance(wanted, DeviceLike):
        raise TypeError(f'A device is a torch.device, an index or a name such as "cuda:0", not {wanted!r}.')
    if wanted == "auto":
        if machine.kind is None:
            return CPU
        index = machine.current or machine.local_rank or 0  # a script that has set its device has chosen
        return torch.device(machine.kind, index % machine.counts[machine.kind])
    name = f"{machine.kind or 'cuda'}:{wanted}" if isinstance(wanted, int) else str(wanted)
    kind, colon, number = name.partition(":")
    if not colon or number.isdecimal():
        if kind in ("cpu", "meta"):
            return torch.device(kind)
        index = int(number) if colon else machine.current if kind == machine.kind else 0
        if index < machine.counts.get(kind, 0):
            return torch.device(kind, index)
    raise DeviceError(
        f'There is no device {quoted(name)} here. This machine has: {machine}. Name one of these, or "auto".'
    )


def resolve_all(
    wanted: DeviceLike | Sequence[DeviceLike], machine: Machine, *, distributed: bool
) -> list[torch.device]:
    """The devices for `wrap`: one within a process group, else any number of one kind."""
    if wanted == "auto" and machine.kind and not distributed and machine.local_rank is None:
        return [torch.device(machine.kind, index) for index in range(machine.counts[machine.kind])]
    if wanted == "auto" and distributed and machine.kind == "mps":  # no process group can serve it
        return [CPU]
    devices = [resolve(device, machine) for device in _as_sequence(wanted)]
    if not devices:
        raise DeviceError(f'The list of devices is empty. Name some of {machine}, or pass "auto".')
    if len({device.type for device in devices}) > 1:
        raise DeviceError(f"A model runs on devices of one kind, not on {', '.join(map(str, devices))}.")
    if devices[0].index is None:
        return devices[:1]
    if distributed and len(devices) > 1:
        raise DeviceError(
            f"A rank of a process group drives one device, but {len(devices)} were named. Pass "
            '"auto" for this rank\'s own, or distributed=False to keep this model out of the group.'
        )
    return devices


@functools.cache
def can_hold(device: torch.device, dtype: torch.dtype, layout: torch.layout = torch.strided) -> bool:
    """Whether a device has tensors of this kind. MPS has no float64, and few have sparse or quantized ones."""
    if device.type in ("cpu", "meta"):
        return True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that some of these kinds are new, or on their way out
            compat.empty_of_kind(dtype, layout, device)
    except (TypeError, NotImplementedError):
        return False
    return True


def kind_name(dtype: torch.dtype, layout: torch.layout) -> str:
    """The word for tensors that a device cannot hold."""
    if layout is not torch.strided:
        return "nested" if layout is torch.jagged else "sparse"
    return "quantized" if dtype in compat.QUANTIZED else compat.dtype_name(dtype)
