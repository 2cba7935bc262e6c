"""Carrying out a plan: first what can be undone, and last the copies that overwrite tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .._building.values import CheckpointSupply
from .._errors import CheckpointError, log, summarised
from .._ranks import Ranks
from .._state.moving import Undo
from .._storage.progress import Progress
from .copy_checks import collapsed
from .job import Job

_UNCHANGED = "The target was not changed."
_CHANGED = "The target now holds a mixture of old and new values: load again before using it."


def commit(
    jobs: Sequence[Job],
    supply: CheckpointSupply,
    device: torch.device | None,
    progress: Progress,
    ranks: Ranks,
) -> None:
    files = supply.checkpoint.context.files
    undo: Undo = []
    overwritten = False
    try:
        with supply.reader.reporting(progress):
            with ranks.together():
                files.check_unchanged()
                for job in jobs:
                    job.prepare(device, undo)
                pairs = [collapsed(copy.target, copy.values) for job in jobs for copy in job.copies()]
            with ranks.together():
                for job in jobs:
                    overwritten = overwritten or job.has_finish()
                    job.finish()
                overwritten = overwritten or bool(pairs)
                supply.reader.fill(pairs)
                files.check_unchanged()
    except BaseException as error:
        changed = not _roll_back(undo) or overwritten
        told = _truthful(error, supply.checkpoint.label, changed)
        if told is error:
            raise
        raise told from error


def _roll_back(undo: Undo) -> bool:
    complete = True
    for step in reversed(undo):
        try:
            step()
        except Exception:
            log.exception("a step of rolling back a load failed")
            complete = False
    return complete


def _truthful(error: BaseException, label: str, changed: bool) -> BaseException:
    """The error to raise, saying what became of the target."""
    verdict = _CHANGED if changed else _UNCHANGED
    passes = (CheckpointError, OSError, MemoryError, torch.cuda.OutOfMemoryError)
    if isinstance(error, Exception) and not isinstance(error, passes):
        error = CheckpointError(f"Loading {label} failed ({summarised(error)}). {verdict}")
    elif isinstance(error, OSError) and error.strerror:
        error.strerror += f". {verdict}"
    elif not isinstance(error, SystemExit):
        error.args = (f"{error} {verdict}".strip(),)
    error.target_changed = changed  # type: ignore[attr-defined]
    return error
