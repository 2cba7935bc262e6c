"""The job that loads a module."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..._core import compat
from ..._core.tree import Blob, blobs_in
from ..._libraries import library_rules
from ..._matching.comparison import Advice, Comparison, Hints, OutputCheck
from ..._matching.patterns import fold
from ..._matching.rules import Rules, strip
from ..._state import moving
from ..._state.model_keys import loose_tensors, shape_of
from ..._transfer.views import ties_in
from . import behaviour
from .copies import Copies, Copy
from .job import Job, Resized, Steps
from .module_match import MatchInput, arrange, match_module

if TYPE_CHECKING:  # a plain load needs none of these, so each is imported where it is used
    from ..._behaviour.example import Example
    from ..own_code.trial import HookedModule
    from .optimizer_pairing import LoadedModule


class ModuleJob(Job):
    """The job for a module.

    Attributes:
        new_memory: The memory that will replace the module's tensors on meta.
        preloaded: The keys whose values are in `new_memory` already.
        example: The checkpoint's example, if it is to be run.
        ignored_settings: The settings that differ, and that the caller ignores.
    """

    copies: Copies

    def __init__(self, given: MatchInput) -> None:
        self.given, self.model_keys, self.obj = given, given.model_keys, given.model_keys.model
        self.path, self.needs_key = given.weights.path, given.weights.rivalled
        self.new_memory, self.preloaded = moving.NewMemory(), set[str]()
        self.hooked_modules: list[HookedModule] = []
        self.example: Example | None = None
        self.ignored_settings: Collection[str] = ()
        self.comparison = Comparison("")
        self.match()

    def match(self) -> None:
        """Compare afresh. A hooked module whose code has run already is not tried again."""
        match = match_module(self.given, self.hooked_modules)
        match.comparison.changed, match.comparison.check = self.comparison.changed, self.comparison.check
        self.comparison, self.copies, self.side_data = match.comparison, match.copies, match.side_data
        self.hooked_modules, self._left_on_meta = match.hooked_modules, match.left_on_meta
        if match.left_on_meta:
            self.warnings = [
                f"Ignored, so left on meta with no values: {', '.join(fold(match.left_on_meta, 3))}. Give them some "
                "before the model runs, or build that part on a real device."
            ]

    def compare_behaviour(self, name: str, *, with_example: bool) -> None:
        """Compare the settings, and get the example ready. `name` is the module's, in a dict target."""
        changed = self.changed_settings()
        self.comparison.changed = behaviour.not_ignored(changed, self.given.rules, name)
        self.ignored_settings = changed.keys() - self.comparison.changed.keys()
        if with_example and self.path in self.given.loader.checkpoint.contents.manifest.examples:
            from .proving import example_for

            if isinstance(found := example_for(self), OutputCheck):
                self.comparison.check = found
            else:
                self.example = found

    def changed_settings(self) -> dict[str, tuple[Any, Any]]:
        return behaviour.changed_settings(self.given, self.comparison)

    @property
    def saved_layers(self) -> Collection[str]:
        """The paths of all layers of the saved module, if the checkpoint has them."""
        return self.given.loader.checkpoint.contents.manifest.settings.get(self.path, ())

    def check_outputs(self, *, is_loaded: bool) -> None:
        """Run the example. Before a load that takes a trial, which is of use only if all keys fit."""
        if self.example is not None and (is_loaded or self.comparison.fits):
            from .proving import check_for_diff, check_loaded

            self.comparison.check = (check_loaded if is_loaded else check_for_diff)(self, self.example)

    @property
    def untried(self) -> bool:
        """Whether it has loading code that could not be rehearsed, and has not run yet."""
        return any(hooked.trial is None for hooked in self.hooked_modules)

    def settled(self) -> Comparison:
        """The comparison without the differences that untried code may bridge."""
        if not self.untried:
            return self.comparison
        from .hooked_match import without_bridgeable

        return without_bridgeable(self.comparison, self.model_keys, self.hooked_modules)

    def reads(self) -> Iterator[Copy | Blob]:
        yield from blobs_in([hooked.entries for hooked in self.hooked_modules])
        yield from self.copies.inner
        yield from (copy for copy in self.copies.plain if not compat.is_dtensor(copy.target))
        if sharded := [x for x in (*self.copies.plain, *self.copies.hooked) if compat.is_dtensor(x.target)]:
            origins = self.given.arranged.origins()
            yield from (replace(copy, origin=origins.get(copy.key)) for copy in sharded)

    def check(self, device: torch.device | None) -> None:
        self.copies.check_values(device)

    def steps(self, device: torch.device | None, undo: moving.Undo) -> Steps:
        model, on_meta = self.obj, self.given.on_meta
        if device is not None or on_meta:
            tensors = [*self.model_keys.tensors.values(), *self.model_keys.transient.values()]
            tensors += [t for module in model.modules() for _, t in loose_tensors(module) if t.is_leaf]
            staying = {id(on_meta[name]) for name in self._left_on_meta}
            movable = (tensor for tensor in tensors if id(tensor) not in staying)
            filled = {id(copy.target) for copy in self.copies.plain}
            moving.move(movable, device, undo, filled, moving.fixed_homes(model), self.new_memory)
            moving.settle(model)
            self.given.live.moved()
        return Steps(overwrites=[*self.copies.into_wrappers(), *self._in_torchs_order()])

    def _in_torchs_order(self) -> list[Copy | HookedModule]:
        copies = [copy for copy in self.copies.plain if copy.key not in self.preloaded]
        if not self.hooked_modules:
            return [*copies]
        positions = {name: position for position, name in enumerate(self.model_keys.plain)}

        def position(step: Copy | HookedModule) -> int:
            if isinstance(step, Copy):
                return positions.get(step.key, len(positions))
            return self.model_keys.positions[step.prefix]

        # The sort is stable, so a hooked module stays before the plain tensor that follows it.
        return sorted([*self.hooked_modules, *copies], key=position)

    def advise(self) -> Advice:
        return self._advice

    @functools.cached_property
    def _advice(self) -> Advice:
        """No rule is offered for keys that code which cannot be rehearsed may bridge: both might act on them."""
        from ..._fixes.advising import advise  # only a mismatch needs it
        from ..._fixes.untying import to_untie

        if not (settled := replace(self.settled(), check=None)).fits:
            advice = advise(settled, self.given.rules, self.compare_with, self.hints())
            if self.example is not None:
                from .proving import tried

                advice = tried(self, self.example, advice)
            advice.untie = to_untie(self.model_keys, advice.after)
            return self._with_changed_settings(advice)
        none = replace(Advice.as_given(self.comparison, self.given.rules), possible=False)
        self.comparison.is_uncertain = not self.comparison.fits
        # Weights in each other's places give a gross difference. So does many a changed setting, which is likelier.
        check = self.comparison.check
        if self.example is not None and check is not None and check.is_gross and not self.comparison.changed:
            from .proving import searched

            found = searched(self, self.example, none)
            if found is not None and found.proof and found.options != none.options:
                return found
        return none

    def _with_changed_settings(self, advice: Advice) -> Advice:
        """Advice that renames pairs other layers than this job does, so their settings are compared again."""
        has_settings = self.saved_layers or self.comparison.changed
        if not (advice.possible and has_settings and advice.rules.rename != self.given.rules.rename):
            return advice
        return replace(advice, changed=self.changed_under(advice))

    def changed_under(self, advice: Advice) -> dict[str, tuple[Any, Any]]:
        """The settings that differ, and are not ignored, between the layers that some advice pairs."""
        rules = advice.rules
        changed = behaviour.changed_settings(replace(self.given, rules=rules), advice.final or advice.after)
        shown = behaviour.not_ignored(changed, rules)
        return {name: pair for name, pair in shown.items() if name not in self.ignored_settings}

    def mended(self) -> ModuleJob:
        """The job as it would be with its advice followed."""
        return self if self.comparison.ok else self.with_rules(self._advice.rules)

    def with_rules(self, rules: Rules) -> ModuleJob:
        job = ModuleJob(
            arrange(self.model_keys, self.given.weights, rules, self.given.loader, self.given.live)
        )
        job.check(None)
        return job

    def compare_with(self, rules: Rules) -> Comparison:
        return self.with_rules(rules).settled()

    def hints(self) -> Hints:
        model_keys = self.model_keys
        tables = (
            place.prefix
            for place in model_keys.places
            if isinstance(place.module, (nn.Embedding, nn.EmbeddingBag))
        )
        return Hints(
            self.given.weights.table,
            self.given.loader.checkpoint.keeps_order,
            ties_in(self.given.weights.table),
            ties_in(model_keys.tensors),
            embeddings={prefix + "weight" for prefix in tables},
            optional={name: shape_of(buffer) for name, buffer in model_keys.transient.items()},
            has_own_code=bool(model_keys.hooked_modules) or library_rules.has_library(model_keys),
        )

    def resized(self) -> Iterator[Resized]:
        """The keys that have another shape in the file, and that no code of the model's own resizes."""
        c, rules, changed = self.comparison, self.given.rules.trial(), self.given.arranged.changed
        if c.ignored or c.mismatched or changed:
            for key, node in self.given.weights.table.items():
                name = c.names.get(key) or strip(rules.renamed(key))
                old, new = shape_of(node), self.model_keys.shapes.get(name)
                if (
                    old
                    and new
                    and old != new
                    and (name not in c.model or name in c.mismatched or name in changed)
                ):
                    yield Resized(name, old, new, is_left_out=name not in changed)

    def for_optimizers(self) -> LoadedModule:
        from .optimizer_pairing import Destination, LoadedModule

        c, settled = self.comparison, self.settled()
        tensors, arranged = self.model_keys.tensors, self.given.arranged
        rules, unexpected = self.given.rules.trial(), set(settled.unexpected)
        joined = {key for keys in arranged.made_from.values() for key in keys}
        destinations: dict[str, Destination | None] = {}
        for key in self.given.weights.table:
            name = c.names.get(key) or strip(rules.renamed(key))
            destination = Destination(name, tensors.get(name), key not in c.names, name in unexpected)
            destinations[key] = None if key in joined else destination
        values = {}
        for name in c.mismatched.keys() - settled.mismatched.keys():  # untried code may resize these
            if name in tensors and shape_of(arranged.entries.get(name)):
                values[id(tensors[name])] = arranged.entries[name]
        values |= {id(tensors.get(copy.key, copy.target)): copy.values for copy in self.copies.sound()}
        in_file = c.names.values() if self.given.loader.checkpoint.keeps_order else ()
        return LoadedModule(
            self.obj, self.path, tensors, c.model, arranged.changed, destinations, values, in_file
        )
