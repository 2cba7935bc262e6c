"""What an optimizer holds, and how to put state into one without changing a value."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._core import compat
from .._core.nests import map_nest, members, walk_nest
from .._core.tree import KeyPath
from . import wrappers

HARDWARE = ("fused", "foreach", "capturable")  # options that describe the machine, not the run
STRUCTURE = ("params", "param_names")


def holder(optimizer: Optimizer) -> Optimizer:
    """The optimizer that has this rank's state. ZeRO's own `state` is empty."""
    inner: Optimizer = optimizer.optim if compat.is_zero(optimizer) else optimizer  # type: ignore[attr-defined]
    return inner


def class_name(obj: Any) -> str:
    """torch's own classes are marked, as only their names can be relied on."""
    if isinstance(obj, Optimizer):
        obj = holder(obj)
    return (
        f"torch.optim.{type(obj).__name__}"
        if type(obj).__module__.startswith("torch.optim")
        else type(obj).__name__
    )


def tensor_paths(modules: Mapping[KeyPath, nn.Module]) -> dict[int, KeyPath]:
    """By the id of each tensor of these modules, the path of its module and its key there."""
    paths: dict[int, KeyPath] = {}
    for path, module in modules.items():
        for place in wrappers.places(module):
            for name, tensor, _ in compat.own_tensors(place.module):
                paths.setdefault(id(tensor), (*path, place.prefix + name))
    return paths


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """What a parameter group says about the run, such as its learning rate."""
    return {name: value for name, value in group.items() if name not in (*STRUCTURE, *HARDWARE)}


def remember(optimizer: Optimizer) -> Callable[[], None]:
    """A way back. Loading replaces an optimizer's tables, so it costs no copy. Tensors' values are not covered."""
    kept = [(each, each.state, each.param_groups) for each in (optimizer, holder(optimizer))]
    attributes = dict(vars(optimizer))  # a subclass may keep more
    options = [(group, dict(group)) for group in optimizer.param_groups]
    rates = [(g["lr"], g["lr"].clone()) for g in optimizer.param_groups if isinstance(g.get("lr"), Tensor)]

    def restore() -> None:
        vars(optimizer).clear()
        vars(optimizer).update(attributes)
        for rate, value in rates:
            rate.detach().copy_(value)
        for each, state, groups in kept:
            each.state, each.param_groups = state, groups
        for group, old in options:
            group.clear()
            group.update(old)

    return restore


def install(
    optimizer: Optimizer, states: Mapping[int, Any], options: list[dict[str, Any]], others: Mapping[str, Any]
) -> None:
    """Load `states`, by the id of their parameters. A parameter that is not among them keeps what it has."""
    inner = holder(optimizer)
    groups, numbered = [], {}
    parameters: list[Tensor] = []
    for live, saved in zip(inner.param_groups, options, strict=True):
        group = {name: value for name, value in live.items() if name in inner.defaults} | saved
        group |= {name: live[name] for name in (*HARDWARE, *STRUCTURE) if name in live}
        if isinstance(group.get("lr"), Tensor):  # whether it is a tensor goes with the hardware options
            group["lr"] = float(group["lr"])
        group["params"] = list(range(len(parameters), len(parameters) + len(live["params"])))
        parameters += live["params"]
        groups.append(group)
    for number, parameter in enumerate(parameters):
        if state := states.get(id(parameter), inner.state.get(parameter)):
            numbered[number] = state
    rates = [group.get("lr") for group in inner.param_groups]
    inner.load_state_dict(
        {**others, "state": numbered | dict(others.get("state", {})), "param_groups": groups}
    )
    for rate, group in zip(rates, inner.param_groups):
        if isinstance(rate, Tensor):  # filled, not replaced: a captured graph reads this very tensor
            rate.detach().fill_(group["lr"])
            group["lr"] = rate
    for number, state in numbered.items():
        if parameters[number] in inner.state:
            inner.state[parameters[number]] = _uncast(
                inner.state[parameters[number]], state, parameters[number].dtype
            )
    if inner is not optimizer:
        for outer, group in zip(optimizer.param_groups, inner.param_groups):
            outer.update((name, value) for name, value in group.items() if name not in STRUCTURE)


def _uncast(loaded: Any, given: Any, dtype: torch.dtype) -> Any:
    """torch casts all state but `step` to its parameter's dtype, and garbles text."""
    pairs = ((value, loaded.get(name)) for name, value in members(given))
    if isinstance(loaded, dict) and all(a is b for a, b in pairs):  # as usual, torch has kept every value
        return loaded
    originals = dict(walk_nest(given, scalars=True))

    def original(path: KeyPath, value: Any) -> Any:
        before = originals.get(path)
        if isinstance(value, Tensor) and isinstance(before, Tensor):
            cast = (
                path[-1:] != ("step",)
                and before.dtype != value.dtype == dtype
                and value.shape == before.shape
            )
            # An optimizer's own loading code may have computed another value, and that stays.
            unchanged = cast and bool(((value == before.to(value)) | value.isnan()).all())
            return before.to(value.device) if unchanged else value
        return before if isinstance(before, str) else value

    return map_nest(original, loaded, scalars=True)
