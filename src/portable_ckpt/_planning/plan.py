"""A whole load: planned without changing anything, then carried out all or nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .._errors import CheckpointError, dotted, listing, log, quoted, summarised
from .._formats.checkpoint import as_path
from .._matching.advice import Advice
from .._matching.comparison import Comparison
from .._matching.report import Report
from .._matching.rules import Rules
from .._state import moving
from .._state.copying import collapsed
from .._state.inventory import Inventory
from .._storage.progress import Progress
from .._tree import Blob, Path, TensorRef
from . import explaining, weights
from .extras import read_extra
from .job import Job
from .module_job import ModuleJob
from .supply import CheckpointSupply

_UNCHANGED = "The target was not changed."
_CHANGED = "The target now holds a mixture of old and new values: load again before using it."


def leaves(target: Any, name: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The objects of a target, each with its name."""
    if isinstance(target, nn.Module):
        yield name, target
    elif isinstance(target, (Mapping, list, tuple)) and len(target) and (name or isinstance(target, Mapping)):
        for key, value in target.items() if isinstance(target, Mapping) else enumerate(target):
            yield from leaves(value, (*name, key))
    elif name:
        raise TypeError(
            f"The target's entry {quoted(dotted(name))} is a {type(target).__name__}, which cannot be loaded in "
            "place. Leave it out, and read it from the report: load_into(...).extra."
        )
    else:
        raise TypeError(
            f"The target must be a module, or a dict of modules and other objects with state, not {target!r:.60}. "
            "The order is load_into(model, file)."
        )


def check_target(target: Any) -> None:
    for _ in leaves(target):
        pass


def is_target(value: Any) -> bool:
    try:
        check_target(value)
    except TypeError:
        return False
    return True


class _Absent(Job):
    """An object of the target for which the checkpoint has no entry."""

    def __init__(self, obj: Any, path: Path, present: list[str]) -> None:
        self.path = path
        self.comparison = Comparison(type(obj).__name__, missing=[""])
        self.comparison.notes.append(f"there is no such entry; key= can name one of: {listing(present)}")

    def blobs(self) -> list[Blob]:
        return []

    def prepare(self, device: torch.device | None, undo: moving.Undo) -> None:
        pass


