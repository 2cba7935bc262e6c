"""A whole load, worked out without changing anything."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..._building.naming import names_of
from ..._building.values import Unusable, ValueLoader
from ..._building.weight_sets import Weights, candidates
from ..._core import compat
from ..._core.errors import CheckpointError, dotted, listing, quoted
from ..._core.nests import map_nest, walk_nest
from ..._core.tree import SCALARS, Frozen, KeyPath, stored_bytes
from ..._formats.checkpoint import Checkpoint, as_key, as_tensor
from ..._formats.opened import Kind
from ..._libraries import accelerate
from ..._matching.comparison import Advice, Comparison
from ..._matching.fix import Call, source
from ..._matching.report import Extra, Report, Unread
from ..._matching.rules import Rules
from ..._state import moving
from ..._state.capture import peek
from ..._state.model_keys import ModelKeys, tensors_of
from ..._state.plain_values import PlainValue
from ..._state.randomness import Generator, RandomState
from ..._state.trained import parameters_in
from ..._transfer.views import MemoryRanges
from ..own_code import reach
from . import arguments, find_weights, report_text
from .arguments import Target
from .copies import sharing_problems
from .job import Job, Resized, TensorJob
from .module_job import ModuleJob
from .module_match import arrange

if TYPE_CHECKING:  # the jobs for other objects than modules are imported when a target has one
    from .optimizer_job import OptimizerJob
    from .optimizer_pairing import Parameters

_LARGEST = 8_000_000  # bytes of tensors in an entry that is read without being asked for


class _Absent(Job):
    """An object of the target for which the checkpoint has no entry. `elsewhere` is another entry that would fit it."""

    def __init__(
        self, name: KeyPath, obj: Any, path: KeyPath, siblings: Collection[Any], elsewhere: KeyPath | None
    ) -> None:
        self.path, self.needs_key = path if elsewhere is None else elsewhere, elsewhere is not None
        self.comparison = Comparison(type(obj).__name__, missing=[""])
        how = f"; key={{{source(as_key(name))}: ...}} chooses one" if siblings else ""
        self.comparison.notes.append(f"there is no such entry, only: {listing(siblings) or 'none'}" + how)
        self.comparison.required = any(tensor.is_meta for tensor in tensors_of(obj))

    def advise(self) -> Advice:
        return Advice(Comparison("") if self.needs_key else self.comparison, possible=self.needs_key)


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


def _parameters_of(modules: Mapping[KeyPath, ModuleJob]) -> Parameters:
    from .optimizer_pairing import Parameters

    return Parameters({name: job.for_optimizers() for name, job in modules.items()})


def _offloaded(job: ModuleJob) -> dict[str, None]:
    """The keys that would be loaded into placeholders."""
    keys = accelerate.offloaded(job.model_keys) if job.given.on_meta else ()
    return {key: None for key in keys if key in job.comparison.model}


class Plan:
    """One job for each object of a target, matched to one checkpoint. `diff` stops here, and `load_into` commits.

    Attributes:
        objects: Each object of the target, by its name there.
        jobs: By the same names, in the order of loading.
        present: Those for which the checkpoint has an entry.
        modules: Those of them that are for modules.
        optimizers: Those of them that are for optimizers.
    """

    def __init__(
        self, target: Target, loader: ValueLoader, rules: Rules, call: Call, *, check: bool = True
    ) -> None:
        """`check` says whether the checkpoint's examples are to be run."""
        self._key, self._call = target.key, call
        self.loader, self.rules, self.checkpoint = loader, rules, loader.checkpoint
        self.objects, starts = dict(target.objects), target.starts_in(self.checkpoint)
        unclaimed = dict(arguments.unclaimed(starts, self.checkpoint))
        for name, path, inner in list(arguments.held(self.objects, starts)):
            self.objects[name], starts[name] = inner, path
        objects = self.objects.values()
        self.live = reach.LiveTarget(objects)
        # A wrapper of an optimizer stands for the one that a scheduler knows.
        wrapped = (getattr(obj, "optimizer", obj) for obj in objects if isinstance(obj, Optimizer))
        self._loaded = set(map(id, (*objects, *wrapped)))
        self._on_plateau = {id(obj.optimizer) for obj in objects if isinstance(obj, ReduceLROnPlateau)}
        self.modules: dict[KeyPath, ModuleJob] = {}
        self.optimizers: list[OptimizerJob] = []
        names = sorted(self.objects, key=lambda name: _load_order(self.objects[name]))
        self.present = {
            name: self._job(name, self.objects[name], starts[name])
            for name in names
            if self.checkpoint.has(starts[name] or ())
        }
        self.jobs = {name: self.present.get(name) or self._absent(name, starts[name] or ()) for name in names}
        self.jobs |= {
            name: _Unclaimed(path) for name, path in unclaimed.items() if not rules.ignores(dotted(name))
        }
        for name, job in self.modules.items():
            job.compare_behaviour(dotted(name), with_example=check)
        self.warnings = [text for job in self.jobs.values() for text in job.warnings]
        # The entries that a dict target leaves come back in `extra`, to be resumed from as well.
        loaded = [job.path for job in self.present.values()] if () in self.objects else [()]
        self.warnings += filter(None, [self.checkpoint.contents.manifest.warning_about_ranks(loaded)])
        if not any(job.comparison.matched for job in self.present.values()):
            for job in self.modules.values():
                if job.model_keys.shapes and job.comparison.ok:
                    job.comparison.refuse("", "nothing would be loaded: every key is ignored or excused")
        contents = self.checkpoint.contents
        self.notes = rules.unused() + contents.caveats
        if any(map(_offloaded, self.modules.values())):
            self.notes.append("the model is offloaded by accelerate, so load_into would refuse it")
        if loader.reader.verifies and contents.kind is Kind.TORCH_ZIP and not contents.checksummed:
            self.notes.append("unverified: it was saved without checksums")

    def _job(self, name: KeyPath, obj: Any, start: KeyPath | None) -> Job:
        if isinstance(obj, nn.Module):
            self.modules[name] = self._module_job(name, obj, start)
            return self.modules[name]
        checkpoint, path = self.checkpoint, start or ()
        if isinstance(obj, Tensor):
            return TensorJob(obj, path, checkpoint.select(path), self.loader)
        if isinstance(obj, Optimizer):
            found = [at for at, _, entries in checkpoint.descend(path) if "param_groups" in entries]
            has_own_format = type(obj).load_state_dict is not Optimizer.load_state_dict and start not in found
            if not (has_own_format and start is not None):
                return self._optimizer_job(obj, found[0] if len(found) == 1 else path)
        from .stateful_job import StatefulJob

        job = StatefulJob(obj, path, checkpoint.select(path), self.loader, self._loaded, self.live)
        # It may keep a tensor for each weight, as a moving average does. Those must follow the weights.
        if job.runs_own_code and self._resized:
            job.follow(self._resized)
        return job

    def _absent(self, name: KeyPath, start: KeyPath) -> Job:
        checkpoint, obj = self.checkpoint, self.objects[name]
        parent = next(start[:depth] for depth in range(len(start), -1, -1) if checkpoint.has(start[:depth]))
        return _Absent(
            name, obj, start, checkpoint.entries(checkpoint.select(parent)) or (), self._elsewhere(obj)
        )

    def _optimizer_job(self, optimizer: Optimizer, path: KeyPath) -> OptimizerJob:
        from .optimizer_job import OptimizerJob

        job = OptimizerJob(
            optimizer,
            path,
            self._parameters,
            self.rules,
            self.loader,
            mended=self._mended_parameters,
            scheduled=id(optimizer) in self._on_plateau,
        )
        self.optimizers.append(job)
        return job

    def _model_keys(self, model: nn.Module) -> ModelKeys:
        """If the code of one hooked module can see other parts of the model, the whole model is rehearsed as one."""
        model_keys = ModelKeys(model)
        whole = not model_keys.hooked_modules or model_keys.hooked_modules.get("") is model_keys.root
        if not whole and self.live.sees_outside(model_keys.hooked_modules.values(), model):
            return ModelKeys(model, as_one=True)
        return model_keys

    def _module_job(self, name: KeyPath, model: nn.Module, start: KeyPath | None) -> ModuleJob:
        model_keys = self._model_keys(model)
        chosen = find_weights.choose(
            self.checkpoint,
            start,
            model_keys.shapes,
            self.rules,
            lambda candidate: self._trial(model_keys, candidate).comparison,
            has_hooks=bool(model_keys.hooked_modules),
            entry=name,
            with_frozen=True,
            calls=lambda candidate: self._call_for(name, model_keys, candidate).lines(),
        )
        if self.checkpoint.contents.kind is Kind.MEMORY:
            chosen.table = map_nest(self._apart_from_target, chosen.table)
        return ModuleJob(arrange(model_keys, chosen, self.rules, self.loader, self.live))

    def _call_for(self, name: KeyPath, model_keys: ModelKeys, candidate: Weights) -> Call:
        """The caller's call with this entry for one module, and with the rules that the entry needs, if any do."""
        job = self._trial(model_keys, candidate)
        advice = job.advise() if not job.comparison.ok else None
        if advice is None or not advice.possible or advice.lenient or advice.guess or len(self.objects) > 1:
            advice = Advice.as_given(job.comparison, self.rules)
        key = as_key(candidate.path)
        if name:
            key = {**(self._key if isinstance(self._key, Mapping) else {}), as_key(name): key}
        return replace(self._call, options={"key": key} | self._call.options | advice.options)

    def _trial(self, model_keys: ModelKeys, candidate: Weights) -> ModuleJob:
        """A job that is made only to see how one set of weights would fit."""
        return ModuleJob(arrange(model_keys, candidate, self.rules.trial(), self.loader, self.live))

    @functools.cached_property
    def _parameters(self) -> Parameters:
        return _parameters_of(self.modules)

    @functools.cached_property
    def _mended_parameters(self) -> Callable[[], Parameters]:
        """The function holds only the modules' jobs. A cycle through the plan would keep the file's tensors alive."""
        modules = self.modules
        return functools.cache(lambda: _parameters_of({name: job.mended() for name, job in modules.items()}))

    @functools.cached_property
    def _resized(self) -> list[Resized]:
        return [each for job in self.modules.values() for each in job.resized()]

    @functools.cached_property
    def _target_memory(self) -> MemoryRanges:
        tensors: list[Tensor] = []
        for obj in self.objects.values():
            if isinstance(obj, (nn.Module, Tensor)):
                tensors += tensors_of(obj)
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
        """Whether the load may go on. Loading code that could not be rehearsed gets the benefit of the doubt."""
        comparisons = {name: job.comparison for name, job in self.jobs.items()}
        comparisons |= {name: job.settled() for name, job in self.modules.items()}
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
            job.check(device)
        self._check_shared_parts()

    @property
    def has_examples(self) -> bool:
        return any(job.example is not None for job in self.modules.values())

    def check_outputs(self, *, is_loaded: bool) -> None:
        for job in self.modules.values():
            job.check_outputs(is_loaded=is_loaded)

    def review_untried(self) -> None:
        """Compare again, now that the code which could not be rehearsed has run."""
        for job in self.modules.values():
            job.match()
            job.check(None)
        if self.optimizers:
            # The code may have given them other shapes than expected.
            parameters = _parameters_of(self.modules)
            for other in self.optimizers:
                other.comparison.mismatched |= other.matched_again(parameters).comparison.mismatched
        self._check_shared_parts()

    def _check_shared_parts(self) -> None:
        """Modules may share a part, such as an encoder."""
        planned = {name: job.copies for name, job in self.present.items() if job.copies}
        if len(planned) > 1:
            copies = {
                (*name, c.key): (each, c)
                for name, each in planned.items()
                for c in (*each.sound(), *each.inner)
            }
            named = {name: copies[path] for path, name in names_of(copies).items()}
            renamed = [replace(copy, key=name) for name, (_, copy) in named.items()]
            for name, problem in sharing_problems(renamed, self.loader.reader).items():
                each, copy = named[name]
                each.comparison.refuse(copy.key, problem)

    def note_trained(self) -> None:
        """After a load. What a `trainable_only` checkpoint holds is not the base's, so later ones must hold it too."""
        if self.checkpoint.contents.manifest.frozen:
            for job in self.modules.values():
                for (key,), parameter in parameters_in({(): job.model_keys.model}):
                    if key in job.comparison.file and type(job.given.arranged.entries.get(key)) is not Frozen:
                        parameter.note_trained()

    def extra(self, file: str) -> Mapping[Any, Any]:
        taken = {job.path: job.side_data for job in self.present.values()}
        for path in self.checkpoint.parts:  # the other weights of that state dict are not read
            entries = self.checkpoint.entries(self.checkpoint.select(path[:-1])) or {}
            taken[path[:-1]] = {
                key: node for key, node in entries.items() if "." not in str(key) and as_tensor(node) is None
            }
        return read_extra(self.loader, taken, file)

    def report(
        self, outcome: str = "", extra: Mapping[Any, Any] | None = None, *, is_loaded: bool = False
    ) -> Report:
        """`outcome` is the sentence that says what became of the target."""
        wording = report_text.Wording(
            self.checkpoint.label, self._call, self._key, outcome, is_loaded=is_loaded
        )
        parts = []
        for name, job in self.jobs.items():
            fine = Advice.as_given(job.comparison, self.rules)
            advice = fine if job.comparison.ok else job.advise()
            kinds = name in self.modules, isinstance(self.objects.get(name), PlainValue)
            parts.append(report_text.Part(name, job.comparison, advice, job.path, job.needs_key, *kinds))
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
        model_keys = self._model_keys(obj)
        fitting = [found for found in self._spare if self._trial(model_keys, found).comparison.ok]
        return (
            fitting[0].path
            if len(fitting) == 1 and not find_weights.near_rivals(fitting[0], self._spare)
            else None
        )


