"""`save`."""

from __future__ import annotations

import io
import pickle
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any, overload

from ._errors import CheckpointError, listing, log, warn
from ._formats import pickler, safetensors, zip_writer
from ._formats.manifest import Manifest
from ._state import wrappers
from ._state.capture import Capture
from ._storage import background
from ._storage.opening import label_of, path_of
from ._storage.progress import ProgressOption, reporting
from ._storage.publishing import Writable, check_writable, identify, pinned, publish
from ._storage.writing import Layout


class _Omitted:
    def __repr__(self) -> str:
        return "<bytes>"


_AS_BYTES: Any = _Omitted()


@overload
def save(
    obj: Any, *, pickle_modules: bool = ..., progress: ProgressOption = ..., **torch_options: Any
) -> bytes: ...
@overload
def save(
    obj: Any,
    f: Writable,
    pickle_module: Any = ...,
    pickle_protocol: int = ...,
    _use_new_zipfile_serialization: bool = ...,
    _disable_byteorder_record: bool = ...,
    *,
    pickle_modules: bool = ...,
    progress: ProgressOption = ...,
) -> None: ...
def save(  # type: ignore[misc]
    obj: Any,
    f: Writable = _AS_BYTES,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    *,
    pickle_modules: bool = False,
    progress: ProgressOption = None,
) -> bytes | None:
    """Write a checkpoint that opens on any machine. A failed save leaves the old file whole.

    Args:
        obj: What `torch.save` takes. In any nest of dicts, lists and tuples, a module is stored as
            its state dict without wrappers, and anything else with `state_dict` and
            `load_state_dict` as its state. Nothing in `obj` is moved or changed.
        f: A path or a binary file. Leave it out to get the checkpoint as `bytes`. A path that ends
            in `.safetensors` gets that format.
        pickle_module: For `torch.save`'s sake. Only `pickle` is accepted.
        pickle_protocol: 2 to 5. Plain `torch.load` reads only 2 without running code.
        pickle_modules: Pickle modules whole, as `torch.save` does, but without their wrappers.
        progress: `True` for a bar, or a function of the bytes `(done, total)`.

    Raises:
        CheckpointError: Something cannot be pickled, or a tensor has no data.

    Example:
        >>> save({"model": nn.DataParallel(nn.Linear(2, 1)), "epoch": 3}, "last.pt")
        >>> list(torch.load("last.pt", weights_only=True)["model"])
        ['weight', 'bias']
    """
    _check_torch_options(
        pickle_module, pickle_protocol, _use_new_zipfile_serialization, _disable_byteorder_record
    )
    destination = io.BytesIO() if f is _AS_BYTES else f
    check_writable(destination)
    layout = _encode(obj, f, pickle_protocol, pickle_modules)
    background.wait_for(lambda: identify(destination))
    _write(layout, destination, progress)
    return destination.getvalue() if f is _AS_BYTES else None  # type: ignore[union-attr]


def save_async(
    obj: Any, f: Writable, *, pickle_modules: bool = False, progress: ProgressOption = None
) -> Future[None]:
    """Like `save`, but return as soon as the state has been copied, so that training may go on.

    Saves land in the order of the calls, and finish before the process exits. At most two are
    pending: a third call waits. What cannot be pickled raises here. A failure to write reaches you
    through the future, and is logged if you never ask.

    Example:
        >>> pending = save_async(nn.Linear(2, 1), "last.pt")
        >>> pending.result()
        >>> list(load("last.pt"))
        ['weight', 'bias']
    """
    check_writable(f)
    layout, destination = _encode(obj, f, 2, pickle_modules), pinned(f)
    return background.submit(layout, identify(f), label_of(f), lambda: _write(layout, destination, progress))


def _write(layout: Layout, f: Any, progress: ProgressOption) -> None:
    with reporting(progress, "saving") as counter:
        publish(layout, f, counter)
    log.debug("saved %s", label_of(f))


def _encode(obj: Any, f: Any, protocol: int, pickle_modules: bool) -> Layout:
    label, state = label_of(f), Capture(obj, keep_modules=pickle_modules)
    manifest = Manifest()
    for path, module in state.modules.items():
        manifest.modules[path] = type(wrappers.peel(module)).__name__
        manifest.wrappers[path] = wrappers.describe(module)
    foreign: Collection[str] = ()
    try:
        if (path_of(f) or "").endswith(".safetensors"):
            layout, separated = safetensors.lay_out(state.root, manifest)
        else:
            pickled = pickler.dump(state.root, protocol, wrappers.peel)
            layout, separated, foreign = (
                zip_writer.lay_out(pickled, manifest),
                pickled.separated,
                pickled.foreign,
            )
    except CheckpointError as error:
        raise CheckpointError(f"Cannot save {label}: {error} Nothing was written.") from error.__cause__
    if foreign and not pickle_modules:
        warn(
            f"{label} holds objects that a default load will not bring back: {listing(foreign)}. "
            "Save plain data instead, or load with classes=[...]."
        )
    if separated:
        warn(
            f"{listing(separated)} in {label} will no longer share memory with another tensor: the format "
            "cannot express how they do, so they are stored apart."
        )
    return layout


def _check_torch_options(module: Any, protocol: int, zipfile: bool, no_byteorder: bool) -> None:
    if module not in (pickle, None):
        raise ValueError("pickle_module is not supported: checkpoints are written with the standard pickle.")
    if protocol not in (2, 3, 4, 5, -1):
        raise ValueError(f"pickle_protocol must be 2, 3, 4 or 5, not {protocol!r}.")
    if not zipfile:
        raise ValueError(
            "_use_new_zipfile_serialization=False is not supported: that format has no checksums."
        )
    if no_byteorder:
        raise ValueError("_disable_byteorder_record=True is not supported: the file would not be portable.")
