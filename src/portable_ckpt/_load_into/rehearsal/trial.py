"""Finding out what a module's own loading code will do, before it runs on the real module.

The code is tried three ways, from the cheapest, until one works:

1. On a copy whose tensors are on `meta`, with `meta` placeholders for the file's tensors. A placeholder
   is read only if the code computes with it. The rest are later read straight into the model.
2. On a full copy, for code that reads the module's values.
3. On the module itself, restored from a snapshot afterwards, if it cannot be copied or if its code
   refers to the original.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ... import _compat
from ..._errors import FormatError, log, summarised
from ..._state import closures, wrappers
from ..._state.inventory import all_tensors
from ..._transfer.pieces import STORED
from ..copy_checks import Supply, collapsed, fit_scalar, identity, memory_id
from . import cloning, run_hooks
from .run_hooks import Metadata, Outcome
from .snapshot import Snapshot
from .tensor_watch import ReachesOutside, Watch

_CHEAP_SNAPSHOT = 8 << 20


@dataclass
class Unit:
    """A module with loading code of its own, and its share of the checkpoint."""

    module: nn.Module
    prefix: str
    entries: dict[str, Any]
    metadata: Metadata
    expected: Collection[str]
    ignored: Collection[str]
    override: bool = False

    # What the rehearsal found:
    outcome: Outcome = field(default_factory=Outcome)
    copies: list[tuple[str, Tensor, Any]] = field(default_factory=list)
    streamed: set[str] = field(default_factory=set)  # entries that the code passes on without looking
    on_meta: bool = False

    def rehearse(self, supply: Supply, live: set[int], *, in_place: bool = False) -> None:
        """`live` holds the ids of the whole model's parts. `in_place` goes straight to the last way."""
        if not in_place and any(id(item) in live for item in self._references()):
            raise ReachesOutside
        for on_meta in () if in_place else (True, False):
            try:
                clone, originals = cloning.clone(self.module, on_meta=on_meta)
            except Exception as error:
                log.debug("%s cannot be copied: %s", self.prefix, summarised(error))
                break
            if self._attempt(clone, originals, supply, live, on_meta=on_meta) or not on_meta:
                return
        snapshot = Snapshot(self.module)
        try:
            self._attempt(self.module, {}, supply, set(), on_meta=False)
        finally:
            snapshot.restore()

    def _references(self) -> list[Any]:
        """What the module's code can reach that a deep copy would not replace."""
        modules = list(self.module.modules())
        hooks = [hook for module in modules for hook in _compat.load_hooks(module)]
        hooks += [vars(self.module).get(name) for name in ("load_state_dict", "_load_from_state_dict")]
        weak = (value for module in modules for value in vars(module).values() if type(value) is weakref.ref)
        return [*(item for hook in hooks for item in closures.captured(hook)), *(ref() for ref in weak)]

    def _attempt(
        self,
        module: nn.Module,
        originals: cloning.Originals,
        supply: Supply,
        live: set[int],
        *,
        on_meta: bool,
    ) -> bool:
        state, placeholders = self._state(
            supply, [k for k, node in self.entries.items() if on_meta and _is_dense(node)]
        )
        given = dict(state)  # also keeps the values alive, so that their ids stay theirs
        self.copies, self.on_meta = [], on_meta
        passed: set[int] = set()
        owned = {
            identity(tensor): (self.prefix + place.prefix + name, tensor)
            for place in wrappers.places(module, loading=True)
            for name, tensor, _ in _compat.own_tensors(place.module)
        }

        def record(key: str, tensor: Tensor, value: Any) -> None:
            _, original = originals.get(id(tensor), (tensor, tensor))
            unchanged = not nn.parameter.is_lazy(original) and original.shape == tensor.shape
            self.copies.append((key, original if unchanged else cloning.twin_of(tensor, on_meta=True), value))

        def on_torchs_copy(key: str, tensor: Tensor, value: Any) -> None:
            with watch.paused():
                watch.used.add(id(value))
                if id(value) in placeholders:
                    passed.update([id(value)] * (id(tensor) in originals))
                    value = watch.realised.get(id(value), self.entries[placeholders[id(value)]])
                if key not in self.ignored:
                    record(key, tensor, value)
                    if not on_meta and isinstance(value, Tensor):
                        _copy(tensor, value, supply)

        def on_own_copy(target: Tensor, value: Any) -> bool:
            key, tensor = owned.get(identity(target), ("", target))
            if not key or not isinstance(value, Tensor) or nn.parameter.is_lazy(target):
                return True
            from_file = any(
                value is other for other in (given.get(key), watch.realised.get(id(given.get(key))))
            )
            if from_file or value.shape == target.shape:  # the code may broadcast what it has computed
                record(key, tensor, value)
            return not from_file or value.shape == target.shape

        fetchers = {at: partial(supply.realise, self.entries[key]) for at, key in placeholders.items()}
        watch = Watch({id(value) for value in given.values()}, fetchers, live, on_own_copy)
        try:
            with watch:
                self.outcome = self._run(module, state, on_torchs_copy)
        except (FormatError, OSError):
            raise
        except Exception as error:
            self.outcome = Outcome(errors=[summarised(error)])
        if watch.escaped:
            raise ReachesOutside
        if self.outcome.silent:  # go by what it did
            unused = [
                key
                for key, value in given.items()
                if isinstance(value, Tensor) and id(value) not in watch.used
            ]
            loaded = {key for key, _, _ in self.copies} | (given.keys() - set(unused))
            self.outcome.missing = [key for key in self.expected if key not in loaded]
            self.outcome.unexpected = [key for key in unused if key not in self.expected]
        adopted = {memory_id(tensor) for tensor in all_tensors(module)}
        self.streamed = {placeholders[at] for at in passed - watch.realised.keys()}
        self.streamed = {key for key in self.streamed if memory_id(given[key]) not in adopted}
        return not self.outcome.errors

    def _state(self, supply: Supply, withheld: Collection[str]) -> tuple[dict[str, Any], dict[int, str]]:
        """The dict to give the code, and by id, the keys of the placeholders in it."""
        withheld = set(withheld)
        state = {
            key: torch.empty(node.shape, dtype=node.dtype, device="meta")
            if key in withheld
            else supply.realise(node)
            for key, node in self.entries.items()
        }
        return state, {id(state[key]): key for key in withheld}

    def _run(self, module: nn.Module, state: dict[str, Any], on_copy: run_hooks.OnCopy) -> Outcome:
        return run_hooks.run(module, self.prefix, state, self.metadata, on_copy, override=self.override)

    def snapshot_cost(self) -> int:
        """The bytes that being able to undo `load` would take; 0 if the rehearsal has spent them anyway."""
        tensors = (tensor for tensor in all_tensors(self.module) if not nn.parameter.is_lazy(tensor))
        return sum(tensor.numel() * tensor.dtype.itemsize for tensor in tensors) if self.on_meta else 0

    def load(self, supply: Supply) -> None:
        state, placeholders = self._state(supply, self.streamed)
        kept = list(state.values())

        def on_copy(key: str, tensor: Tensor, value: Any) -> None:
            value = self.entries[placeholders[id(value)]] if id(value) in placeholders else value
            if key not in self.ignored and not _copy(tensor, value, supply):
                raise RuntimeError(f"{key} no longer fits, though it did when the load was rehearsed")

        errors = self._run(self.module, state, on_copy).errors
        del kept
        if errors:
            raise RuntimeError(errors[0])