class Plan:
    def __init__(self, target: Any, supply: CheckpointSupply, rules: Rules, key: Any) -> None:
        self.supply, self.rules, self.checkpoint = supply, rules, supply.checkpoint
        objects = dict(leaves(target))
        if isinstance(key, Mapping) and (
            unknown := [name for name in key if not any(n[:1] == (name,) for n in objects)]
        ):
            raise TypeError(
                f"key= maps the names of a dict target to entries, but the target has no {unknown[0]!r}."
            )
        self.jobs = {name: self._job(name, obj, key) for name, obj in objects.items()}
        self.notes = rules.unused()
        if supply.reader.verifies and self.checkpoint.contents.format == "torch zip":
            self.notes += ["unverified: it was saved without checksums"] * (
                not self.checkpoint.contents.checksummed
            )

    def _job(self, name: Path, obj: Any, key: Any) -> Job:
        start = None if key is None else as_path(key)
        if name:
            mapped = isinstance(key, Mapping) and name[0] in key
            base = as_path(key[name[0]]) if mapped else () if isinstance(key, Mapping) else as_path(key)
            self.checkpoint.select(base)  # a wrong key= is an error of its own
            start = (*base, *name[mapped:])
            if not self.checkpoint.has(start):
                return _Absent(
                    obj, start, [str(entry) for entry in self.checkpoint.entries(self.checkpoint.root) or ()]
                )
        inventory = Inventory(obj)

        def compare(candidate: weights.Weights) -> Comparison:
            return ModuleJob(
                inventory, candidate, Rules(self.rules.rename, self.rules.ignore), self.supply
            ).comparison

        chosen = weights.choose(
            self.checkpoint,
            start,
            inventory.shapes,
            self.rules,
            compare,
            has_hooks=bool(inventory.units),
            entry=name,
        )
        return ModuleJob(inventory, chosen, self.rules, self.supply)

    def allows(self, *, strict: bool) -> bool:
        comparisons = [job.comparison for job in self.jobs.values()]
        if strict:
            return all(comparison.ok for comparison in comparisons)
        present = [job.comparison for job in self.jobs.values() if not isinstance(job, _Absent)]
        return bool(present) and all(comparison.tolerable for comparison in present)

    def check_device(self, device: torch.device) -> None:
        for job in self.jobs.values():
            if isinstance(job, ModuleJob):
                moving.check_wrappers_allow(job.inventory.places, device)

    def verify(self, progress: Progress) -> None:
        """The first pass over the data: checksums."""
        reader = self.supply.reader
        blobs = reader.unverified({blob for job in self.jobs.values() for blob in job.blobs()})
        copies = [copy.values for job in self.jobs.values() for copy in job.copies()]
        progress.expect(
            sum(blob.nbytes for blob in blobs) + sum(v.nbytes for v in copies if isinstance(v, TensorRef))
        )
        with reader.reporting(progress):
            reader.verify(blobs)

    def check_values(self) -> None:
        for job in self.jobs.values():
            job.check_values()

    def extra(self, file: str) -> Mapping[Any, Any]:
        taken = {job.path: job.leftovers() for job in self.jobs.values() if not isinstance(job, _Absent)}
        return read_extra(self.supply, taken, file)

    def report(self, wording: explaining.Wording, extra: Mapping[Any, Any] | None = None) -> Report:
        parts = []
        for name, job in self.jobs.items():
            fine = Advice(job.comparison, self.rules.rename, list(self.rules.ignore))
            is_module = isinstance(job, ModuleJob)
            rivalled = isinstance(job, ModuleJob) and job.weights.rivalled
            advice = fine if job.comparison.ok else job.advise()
            parts.append(explaining.Part(name, job.comparison, advice, job.path, rivalled, is_module))
        return explaining.report(parts, self.notes, wording, {} if extra is None else extra)

    def commit(self, device: torch.device | None, progress: Progress) -> None:
        """Change the target: first in ways that can be undone, and last by overwriting its tensors."""
        files, jobs = self.checkpoint.context.files, self.jobs.values()
        undo: moving.Undo = []
        overwritten = False
        try:
            files.check_unchanged()
            for job in jobs:
                job.prepare(device, undo)
            for job in jobs:
                overwritten = overwritten or job.has_finish()
                job.finish()
            pairs = [collapsed(copy.target, copy.values) for job in jobs for copy in job.copies()]
            overwritten = True
            with self.supply.reader.reporting(progress):
                self.supply.reader.fill(pairs)
            files.check_unchanged()
        except BaseException as error:
            changed = not _roll_back(undo) or overwritten
            raise _truthful(error, self.checkpoint.label, changed) from (
                error.__cause__ if _passes(error) else error
            )


def _roll_back(undo: moving.Undo) -> bool:
    complete = True
    for step in reversed(undo):
        try:
            step()
        except Exception:
            log.exception("a step of rolling back a load failed")
            complete = False
    return complete


def _passes(error: BaseException) -> bool:
    """Whether the caller should see this very error, rather than one of ours caused by it."""
    return isinstance(
        error, (CheckpointError, OSError, MemoryError, torch.cuda.OutOfMemoryError)
    ) or not isinstance(error, Exception)


def _truthful(error: BaseException, label: str, changed: bool) -> BaseException:
    """The error to raise, saying what became of the target."""
    verdict = _CHANGED if changed else _UNCHANGED
    if not _passes(error):
        error = CheckpointError(
            f"Loading {label} failed in the target's own code ({summarised(error)}). {verdict}"
        )
    elif isinstance(error, OSError) and error.strerror:
        error.strerror += f". {verdict}"
    elif not isinstance(error, SystemExit):
        error.args = (f"{error} {verdict}".strip(),)
    error.target_changed = changed  # type: ignore[attr-defined]
    return error
