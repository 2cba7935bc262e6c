"""`load_into`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import _devices
from .._building.trust import Classes
from .._building.values import Supply
from .._errors import DeviceError, MismatchError, log, warn
from .._limits import Limits
from .._matching.fix import Call
from .._matching.report import Report
from .._matching.rules import Adapt, Ignore, Rename, Rules
from .._ranks import Ranks
from .._state.capture import Stateful
from .._storage.opening import Files, Readable
from .._storage.progress import ProgressOption, reporting
from .._storage.remote import StorageOptions
from .._transfer.sharing import Sharing
from . import preloading
from .arguments import as_argument, check_order, open_any
from .commit import commit
from .plan import Plan
from .report_text import Wording, call_to_load
from .verifying import Verification


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The options that `load_into` and `Run.resume` share."""

    device: _devices.DeviceLike | None = None
    strict: bool = True
    key: Any = None
    rename: Rename = None
    ignore: Ignore = ()
    adapt: Adapt = None
    classes: Classes = ()
    verify: bool = True
    group: torch.distributed.ProcessGroup | None = None
    progress: ProgressOption = None
    limits: Limits | None = None
    storage_options: StorageOptions = None


def load_into(
    target: nn.Module | Stateful | Mapping[Any, Any],
    f: Readable | Mapping[Any, Any],
    *,
    device: _devices.DeviceLike | None = None,
    strict: bool = True,
    key: Any = None,
    rename: Rename = None,
    ignore: Ignore = (),
    adapt: Adapt = None,
    classes: Classes = (),
    verify: bool = True,
    group: torch.distributed.ProcessGroup | None = None,
    progress: ProgressOption = None,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
) -> Report:
    """Copy a checkpoint into `target`: exactly, or not at all, with a diff that names the fix.

    The weights are found wherever they lie in the file. Either side may be wrapped, at any depth.
    Parameters keep their identity, ties and `requires_grad`.

    Args:
        target: A module or any other object with `state_dict` and `load_state_dict`, or a dict of
            them, whose names choose the file's entries. A dict may also hold tensors and generators.
        f: A path, a URL, `bytes`, a binary file or a loaded mapping.
        device: Where the whole target ends up. `None` leaves each tensor where it is, except that
            those on `meta` are made on the CPU.
        strict: `False` only warns of missing and unexpected keys.
        key: The entry that holds the weights, or a tuple for a deeper one. For a dict target,
            `{"model": "state_dict"}` maps its names to entries.
        rename: `{old_prefix: new_prefix}` for the file's keys, or a function of the key. `*` stands for whole
            segments. A tuple on the left concatenates, and one on the right splits.
        ignore: Glob patterns of keys to leave out on both sides, after `rename`.
        adapt: `{glob: how}` to make tensors fit, after `rename`. `how` is `"overlap"`, `"transpose"`,
            `"reshape"`, or a function of `(tensor, shape)` that gives the same result each time.
        classes: Classes to trust in the state that is loaded, as in `load`.
        verify: Check checksums before anything changes.
        group: Makes the call collective: if any rank fails, all raise and none has changed.
        progress: `True` for a bar, or a function of the bytes `(done, total)`.
        limits: What the file may make this call spend.
        storage_options: For fsspec, if a file is a URL.

    Returns:
        What was renamed, excused or left out, and in `extra`, the file's other entries.

    Raises:
        MismatchError: Names, shapes or values do not fit. `target` is unchanged.
        FormatError: The file is damaged, over a limit, or no checkpoint.
        DeviceError: `device` is absent, cannot hold one of the tensors, or contradicts a parallel wrapper.

    Example:
        >>> torch.save({"net": nn.DataParallel(nn.Linear(2, 1)).state_dict(), "epoch": 3}, "last.pt")
        >>> load_into(nn.Linear(2, 1), "last.pt", device="cpu").extra["epoch"]
        3
    """
    options = LoadOptions(
        device=device,
        strict=strict,
        key=key,
        rename=rename,
        ignore=ignore,
        adapt=adapt,
        classes=list(classes) if isinstance(classes, Iterator) else classes,
        verify=verify,
        group=group,
        progress=progress,
        limits=limits,
        storage_options=storage_options,
    )
    return load_for(call_to_load(target, f, vars(options)), target, f, options)


