"""`load_into`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .. import _devices
from .._building.trust import Classes
from .._building.values import ValueLoader
from .._core.errors import DeviceError, log
from .._core.limits import Limits
from .._matching.fix import Call
from .._matching.report import Report
from .._matching.rules import Adapt, Ignore, Rename, Rules
from .._ranks import Ranks
from .._state.capture import Stateful
from .._steps.latest import latest_if_run
from .._storage.opening import Files, Readable
from .._storage.progress import ProgressOption, reporting
from .._storage.remote import StorageOptions
from .._transfer.sharing import open_in_turn
from . import verifying
from .commit import commit
from .planning.arguments import check_order, describe, open_any
from .planning.plan import Plan
from .planning.report_text import call_to_load
from .verdict import Verdict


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
    example: Any = None
    check: bool = True
    group: torch.distributed.ProcessGroup | None = None
    progress: ProgressOption = None
    limits: Limits | None = None
    storage_options: StorageOptions = None


def load_into(
    target: nn.Module | Stateful | Mapping[Any, Any],
    f: Readable | nn.Module | Mapping[Any, Any],
    *,
    device: _devices.DeviceLike | None = None,
    strict: bool = True,
    key: Any = None,
    rename: Rename = None,
    ignore: Ignore = (),
    adapt: Adapt = None,
    classes: Classes = (),
    verify: bool = True,
    example: Any = None,
    check: bool = True,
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
        f: A path, a URL, `bytes`, a binary file, a loaded mapping or a live module. The folder of a `Run`
            stands for its latest sound checkpoint.
        device: Where the whole target ends up. `None` leaves each tensor where it is, except that
            those on `meta` are made on the CPU.
        strict: `False` only warns of missing and unexpected keys.
        key: The entry that holds the weights, as in `load`: `"ema"`, or `"model.encoder"` for a part of a state
            dict. For a dict target, `{"model": "state_dict"}` maps its names to entries.
        rename: `{old_prefix: new_prefix}` for the file's keys, or a function of the key. `*` stands for whole
            segments. A tuple on the left concatenates, and one on the right splits.
        ignore: Glob patterns of keys to leave out on both sides, after `rename`.
        adapt: `{glob: how}` to make tensors fit, after `rename`. `how` is `"overlap"`, `"transpose"`,
            `"reshape"`, or a function of `(tensor, shape)` that gives the same result each time.
        classes: Classes to trust in the state that is loaded, as in `load`.
        verify: Check checksums before anything changes.
        example: If `f` is a live module, an input on which the two are compared, as in `save`.
        check: If the checkpoint has an example, run it after loading, and compare each layer's output.
        group: Makes the call collective: if any rank fails, all raise and none has changed.
        progress: `True` for a bar, or a function of the bytes `(done, total)`.
        limits: What the file may make this call spend.
        storage_options: For fsspec, if a file is a URL.

    Returns:
        What was renamed, excused or left out, and in `extra`, the file's other entries.

    Raises:
        MismatchError: Names, shapes or values do not fit, and `target` is unchanged. Or the outputs on the
            example differ, and `target` has been loaded.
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
        example=example,
        check=check,
        group=group,
        progress=progress,
        limits=limits,
        storage_options=storage_options,
    )
    f = latest_if_run(f, storage_options, limits, verify=verify, ranks=Ranks(group))
    return load_for(call_to_load(target, f, vars(options)), target, f, options)


def load_for(call: Call, target: Any, f: Any, options: LoadOptions) -> Report:
    """Carry out a load. A fix will be printed as a change to the caller's `call`."""
    ranks = Ranks(options.group)
    with contextlib.ExitStack() as held:
        with ranks.together():
            described = describe(target, options.key)
            check_order(target, f)
            rules, device = Rules(options.rename, options.ignore, options.adapt), _resolve(options.device)
            progress = held.enter_context(reporting(options.progress, "loading"))
        files = held.enter_context(Files(options.storage_options))
        opening = open_any(
            f, options.limits, verify=options.verify, files=files, example=options.example, **described.view
        )
        checkpoint = open_in_turn(f, files, ranks, lambda: held.enter_context(opening))
        # Every rank has the file before any runs the caller's code, which may make collective calls of its own.
        with ranks.together(), checkpoint.naming_errors():
            plan = Plan(
                described, ValueLoader(checkpoint, classes=options.classes), rules, call, check=options.check
            )
            held.callback(verifying.release, plan)
            plan.check_target(device, named=options.device != "auto")
        verifying.verify(plan, device, progress, ranks, strict=options.strict)
        verdict = Verdict(plan, f, strict=options.strict)
        verdict.refuse_unless_it_fits(ranks)
        commit(plan, device, progress, ranks, verdict)
        verdict.check_outputs(ranks)
    log.info("%s", verdict.report)
    return verdict.report


def _resolve(device: _devices.DeviceLike | None) -> torch.device | None:
    place = None if device is None else _devices.resolve(device, _devices.machine_for(device))
    if place is not None and place.type == "meta":
        raise DeviceError('device="meta" would load nothing. To check a file against a model, use diff.')
    return place
