"""`torch.load` and `torch.save` within `patched`: our `load` and `save`, with the meaning that torch's callers expect.

The first argument of each is the function that has been replaced.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from typing import Any

from .. import _load
from .._core import torch_settings
from .._core.errors import CheckpointError, Fault, FormatError, facts_of, may_be_sound
from .._core.limits import Limits
from .._formats import writers
from .._formats.draft import Draft, Output
from .._formats.manifest import Manifest
from .._formats.opened import Kind
from .._ranks import Ranks
from .._save import by_torch
from .._save.options import Options, Request
from .._save.pipeline import publish
from .._storage.opening import path_of
from .._storage.system import is_open_for_writing
from .._transfer import background
from .._transfer.publishing import publish_stream

# A file that may run code can spend anything anyway.
_NO_LIMITS = Limits(pickle_bytes=1 << 60, depth=1 << 30, objects=1 << 50, expansion=1 << 30)


class UnpicklingError(FormatError, pickle.UnpicklingError):
    """A `FormatError` that callers of `torch.load` catch as they catch torch's own error."""


class EmptyFileError(FormatError, EOFError):
    """The same, for an empty file, or a stream that holds no further checkpoint."""


def load(
    torchs: Callable[..., Any],
    /,
    f: Any,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    trusted = torch_settings.trusts_file(weights_only, pickle_module)
    request = _load.Request(
        map_location=map_location,
        pickle_module=pickle_module,
        trusted=trusted,
        mmap=mmap,
        limits=_NO_LIMITS if trusted else None,
        pickle_options=pickle_load_args,
        allows_stand_ins=False,
    )
    if not _is_file(f, "read") or request.problem() or torch_settings.makes_fake_tensors():
        return torchs(f, map_location, pickle_module, weights_only=not trusted, mmap=mmap, **pickle_load_args)
    try:
        return _load.load_for(_literal(f), request)
    except CheckpointError as error:
        if (theirs := _as_torch_raises(error, trusted)) is error:
            raise
        raise theirs.with_traceback(theirs.__traceback__ or error.__traceback__) from None


def _as_torch_raises(error: CheckpointError, trusted: bool) -> BaseException:
    """An error that a caller's `except` catches if it would catch torch's."""
    if trusted and type(error) is CheckpointError and error.__cause__ is not None:
        return error.__cause__  # from the file's own code, or from importing it
    if error._needs_trust:
        return UnpicklingError(f"Weights only load failed. {error}")
    if not isinstance(error, FormatError) or may_be_sound(error):
        return error
    theirs = (EmptyFileError if error._fault is Fault.EMPTY else UnpicklingError)(
        BaseException.__str__(error)
    )
    vars(theirs).update(facts_of(error))
    return theirs


def save(
    torchs: Callable[..., Any],
    /,
    obj: Any,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
) -> None:
    arguments = pickle_module, pickle_protocol, _use_new_zipfile_serialization, _disable_byteorder_record
    f = _literal(f)
    # A rename would leave the caller's open file, such as a `NamedTemporaryFile`, with the old content.
    if not _is_file(f, "write") or ((path := path_of(f)) and is_open_for_writing(path)):
        torchs(obj, f, *arguments)
    elif (output := _laid_out(obj, *arguments)) is not None:
        publish(output.layout, Request(f, Ranks(None), Options(), Kind.TORCH_ZIP))
    else:
        background.wait_for(f)
        publish_stream(lambda stream: torchs(obj, stream, *arguments), f, None, sync=True)


def _laid_out(obj: Any, module: Any, protocol: int, zipfile: bool, no_byteorder: bool) -> Output | None:
    """The object as it is, with modules and their wrappers whole. None if torch must encode it, or refuse it."""
    if not hasattr(module, "Pickler") or protocol not in (2, 3, 4, 5, -1):
        return None
    if by_torch.reason_for(module, zipfile, no_byteorder):
        return None
    draft = Draft(obj, Manifest(), protocol)
    draft.alignment, draft.checksums = torch_settings.alignment(), torch_settings.wants_checksums()
    try:
        output = writers.lay_out(draft, Kind.TORCH_ZIP)
    except CheckpointError:  # such as for a tensor on meta, one rank's shard, or a lambda
        return None
    return None if output.separated else output


def _is_file(f: Any, method: str) -> bool:
    return isinstance(f, (str, os.PathLike)) or hasattr(f, method)


def _literal(f: Any) -> Any:
    """To torch, a path that starts with `~` lies in the working folder."""
    is_path = isinstance(f, (str, os.PathLike))
    return os.path.join(os.curdir, path) if is_path and (path := os.fsdecode(f)).startswith("~") else f