def read_extra(loader: ValueLoader, taken: Mapping[KeyPath, Mapping[str, Any]], file: str) -> Extra:
    """`taken` holds the entries that were loaded, each with the side data that lay among its weights."""
    checkpoint, builder = loader.checkpoint, loader.builder()
    entries = dict(checkpoint.contents.facts)
    for key, node in _rest(checkpoint, checkpoint.root, taken).items():
        nbytes = 0 if type(node) in SCALARS else stored_bytes(node)
        if nbytes > _LARGEST:
            entries[builder.build(key)] = Unread(
                f"The entry {quoted(key)} holds {nbytes / 1e6:,.0f} MB of tensors, so it was not read. "
                f"Read it with load({file}, key={source(key)})."
            )
        else:
            entries[builder.build(key)] = builder.build(node)
    return Extra(entries)


def _rest(checkpoint: Checkpoint, node: Any, taken: Mapping[KeyPath, Mapping[str, Any]]) -> dict[Any, Any]:
    if () in taken:
        return dict(taken[()])
    rest = {}
    by_entry: dict[Any, dict[KeyPath, Mapping[str, Any]]] = defaultdict(dict)
    for path, kept in taken.items():
        by_entry[path[0]][path[1:]] = kept
    for key, child in (checkpoint.entries(node) or {}).items():
        below = by_entry.get(key)
        if not below:
            rest[key] = child
        elif remainder := _rest(checkpoint, child, below):
            rest[key] = remainder
    return rest
