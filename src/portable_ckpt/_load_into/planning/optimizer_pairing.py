"""Which live parameter each one of a saved optimizer is: by name where the file has names, else by position."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..._core.errors import counted, dotted
from ..._core.tree import KeyPath
from ..._matching.rules import Rules, strip
from ..._state.model_keys import shape_of
from ..._transfer.lazy import Values
from .module_job import ModuleJob

Groups = Sequence[Mapping[str, Any]]


@dataclass
class SavedParameter:
    """One parameter of the saved optimizer."""

    number: Any  # its key in the saved state
    group: int
    label: str
    named: bool = False
    parameter: Tensor | None = None


class Modules:
    """The modules of a target, indexed once for all of its optimizers.

    Attributes:
        labels: By id, what to call each of their tensors.
        ignored: The ids of the tensors that are ignored under every name.
        afresh: The ids of the tensors that get other values than were saved, so that no saved state suits them.
        joined: For each job, the keys that were split or joined.
        owners: By a tensor's id, the jobs whose modules hold it.
        spellings: For each job, its file's keys by themselves and by their names without wrappers.
        by_path: The jobs by the entry that each one loads.
        by_key: The jobs that have each spelling.
    """

    def __init__(self, jobs: Mapping[KeyPath, ModuleJob]) -> None:
        self.jobs = jobs
        self._names = {job: name for name, job in jobs.items()}
        self.labels: dict[int, str] = {}
        self.owners: dict[int, list[ModuleJob]] = defaultdict(list)
        self.spellings: dict[ModuleJob, dict[str, str]] = {}
        self.by_path: dict[KeyPath, list[ModuleJob]] = defaultdict(list)
        self.by_key: dict[str, list[ModuleJob]] = defaultdict(list)
        self._orders: dict[ModuleJob, dict[int, int]] = {}
        self.afresh: set[int] = set()
        self.joined: dict[ModuleJob, set[str]] = {}
        loaded = set()
        for job in jobs.values():
            for key, tensor in job.model_keys.tensors.items():
                self.labels.setdefault(id(tensor), self.label(job, key))
                self.owners[id(tensor)].append(job)
                if key in job.comparison.model:
                    loaded.add(id(tensor))
                if key in job.arranged.changed:
                    self.afresh.add(id(tensor))
            self.joined[job] = {key for keys in job.arranged.made_from.values() for key in keys}
            table = job.weights.table
            self.spellings[job] = {strip(key): key for key in table} | {key: key for key in table}
            self.by_path[job.path].append(job)
            for key in self.spellings[job]:
                self.by_key[key].append(job)
        self.ignored = self.labels.keys() - loaded

    def label(self, job: ModuleJob, key: str) -> str:
        return dotted((*self._names[job], key)) if len(self.jobs) > 1 else key

    @functools.cached_property
    def saved(self) -> dict[int, Values]:
        """By a tensor's id, the values that it is about to get. A lazy one gets its shape from them too."""
        found: dict[int, Any] = {}
        for job in self.jobs.values():
            if job.untried:  # its code may resize these; `Plan.review_untried` finds out
                for key in job.comparison.mismatched.keys() - job.settled().mismatched.keys():
                    if key in job.model_keys.tensors and shape_of(values := job.arranged.entries.get(key)):
                        found[id(job.model_keys.tensors[key])] = values
            for copy in job.sound_copies():
                found[id(job.model_keys.tensors.get(copy.key, copy.target))] = copy.values
        return found

    @functools.cached_property
    def mended(self) -> Modules:
        """The same modules, with each one's advice followed."""
        return Modules({name: job.mended() for name, job in self.jobs.items()})

    def changed_order(self, job: ModuleJob) -> dict[int, int]:
        """By id, each tensor's place in the file, if the module lists its parameters in another order."""
        if job not in self._orders:
            tensors, order = job.model_keys.tensors, dict[int, int]()
            for at, name in enumerate(job.names.values()):
                if name in tensors:
                    order.setdefault(id(tensors[name]), at)
            live = [order[id(p)] for p in job.model_keys.model.parameters() if id(p) in order]
            self._orders[job] = order if job.loader.checkpoint.keeps_order and live != sorted(live) else {}
        return self._orders[job]


