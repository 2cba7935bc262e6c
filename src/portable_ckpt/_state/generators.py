"""torch's and numpy's `Generator`, as entries of a state. They have no `state_dict` of their own."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from typing import Any

import torch

from .._core.nests import map_nest, walk_nest
from .randomness import as_builtins, as_tensor, as_text

KEY = "portable_ckpt.generator"  # in its state, which is plain data: "numpy", or the kind of torch's device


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
