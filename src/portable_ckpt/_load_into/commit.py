"""Carrying out a plan, in an order that keeps a failure harmless for as long as it can.

1. The steps that can be undone: moves, new optimizer state, torch's own `load_state_dict` methods, and the caller's
   objects whose code cannot reach the modules.
2. The weights, with the modules' own code at the point where torch would run it, and the optimizers' state that
   is filled in place. If the caller has any loading code, that state is copied to the host and filled in step 1.
3. The caller's objects whose code can reach the modules, and so must find them loaded.

The weights can be put back only from a snapshot. One is taken if code that may still refuse runs in steps 2
or 3, or if the modules have code of their own and are small. Without one, Ctrl-C waits for the end of the load.
"""

from __future__ import annotations

import itertools
import signal
import threading
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parameter import is_lazy

from .._core.errors import CheckpointError, listing, log, summarised
from .._core.nests import walk_nest
from .._core.tree import walk
from .._formats.opened import Kind
from .._ranks import Ranks
from .._state.model_keys import all_tensors
from .._state.moving import Undo
from .._storage.progress import Progress
from .._transfer.lazy import Values
from .._transfer.pieces import collapsed
from .._transfer.reading import Reader
from .own_code.snapshot import CHEAP, CannotUndo, Snapshot
from .planning.copies import Copy
from .planning.job import Job, Steps
from .planning.module_job import ModuleJob
from .planning.plan import Plan
from .verdict import Verdict

if TYPE_CHECKING:
    from .own_code.trial import HookedModule

_UNCHANGED = "The target was not changed."
_MIXED = "The target now holds a mixture of old and new values: load again before using it."


def commit(
    plan: Plan, device: torch.device | None, progress: Progress, ranks: Ranks, verdict: Verdict
) -> None:
    """Collective. If this raises, the error says what became of the target."""
    modules, loader = list(plan.modules.values()), plan.loader
    untried, has_hooks = any(job.untried for job in modules), any(job.hooked_modules for job in modules)
    has_own_code = has_hooks or any(job.runs_own_code for job in plan.present.values())
    late = _after_the_weights(plan)
    undo: Undo = []
    overwritten, interrupt = False, HeldInterrupt()
    try:
        with loader.reader.reporting(progress), interrupt:
            with ranks.together():
                loader.checkpoint.context.files.check_unchanged()
                _reuse_optimizer_state(plan, at_once=has_own_code)
                steps = {job: job.steps(device, undo) for job in plan.present.values()}
                early = [job for job in steps if job not in late]
                _load(steps[job] for job in early if not job.runs_own_code)
                overwrites = _batched([step for each in steps.values() for step in each.overwrites])
            with ranks.together():
                _load(steps[job] for job in early if job.runs_own_code)
                needed = untried or bool(late)
                snapshot = _snapshot(modules, needed) if needed or has_hooks else None
            with ranks.together():
                if snapshot is not None:
                    undo.append(snapshot.restore)
                elif overwrites:
                    interrupt.hold()
                    overwritten = True
                for step in overwrites:
                    if isinstance(step, list):
                        _fill(step, loader.reader, interrupt)
                    else:
                        step.load(loader)
                if untried:
                    verdict.after_untried_code()
            with ranks.together():
                _load(steps[job] for job in late)
                if has_own_code:
                    for finish in itertools.chain.from_iterable(each.last for each in steps.values()):
                        finish()
    except BaseException as error:
        lost = roll_back(undo)
        told = with_target_state(error, loader.checkpoint.label, _MIXED if overwritten else lost)
        try:
            if told is error:
                raise
            raise told from error
        finally:
            del told  # this frame is in its traceback
    plan.note_trained()
    try:
        interrupt.deliver()
    except KeyboardInterrupt as error:
        with_target_state(error, loader.checkpoint.label, "The load was finished first.")
        raise


def _after_the_weights(plan: Plan) -> dict[Job, None]:
    """The jobs that must load after the weights, in their order. The caller's objects keep theirs."""
    jobs = [job for name, job in plan.present.items() if name not in plan.modules]
    if any(hooked.sees_others for job in plan.modules.values() for hooked in job.hooked_modules):
        # A module's code must find those objects as they were, and must not undo their load.
        return dict.fromkeys(jobs)
    own = [job for job in jobs if job.runs_own_code and plan.modules]
    return dict.fromkeys(itertools.dropwhile(lambda job: not plan.live.is_seen_by(job.obj), own))


def _load(steps: Iterable[Steps]) -> None:
    for each in steps:
        if each.load is not None:
            each.load()


