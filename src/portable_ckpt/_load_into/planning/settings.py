"""The settings that a load replaces. The caller may have changed one on purpose, and expect it to stay."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..._core.errors import printable
from ..._core.nests import walk_nest
from ..._core.tree import SCALARS

_SHOWN = 6

Change = tuple[str, Any, Any]  # a name, its value in the target, and its value in the file


def of_optimizer(optimizer: Optimizer, saved: Sequence[Mapping[str, Any]], *, scheduled: bool) -> list[str]:
    def changes() -> Iterator[Change]:
        for live, group in zip(optimizer.param_groups, saved):
            # What a scheduler changes is the state of the run, and no setting.
            moving = {"lr"} if scheduled or "initial_lr" in group else set()
            moving |= {"betas", "momentum"} if "base_momentum" in group else set()
            for name in [*getattr(optimizer, "defaults", ()), "max_lr"]:
                if name in group and name in live and name not in moving:
                    yield name, live[name], group[name]
            if "initial_lr" in group and "initial_lr" in live:
                yield "initial_lr", live["initial_lr"], group["initial_lr"]

    return _note(changes())


def of_scheduler(scheduler: Any, saved: Mapping[str, Any]) -> list[str]:
    """Its settings are the attributes that are named as the arguments of its constructor."""

    def changes(live: Any, state: Any) -> Iterator[Change]:
        if isinstance(state, Mapping):
            for name in inspect.signature(type(live).__init__).parameters:
                if name in state and name in vars(live) and name not in ("last_epoch", "verbose"):
                    yield name, vars(live)[name], state[name]
            for pair in zip(vars(live).get("_schedulers", ()), state.get("_schedulers", ())):
                yield from changes(*pair)

    return _note(changes(scheduler, saved)) if hasattr(scheduler, "__dict__") else []


def _note(candidates: Iterator[Change]) -> list[str]:
    found: dict[str, None] = {}
    for name, *values in candidates:
        live, saved = map(_comparable, values)
        if live is not None and saved is not None and live != saved:
            found[f"{name} ({printable(str(values[0]), 40)} becomes {printable(str(values[1]), 40)})"] = None
    return (
        [f"replaces the target's settings by the file's: {', '.join(list(found)[:_SHOWN])}"] if found else []
    )


def _comparable(value: Any) -> list[Any] | None:
    """Its numbers and text, by their paths. None if it holds anything else."""
    parts = [
        (path, part)
        for path, part in walk_nest(value, scalars=True)
        if not isinstance(part, (dict, list, tuple))
    ]
    parts = [
        (path, part.item() if isinstance(part, Tensor) and not part.dim() else part) for path, part in parts
    ]
    return parts if all(type(part) in SCALARS for _, part in parts) else None
