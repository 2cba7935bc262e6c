"""Which live parameter each one of a saved optimizer is: by name where the file has names, else by position."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._errors import counted, dotted
from .._matching.rules import Rules, strip
from .._tree import Path
from .module_job import ModuleJob

Groups = Sequence[Mapping[str, Any]]


@dataclass
class Saved:
    """One parameter of the saved optimizer."""

    number: Any  # its key in the saved state
    group: int
    label: str
    named: bool = False
    parameter: Tensor | None = None


class Pairing:
    """
    Attributes:
        saved: The saved parameters, without the ignored ones that have names.
        labels: By id, what to call each of the modules' tensors.
        ignored: The ids of those that are ignored under every name.
        unpaired: For a group that cannot be matched by position, why.
        doubt: A reason to think that matching by position is wrong.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        groups: Groups,
        recorded: Sequence[Sequence[Path | None]],
        modules: Mapping[Path, ModuleJob],
        rules: Rules,
    ) -> None:
        self._optimizer, self._modules, self._rules = optimizer, modules, rules
        self.labels: dict[int, str] = {}
        loaded = set()
        for job in modules.values():
            for key, tensor in job.inventory.tensors.items():
                self.labels.setdefault(id(tensor), self._label(job, key))
                loaded.update([id(tensor)] * (key in job.comparison.model))
        self.ignored = self.labels.keys() - loaded
        self.unpaired: dict[str, str] = {}
        self.saved = list(self._by_name(groups, recorded))
        self._by_position()
        self.doubt = self._doubt(any(name for names in recorded for name in names))

    def _label(self, job: ModuleJob, key: str) -> str:
        name = next(name for name, other in self._modules.items() if other is job)
        return dotted((*name, key)) if len(self._modules) > 1 else key

    def _by_name(self, groups: Groups, recorded: Sequence[Sequence[Path | None]]) -> Iterator[Saved]:
        """Names come from our own record, from torch's `param_names`, or from the keys of the state."""
        own = {
            strip(name): parameter
            for group in self._optimizer.param_groups
            for name, parameter in zip(group.get("param_names", ()), group["params"])
        }
        paths = {name[:-1] for names in recorded for name in names if name}
        spellings = {
            job: {strip(key): key for key in job.weights.table} | {key: key for key in job.weights.table}
            for job in self._modules.values()
        }
        for index, group in enumerate(groups):
            names, torchs = (
                dict(enumerate(recorded[index] if index < len(recorded) else ())),
                group.get("param_names", ()),
            )
            for position, number in enumerate(group["params"]):
                saved, name = Saved(number, index, f"param_groups.{index}.{position}"), names.get(position)
                text = torchs[position] if position < len(torchs) else number
                key = name[-1] if name else text
                jobs = [job for job in spellings if name and job.path == name[:-1]]
                if (
                    not jobs and len(paths) <= 1 and type(key) is str
                ):  # such as a model loaded from the average
                    jobs = [job for job in spellings if job.path not in paths and key in spellings[job]]
                if len(jobs) == 1 and key in spellings[jobs[0]]:
                    if not self._through_module(saved, jobs[0], spellings[jobs[0]][key]):
                        continue
                elif type(text) is str and own:
                    saved.label, saved.named = strip(self._rules.renamed(text)), True
                    saved.parameter = own.get(saved.label)
                yield saved

    def _through_module(self, saved: Saved, job: ModuleJob, key: str) -> bool:
        """Follow a key to the tensor that it fills. Returns False if it is ignored."""
        name = job.names.get(key) or strip(self._rules.renamed(key))
        saved.label, saved.parameter = self._label(job, name), job.inventory.tensors.get(name)
        # What a module's own loading code renames keeps its position.
        saved.named = saved.parameter is not None or name in job.comparison.unexpected
        return key in job.names or (saved.parameter is not None and id(saved.parameter) not in self.ignored)

    def _by_position(self) -> None:
        claimed = {id(each.parameter) for each in self.saved}
        for index, group in enumerate(self._optimizer.param_groups):
            unnamed = [each for each in self.saved if each.group == index and not each.named]
            free = [parameter for parameter in group["params"] if id(parameter) not in claimed]
            choices = (free, *([p for p in free if id(p) not in out] for out in (self.ignored, self.labels)))
            fitting = next((choice for choice in choices if len(choice) == len(unnamed)), None)
            if unnamed and fitting is None:
                self.unpaired[f"param_groups.{index}"] = (
                    f"has {counted(len(unnamed), 'parameter')} in the file and {len(free)} here, and no names: "
                    "was a layer frozen or added?"
                )
            for each, parameter in zip(unnamed, fitting or ()):
                each.parameter, each.label = parameter, self.labels.get(id(parameter), each.label)

    def _doubt(self, has_names: bool) -> str | None:
        unnamed = [each for each in self.saved if not each.named]
        if has_names and unnamed and not self._modules:
            return "the file has their names, but only the model knows them here. Load both in one call"
        for job in self._modules.values():
            tensors = job.inventory.tensors
            order = {
                id(tensors[name]): at
                for at, name in reversed(list(enumerate(job.names.values())))
                if name in tensors
            }
            for index in range(len(self._optimizer.param_groups)):
                places = [
                    order[id(e.parameter)] for e in unnamed if e.group == index and id(e.parameter) in order
                ]
                live = [order[id(p)] for p in job.inventory.model.parameters() if id(p) in order]
                if places != sorted(places) and live != sorted(live):
                    return "the model's layers are in another order than the file's, so their state may be swapped"
        return None
