"""A whole load, worked out without changing anything."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from .. import _compat
from .._building.values import CheckpointSupply
from .._errors import dotted, listing
from .._matching.advice import Advice
from .._matching.comparison import Comparison, Mismatch
from .._matching.report import Report
from .._matching.rules import Rules
from .._ranks import Ranks
from .._state import moving
from .._state.inventory import Inventory, all_tensors
from .._state.randomness import RandomState
from .._storage.progress import Progress
from .._transfer.pieces import STORED, part_of_blob
from .._transfer.reading import prefetch
from .._tree import Blob, Path, TensorRef, blobs_in
from . import commit, copy_checks, find_weights, report_text, targets
from .extras import read_extra
from .job import Job
from .module_job import ModuleJob
from .optimizer_job import OptimizerJob
from .stateful_job import StatefulJob


class _Absent(Job):
    """An object of the target for which the checkpoint has no entry."""

    def __init__(self, obj: Any, path: Path, siblings: list[str]) -> None:
        self.path = path
        self.elsewhere: Path | None = None  # an entry of another name that would fit it
        self.comparison = Comparison(type(obj).__name__, missing=[""])
        self.comparison.notes.append(f"there is no such entry, only: {listing(siblings) or 'none'}")
        self.comparison.required = isinstance(obj, nn.Module) and any(t.is_meta for t in all_tensors(obj))

    def blobs(self) -> list[Blob]:
        return []

    def prepare(self, device: torch.device | None, undo: moving.Undo) -> None:
        pass

    def advise(self) -> Advice:
        return Advice(
            Comparison("") if self.elsewhere is not None else self.comparison,
            possible=self.elsewhere is not None,
        )


def _turn(obj: Any) -> int:
    """Optimizers need their modules placed, and the others may draw random numbers as they load."""
    if isinstance(obj, nn.Module):
        return 0
    if isinstance(obj, Optimizer):
        return 1
    return 3 if isinstance(obj, RandomState) else 2


class Plan:
    def __init__(self, target: Any, supply: CheckpointSupply, rules: Rules, key: Any) -> None:
        self.supply, self.rules, self.checkpoint = supply, rules, supply.checkpoint
        self._objects = dict(targets.leaves(target))
        starts = targets.starts(self._objects, key, self.checkpoint)
        for name, path, inner in list(targets.held(self._objects, starts)):
            self._objects[name], starts[name] = inner, path
        self.jobs: dict[Path, Job] = {}
        for name in sorted(self._objects, key=lambda name: _turn(self._objects[name])):
            self.jobs[name] = self._job(name, self._objects[name], starts[name])
        self.warnings = [text for job in self.jobs.values() for text in job.warnings]
        self._present = [job for job in self.jobs.values() if not isinstance(job, _Absent)]
        if not any(job.comparison.matched for job in self._present):
            for job in self._present:
                if isinstance(job, ModuleJob) and job.inventory.shapes and job.comparison.ok:
                    job.refuse("", "nothing would be loaded: every key is ignored or excused")
        contents = self.checkpoint.contents
        self.notes = rules.unused() + contents.caveats
        if supply.reader.verifies and contents.format.startswith("torch zip") and not contents.checksummed:
            self.notes.append("unverified: it was saved without checksums")

    def _job(self, name: Path, obj: Any, start: Path | None) -> Job:
        if start and not self.checkpoint.has(start):
            parent = next(
                start[:depth] for depth in range(len(start), -1, -1) if self.checkpoint.has(start[:depth])
            )
            return _Absent(
                obj,
                start,
                [str(key) for key in self.checkpoint.entries(self.checkpoint.select(parent)) or ()],
            )
        if not isinstance(obj, nn.Module):
            return self._other_job(obj, start)
        inventory = Inventory(obj)
        chosen = find_weights.choose(
            self.checkpoint,
            start,
            inventory.shapes,
            self.rules,
            lambda candidate: self._compare(inventory, candidate),
            has_hooks=bool(inventory.units),
            entry=name,
        )
        if self.checkpoint.contents.format == "memory":
            self._unalias(chosen.table)
        return ModuleJob(inventory, chosen, self.rules, self.supply)

    def _other_job(self, obj: Any, start: Path | None) -> Job:
        if isinstance(obj, Optimizer):
            found = [
                path for path, _, entries in self.checkpoint.descend(start or ()) if "param_groups" in entries
            ]
            own_format = type(obj).load_state_dict is not Optimizer.load_state_dict and start not in found
            if not (own_format and start is not None):
                modules = {name: job for name, job in self.jobs.items() if isinstance(job, ModuleJob)}
                return OptimizerJob(
                    obj, found[0] if len(found) == 1 else start or (), modules, self.rules, self.supply
                )
        return StatefulJob(
            obj, start or (), self.checkpoint.select(start or ()), self.supply, self._objects.values()
        )

    def _compare(self, inventory: Inventory, candidate: find_weights.Weights) -> Comparison:
        return ModuleJob(inventory, candidate, self.rules.trial(), self.supply).comparison

    @functools.cached_property
    def _memories(self) -> set[int]:
        modules = (obj for obj in self._objects.values() if isinstance(obj, nn.Module))
        return {copy_checks.memory_id(tensor) for module in modules for tensor in all_tensors(module)}

    def _unalias(self, table: dict[str, Any]) -> None:
        """Clone values that lie in the target's own memory, which an earlier copy might overwrite."""
        for key, value in table.items():
            if (
                isinstance(value, Tensor)
                and copy_checks.memory_id(value) in self._memories
                and not is_lazy(value)
            ):
                table[key] = value.detach().clone()

    def allows(self, *, strict: bool) -> bool:
        if strict:
            return all(job.comparison.ok for job in self.jobs.values())
        required = any(job.comparison.required for job in self.jobs.values())
        return bool(self._present) and not required and all(job.comparison.tolerable for job in self._present)

    def check_device(self, device: torch.device) -> None:
        for job in self._present:
            if isinstance(job, ModuleJob):
                moving.check_wrappers_allow(job.inventory.places, device)

    def verify(self, progress: Progress, ranks: Ranks) -> None:
        """The first pass over the data: checksums."""
        reader, nbytes = self.supply.reader, 0
        blobs = {blob for job in self._present for blob in job.blobs()}
        # A checksum covers a whole tensor. Where each rank needs only a part, they take turns to check.
        shared: dict[Blob, None] = {}
        parts: list[Blob] = []
        for copy in (
            copy for job in self._present for copy in job.reads() if isinstance(copy.values, STORED)
        ):
            _, values = copy_checks.localised(copy.target, copy.values)
            nbytes += values.nbytes
            if not isinstance(copy.values, TensorRef):
                blobs |= blobs_in(values)
            elif _compat.is_dtensor(copy.target):
                shared[copy.values.blob] = None
                parts += [part_of_blob(values)] if isinstance(values, TensorRef) else []
            else:
                blobs.add(copy.values.blob)
        blobs |= set(list(shared)[ranks.rank :: ranks.size])
        due = reader.unverified(blobs)
        progress.expect(nbytes + sum(blob.nbytes for blob in due))
        with reader.reporting(progress):
            reader.verify(blobs)
        prefetch(parts)

    def check_values(self) -> None:
        for job in self._present:
            job.check_values()
        modules = {name: job for name, job in self.jobs.items() if isinstance(job, ModuleJob)}
        if len(modules) > 1:  # they may share a part, such as an encoder
            copies = {
                dotted((*name, c.key)): (job, c) for name, job in modules.items() for c in job.sound_copies()
            }
            problems = copy_checks.sharing_problems(
                replace(copy, key=key) for key, (_, copy) in copies.items()
            )
            for key, problem in problems.items():
                job, copy = copies[key]
                job.comparison.mismatched[copy.key] = Mismatch(None, None, problem)

    def extra(self, file: str) -> Mapping[Any, Any]:
        return read_extra(self.supply, {job.path: job.leftovers() for job in self._present}, file)

    def report(self, wording: report_text.Wording, extra: Mapping[Any, Any] | None = None) -> Report:
        parts = []
        for name, job in self.jobs.items():
            path, needs_key = job.path, isinstance(job, ModuleJob) and job.weights.rivalled
            if isinstance(job, _Absent) and (found := self._elsewhere(self._objects[name])) is not None:
                job.elsewhere = path = found
                needs_key = True
            fine = Advice(job.comparison, self.rules.rename, list(self.rules.ignore))
            advice = fine if job.comparison.ok else job.advise()
            parts.append(
                report_text.Part(name, job.comparison, advice, path, needs_key, isinstance(job, ModuleJob))
            )
        return report_text.report(parts, self.notes, wording, {} if extra is None else extra)

    def _elsewhere(self, obj: Any) -> Path | None:
        """The only entry that no other object takes and that fits this module, to suggest as its key."""
        if not isinstance(obj, nn.Module):
            return None
        inventory, taken = Inventory(obj), {job.path for job in self._present}
        spare = [found for found in find_weights.candidates(self.checkpoint, ()) if found.path not in taken]
        spare.sort(key=lambda found: -len(found.table))
        fitting = [found.path for found in spare[:8] if self._compare(inventory, found).ok]
        return fitting[0] if len(fitting) == 1 else None

    def commit(self, device: torch.device | None, progress: Progress, ranks: Ranks) -> None:
        commit.commit(self._present, self.supply, device, progress, ranks)