def cheap_snapshots(units: Sequence[Unit]) -> list[Snapshot | None]:
    """A snapshot of each unit, for as many as fit in a small amount of memory."""
    snapshots: list[Snapshot | None] = []
    room = _CHEAP_SNAPSHOT
    for unit in units:
        cost = unit.snapshot_cost()
        snapshots.append(Snapshot(unit.module) if cost <= room else None)
        room -= cost * (cost <= room)
    return snapshots


def _copy(tensor: Tensor, value: Any, supply: Supply) -> bool:
    value = fit_scalar(tensor, value)
    if not isinstance(value, (Tensor, *STORED)) or tuple(value.shape) != tuple(tensor.shape):
        return False
    if value is not tensor and not tensor.is_meta:
        supply.reader.fill([collapsed(tensor, value)])
    return True


def _is_dense(node: Any) -> bool:
    return isinstance(node, STORED) or (isinstance(node, Tensor) and _compat.has_memory(node))


def live_objects(model: nn.Module) -> set[int]:
    """The ids of a model's modules and tensors, and of the containers that its attributes hold."""
    values = (value for module in model.modules() for value in vars(module).values())
    containers = (value for value in values if isinstance(value, (dict, list, set)))
    return {id(item) for item in (*model.modules(), *all_tensors(model), *containers)}