class Pairing:
    """The live parameter for each parameter of one saved optimizer.

    Attributes:
        saved: The saved parameters, without the ignored ones that have names.
        unpaired: For a group that cannot be matched by position, why.
        doubt: A reason to think that matching by position is wrong.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        groups: Groups,
        recorded: Sequence[Sequence[KeyPath | None]],
        modules: Modules,
        rules: Rules,
    ) -> None:
        self._optimizer, self._modules, self._rules = optimizer, modules, rules
        self.unpaired: dict[str, str] = {}
        self.saved = list(self._by_name(groups, recorded))
        self._unnamed: dict[int, list[SavedParameter]] = defaultdict(list)  # by group
        for each in self.saved:
            if not each.named:
                self._unnamed[each.group].append(each)
        self._by_position()
        self.doubt = self._doubt(any(name for names in recorded for name in names))

    def _by_name(
        self, groups: Groups, recorded: Sequence[Sequence[KeyPath | None]]
    ) -> Iterator[SavedParameter]:
        """Names come from our own record, from torch's `param_names`, or from the keys of the state."""
        own = {
            strip(name): parameter
            for group in self._optimizer.param_groups
            for name, parameter in zip(group.get("param_names", ()), group["params"])
        }
        modules, paths = self._modules, {name[:-1] for names in recorded for name in names if name}
        for index, group in enumerate(groups):
            names = dict(enumerate(recorded[index] if index < len(recorded) else ()))
            torchs = group.get("param_names", ())
            for position, number in enumerate(group["params"]):
                saved, name = (
                    SavedParameter(number, index, f"param_groups.{index}.{position}"),
                    names.get(position),
                )
                text = torchs[position] if position < len(torchs) else number
                key = name[-1] if name else text
                jobs = modules.by_path.get(name[:-1], []) if name else []
                if not jobs and len(paths) <= 1 and type(key) is str:
                    # The names were recorded for another entry (saved with "model", loading "ema"): match by key.
                    others = (job for job in modules.by_key.get(key, ()) if job.path not in paths)
                    jobs = list(itertools.islice(others, 2))
                if len(jobs) == 1 and key in modules.spellings[jobs[0]]:
                    if not self._through_module(saved, jobs[0], modules.spellings[jobs[0]][key]):
                        continue
                elif type(text) is str and own:
                    saved.label, saved.named = strip(self._rules.renamed(text)), True
                    saved.parameter = own.get(saved.label)
                yield saved

    def _through_module(self, saved: SavedParameter, job: ModuleJob, key: str) -> bool:
        """Follow a key to the tensor that it fills. Returns False if it is ignored, or is no longer one tensor."""
        if key in self._modules.joined[job]:
            return False
        name = job.names.get(key) or strip(self._rules.renamed(key))
        saved.label, saved.parameter = self._modules.label(job, name), job.model_keys.tensors.get(name)
        # A parameter that the module's own loading code renames is matched by its position.
        saved.named = saved.parameter is not None or name in job.settled().unexpected
        return key in job.names or (
            saved.parameter is not None and id(saved.parameter) not in self._modules.ignored
        )

    def _by_position(self) -> None:
        claimed, labels = {id(each.parameter) for each in self.saved}, self._modules.labels
        for index, group in enumerate(self._optimizer.param_groups):
            unnamed = self._unnamed[index]
            free = [parameter for parameter in group["params"] if id(parameter) not in claimed]
            choices = (
                free,
                *([p for p in free if id(p) not in out] for out in (self._modules.ignored, labels)),
            )
            fitting = next((choice for choice in choices if len(choice) == len(unnamed)), None)
            if unnamed and fitting is None:
                self.unpaired[f"param_groups.{index}"] = (
                    f"has {counted(len(unnamed), 'parameter')} in the file and {len(free)} here, and no names: "
                    "was a layer frozen or added?"
                )
            for each, parameter in zip(unnamed, fitting or ()):
                each.parameter, each.label = parameter, labels.get(id(parameter), each.label)

    def _doubt(self, has_names: bool) -> str | None:
        if has_names and any(self._unnamed.values()) and not self._modules.jobs:
            return "the file has their names, but only the model knows them here. Load both in one call"
        for unnamed in self._unnamed.values():
            ids = [id(each.parameter) for each in unnamed]
            for job in {job: None for at in ids for job in self._modules.owners.get(at, ())}:
                order = self._modules.changed_order(job)
                if (places := [order[at] for at in ids if at in order]) != sorted(places):
                    return "the model's layers are in another order than the file's, so their state may be swapped"
        return None
