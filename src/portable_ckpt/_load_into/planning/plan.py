"""A whole load, worked out without changing anything."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..._building.values import Unusable, ValueLoader
from ..._building.weight_sets import Weights, candidates
from ..._core import compat
from ..._core.errors import CheckpointError, dotted, listing
from ..._core.nests import map_nest, walk_nest
from ..._core.tree import Frozen, KeyPath
from ..._formats.checkpoint import as_key, names_of
from ..._formats.opened import Kind
from ..._libraries import accelerate
from ..._matching.advice import Advice
from ..._matching.comparison import Comparison, Mismatch
from ..._matching.fix import Call, source
from ..._matching.report import Report
from ..._matching.rules import Rules
from ..._state import moving
from ..._state.capture import peek
from ..._state.generators import Generator
from ..._state.model_keys import ModelKeys, all_tensors
from ..._state.plain_values import PlainValue
from ..._state.randomness import RandomState
from ..._state.trained import parameters_in
from ..._transfer.views import MemoryRanges
from ..own_code import reach
from . import arguments, copy_checks, find_weights, report_text
from .arguments import Target
from .extras import read_extra
from .job import Job
from .module_job import ModuleJob
from .optimizer_job import OptimizerJob
from .optimizer_pairing import Modules
from .stateful_job import StatefulJob
from .tensor_job import TensorJob


class _Absent(Job):
    """An object of the target for which the checkpoint has no entry."""

    def __init__(self, name: KeyPath, obj: Any, path: KeyPath, siblings: Collection[Any]) -> None:
        self.path = path
        self.elsewhere: KeyPath | None = None  # an entry of another name that would fit it
        self.comparison = Comparison(type(obj).__name__, missing=[""])
        how = f"; key={{{source(as_key(name))}: ...}} chooses one" if siblings else ""
        self.comparison.notes.append(f"there is no such entry, only: {listing(siblings) or 'none'}" + how)
        tensors = all_tensors(obj) if isinstance(obj, nn.Module) else [obj] if isinstance(obj, Tensor) else []
        self.comparison.required = any(tensor.is_meta for tensor in tensors)

    def advise(self) -> Advice:
        return Advice(
            Comparison("") if self.elsewhere is not None else self.comparison,
            possible=self.elsewhere is not None,
        )


class _Unclaimed(Job):
    """A member that a container has in the checkpoint, and lacks in the target."""

    def __init__(self, path: KeyPath) -> None:
        self.path, self.comparison = path, Comparison("in the file only", unexpected=[""])

    def advise(self) -> Advice:
        return Advice(self.comparison, lenient=True)


def _load_order(obj: Any) -> int:
    """Optimizers need their modules placed, and the others may draw random numbers as they load."""
    if isinstance(obj, (nn.Module, Tensor)):
        return 0
    if isinstance(obj, Optimizer):
        return 1
    return 3 if isinstance(obj, (RandomState, Generator)) else 2


def _model_keys(model: nn.Module) -> ModelKeys:
    """If the code of one hooked module can see other parts of the model, the whole model is rehearsed as one."""
    model_keys = ModelKeys(model)
    whole = not model_keys.hooked_modules or model_keys.hooked_modules.get("") is model_keys.root
    if not whole and reach.sees_outside(model_keys.hooked_modules.values(), model):
        return ModelKeys(model, as_one=True)
    return model_keys


def _offloaded(job: ModuleJob) -> dict[str, None]:
    """The keys that would be loaded into placeholders."""
    keys = accelerate.offloaded(job.model_keys) if job.on_meta else ()
    return {key: None for key in keys if key in job.comparison.model}


class Plan:
    """One job for each object of a target, matched to one checkpoint. `diff` stops here, and `load_into` commits.

    Attributes:
        objects: Each object of the target, by its name there.
        jobs: By the same names, in the order of loading.
        present: Those for which the checkpoint has an entry.
        modules: Those of them that are for modules.
    """

    def __init__(self, target: Target, loader: ValueLoader, rules: Rules, call: Call) -> None:
        self._key, self._call = target.key, call
        self.loader, self.rules, self.checkpoint = loader, rules, loader.checkpoint
        for path in target.chosen:
            self.checkpoint.select(path)  # a wrong key= is an error of its own
        self.objects, starts = dict(target.objects), dict(target.starts)
        unclaimed = dict(arguments.unclaimed(starts, self.checkpoint))
        for name, path, inner in list(arguments.held(self.objects, starts)):
            self.objects[name], starts[name] = inner, path
        objects = self.objects.values()
        self.live = reach.LiveTarget(objects)
        # A wrapper of an optimizer stands for the one that a scheduler knows.
        wrapped = (getattr(obj, "optimizer", obj) for obj in objects if isinstance(obj, Optimizer))
        self._loaded = set(map(id, (*objects, *wrapped)))
        self._on_plateau = {id(obj.optimizer) for obj in objects if isinstance(obj, ReduceLROnPlateau)}
        self.jobs: dict[KeyPath, Job] = {}
        self.modules: dict[KeyPath, ModuleJob] = {}
        for name in sorted(self.objects, key=lambda name: _load_order(self.objects[name])):
            self.jobs[name] = job = self._job(name, self.objects[name], starts[name])
            if isinstance(job, ModuleJob):
                self.modules[name] = job
        self.present = {name: job for name, job in self.jobs.items() if not isinstance(job, _Absent)}
        self.jobs |= {
            name: _Unclaimed(path) for name, path in unclaimed.items() if not rules.ignores(dotted(name))
        }
        self._review_shadows()
        self.warnings = [text for job in self.jobs.values() for text in job.warnings]
        # The entries that a dict target leaves come back in `extra`, to be resumed from as well.
        loaded = [job.path for job in self.present.values()] if () in self.objects else [()]
        self.warnings += filter(None, [self.checkpoint.contents.manifest.warning_about_ranks(loaded)])
        if not any(job.comparison.matched for job in self.present.values()):
            for job in self.modules.values():
                if job.model_keys.shapes and job.comparison.ok:
                    job.refuse("", "nothing would be loaded: every key is ignored or excused")
        contents = self.checkpoint.contents
        self.notes = rules.unused() + contents.caveats
        if any(map(_offloaded, self.modules.values())):
            self.notes.append("the model is offloaded by accelerate, so load_into would refuse it")
        if loader.reader.verifies and contents.kind is Kind.TORCH_ZIP and not contents.checksummed:
            self.notes.append("unverified: it was saved without checksums")

    def _review_shadows(self) -> None:
        """Other objects may keep a tensor for each weight, as a moving average does. Those must follow the weights."""
        if others := [
            job for job in self.present.values() if isinstance(job, StatefulJob) and job.runs_own_code
        ]:
            resized = [each for job in self.modules.values() for each in job.resized()]
            if resized:
                for job in others:
                    job.follow(resized)

    def _job(self, name: KeyPath, obj: Any, start: KeyPath | None) -> Job:
        checkpoint = self.checkpoint
        if start and not checkpoint.has(start):
            parent = next(
                start[:depth] for depth in range(len(start), -1, -1) if checkpoint.has(start[:depth])
            )
            return _Absent(name, obj, start, checkpoint.entries(checkpoint.select(parent)) or ())
        if isinstance(obj, nn.Module):
            return self._module_job(name, obj, start)
        if isinstance(obj, Tensor):
            return TensorJob(obj, start or (), checkpoint.select(start or ()), self.loader)
        if isinstance(obj, Optimizer):
            found = [
                path for path, _, entries in checkpoint.descend(start or ()) if "param_groups" in entries
            ]
            own_format = type(obj).load_state_dict is not Optimizer.load_state_dict and start not in found
            if not (own_format and start is not None):
                path = found[0] if len(found) == 1 else start or ()
                scheduled = id(obj) in self._on_plateau
                return OptimizerJob(
                    obj, path, self._indexed_modules, self.rules, self.loader, scheduled=scheduled
                )
        return StatefulJob(
            obj, start or (), checkpoint.select(start or ()), self.loader, self._loaded, self.live
        )

    def _module_job(self, name: KeyPath, model: nn.Module, start: KeyPath | None) -> ModuleJob:
        model_keys = _model_keys(model)
        chosen = find_weights.choose(
            self.checkpoint,
            start,
            model_keys.shapes,
            self.rules,
            lambda candidate: self._compare(model_keys, candidate),
            has_hooks=bool(model_keys.hooked_modules),
            entry=name,
            with_frozen=True,
            calls=lambda candidate: self._call_for(name, model_keys, candidate).lines(),
        )
        if self.checkpoint.contents.kind is Kind.MEMORY:
            chosen.table = map_nest(self._apart_from_target, chosen.table)
        return ModuleJob(model_keys, chosen, self.rules, self.loader, self.live)

    def _call_for(self, name: KeyPath, model_keys: ModelKeys, candidate: Weights) -> Call:
        """The caller's call with this entry for one module, and with the rules that the entry needs, if any do."""
        job = ModuleJob(model_keys, candidate, self.rules.trial(), self.loader, self.live)
        advice = job.advise() if not job.comparison.ok else None
        if advice is None or not advice.possible or advice.lenient or len(self.objects) > 1:
            advice = Advice.as_given(job.comparison, self.rules)
        key = as_key(candidate.path)
        if name:
            key = {**(self._key if isinstance(self._key, Mapping) else {}), as_key(name): key}
        return replace(self._call, options={"key": key} | self._call.options | advice.options)

    def _compare(self, model_keys: ModelKeys, candidate: Weights) -> Comparison:
        return ModuleJob(model_keys, candidate, self.rules.trial(), self.loader, self.live).comparison

    @functools.cached_property
    def _indexed_modules(self) -> Modules:
        return Modules(self.modules)

    @functools.cached_property
    def _target_memory(self) -> MemoryRanges:
        tensors: list[Tensor] = []
        for obj in self.objects.values():
            if isinstance(obj, nn.Module):
                tensors += all_tensors(obj)
            elif isinstance(obj, Tensor):
                tensors.append(obj)
            elif not isinstance(obj, (Optimizer, RandomState)):  # these look out for themselves
                tensors += (value for _, value in walk_nest(peek(obj)) if isinstance(value, Tensor))
        return MemoryRanges(tensors)

    def _apart_from_target(self, path: KeyPath, value: Any) -> Any:
        """A copy of a value that lies in the target's own memory, where an earlier step might overwrite it."""
        if len(path) == 1 and path[0].endswith(compat.EXTRA_STATE):  # this may be anything of the target's
            with contextlib.suppress(Unusable):
                return self.loader.materialise(value)
        if (
            isinstance(value, Tensor)
            and not compat.holds_no_data(value)
            and self._target_memory.touches(value)
        ):
            return value.detach().clone()
        return value

    def allows(self, *, strict: bool) -> bool:
        comparisons = {name: job.settled() for name, job in self.jobs.items()}
        if strict:
            return all(comparison.ok for comparison in comparisons.values())
        required = any(comparison.required for comparison in comparisons.values())
        return (
            bool(self.present) and not required and all(comparisons[name].tolerable for name in self.present)
        )

    def check_target(self, device: torch.device | None, *, named: bool) -> None:
        """Refuse a target that no checkpoint could be loaded into as asked. The device is `named`, or our choice."""
        for job in self.modules.values():
            if device is not None:
                moving.check_wrappers_allow(job.model_keys.places, device)
                self.warnings += moving.check_device_holds(job.model_keys.model, device, named=named)
            if keys := _offloaded(job):
                raise CheckpointError(
                    f"{job.comparison.kind} is offloaded by accelerate, which keeps its weights outside the model: "
                    f"{listing(keys, 3)}. It would go on computing with the old ones. Load before offloading, or "
                    "call accelerate.hooks.remove_hook_from_submodules first. The model was not changed."
                )

    def check_values(self, device: torch.device | None = None) -> None:
        for job in self.present.values():
            job.check_values(device)
        self._check_shared_parts()

    def review_untried(self) -> None:
        """Compare again, now that the code which could not be rehearsed has run."""
        for job in self.modules.values():
            job.match()
            job.check_values()
        modules = Modules(self.modules)  # the code may have given the parameters other shapes than expected
        for other in self.present.values():
            if isinstance(other, OptimizerJob):
                again = OptimizerJob(other.optimizer, other.path, modules, self.rules, self.loader)
                other.comparison.mismatched |= again.comparison.mismatched
        self._check_shared_parts()

    def _check_shared_parts(self) -> None:
        """Modules may share a part, such as an encoder."""
        jobs = {name: job for name, job in self.jobs.items() if isinstance(job, (ModuleJob, TensorJob))}
        if len(jobs) > 1:
            copies = {(*name, c.key): (job, c) for name, job in jobs.items() for c in job.sound_copies()}
            named = {name: copies[path] for path, name in names_of(copies).items()}
            renamed = [replace(copy, key=name) for name, (_, copy) in named.items()]
            for name, problem in copy_checks.sharing_problems(renamed, self.loader.reader).items():
                job, copy = named[name]
                job.comparison.mismatched[copy.key] = Mismatch(None, None, problem)

    def note_trained(self) -> None:
        """After a load. What a `trainable_only` checkpoint holds is not the base's, so later ones must hold it too."""
        if self.checkpoint.contents.manifest.frozen:
            for job in self.modules.values():
                for (key,), parameter in parameters_in({(): job.model_keys.model}):
                    if key in job.comparison.file and type(job.arranged.entries.get(key)) is not Frozen:
                        parameter.note_trained()

    def extra(self, file: str) -> Mapping[Any, Any]:
        return read_extra(self.loader, {job.path: job.leftovers() for job in self.present.values()}, file)

    def report(self, outcome: str = "", extra: Mapping[Any, Any] | None = None) -> Report:
        """`outcome` is the sentence that says what became of the target."""
        wording = report_text.Wording(self.checkpoint.label, self._call, self._key, outcome)
        parts = []
        for name, job in self.jobs.items():
            path, needs_key = job.path, isinstance(job, ModuleJob) and job.weights.rivalled
            if isinstance(job, _Absent) and (found := self._elsewhere(self.objects[name])) is not None:
                job.elsewhere = path = found
                needs_key = True
            fine = Advice.as_given(job.comparison, self.rules)
            advice = fine if job.comparison.ok else job.advise()
            kinds = name in self.modules, isinstance(self.objects.get(name), PlainValue)
            parts.append(report_text.Part(name, job.comparison, advice, path, needs_key, *kinds))
        return report_text.report(parts, self.notes, wording, {} if extra is None else extra)

    @functools.cached_property
    def _spare(self) -> list[Weights]:
        """The largest sets of weights that no object takes."""
        taken = {job.path for job in self.present.values()}
        spare = [
            found for found in candidates(self.checkpoint, (), with_frozen=True) if found.path not in taken
        ]
        return sorted(spare, key=lambda found: -len(found.table))[:8]

    def _elsewhere(self, obj: Any) -> KeyPath | None:
        """The only spare entry that fits this module, to suggest as its key, unless another nearly fits."""
        if not isinstance(obj, nn.Module):
            return None
        model_keys = _model_keys(obj)
        fitting = [found for found in self._spare if self._compare(model_keys, found).ok]
        return (
            fitting[0].path
            if len(fitting) == 1 and not find_weights.near_rivals(fitting[0], self._spare)
            else None
        )
