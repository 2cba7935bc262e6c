"""The generators' states as transformers, accelerate and verl save them, put in the form of `RandomState`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from .._devices import rank_and_size
from .._formats.checkpoint import Checkpoint, as_tensor
from .._state.randomness import as_text

# Our name for each generator of the host, and theirs.
_NAMES = {
    "python": ("python", "random_state", "random"),
    "numpy": ("numpy", "numpy_random_seed"),
    "torch": ("cpu", "torch_manual_seed"),
}
_DEVICE = re.compile(r"(?:torch_)?([a-z]+)(?:_manual_seed)?")


def translated(node: Any, checkpoint: Checkpoint) -> Any:
    """Any other state is returned as it is. One that is not listed by rank is taken for this rank's."""
    if _is_theirs(node):
        node = {"ranks": {rank_and_size()[0]: node}}
    ranks = node.get("ranks") if isinstance(node, Mapping) else None
    if not isinstance(ranks, Mapping) or not all(type(n) is int and _is_theirs(x) for n, x in ranks.items()):
        return node
    return {"ranks": {rank: _of_rank(rank, state, checkpoint) for rank, state in ranks.items()}}


def _is_theirs(state: Any) -> bool:
    return isinstance(state, Mapping) and any(as_tensor(state.get(x)) is not None for x in _NAMES["torch"])


def _of_rank(rank: int, state: Mapping[Any, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    def text(tensor: Any) -> str:
        return as_text(checkpoint.reader.read(tensor).flatten().byte())

    ours = {name: state[key] for name, keys in _NAMES.items() for key in keys if key in state}
    ours["torch"] = text(as_tensor(ours["torch"]))
    if type(saved := ours.get("numpy")) is tuple:  # its array becomes a list, which needs no numpy
        arrays: Any = map(as_tensor, saved)
        ours["numpy"] = tuple(
            part if array is None else checkpoint.reader.read(array).tolist()
            for part, array in zip(saved, arrays)
        )
    taken = {key for keys in _NAMES.values() for key in keys}
    for key, value in state.items():
        states = [as_tensor(each) for each in (value if type(value) is list else [value])]
        found = _DEVICE.fullmatch(key) if type(key) is str and key not in taken else None
        if found and states and all(each is not None for each in states):
            states.insert(0, states.pop(rank % len(states)))  # the rank's own device comes first
            ours.setdefault("devices", {})[found[1]] = list(map(text, states))
    return ours
