"""An optimizer's state as `torch.distributed.checkpoint` saves it with `flatten_optimizer_state_dict=True`.

Its keys are `state.NAME.exp_avg` and `param_groups.NAME.lr`, where NAME is a parameter's. It does not record
the groups, so they are taken from the live optimizer, as torch takes them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..._building.values import Unusable, ValueLoader
from ..._core.errors import printable
from ..._core.nests import map_nest
from ..._matching.rules import Rules
from ..._state import optimizers
from .optimizer_pairing import Pairing, Parameters


def is_flat(entry: Mapping[Any, Any]) -> bool:
    has_flat_keys = all(type(key) is str and key.startswith(("state.", "param_groups.")) for key in entry)
    return has_flat_keys and any(key.startswith("param_groups.") for key in entry)


def unflattened(
    entry: Mapping[str, Any], optimizer: Optimizer, parameters: Parameters, rules: Rules, loader: ValueLoader
) -> dict[str, Any]:
    """The state in its usual form. Raises `Unusable`."""
    options, states = _by_parameter(entry)
    saved = Pairing(optimizer, [{"params": list(options)}], [], parameters, rules).saved
    if not parameters.labels and not all(each.named for each in saved):
        raise Unusable("is flattened by its parameters' names: load the model and the optimizer in one call")
    names = {id(each.parameter): each.number for each in saved if each.named}
    groups = []
    for live in optimizer.param_groups:
        members = [names[id(p)] for p in live["params"] if id(p) in names]
        own = [optimizers.options_of(options[name]) for name in members] or [optimizers.options_of(live)]
        first = _spelled(own[0], loader)
        for name, other in zip(members, own):
            if _spelled(other, loader) != first:
                pair = f"{printable(members[0])} and {printable(name)}"
                raise Unusable(f"has other options for {pair}, which are in one group here")
        groups.append({**own[0], "params": members})
    placed = {name for group in groups for name in group["params"]}
    groups[0]["params"] += [each.number for each in saved if each.number not in placed]  # to be reported
    return {"state": states, "param_groups": groups}


def _spelled(options: Mapping[str, Any], loader: ValueLoader) -> str:
    """Equal only for equal options. A tensor's own `repr` would round it."""
    return repr(
        map_nest(lambda _, x: x.tolist() if isinstance(x, Tensor) else x, loader.materialise(options))
    )


def _by_parameter(entry: Mapping[str, Any]) -> tuple[dict[str, dict[str, Any]], dict[str, dict[str, Any]]]:
    """The options and the state of each parameter."""
    options: dict[str, dict[str, Any]] = defaultdict(dict)
    states: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in entry.items():
        if key.startswith("param_groups."):
            name, _, option = key.removeprefix("param_groups.").rpartition(".")
            options[name][option] = value
    for key, value in entry.items():
        if key.startswith("state."):
            name, _, field = key.removeprefix("state.").rpartition(".")
            if name not in options:
                raise Unusable(f"is flattened, and {printable(key)} is no field of a parameter's state")
            states[name][field] = value
    return options, dict(states)