def _fill(pairs: list[tuple[torch.Tensor, Values]], reader: Reader, interrupt: HeldInterrupt) -> None:
    try:
        reader.fill(pairs)
    except KeyboardInterrupt as error:  # from a function of the caller's, such as `progress`
        if not interrupt.keep(error):
            raise
        with reader.reporting(Progress()):
            reader.fill(pairs)


def _reuse_optimizer_state(plan: Plan, *, at_once: bool) -> None:
    if jobs := plan.optimizers:
        from .planning.optimizer_job import unshared_state

        weights = (tensor for job in plan.modules.values() for tensor in all_tensors(job.model_keys.model))
        groups = (value for job in jobs for _, value in walk_nest(job.optimizer.param_groups))
        given = walk(plan.checkpoint.root) if plan.checkpoint.contents.kind is Kind.MEMORY else ()
        others = (
            each
            for each in itertools.chain(weights, groups, given, plan.objects.values())
            if isinstance(each, torch.Tensor)
        )
        reusable = unshared_state([job.optimizer for job in jobs], others)
        for job in jobs:
            job.reuse(reusable, at_once=at_once)


def _batched(steps: Sequence[Copy | HookedModule]) -> list[HookedModule | list[tuple[torch.Tensor, Values]]]:
    """The steps, with each run of copies as one list, to be read in parallel."""
    batches: list[HookedModule | list[tuple[torch.Tensor, Values]]] = []
    for step in steps:
        if not isinstance(step, Copy):
            batches.append(step)
        elif batches and isinstance(batches[-1], list):
            batches[-1].append(collapsed(step.target, step.values))
        else:
            batches.append([collapsed(step.target, step.values)])
    return batches


def _snapshot(modules: Sequence[ModuleJob], needed: bool) -> Snapshot | None:
    """A snapshot of the modules, in the host's memory, if it is needed or cheap."""
    empty = {id(tensor) for job in modules for tensor in job.given.on_meta.values()}
    tensors = {id(t): t for job in modules for t in all_tensors(job.model_keys.model) if id(t) not in empty}
    if needed or sum(t.numel() * t.itemsize for t in tensors.values() if not is_lazy(t)) <= CHEAP:
        return Snapshot(
            [job.model_keys.model for job in modules], copied=tensors, skip=lambda tensor: id(tensor) in empty
        )
    return None


def roll_back(undo: Undo) -> str | None:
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
        "The target's own loading code has run, and anything that it did to its "
        f"{listing(dict.fromkeys(lost), 3)} cannot be undone: build the target again before using it."
    )


def with_target_state(error: BaseException, label: str, harm: str | None) -> BaseException:
    """The error to raise, with a sentence on what became of the target."""
    verdict = harm or _UNCHANGED
    passes = (OSError, MemoryError, torch.cuda.OutOfMemoryError)
    if isinstance(error, CheckpointError):
        nested = "The target's own loading code made that call, and the lines below are about it alone. "
        error._outcome = nested + verdict if error._is_refusal else verdict
    elif isinstance(error, Exception) and not isinstance(error, passes):
        error = CheckpointError(f"Loading {label} failed ({summarised(error)}). {verdict}")
    elif isinstance(error, OSError) and error.strerror:
        error.strerror += f". {verdict}"
    elif not isinstance(error, SystemExit):
        error.args = (f"{error} {verdict}".strip(),)
    error.target_changed = harm is not None  # type: ignore[attr-defined]
    return error


class HeldInterrupt:
    """From `hold` to the end of its `with` block, Ctrl-C is only noted. `deliver` then passes it on."""

    def __init__(self) -> None:
        self._is_holding = self._was_signalled = False
        self._handler: Any = None  # the one that ours has replaced
        self._raised: KeyboardInterrupt | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)

    def hold(self) -> None:
        self._is_holding = True
        # Only the main thread is interrupted, and only a handler of Python's raises.
        if threading.current_thread() is threading.main_thread() and callable(
            signal.getsignal(signal.SIGINT)
        ):
            self._handler = signal.signal(signal.SIGINT, self._note)

    def keep(self, raised: KeyboardInterrupt) -> bool:
        """Keep for later one that has been raised all the same. Returns False if Ctrl-C is not being held."""
        if self._is_holding:
            self._raised = raised
        return self._is_holding

    def deliver(self) -> None:
        if self._raised is not None:
            raise self._raised
        if self._was_signalled:
            signal.raise_signal(signal.SIGINT)

    def _note(self, *_: object) -> None:
        self._was_signalled = True
