"""`save`."""

from __future__ import annotations

import io
import pickle
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, overload

from .._errors import log
from .._ranks import Ranks
from .._state.capture import Capture
from .._storage.opening import label_of
from .._storage.progress import ProgressOption, reporting
from .._storage.remote import StorageOptions
from .._transfer.layout import Layout
from .._transfer.publishing import Writable, check_writable, identify, pinned, publish
from . import background
from .collective import save_gathered, save_sharded
from .encoding import encode, refusals
from .gathering import GroupCapture

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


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
    group: ProcessGroup | None = ...,
    sharded: bool = ...,
    progress: ProgressOption = ...,
    storage_options: StorageOptions = ...,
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
    group: ProcessGroup | None = None,
    sharded: bool = False,
    progress: ProgressOption = None,
    storage_options: StorageOptions = None,
) -> bytes | None:
    """Write a checkpoint that opens on any machine. A failed save leaves the old file whole.

    Args:
        obj: What `torch.save` takes. In any nest of dicts, lists and tuples, a module is stored as
            its state dict without wrappers, and anything else with `state_dict` and
            `load_state_dict` as its state. Nothing in `obj` is moved or changed.
        f: A path, a URL or a binary file. Leave it out to get the checkpoint as `bytes`. A path that ends
            in `.safetensors` gets that format.
        pickle_module: For `torch.save`'s sake. Only `pickle` is accepted.
        pickle_protocol: 2 to 5. Plain `torch.load` reads only 2 without running code.
        pickle_modules: Pickle modules whole, as `torch.save` does, but without their wrappers.
        group: Makes the call collective, and gathers sharded state. Without it no other rank is
            involved, so `if rank == 0: save(...)` cannot hang.
        sharded: Write a `torch.distributed.checkpoint` folder, each rank its own part.
        progress: `True` for a bar, or a function of the bytes `(done, total)`.
        storage_options: For fsspec, if `f` is a URL.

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
    ranks = Ranks(group)
    destination = io.BytesIO() if f is _AS_BYTES and group is None and not sharded else f

    def write(layout: Layout) -> None:
        background.wait_for(lambda: identify(destination))
        _write(layout, destination, progress, storage_options)

    with ranks.together():
        check_writable(destination)
    if group is None and not sharded:
        write(_encode(obj, f, pickle_protocol, pickle_modules))
    elif sharded:
        save_sharded(GroupCapture(obj, ranks, keep_modules=pickle_modules), f, ranks, progress)
    else:
        save_gathered(GroupCapture(obj, ranks, keep_modules=pickle_modules), f, ranks, pickle_protocol, write)
    return destination.getvalue() if f is _AS_BYTES else None  # type: ignore[union-attr]


def save_async(
    obj: Any,
    f: Writable,
    *,
    pickle_modules: bool = False,
    progress: ProgressOption = None,
    storage_options: StorageOptions = None,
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
    return background.submit(
        layout, identify(f), label_of(f), lambda: _write(layout, destination, progress, storage_options)
    )


def _encode(obj: Any, f: Any, protocol: int, pickle_modules: bool) -> Layout:
    with refusals(f):
        return encode(Capture(obj, keep_modules=pickle_modules), f, protocol)


def _write(layout: Layout, f: Any, progress: ProgressOption, storage_options: StorageOptions) -> None:
    with reporting(progress, "saving") as counter:
        publish(layout, f, counter, storage_options)
    log.debug("saved %s", label_of(f))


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
