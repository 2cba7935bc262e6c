"""Saves whose bytes only torch can make. They still get our capture, and replace a file atomically."""

from __future__ import annotations

import copy
import pickle
from typing import IO, Any

from torch import Tensor, nn

from .._core import torch_settings
from .._core.errors import listing, warn
from .._core.nests import map_nest
from .._formats.opened import Kind
from .._formats.writers import format_for
from .._state import wrappers
from .._state.capture import Capture
from .._storage.opening import label_of
from .._storage.progress import reporting
from .._storage.threads import others_may_be_training
from .._transfer import background
from .._transfer.publishing import check_writable, publish_stream
from .options import Options, refusals

_KNOWN = ("torch", "portable_ckpt")  # nobody expects their optimizers and the like as objects


def reason_for(module: Any, zipfile: bool, no_byteorder: bool) -> str | None:
    """The argument or setting that needs torch's own encoding, if there is one."""
    if module is not None and not hasattr(module, "Pickler"):
        raise ValueError(f"pickle_module is a module with a Pickler, such as dill, not {module!r:.60}.")
    reasons = {
        "pickle_module": module not in (pickle, None),
        "_use_new_zipfile_serialization=False": not zipfile,
        "_disable_byteorder_record=True": no_byteorder,
        "skip_data": torch_settings.skips_data(),
    }
    return next(filter(reasons.get, reasons), None)


def save(obj: Any, f: Any, options: Options, reason: str, *arguments: Any, in_group: bool) -> None:
    """`arguments` are those of `torch.save` after the file."""
    ours = {name: getattr(options, name) for name in ("sharded", "trainable_only", "dtype", "metadata")}
    check_writable(f)
    ours |= {
        "example": options.example is not None,
        "group": in_group,
        "a path of another format": format_for(f) is not Kind.TORCH_ZIP,
    }
    if other := next(filter(ours.get, ours), None):
        raise ValueError(
            f"{reason} leaves the encoding to torch, so it cannot go with {other}. Leave one out."
        )
    with refusals(f):
        captured = Capture(obj, whole=options.whole)
    state = map_nest(lambda _, x: wrappers.peel(x) if isinstance(x, nn.Module) else x, captured.root)
    # Such a file has no record of ours, from which a load could tell that it returns a state and no object.
    kinds = [type(wrappers.peel(x) if isinstance(x, nn.Module) else x) for x in captured.stateful.values()]
    if names := [
        kind.__name__
        for kind in kinds
        if (
            reason == "pickle_module"
            if issubclass(kind, nn.Module)
            else kind.__module__.split(".")[0] not in _KNOWN
        )
    ]:
        warn(
            f"{label_of(f)} holds only the state of a {listing(dict.fromkeys(names), 3)}, not the object. For that, "
            f"save with classes=[{names[0]}]. Otherwise, save its state_dict()."
        )

    # torch takes a tensor's checksum and its bytes at different times.
    if others_may_be_training() and reason != "skip_data":
        state = _copied(state)

    def write(stream: IO[bytes]) -> None:
        torch_settings.SAVE(state, stream, *arguments)

    background.wait_for(f)
    with reporting(options.progress, "saving"):
        publish_stream(write, f, options.storage_options, sync=options.sync)


def _copied(state: Any) -> Any:
    """The state with copies of its tensors and modules. Tensors that share memory still do."""
    memo: dict[int, Any] = {}

    def copied(_: object, value: Any) -> Any:
        is_trained = isinstance(value, nn.Module) or (isinstance(value, Tensor) and value.is_leaf)
        return copy.deepcopy(value, memo) if is_trained else value

    return map_nest(copied, state)
