"""The objects in what a caller passes as the target, and the entry of the checkpoint that each one names."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._errors import dotted, quoted
from .._formats.checkpoint import Checkpoint, as_path
from .._state.capture import is_stateful, members, peek
from .._tree import Path


def leaves(target: Any, name: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each object with its name, which is empty if the target is that object alone."""
    if is_stateful(target):
        yield name, target
    elif isinstance(target, (Mapping, list, tuple)) and len(target) and (name or isinstance(target, Mapping)):
        for key, value in target.items() if isinstance(target, Mapping) else enumerate(target):
            yield from leaves(value, (*name, key))
    elif name:
        raise TypeError(
            f"The target's entry {quoted(dotted(name))} is a {type(target).__name__}, which cannot be loaded in "
            "place. Leave it out, and read it from the report: load_into(...).extra."
        )
    else:
        raise TypeError(
            f"The target must be a module or another object with state, or a dict of them, not {target!r:.60}. "
            "The order is load_into(model, file)."
        )


def is_target(value: Any) -> bool:
    try:
        return bool(dict(leaves(value)))
    except TypeError:
        return False


def starts(names: Collection[Path], key: Any, checkpoint: Checkpoint) -> dict[Path, Path | None]:
    """Where to look for each object's state. None: anywhere."""
    chosen = {as_path(name): as_path(path) for name, path in key.items()} if isinstance(key, Mapping) else {}
    for name in chosen:
        if not any(other[: len(name)] == name for other in names):
            raise TypeError(
                f"key= maps the names of a dict target to entries, but the target has no {dotted(name)!r}."
            )
    if key is not None and not isinstance(key, Mapping):
        chosen[()] = as_path(key)
    for path in chosen.values():
        checkpoint.select(path)  # a wrong key= is an error of its own
    found: dict[Path, Path | None] = {}
    for name in names:
        depth = next((depth for depth in range(len(name), -1, -1) if name[:depth] in chosen), None)
        found[name] = (name or None) if depth is None else (*chosen[name[:depth]], *name[depth:])
    return found


def held(objects: Mapping[Path, Any], found: Mapping[Path, Path | None]) -> Iterator[tuple[Path, Path, Any]]:
    """The modules and optimizers that other objects put in their state as they are, with name and entry."""
    known = {id(obj) for obj in objects.values()}

    def search(value: Any, at: Path) -> Iterator[tuple[Path, Any]]:
        if isinstance(value, (nn.Module, Optimizer)) and id(value) not in known:
            known.add(id(value))
            yield at, value
        for key, item in members(value) if len(at) < 8 else ():
            yield from search(item, (*at, key))

    for name, obj in objects.items():
        if not isinstance(obj, (nn.Module, Optimizer, LRScheduler)):
            for at, inner in search(peek(obj), ()):
                yield (*name, *at), (*(found[name] or ()), *at), inner
