"""`load_into`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .. import _devices
from .._building.trust import Classes
from .._building.values import CheckpointSupply
from .._errors import DeviceError, MismatchError, log, warn
from .._limits import Limits
from .._matching.report import Report
from .._matching.rules import Ignore, Rename, Rules
from .._ranks import Ranks
from .._state.capture import Stateful
from .._storage.opening import Readable
from .._storage.progress import Progress, ProgressOption, reporting
from .._storage.remote import StorageOptions
from .plan import Plan
from .report_text import Wording, call_to_load
from .sources import open_any
from .targets import leaves


def load_into(
    target: nn.Module | Stateful | Mapping[Any, Any],
    f: Readable | Mapping[Any, Any],
    *,
    device: _devices.DeviceLike | None = None,
    strict: bool = True,
    key: Any = None,
    rename: Rename = None,
    ignore: Ignore = (),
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
            them, whose names choose the file's entries.
        f: A path, a URL, `bytes`, a binary file or a loaded mapping.
        device: Where the whole target ends up. `None` leaves each tensor where it is, except that
            those on `meta` are made on the CPU.
        strict: `False` only warns of missing and unexpected keys.
        key: The entry that holds the weights, or a tuple for a deeper one. For a dict target,
            `{"model": "state_dict"}` maps its names to entries.
        rename: `{old_prefix: new_prefix}` for the file's keys, or a function of the key.
        ignore: Glob patterns of keys to leave out on both sides, after `rename`.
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
        DeviceError: `device` is absent, or contradicts a parallel wrapper.

    Example:
        >>> torch.save({"net": nn.DataParallel(nn.Linear(2, 1)).state_dict(), "epoch": 3}, "last.pt")
        >>> load_into(nn.Linear(2, 1), "last.pt", device="cpu").extra["epoch"]
        3
    """
    ranks = Ranks(group)
    with contextlib.ExitStack() as held:
        with ranks.together(), contextlib.ExitStack() as opened:
            dict(leaves(target))  # refuse a wrong target before opening anything
            rules, place = Rules(rename, ignore), _resolve(device)
            classes = list(classes) if isinstance(classes, Iterator) else classes
            call = call_to_load(
                target,
                f,
                device=device,
                strict=strict,
                classes=classes,
                verify=verify,
                group=group,
                limits=limits,
                storage_options=storage_options,
            )
            counter = opened.enter_context(reporting(progress, "loading"))
            checkpoint = opened.enter_context(open_any(f, limits, storage_options=storage_options))
            plan = Plan(target, CheckpointSupply(checkpoint, classes=classes, verify=verify), rules, key)
            subject = "The model" if isinstance(target, nn.Module) else "The target"
            wording = Wording(checkpoint.label, call, key, f"{subject} was not changed.")
            if place is not None:
                plan.check_device(place)
            report = _check(plan, wording, counter, ranks, strict=strict)
            held.push(opened.pop_all())
        plan.commit(place, counter, ranks)
    log.info("%s", report)
    return report


def _resolve(device: _devices.DeviceLike | None) -> torch.device | None:
    place = None if device is None else _devices.resolve(device, _devices.this_machine())
    if place is not None and place.type == "meta":
        raise DeviceError('device="meta" would load nothing. To check a file against a model, use diff.')
    return place


def _check(plan: Plan, wording: Wording, progress: Progress, ranks: Ranks, *, strict: bool) -> Report:
    """Raise all that can be raised, warnings included, while the target is still as it was."""
    if plan.allows(strict=strict):
        plan.verify(progress, ranks)
    plan.check_values()
    if not plan.allows(strict=strict):
        refusal = plan.report(wording)
        raise MismatchError(str(refusal), refusal)
    report = plan.report(
        replace(wording, verdict="What matches was loaded."), plan.extra(wording.call.positional[1])
    )
    for text in plan.warnings + [str(report)] * (not report.ok):
        warn(text)
    return report
