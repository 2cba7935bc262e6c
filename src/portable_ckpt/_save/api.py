"""`save` and `save_async`."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, overload

from .._errors import CheckpointError, listing, warn
from .._formats.draft import Output
from .._formats.table import Format, format_for
from .._ranks import Ranks
from .._storage.opening import label_of, path_of
from .._storage.progress import ProgressOption
from .._storage.remote import StorageOptions
from .._transfer.detaching import Room, detached
from .._transfer.layout import FolderLayout, Layout
from .._transfer.publishing import Writable, check_writable, identify, pinned
from . import background, pipeline

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class _Omitted:
    """The default of `f`. It is not None, so that an unset option cannot skip a save."""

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
    ranks = Ranks(group)
    destination = io.BytesIO() if f is _AS_BYTES and group is None and not sharded else f
    with ranks.together():
        _check_torch_options(
            pickle_module, pickle_protocol, _use_new_zipfile_serialization, _disable_byteorder_record
        )
    _, lay_out = _capture(obj, destination, ranks, sharded, pickle_modules, pickle_protocol)
    layout = lay_out()
    pipeline.publish(layout, destination, ranks, progress, storage_options)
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
    root, lay_out = _capture(obj, f, alone := Ranks(None), False, pickle_modules, 2)

    def prepare(room: Room) -> Callable[[], None]:
        layout = detached(root, lay_out, room)  # type: ignore[arg-type]
        return partial(
            pipeline.publish, layout, pinned(f), alone, progress, storage_options, after_pending=False
        )

    return background.submit(identify(f), label_of(f), prepare)


def _capture(
    obj: Any, f: Any, ranks: Ranks, sharded: bool, pickle_modules: bool, protocol: int
) -> tuple[Any, Callable[[], Layout | FolderLayout]]:
    """The state, and a function that does all else that comes before the first byte, warnings included."""
    with pipeline.refusals(f):
        with ranks.together():
            check_writable(f)
            format = format_for(f, sharded=sharded)
        elsewhere = _compare_requests(ranks, format, pickle_modules, f)
        draft = pipeline.capture(obj, ranks, format, pickle_modules=pickle_modules, protocol=protocol)

    def lay_out() -> Layout | FolderLayout:
        with pipeline.refusals(f):
            output = pipeline.lay_out(draft, format)
        with ranks.together():  # a warning may have been made an error
            if ranks.is_first:
                _warn_of_losses(output, f, pickle_modules)
                if elsewhere is not None:
                    warn(
                        f"A group saves one checkpoint, to {label_of(f)}. Rank {elsewhere}'s path is not written to."
                    )
        return output.layout

    return draft.root, lay_out


def _compare_requests(ranks: Ranks, format: Format, pickle_modules: bool, f: Any) -> int | None:
    """Refuse ranks that were asked for different things. Returns a rank that was given another path."""
    if ranks.size == 1:
        return None
    asked = format.kind.value + (" with pickle_modules" if pickle_modules else "")
    requests = dict(zip(ranks.members, ranks.gather((asked, path_of(f)))))
    first_asked, first_path = requests[first := ranks.members[0]]
    for rank, (other, _) in requests.items():
        if other != first_asked:
            raise CheckpointError(
                f"Rank {rank} was asked for {other}, and rank {first} for {first_asked}. Pass every rank the "
                "same path and options."
            )
    return next((rank for rank, (_, path) in requests.items() if path and path != first_path), None)


def _warn_of_losses(output: Output, f: Any, pickle_modules: bool) -> None:
    if output.foreign and not pickle_modules:  # with it, the caller knows that loading will need classes
        warn(
            f"{label_of(f)} holds objects that a default load will not bring back: {listing(output.foreign)}. "
            "Save plain data instead, or load with classes=[...]."
        )
    if output.separated:
        warn(
            f"{listing(output.separated)} in {label_of(f)} will no longer share memory with another tensor: the format "
            "cannot express how they do, so they are stored apart."
        )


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
