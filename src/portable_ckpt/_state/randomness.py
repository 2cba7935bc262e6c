"""Random number generators as objects with state: those of the whole process, and torch's and numpy's `Generator`."""

from __future__ import annotations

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
from .._core.nests import map_nest, walk_nest

KEY = "portable_ckpt.generator"  # in its state, which is plain data: "numpy", or the kind of torch's device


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


def is_generator(obj: object) -> bool:
    numpy = sys.modules.get("numpy.random")
    return isinstance(obj, torch.Generator) or (numpy is not None and isinstance(obj, numpy.Generator))


class Generator:
    """A generator, as an object with state."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self.generator, torch.Generator):
            return {KEY: self.generator.device.type, "state": as_text(self.generator.get_state())}
        bits = self.generator.bit_generator
        seeds = getattr(getattr(bits, "seed_seq", None), "state", None)  # where `spawn` gets its streams from
        return {KEY: "numpy", "state": as_builtins(bits.state), "seeds": as_builtins(seeds)}

    def load_state_dict(self, state: Any) -> None:
        state = Generator(state).state_dict() if is_generator(state) else state  # it was pickled whole
        own = self.state_dict()[KEY]
        if (saved := state.get(KEY) if isinstance(state, Mapping) else None) != own:
            raise ValueError(
                f"it is for {own}, and the file has {f'one for {saved}' if saved else 'no generator'} there"
            )
        if own == "numpy":
            bits = self.generator.bit_generator
            seeds = state["seeds"] and sys.modules["numpy.random"].SeedSequence(**state["seeds"])
            if seeds and isinstance(bits.__getstate__(), tuple):  # from numpy 2 on
                bits.__setstate__((state["state"], seeds))
                return
            bits.state = state["state"]  # this refuses another kind's state, before anything has changed
            if seeds:  # before numpy 2, only the constructor sets the seeds
                bits.__init__(seeds)
                bits.state = state["state"]
        else:
            self.generator.set_state(as_tensor(state["state"]))


def with_generators(root: Any) -> Any:
    """A nest with a new generator in place of each one's state."""
    made = {id(state): _made(state) for _, state in walk_nest(root) if type(state) is dict and KEY in state}
    return map_nest(lambda _, value: made.get(id(value), value), root)


def _made(state: dict[str, Any]) -> Any:
    """One that cannot be made here stays a state."""
    try:
        if state[KEY] != "numpy":
            generator: Any = torch.Generator(state[KEY])
        else:
            numpy = importlib.import_module("numpy.random")
            kinds = (numpy.MT19937, numpy.PCG64, numpy.PCG64DXSM, numpy.Philox, numpy.SFC64)
            generator = numpy.Generator(
                {kind.__name__: kind for kind in kinds}[state["state"]["bit_generator"]]()
            )
        Generator(generator).load_state_dict(state)
    except (ImportError, RuntimeError, LookupError, TypeError, ValueError, OverflowError):
        return state
    return generator
