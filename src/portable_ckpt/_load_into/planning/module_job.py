"""Loading a module, once its weights are matched."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import nn

from ..._core import compat
from ..._core.errors import counted
from ..._core.tree import Blob, blobs_in
from ..._libraries import library_rules
from ..._matching.advice import Advice
from ..._matching.comparison import Comparison, Hints
from ..._matching.folding import fold
from ..._matching.rules import Rules, prefixes, strip
from ..._state import moving
from ..._state.model_keys import loose_tensors, shape_of
from ..._transfer.views import ties_in
from ..own_code.trial import HookedModule
from . import copy_checks, subclasses
from .copy_checks import Copy
from .job import Job, Resized
from .module_match import ModuleMatch


class ModuleJob(ModuleMatch, Job):
    """The job for a module: its match, the checks on its values, and the steps that load it."""

    @functools.cached_property
    def new_memory(self) -> moving.NewMemory:
        return moving.NewMemory()

    @functools.cached_property
    def preloaded(self) -> set[str]:
        """The keys whose values are in `new_memory` already."""
        return set()

    @property
    def untried(self) -> bool:
        """Whether it has loading code that could not be rehearsed, and has not run yet."""
        return any(hooked.trial is None for hooked in self.hooked_modules)

    def match(self) -> None:
        super().match()
        if self.left_on_meta:
            self.warnings = [
                f"Ignored, so left on meta with no values: {', '.join(fold(self.left_on_meta, 3))}. Give them some "
                "before the model runs, or build that part on a real device."
            ]

    def blobs(self) -> Iterable[Blob]:
        return blobs_in([hooked.entries for hooked in self.hooked_modules])

    def reads(self) -> Iterable[Copy]:
        return (*self.plain_copies, *self.inner_copies)

    def check_values(self, device: torch.device | None = None) -> None:
        copies, reader = (
            [*self.kept, *self.inner_copies, *self.plain_copies, *self.hooked_copies],
            self.loader.reader,
        )
        casts: Counter[tuple[torch.dtype, torch.dtype]] = Counter()
        problems = {}
        cast = [copy for copy in copies if copy.values.dtype != copy.target.dtype]
        for copy, problem in zip(cast, copy_checks.cast_problems(cast, reader, device)):
            if problem:
                problems[copy.key] = problem
                self.comparison.firm[copy.key] = (
                    "Give the model the file's dtype, or convert the values in adapt."
                )
            else:
                casts[copy.values.dtype, copy.target.dtype] += 1
        shared = copy_checks.sharing_problems([copy for copy in copies if copy.key not in problems], reader)
        self.comparison.firm |= dict.fromkeys(
            shared, "Untie them in the model, or ignore the one that you do not want."
        )
        problems |= shared
        for name, problem in problems.items():
            self.refuse(name, problem)
        self.comparison.matched -= len(problems)
        for (old, new), count in casts.items():
            self.comparison.notes.append(
                f"cast {counted(count, 'tensor')} from {old} to {new}".replace("torch.", "")
            )

    def settled(self) -> Comparison:
        if not self.untried:
            return self.comparison
        # Code that gets the state first may bridge any difference below it. Code that runs after only excuses keys.
        bridging = {""} if self.model_keys.overridden else set()
        excusing = set(bridging)
        untried = {
            id(inner)
            for hooked in self.hooked_modules
            if hooked.trial is None
            for inner in hooked.module.modules()
        }
        for module, prefix, *_ in self.model_keys.places:
            if id(module) in untried and compat.may_change_state(module):
                bridging.add(prefix)
            if id(module) in untried and (prefix in bridging or compat.load_hooks(module)):
                excusing.add(prefix)
        c = self.comparison
        given = {name for hooked in self.hooked_modules for name in hooked.entries}
        missing = [name for name in c.missing if excusing.isdisjoint(prefixes(name))]
        return replace(
            c,
            matched=max(c.matched, 1 if given else 0),
            missing=missing,
            unexpected=[
                name for name in c.unexpected if name not in given or excusing.isdisjoint(prefixes(name))
            ],
            mismatched={
                name: why
                for name, why in c.mismatched.items()
                if name not in given or name in self.model_keys.packed or bridging.isdisjoint(prefixes(name))
            },
            required=c.required and bool(missing),
        )

    def resized(self) -> Iterator[Resized]:
        """The keys that have another shape in the file, and that no code of the model's own resizes."""
        c, rules = self.comparison, self.rules.trial()
        if c.ignored or c.mismatched or self.arranged.changed:
            for key, node in self.weights.table.items():
                name = self.names.get(key) or strip(rules.renamed(key))
                old, new = shape_of(node), self.model_keys.shapes.get(name)
                if (
                    old
                    and new
                    and old != new
                    and (name not in c.model or name in c.mismatched or name in self.arranged.changed)
                ):
                    yield Resized(name, old, new, is_left_out=name not in self.arranged.changed)

    def sound_copies(self) -> list[Copy]:
        copies = (*self.kept, *self.plain_copies, *self.hooked_copies)
        return [copy for copy in copies if copy.key not in self.comparison.mismatched]

    def prepare(self, device: torch.device | None, undo: moving.Undo) -> None:
        model = self.model_keys.model
        if device is not None or self.on_meta:
            tensors = [*self.model_keys.tensors.values(), *self.model_keys.transient.values()]
            tensors += [t for module in model.modules() for _, t in loose_tensors(module) if t.is_leaf]
            staying = {id(self.on_meta[name]) for name in self.left_on_meta}
            movable = (tensor for tensor in tensors if id(tensor) not in staying)
            filled = {id(copy.target) for copy in self.plain_copies}
            moving.move(movable, device, undo, filled, moving.fixed_homes(model), self.new_memory)
            moving.settle(model)
            self.live.moved()

    def overwrites(self) -> Iterator[Copy | HookedModule]:
        for name, saved in self.wrappers.items():  # a move has given them other parts
            yield from subclasses.inner_copies(name, self.model_keys.tensors[name], saved)
        due = defaultdict(list)  # by how many plain tensors come before them
        for hooked in self.hooked_modules:
            due[self.model_keys.positions[hooked.prefix]].append(hooked)
        copies = {copy.key: copy for copy in self.plain_copies if copy.key not in self.preloaded}
        for position, name in enumerate(self.model_keys.plain if self.hooked_modules else ()):
            yield from due.pop(position, ())
            if name in copies:
                yield copies.pop(name)
        yield from copies.values()
        for hooked_modules in due.values():
            yield from hooked_modules

    def _rematched(self, rules: Rules) -> ModuleJob:
        job = ModuleJob(self.model_keys, self.weights, rules, self.loader, self.live)
        job.check_values()
        return job

    @functools.cached_property
    def _advice(self) -> Advice:
        """No rule is offered for keys that code which cannot be rehearsed may bridge: both might act on them."""
        from ..._fixes.advising import advise  # only a mismatch needs it

        if (settled := self.settled()).ok:
            self.comparison.is_uncertain = True
            return Advice(self.comparison, possible=False)
        return advise(settled, self.rules, lambda rules: self._rematched(rules).settled(), self._hints())

    def _hints(self) -> Hints:
        model_keys = self.model_keys
        tables = (
            place.prefix
            for place in model_keys.places
            if isinstance(place.module, (nn.Embedding, nn.EmbeddingBag))
        )
        return Hints(
            self.weights.table,
            self.loader.checkpoint.keeps_order,
            ties_in(self.weights.table),
            ties_in(model_keys.tensors),
            embeddings={prefix + "weight" for prefix in tables},
            optional={name: shape_of(buffer) for name, buffer in model_keys.transient.items()},
            has_own_code=bool(model_keys.hooked_modules) or library_rules.has_library(model_keys),
        )

    def advise(self) -> Advice:
        return self._advice

    def mended(self) -> ModuleJob:
        """The job as it would be with its advice followed."""
        return self if self.comparison.ok else self._rematched(self._advice.rules)

    def leftovers(self) -> dict[str, object]:
        return self.side_data
