"""Finding out what a module's own loading code will do, and then running it for real.

It is rehearsed on a copy, never on the live module:

1. First the copy's tensors are on `meta`, with `meta` placeholders for the file's tensors. A placeholder is
   read only if the code computes with it. The rest are later read straight into the model.
2. If the code turns out to need the module's values, the copy is a full one.

Where no copy can be kept apart from the target, the code is not rehearsed. Its one run is then its trial.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._building.values import ValueLoader
from ..._core import compat
from ..._core.errors import FormatError, listing, summarised
from ..._core.tree import Lazy
from ..._state import wrappers
from ..._transfer.pieces import collapsed, fit_scalar
from ..._transfer.views import storage_key, view_key
from . import run_hooks
from .cloning import Originals, cloned, twin_of
from .reach import LiveTarget, reachable
from .run_hooks import Metadata, Outcome, ReachesOutside, Watch


@dataclass
class Trial:
    """What one watched run of a hooked module's code did."""

    outcome: Outcome
    copies: list[tuple[str, Tensor, Any]]  # each with its key, the live tensor and the value
    streamed: set[str] = field(default_factory=set)  # entries that the code passes on without looking


@dataclass
class HookedModule:
    """A module with loading code of its own, and its share of the checkpoint."""

    module: nn.Module
    prefix: str
    entries: dict[str, Any]
    metadata: Metadata
    expected: Collection[str]
    ignored: Collection[str]
    override: bool = False
    sees_others: bool = False  # whether its code can see other objects of the target, such as an optimizer
    trial: Trial | None = None  # None until its code has run, on a copy or for real

    def rehearse(self, loader: ValueLoader, live: LiveTarget) -> None:
        """Try the code on a copy. If that cannot be done, `trial` stays None."""
        self.trial = None
        for on_meta in (True, False):
            try:
                with (
                    torch.random.fork_rng(devices=[]),  # a lazy layer draws its first weights
                    cloned(self.module, live, on_meta=on_meta) as (clone, originals),
                ):
                    trial = self._watch(clone, originals, loader, live.parts, on_meta=on_meta)
            except ReachesOutside:
                return
            # A value that the code has moved to the copy's device, or computed from it, cannot be checked on meta.
            unknown = any(isinstance(value, Tensor) and value.is_meta for _, _, value in trial.copies)
            if not trial.outcome.errors and not unknown:
                break
        self.trial = trial

    def load(self, loader: ValueLoader) -> None:
        """Run the code on the live module. If it was not rehearsed, the caller must look at `trial` afterwards."""
        if self.trial is None:
            self.trial = self._watch(self.module, {}, loader, (), on_meta=False)
            return
        state, placeholders = self._state(loader, self.trial.streamed)
        # With real values the code may take another path, and need one after all.
        watch = Watch((), self._fetchers(loader, placeholders), (), lambda *_: True)

        def on_copy(key: str, tensor: Tensor, value: Any) -> None:
            with watch.paused():
                if id(value) in placeholders:
                    value = watch.materialised.get(id(value), self.entries[placeholders[id(value)]])
                if key not in self.ignored and not _copy(tensor, value, loader):
                    raise RuntimeError(f"{key} no longer fits, though it did when the load was rehearsed")

        with watch:
            outcome, rehearsed = self._run(self.module, state, on_copy), self.trial.outcome
        if outcome.errors:
            raise RuntimeError(outcome.errors[0])
        if new := {*outcome.missing} - {*rehearsed.missing} | {*outcome.unexpected} - {*rehearsed.unexpected}:
            raise RuntimeError(
                f"its own code no longer takes {listing(sorted(new), 3)}, as it did in the rehearsal"
            )

    def _watch(
        self,
        module: nn.Module,
        originals: Originals,
        loader: ValueLoader,
        untouchable: Collection[int],
        *,
        on_meta: bool,
    ) -> Trial:
        """Run the code on `module`, and note every copy that it makes or leaves to torch."""
        withheld = [key for key, node in self.entries.items() if on_meta and _is_dense(node)]
        given, placeholders = self._state(loader, withheld)
        copies: list[tuple[str, Tensor, Any]] = []
        passed: set[int] = set()  # the placeholders that reached torch's copy
        used: set[int] = set()
        owned = {
            view_key(tensor): (self.prefix + place.prefix + name, tensor)
            for place in wrappers.places(module, loading=True)
            for name, tensor, _ in compat.own_tensors(place.module)
        }

        def record(key: str, tensor: Tensor, value: Any) -> None:
            _, original = originals.get(id(tensor), (tensor, tensor))
            unchanged = not nn.parameter.is_lazy(original) and original.shape == tensor.shape
            copies.append((key, original if unchanged else twin_of(tensor, on_meta=True), value))

        def on_torchs_copy(key: str, tensor: Tensor, value: Any) -> None:
            with watch.paused():
                used.add(id(value))
                if id(value) in placeholders:
                    if id(tensor) in originals:
                        passed.add(id(value))
                    value = watch.materialised.get(id(value), self.entries[placeholders[id(value)]])
                if key not in self.ignored and not (on_meta and value is tensor):
                    record(key, tensor, value)
                    if not on_meta and isinstance(value, Tensor):
                        _copy(tensor, value, loader)

        def on_own_copy(target: Tensor, value: Any) -> bool:
            key, tensor = owned.get(view_key(target), ("", target))
            if not key or not isinstance(value, Tensor) or nn.parameter.is_lazy(target):
                return True
            from_file = value is given.get(key) or value is watch.materialised.get(id(given.get(key)))
            if from_file or value.shape == target.shape:  # the code may broadcast what it has computed
                record(key, tensor, value)
            return not from_file or value.shape == target.shape

        watch = Watch(
            set(map(id, given.values())), self._fetchers(loader, placeholders), untouchable, on_own_copy
        )
        try:
            with watch:
                outcome = self._run(module, given, on_torchs_copy)
        except (FormatError, OSError):
            raise
        except Exception as error:
            outcome = Outcome(errors=[summarised(error)])
        if watch.escaped:
            raise ReachesOutside
        if outcome.silent:  # go by what it did
            used |= watch.used
            unused = {
                key: None
                for key, value in given.items()
                if isinstance(value, Tensor) and id(value) not in used
            }
            loaded = {key for key, _, _ in copies} | (given.keys() - unused)
            outcome.missing = [key for key in self.expected if key not in loaded]
            outcome.unexpected = [key for key in unused if key not in self.expected]
        unread = [placeholders[at] for at in passed - watch.materialised.keys()]
        return Trial(outcome, copies, _not_kept(unread, given, module))

    def _state(self, loader: ValueLoader, withheld: Collection[str]) -> tuple[dict[str, Any], dict[int, str]]:
        """The dict to give the code, and by id, the keys of the placeholders in it."""
        withheld = set(withheld)
        state = {
            key: torch.empty(node.shape, dtype=node.dtype, device="meta")
            if key in withheld
            else loader.materialise(node)
            for key, node in self.entries.items()
        }
        return state, {id(state[key]): key for key in withheld}

    def _fetchers(self, loader: ValueLoader, placeholders: Mapping[int, str]) -> dict[int, Any]:
        return {at: partial(loader.materialise, self.entries[key]) for at, key in placeholders.items()}

    def _run(self, module: nn.Module, state: dict[str, Any], on_copy: run_hooks.OnCopy) -> Outcome:
        """The code gets a copy of `state`. The original keeps the values alive, so that their ids are not reused."""
        return run_hooks.run(module, self.prefix, state, self.metadata, on_copy, override=self.override)


def _not_kept(keys: Collection[str], given: dict[str, Any], module: nn.Module) -> set[str]:
    """The placeholders that the code has kept nowhere, by their keys. This empties `given`."""
    adopted = {storage_key(obj) for obj in reachable([module] if keys else []) if isinstance(obj, Tensor)}
    watched = {key: weakref.ref(given[key]) for key in keys if storage_key(given[key]) not in adopted}
    given.clear()
    return {key for key, placeholder in watched.items() if placeholder() is None}


def _copy(tensor: Tensor, value: Any, loader: ValueLoader) -> bool:
    value = fit_scalar(tensor, value)
    if not isinstance(value, (Tensor, Lazy)) or tuple(value.shape) != tuple(tensor.shape):
        return False
    if value is not tensor and not tensor.is_meta:
        loader.reader.fill([collapsed(tensor, value)])
    return True


def _is_dense(node: Any) -> bool:
    return isinstance(node, Lazy) or (isinstance(node, Tensor) and compat.has_memory(node))
