"""The random number generators of a process, as one object with state."""

import hashlib
import importlib
import importlib.util
import random
import sys
from collections.abc import Mapping
from typing import Any

import torch

from .. import _devices
from .._core.errors import counted, public


@public
class RandomState:
    """Stands for the generators of Python, numpy (if it is imported), torch and each accelerator.

    It holds nothing itself: saving reads the generators, and loading sets them. Each rank has its own
    state, and `save(..., group=...)` stores them all. A rank or device with no saved state is seeded
    from a saved one and its own number, so that no two share a stream.

    Example:
        >>> save({"rng": RandomState()}, "last.pt")
        >>> first = torch.rand(1)
        >>> _ = load_into({"rng": RandomState()}, "last.pt")
        >>> bool(torch.rand(1) == first)
        True
    """

    _only_started = False  # whether a load leaves alone the accelerators that this process has not used

    def state_dict(self) -> dict[str, Any]:
        own = host_generators()
        machine = _devices.this_machine(only_started=True)
        for kind, count in machine.counts.items():
            backend = getattr(torch, kind)
            if hasattr(backend, "get_rng_state"):
                states = [as_text(backend.get_rng_state(index)) for index in _own_first(kind, count, machine)]
                own.setdefault("devices", {})[kind] = states
        return {"ranks": {_devices.rank_and_size()[0]: own}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        ranks, (rank, _) = state["ranks"], _devices.rank_and_size()
        saved = ranks.get(rank, {})
        origin = saved or ranks[min(ranks)]

        def seed(*purpose: Any) -> int:
            digest = hashlib.sha256(repr((origin["torch"], rank, purpose)).encode()).digest()
            return int.from_bytes(digest[:4], "little")

        if saved:
            set_host_generators(saved)
        else:
            random.seed(seed("python"))
            torch.default_generator.manual_seed(seed("torch"))
        if "numpy" not in saved and sys.modules.get("numpy"):
            importlib.import_module("numpy.random").seed(seed("numpy"))
        machine = _devices.this_machine(only_started=self._only_started)
        for kind, count in machine.counts.items():
            backend, states = getattr(torch, kind), saved.get("devices", {}).get(kind, [])
            # Start the backend first, or a `manual_seed` that it has queued would be applied after our state.
            if states and hasattr(backend, "init"):
                backend.init()
            for position, index in enumerate(
                _own_first(kind, count, machine) if hasattr(backend, "set_rng_state") else ()
            ):
                if position < len(states):
                    backend.set_rng_state(as_tensor(states[position]), index)
                else:
                    fresh = torch.Generator(torch.device(kind, index)).manual_seed(seed(kind, position))
                    backend.set_rng_state(fresh.get_state(), index)


class StartedGenerators(RandomState):
    """`RandomState` for a load that names the CPU, and so must not ask whether there is an accelerator."""

    _only_started = True


def host_generators() -> dict[str, Any]:
    """Their states as builtins only, with torch's bytes as text, so that no map_location can move anything."""
    states = {"python": random.getstate(), "torch": as_text(torch.get_rng_state())}
    if (numpy := sys.modules.get("numpy")) is not None:
        return states | {"numpy": as_builtins(numpy.random.get_state(legacy=False))}
    return states


def set_host_generators(states: Mapping[str, Any]) -> None:
    version, words, gauss = states["python"]
    random.setstate((version, tuple(words), gauss))
    torch.set_rng_state(as_tensor(states["torch"]))
    has_numpy = sys.modules["numpy"] if "numpy" in sys.modules else importlib.util.find_spec("numpy")
    if "numpy" in states and has_numpy:
        importlib.import_module("numpy.random").set_state(states["numpy"])


def differences(state: Any, target: RandomState) -> list[str]:
    """Notes on how this run's ranks and devices differ from the saved one's."""
    ranks = state.get("ranks") if isinstance(state, Mapping) else None
    if not isinstance(ranks, Mapping):
        return []
    rank, size = _devices.rank_and_size()
    notes = []
    if len(ranks) != size:
        notes.append(f"saved for {counted(len(ranks), 'rank')}, and loaded on {size}")
    if rank not in ranks:
        return [*notes, f"rank {rank} has no saved state, so it is seeded from a saved one and its rank"]
    try:
        saved = {kind: len(states) for kind, states in ranks[rank].get("devices", {}).items()}
    except (AttributeError, TypeError):  # it is no random state, which loading it will say
        return notes
    if saved != (present := dict(_devices.this_machine(only_started=target._only_started).counts)):
        notes.append(
            f"saved with the accelerators {saved}, and loaded with {present}; new ones get derived seeds"
        )
    return notes


def _own_first(kind: str, count: int, machine: _devices.Machine) -> list[int]:
    """A rank's stream follows the rank, even if it now has another device."""
    own = (_devices.resolve("auto", machine).index or 0) if kind == machine.kind else 0
    return sorted(range(count), key=lambda index: index != own)


def as_text(state: torch.Tensor) -> str:
    return bytes(state.tolist()).hex()


def as_tensor(text: str) -> torch.Tensor:
    return torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8, device="cpu")


def as_builtins(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: as_builtins(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
