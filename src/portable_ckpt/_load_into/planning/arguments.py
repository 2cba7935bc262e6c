"""The arguments of a load: the objects in the target, the entry that each object asks for, and the file."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..._behaviour.recording import record_behaviour
from ..._building.naming import find_entry
from ..._core import compat
from ..._core.errors import dotted, quoted
from ..._core.limits import Limits
from ..._core.nests import walk_nest
from ..._core.opaque import Opaque
from ..._core.tree import KeyPath
from ..._formats.checkpoint import Checkpoint, as_path, open_checkpoint
from ..._matching.fix import path_argument
from ..._state.capture import Capture, is_stateful, peek
from ..._state.randomness import Generator, is_generator
from ..._storage.opening import printable_path


@dataclass
class Target:
    """The objects that a load will fill, each under its name. The name is empty if the target is one object.

    Attributes:
        starts: For each object, the entry of the checkpoint in which to look for its state. None: look anywhere.
        key: The caller's `key`.
        chosen: The entries that `key` names.
    """

    objects: dict[KeyPath, Any]
    starts: dict[KeyPath, KeyPath | None]
    key: Any
    chosen: Collection[KeyPath]

    def starts_in(self, checkpoint: Checkpoint) -> dict[KeyPath, KeyPath | None]:
        """`starts`, with the entry that each name in `key` means in this checkpoint. Raises if one means none."""
        found = {words: find_entry(checkpoint, words) for words in self.chosen}
        starts = dict(self.starts)
        for name, words in self.starts.items():
            named = [each for each in found if words and words[: len(each)] == each]
            if words and named:
                longest = max(named, key=len)
                starts[name] = (*found[longest], *words[len(longest) :])
        return starts

    @property
    def view(self) -> dict[str, Any]:
        """The arguments of `open_checkpoint` that show a file as this target needs it."""
        entries = [path for path in self.starts.values() if path]
        if isinstance(self.objects.get(()), Optimizer) and self.key is None:
            entries.append(("optimizer",))
        # Any other object may have saved bytes, and want them back as they are.
        only_weights = all(isinstance(obj, (nn.Module, Optimizer)) for obj in self.objects.values())
        return {"entries": entries, "embedded": only_weights}


def describe(target: Any, key: Any) -> Target:
    """Raises `TypeError` if nothing can be loaded into the target, or if `key` does not suit it."""
    objects = dict(_leaves(target))
    chosen = {as_path(name): as_path(path) for name, path in key.items()} if isinstance(key, Mapping) else {}
    present = {name[:depth] for name in objects for depth in range(len(name) + 1)}
    for name in chosen:
        if name not in present:
            raise TypeError(
                f"key= maps the names of a dict target to entries, but the target has no {dotted(name)!r}."
            )
    if key is not None and not isinstance(key, Mapping):
        chosen[()] = as_path(key)
    starts: dict[KeyPath, KeyPath | None] = {}
    for name in objects:
        depth = next((depth for depth in range(len(name), -1, -1) if name[:depth] in chosen), None)
        starts[name] = (name or None) if depth is None else (*chosen[name[:depth]], *name[depth:])
    return Target(objects, starts, key, chosen.values())


def _leaves(target: Any, name: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if is_stateful(target) or (name and isinstance(target, Tensor)):
        yield name, target
    elif is_generator(target):
        yield name, Generator(target)
    elif isinstance(target, (Mapping, list, tuple)) and len(target) and (name or isinstance(target, Mapping)):
        entries = target.items() if isinstance(target, Mapping) else enumerate(target)
        for key, value in entries:
            yield from _leaves(value, (*name, key))
    elif name:
        raise TypeError(
            f"The target's entry {quoted(dotted(name))} has the type {type(target).__name__}, which cannot be "
            "loaded in place. Leave it out, and read it from the report: load_into(...).extra."
        )
    else:
        raise TypeError(
            f"The target must be a module or another object with state, or a dict of them, not {target!r:.60}. "
            "The order is load_into(model, file)."
        )


def check_order(target: Any, f: Any) -> None:
    """Refuse a state dict as the target, as when the caller has swapped the two arguments."""
    is_state_dict = any(
        type(part) is OrderedDict and hasattr(part, compat.METADATA) for _, part in walk_nest(target)
    )
    if is_state_dict or (isinstance(f, nn.Module) and not is_target(target)):
        raise TypeError(
            "The target is a state dict, or has one. Pass the module itself, as in load_into(model, file)."
        )


def is_target(value: Any) -> bool:
    """Whether it is more than a dict of tensors, which could as well be a checkpoint."""
    try:
        return any(not isinstance(obj, Tensor) for obj in dict(_leaves(value)).values())
    except TypeError:
        return False


def unclaimed(
    found: Mapping[KeyPath, KeyPath | None], checkpoint: Checkpoint
) -> Iterator[tuple[KeyPath, KeyPath]]:
    """Within an entry of a dict target: the name and path of each member with tensors that only the checkpoint has."""
    containers: dict[tuple[KeyPath, KeyPath], None] = {}  # the name and path of each
    for name, path in found.items():
        while path and len(name) > 1 and name[-1] == path[-1]:  # beyond that, key= has chosen
            name, path = name[:-1], path[:-1]
            containers[name, path] = None
    taken = {path[:depth] for path in found.values() if path for depth in range(len(path) + 1)}
    for name, path in containers:
        entries = checkpoint.entries(checkpoint.select(path)) if path and checkpoint.has(path) else None
        for key in entries or ():
            if (*path, key) not in taken and checkpoint.tensors((*path, key)):
                yield (*name, key), (*path, key)


def held(
    objects: Mapping[KeyPath, Any], found: Mapping[KeyPath, KeyPath | None]
) -> Iterator[tuple[KeyPath, KeyPath, Any]]:
    """The modules and optimizers that other objects put in their state as they are, with name and entry."""
    known = {id(obj) for obj in objects.values()}
    unsearched = [(name, found[name] or (), obj) for name, obj in objects.items()]
    for name, path, obj in unsearched:
        if not isinstance(obj, (nn.Module, Optimizer, LRScheduler, Tensor)):
            for at, inner in walk_nest(peek(obj)):
                if is_stateful(inner) and id(inner) not in known:
                    known.add(id(inner))
                    unsearched.append(place := ((*name, *at), (*path, *at), inner))
                    if isinstance(inner, (nn.Module, Optimizer)):
                        yield place


@contextlib.contextmanager
def open_any(f: Any, limits: Limits | None, *, example: Any = None, **options: Any) -> Iterator[Checkpoint]:
    """Open a file, as `open_checkpoint` does with these `options`, or show live objects as a checkpoint."""
    if isinstance(f, (Mapping, nn.Module, Opaque, list, tuple)):
        state = Capture(f)
        checkpoint = Checkpoint.in_memory(
            state.root, type(f).__name__ if isinstance(f, nn.Module) else "the checkpoint"
        )
        record_behaviour(checkpoint.contents.manifest, state.modules, example)
        yield checkpoint
    elif example is not None:
        raise TypeError(
            "example compares two live models, and a file cannot be run. Pass the old model in the file's place, or "
            "give the example to save."
        )
    else:
        with open_checkpoint(f, limits, **options) as checkpoint:
            yield checkpoint


def as_argument(f: Any, otherwise: str) -> str:
    """How a printed call passes `f` again."""
    return otherwise if (path := printable_path(f)) is None else path_argument(path)