def load_for(call: Call, target: Any, f: Any, options: LoadOptions) -> Report:
    """Carry out a load. A fix will be printed as a change to the caller's `call`."""
    ranks, strict, key = Ranks(options.group), options.strict, options.key
    with contextlib.ExitStack() as held:

        @contextlib.contextmanager
        def step(*, slow: bool = False) -> Iterator[contextlib.ExitStack]:
            with ranks.together(slow=slow), _closed_on_failure(held) as opened:
                yield opened

        sharing = Sharing(f, files := held.enter_context(Files(options.storage_options)), ranks)
        opening = open_any(f, options.limits, verify=options.verify, files=files)
        with step(slow=sharing.is_needed) as opened:
            check_order(target, f)
            rules, place = Rules(options.rename, options.ignore, options.adapt), _resolve(options.device)
            counter = opened.enter_context(reporting(options.progress, "loading"))
            if not sharing.follows:
                checkpoint = opened.enter_context(opening)
        if sharing.is_needed:
            sharing.hand_over(partial(step, slow=True))
            with step(slow=True) as opened:
                if sharing.follows:
                    checkpoint = opened.enter_context(opening)
        # Every rank has the file before any runs the caller's code, which may make collective calls of its own.
        with step() as opened:
            plan = Plan(target, Supply(checkpoint, classes=options.classes), rules, key, call)
            opened.callback(preloading.release, plan)
            plan.check_target(place, named=options.device != "auto")
            verification = Verification(plan.present, checkpoint)
        verification.agree(ranks, proceeds=(proceeds := plan.allows(strict=strict)))
        if sharing.is_needed:
            sharing.fetch(verification.remote_parts() if proceeds else {}, partial(step, slow=True))
        subject = "The model" if isinstance(target, nn.Module) else "The target"
        verdict = _Verdict(
            plan, Wording(checkpoint.label, call, key, f"{subject} was not changed."), strict, f
        )
        with step():
            with verification.running(counter) if proceeds else contextlib.nullcontext():
                if proceeds:
                    preloading.preload(plan, place)
                plan.check_values(place)
            verdict.before_loading()
        commit(plan, place, counter, ranks, verdict.after_untried_code, verdict.wording.verdict)
        plan.note_trained()
    report = verdict.report
    log.info("%s", report)
    return report


def _resolve(device: _devices.DeviceLike | None) -> torch.device | None:
    place = None if device is None else _devices.resolve(device, _devices.machine_for(device))
    if place is not None and place.type == "meta":
        raise DeviceError('device="meta" would load nothing. To check a file against a model, use diff.')
    return place


@contextlib.contextmanager
def _closed_on_failure(held: contextlib.ExitStack) -> Iterator[contextlib.ExitStack]:
    """Close the file if the block fails. That adds its name to the error, before other ranks hear of it."""
    with held.pop_all() as opened:
        yield opened
        held.push(opened.pop_all())


class _Verdict:
    """Decides whether a plan may be carried out, and makes the report or the error."""

    def __init__(self, plan: Plan, wording: Wording, strict: bool, f: Any) -> None:
        self._plan, self.wording, self._strict = plan, wording, strict
        self._file = as_argument(f, "f")
        self.report = Report()

    def before_loading(self) -> None:
        """Raise all that can be raised, warnings included, while the target is still as it was."""
        plan = self._plan
        self._refuse_mismatch()
        self.report = Report(extra=plan.extra(self._file))
        for text in plan.warnings:
            warn(text)
        if not any(job.untried for job in plan.modules.values()):
            self._conclude()

    def after_untried_code(self) -> None:
        self._plan.review_untried()
        self._refuse_mismatch()
        self._conclude()

    def _refuse_mismatch(self) -> None:
        if not self._plan.allows(strict=self._strict):
            refusal = self._plan.report(self.wording)
            raise MismatchError(str(refusal), refusal)

    def _conclude(self) -> None:
        self.report = self._plan.report(
            replace(self.wording, verdict="What matches was loaded."), self.report.extra
        )
        if not self.report.ok:
            warn(str(self.report))
