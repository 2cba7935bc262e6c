"""Loading a module, once its weights are matched."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import torch

from .._building.values import CheckpointSupply
from .._errors import counted
from .._matching.advice import Advice, advise
from .._matching.rules import Rules
from .._state import moving
from .._state.inventory import Inventory, loose_tensors
from .._tree import Blob, blobs_in
from . import copy_checks
from .copy_checks import Copy
from .find_weights import Weights
from .job import Job
from .module_match import ModuleMatch
from .rehearsal import trial


class ModuleJob(ModuleMatch, Job):
    def __init__(
        self, inventory: Inventory, weights: Weights, rules: Rules, supply: CheckpointSupply
    ) -> None:
        super().__init__(inventory, weights, rules, supply)
        self._deferred: list[trial.Unit] = []
        self._advice: Advice | None = None

    def blobs(self) -> Iterable[Blob]:
        return blobs_in([unit.entries for unit in self.units])

    def check_values(self) -> None:
        copies = [*self.stock, *self.rehearsed]
        casts: Counter[tuple[torch.dtype, torch.dtype]] = Counter()
        problems = {}
        for copy in copies:
            if copy.values.dtype != copy.target.dtype:
                if problem := copy_checks.cast_problem(copy):
                    problems[copy.key] = problem
                else:
                    casts[copy.values.dtype, copy.target.dtype] += 1
        problems |= copy_checks.sharing_problems(copy for copy in copies if copy.key not in problems)
        for name, problem in problems.items():
            self.refuse(name, problem)
        self.comparison.matched -= len(problems)
        for (old, new), count in casts.items():
            self.comparison.notes.append(
                f"cast {counted(count, 'tensor')} from {old} to {new}".replace("torch.", "")
            )

    def sound_copies(self) -> list[Copy]:
        return [copy for copy in (*self.stock, *self.rehearsed) if copy.key not in self.comparison.mismatched]

    def prepare(self, device: torch.device | None, undo: moving.Undo) -> None:
        model = self.inventory.model
        tensors = [*self.inventory.tensors.values(), *self.inventory.transient.values()]
        if device is not None or any(tensor.is_meta for tensor in tensors):
            tensors += [t for module in model.modules() for _, t in loose_tensors(module) if t.is_leaf]
            movable = (tensor for tensor in tensors if id(tensor) not in self.stay_on_meta)
            moving.move(movable, device, undo, {id(copy.target) for copy in self.stock})
            moving.settle(model)
        for unit, snapshot in zip(self.units, trial.cheap_snapshots(self.units)):
            if snapshot is None:
                self._deferred.append(unit)
            else:
                undo.append(snapshot.restore)
                unit.load(self.supply)

    def has_finish(self) -> bool:
        return bool(self._deferred)

    def finish(self) -> None:
        for unit in self._deferred:
            unit.load(self.supply)

    def copies(self) -> list[Copy]:
        return self.stock

    def _under(self, rules: Rules) -> ModuleJob:
        job = ModuleJob(self.inventory, self.weights, rules, self.supply)
        job.check_values()
        return job

    def advise(self) -> Advice:
        self._advice = self._advice or advise(
            self.comparison, self.rules, lambda rules: self._under(rules).comparison
        )
        return self._advice

    def mended(self) -> ModuleJob:
        """The job as it would be with its advice followed."""
        return self if self.comparison.ok else self._under(Rules(self.advise().rename, self.advise().ignore))

    def leftovers(self) -> dict[str, object]:
        return self.side_data
