"""Opening a file or a folder: taking off its containers, and telling its format from its content.

Only torch's zip format is imported with this module. Each other format is imported when a file turns out to have it.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from .._core import compat
from .._core.errors import FormatError, dotted, listing
from .._core.limits import OverLimit
from .._core.nests import members as members_of
from .._core.tree import Ref, Source, walk
from .._storage.opening import is_url, path_of
from .._storage.sources import BytesSource
from . import diagnosis, signatures
from .containers import compression, zip_index
from .opened import Contents, Kind, Members, ReadState, check_structure
from .torch import torch_zip


def open_file(f: Any, context: ReadState) -> Contents:
    path = path_of(f)
    names = context.files.names_at(path) if path and is_url(path) else None
    if path and (names is not None or os.path.isdir(path)):
        from . import detect_folder

        return detect_folder.open_folder(path, names, context, _opener(context))
    source, name = context.open_beside(f), os.path.basename(path or "")
    # A file of chunks would pass for its first chunk, and the outline for a checkpoint of markers.
    if signatures.is_only_of_sharded_folder(name):
        raise FormatError("it is only one file of a sharded folder. Pass the folder.")
    if signatures.is_index(source):
        return _open_index(source, path, context)
    contents = _open(source, context, outermost=True)
    if signatures.is_one_ranks(name):
        contents.caveats.append("it is one rank's part of a checkpoint: pass its folder for the whole")
    return contents


def _open_index(source: Source, path: str | None, context: ReadState) -> Contents:
    from . import detect_folder

    if path is None:
        raise FormatError("it is an index of shards, which lie beside it. Pass its path, or its folder's.")
    return detect_folder.open_index(source, os.path.dirname(path) or os.curdir, context, _opener(context))


def _opener(context: ReadState) -> partial[Contents]:
    return partial(_open, context=context, outermost=True)


def open_embedded(contents: Contents, context: ReadState) -> None:
    """In a file with no tensors, open the checkpoints that it holds as bytes, as a pickle of skorch's does."""
    if contents.manifest.version is not None or any(isinstance(node, Ref) for node in walk(contents.root)):
        return
    for node in [node for node in walk(contents.root) if isinstance(node, (dict, list))]:
        for key, value in list(members_of(node)):
            if (
                type(value) is bytes
                and b"_rebuild_" in value
                and not dotted([key]).endswith(compat.EXTRA_STATE)
            ):
                context.budget.spend(len(value), "shared data")
                with contextlib.suppress(FormatError):  # bytes may be anything
                    if inner := _recognise(BytesSource(value), context, outermost=False):
                        check_structure(inner.root, context.limits)
                        node[key] = inner.root
                        contents.remarks.append(f"the bytes of {listing([key])} are read as a checkpoint")


def _open(source: Source, context: ReadState, *, outermost: bool) -> Contents:
    try:
        contents = _recognise(source, context, outermost=outermost)
    except FormatError as error:
        raise diagnosis.of_transfer(source) or error from error.__cause__
    if contents is None:
        raise diagnosis.of_unknown(source)
    return contents


def _recognise(
    source: Source, context: ReadState, *, outermost: bool, packed: bool = False
) -> Contents | None:
    """Open a source, or give None if it is no checkpoint. Only the outermost may be an archive of others."""
    contents: Contents | None = None
    if (open_bare := _bare_format(source)) is not None:
        contents = open_bare(source, context)
    elif listed := _list_members(source, context):
        kind, members, end = listed
        contents = _open_torch_archive(members, context)
        if contents is None and outermost:  # a folder may lie at any depth, and beside other checkpoints
            contents = _open_archive(kind, members, context)
        if contents is not None:
            contents.end = end
    elif not packed and (method := compression.kind_of(source.read(0, 16))):
        inner, end = compression.decompress(source, method, context)
        contents = _recognise(inner, context, outermost=outermost, packed=True)
        if contents is None and outermost:
            raise FormatError(f"inside its {method} compression, {diagnosis.of_unknown(inner)}")
        if contents is not None:
            contents.end, contents.checksummed = end, True
            contents.description += f", in {method}"
    if contents is not None and contents.source is None:
        contents.source = source
    return contents


def _bare_format(source: Source) -> Callable[[Source, ReadState], Contents] | None:
    """The function that opens a file which is no zip or tar, and is not compressed."""
    if signatures.is_safetensors(source):  # it starts with a length, which may look like any other signature
        from .safetensors import open_safetensors

        return open_safetensors
    if signatures.is_torch_stream(source):
        from .torch.legacy import open_stream

        return open_stream
    if signatures.is_pickle(source):
        from .torch.plain_pickle import open_pickle

        return open_pickle
    return None


def _open_torch_archive(members: Members, context: ReadState) -> Contents | None:
    """Open a zip or a tar that torch wrote."""
    if signatures.is_torch_tar(members):
        from .torch.legacy import open_tar

        return open_tar(members, context)
    if (top := torch_zip.archive_folder(members)) is not None:
        return torch_zip.open_archive(members, top, context)
    if signatures.is_exported(members):
        from .torch.exported import open_archive

        return open_archive(members, context)
    return None


def _list_members(source: Source, context: ReadState) -> tuple[str, Members, int] | None:
    """For a zip or a tar: which of the two it is, its members, and where it ends."""
    head = source.read(0, 1024)
    if head.startswith((zip_index.LOCAL_MAGIC, zip_index.END_MAGIC)):
        try:
            return "zip", *zip_index.read_directory(source, context)
        except zip_index.NoDirectory as error:
            raise torch_zip.shortfall(source, context) or error from None
    if signatures.is_tar(head):
        from .containers import tar_index

        return "tar", *tar_index.read_directory(source, context)
    return None


def _open_archive(kind: str, members: Members, context: ReadState) -> Contents:
    from . import archive

    def open_member(source: Source) -> Contents | None:
        try:
            contents = _recognise(source, context, outermost=False)
        except FormatError as error:
            general = signatures.is_pickle(source) or compression.kind_of(source.read(0, 16))
            if general and not signatures.is_torch_stream(source) and not isinstance(error, OverLimit):
                raise archive.Unreadable(str(error)) from error
            raise
        # A pickle in an archive counts only if it holds tensors or arrays.
        if contents is not None and contents.kind is Kind.PICKLE:
            nodes = walk(contents.root)
            if not any(isinstance(node, Ref) or "numpy" in getattr(node, "class_name", "") for node in nodes):
                return None
        return contents

    has_pickle = any(name.endswith("/" + torch_zip.PICKLE) for name in members)
    if has_pickle and any("/data/" in name for name in members):
        raise torch_zip.incomplete()
    return archive.open_archive(kind, members, context, open_member)
