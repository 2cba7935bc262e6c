"""Carrying out a plan, in an order that keeps a failure harmless for as long as it can.

1. What we can undo and know the whole of: moves, new optimizer state, torch's own `load_state_dict` methods.
2. The caller's objects whose code cannot see the modules. They may still refuse, and are undone too.
3. The weights, with the modules' own code at the point where torch would run it.
4. The caller's objects whose code can see the modules.

The weights can be put back only from a snapshot. One is taken if code that may still refuse runs in steps 3
or 4, or if any code of the caller's does and the modules are small.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch.nn.parameter import is_lazy

from .._building.values import Supply
from .._errors import CheckpointError, MismatchError, listing, log, summarised
from .._ranks import Ranks
from .._state.inventory import all_tensors
from .._state.moving import Undo
from .._storage.progress import Progress
from .._transfer.fitting import collapsed
from .._transfer.lazy import Values
from .copy_checks import Copy
from .job import Job
from .module_job import ModuleJob
from .rehearsal.snapshot import CHEAP, CannotUndo, Snapshot
from .rehearsal.trial import Unit

_UNCHANGED = "The target was not changed."
_MIXED = "The target now holds a mixture of old and new values: load again before using it."


def commit(
    jobs: Sequence[Job],
    supply: Supply,
    device: torch.device | None,
    progress: Progress,
    ranks: Ranks,
    judge: Callable[[], None],
    verdict: str,
) -> None:
    """`judge` raises if code that could not be rehearsed has found a mismatch, with `verdict` in its message."""
    own_code = [job for job in jobs if job.runs_own_code]
    early = list(itertools.takewhile(lambda job: not job.sees_weights, own_code))
    late, modules = own_code[len(early) :], [job for job in jobs if isinstance(job, ModuleJob)]
    untried, has_units = any(job.untried for job in modules), any(job.units for job in modules)
    undo: Undo = []
    overwritten = False
    try:
        with supply.reader.reporting(progress):
            with ranks.together():
                supply.checkpoint.context.files.check_unchanged()
                for job in jobs:
                    job.prepare(device, undo)
                    if not job.runs_own_code:
                        job.load(device, undo)
                steps = _batched([step for job in jobs for step in job.overwrites()])
            with ranks.together():
                for job in early:
                    job.load(device, undo)
                needed = untried or any(job.may_refuse for job in late)
                snapshot = _snapshot(modules, needed) if has_units or late else None
            with ranks.together():
                if snapshot is not None:
                    undo.append(snapshot.restore)
                overwritten = snapshot is None and bool(steps)
                for step in steps:
                    step.load(supply) if isinstance(step, Unit) else supply.reader.fill(step)
                if untried:
                    judge()
            with ranks.together():
                for job in late:
                    job.load(device, undo)
                for job in jobs if own_code or has_units else ():
                    job.finish()
    except BaseException as error:
        lost = _roll_back(undo)
        told = _with_target_state(error, supply.checkpoint.label, verdict, _MIXED if overwritten else lost)
        try:
            if told is error:
                raise
            raise told from error
        finally:
            del told  # this frame is in its traceback


def _batched(steps: Sequence[Copy | Unit]) -> list[Unit | list[tuple[torch.Tensor, Values]]]:
    """The steps, with each run of copies as one list, to be read in parallel."""
    batches: list[Unit | list[tuple[torch.Tensor, Values]]] = []
    for step in steps:
        if isinstance(step, Unit):
            batches.append(step)
        elif batches and isinstance(batches[-1], list):
            batches[-1].append(collapsed(step.target, step.values))
        else:
            batches.append([collapsed(step.target, step.values)])
    return batches


def _snapshot(modules: Sequence[ModuleJob], needed: bool) -> Snapshot | None:
    """A snapshot of the modules, in the host's memory, if it is needed or cheap."""
    empty = {id(tensor) for job in modules for tensor in job.on_meta.values()}
    tensors = {id(t): t for job in modules for t in all_tensors(job.inventory.model) if id(t) not in empty}
    if needed or sum(t.numel() * t.itemsize for t in tensors.values() if not is_lazy(t)) <= CHEAP:
        return Snapshot([job.inventory.model for job in modules], copied=tensors, skipped=empty)
    return None


def _roll_back(undo: Undo) -> str | None:
    """Take every step back. Returns what to tell the caller if some could not be."""
    lost: list[str] = []
    for step in reversed(undo):
        try:
            step()
        except CannotUndo as error:
            lost += error.args
        except Exception as error:
            log.exception("a step of rolling back a load failed")
            lost.append(f"state ({summarised(error)})")
    if not lost:
        return None
    return (
        f"The target's own loading code has run, and what it did to its {listing(dict.fromkeys(lost), 3)} cannot be "
        "undone: build the target again before using it."
    )


def _with_target_state(error: BaseException, label: str, assumed: str, harm: str | None) -> BaseException:
    """The error to raise, saying what became of the target. A diff has `assumed` in it already."""
    verdict = harm or _UNCHANGED
    passes = (CheckpointError, OSError, MemoryError, torch.cuda.OutOfMemoryError)
    if isinstance(error, MismatchError) and assumed in str(error):
        if harm:
            error.args = (str(error).replace(assumed, harm),)
            error.report = replace(error.report, _text=str(error.report).replace(assumed, harm))
    elif isinstance(error, Exception) and not isinstance(error, passes):
        error = CheckpointError(f"Loading {label} failed ({summarised(error)}). {verdict}")
    elif isinstance(error, OSError) and error.strerror:
        error.strerror += f". {verdict}"
    elif not isinstance(error, SystemExit):
        error.args = (f"{error} {verdict}".strip(),)
    error.target_changed = harm is not None  # type: ignore[attr-defined]
    return error
