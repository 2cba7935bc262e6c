"""`save` and `save_async`."""

from __future__ import annotations

import io
import pickle
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, overload

from .._ranks import Ranks
from .._storage.progress import ProgressOption
from .._storage.remote import StorageOptions
from .._transfer.publishing import Writable
from . import by_torch
from .options import Options, request_for
from .pipeline import capture, lay_out, publish, publish_later, rewrite

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup


class _Omitted:
    """The default of `f`. It is not None, so that an unset option cannot skip a save."""

    def __repr__(self) -> str:
        return "<bytes>"


_AS_BYTES: Any = _Omitted()


@overload
def save(
    obj: Any,
    *,
    pickle_module: Any = ...,
    pickle_protocol: int = ...,
    _use_new_zipfile_serialization: bool = ...,
    _disable_byteorder_record: bool = ...,
    pickle_modules: bool = ...,
    classes: Collection[type] = ...,
    trainable_only: bool = ...,
    dtype: torch.dtype | None = ...,
    metadata: Mapping[str, str] | None = ...,
    example: Any = ...,
    progress: ProgressOption = ...,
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
    classes: Collection[type] = ...,
    group: ProcessGroup | None = ...,
    sharded: bool = ...,
    sync: bool = ...,
    trainable_only: bool = ...,
    dtype: torch.dtype | None = ...,
    metadata: Mapping[str, str] | None = ...,
    example: Any = ...,
    progress: ProgressOption = ...,
    storage_options: StorageOptions = ...,
) -> None: ...
def save(
    obj: Any,
    f: Writable = _AS_BYTES,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    *,
    pickle_modules: bool = False,
    classes: Collection[type] = (),
    group: ProcessGroup | None = None,
    sharded: bool = False,
    sync: bool = True,
    trainable_only: bool = False,
    dtype: torch.dtype | None = None,
    metadata: Mapping[str, str] | None = None,
    example: Any = None,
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
        pickle_module: As in `torch.save`. With another than `pickle`, torch makes the file's bytes.
        pickle_protocol: 2 to 5. Plain `torch.load` reads only 2 without running code.
        pickle_modules: Pickle modules whole, as `torch.save` does, but without their wrappers.
        classes: Pickle the objects of these classes whole, though they have a state dict.
        group: Makes the call collective, and gathers sharded state. Without it no other rank is
            involved, so `if rank == 0: save(...)` cannot hang.
        sharded: Write a `torch.distributed.checkpoint` folder, each rank its own part.
        sync: `False` does not wait for the disk. A crash of the process is as harmless as ever, but a power cut
            soon afterwards may damage the new file when the old one is gone.
        trainable_only: Leave out the modules' frozen parameters. `load_into` checks that the model has them already.
        dtype: Cast floating-point weights, but not an optimizer's state. An overflow is refused.
        metadata: Text by name, which `inspect` shows.
        example: An input for the model: a tensor, a tuple of arguments or a dict of keywords. For a dict `obj`, a dict
            of those by the modules' names. The file then holds that input, and `load_into` checks the model's outputs.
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
        if pickle_protocol not in (2, 3, 4, 5, -1):
            raise ValueError(f"pickle_protocol must be 2, 3, 4 or 5, not {pickle_protocol!r}.")
        options = Options(
            pickle_modules=pickle_modules,
            classes=classes,
            sharded=sharded,
            sync=sync,
            trainable_only=trainable_only,
            dtype=dtype,
            metadata=metadata,
            example=example,
            progress=progress,
            storage_options=storage_options,
        )
    layout = _use_new_zipfile_serialization, _disable_byteorder_record
    if reason := by_torch.reason_for(pickle_module, *layout):
        arguments = pickle_module or pickle, pickle_protocol, *layout
        by_torch.save(obj, destination, options, reason, *arguments, in_group=group is not None)
    else:
        request = request_for(destination, ranks, options, pickle_protocol)
        state = capture(obj, request)
        draft = rewrite(state, request)
        publish(lay_out(draft, request), request)
    return destination.getvalue() if f is _AS_BYTES else None  # type: ignore[union-attr]


def save_async(
    obj: Any,
    f: Writable,
    *,
    pickle_modules: bool = False,
    classes: Collection[type] = (),
    group: ProcessGroup | None = None,
    sharded: bool = False,
    sync: bool = True,
    trainable_only: bool = False,
    dtype: torch.dtype | None = None,
    metadata: Mapping[str, str] | None = None,
    example: Any = None,
    progress: ProgressOption = None,
    storage_options: StorageOptions = None,
) -> Future[None]:
    """Like `save`, but return as soon as the state has been copied, so that training may go on.

    Saves land in the order of the calls, and finish before the process exits. At most two are
    pending: a third call waits. What cannot be pickled raises here. A failure to write reaches you
    through the future, and is logged if you never ask. With `group`, training's own collectives may go
    on meanwhile, and a failure on one rank reaches every rank's future.

    Example:
        >>> pending = save_async(nn.Linear(2, 1), "last.pt")
        >>> pending.result()
        >>> list(load("last.pt"))
        ['weight', 'bias']
    """
    ranks = Ranks(group)
    with ranks.together():
        options = Options(
            pickle_modules=pickle_modules,
            classes=classes,
            sharded=sharded,
            sync=sync,
            trainable_only=trainable_only,
            dtype=dtype,
            metadata=metadata,
            example=example,
            progress=progress,
            storage_options=storage_options,
        )
    request = request_for(f, ranks, options)
    state = capture(obj, request)
    return publish_later(rewrite(state, request), request)
