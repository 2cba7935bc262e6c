"""Opening a file or a folder: taking off its containers, and telling its format from its content."""

from __future__ import annotations

import contextlib
import os
from functools import partial
from typing import Any

from .._core import compat
from .._core.errors import FormatError, dotted, listing
from .._core.limits import OverLimit
from .._core.nests import members as members_of
from .._core.tree import Ref, Source, walk
from .._storage.opening import is_url, path_of
from .._storage.sources import BytesSource
from . import diagnosis, parts, table
from .containers import compression, tar_index, zip_index
from .opened import Contents, Kind, Members, ReadState, check_structure
from .torch import plain_pickle, torch_stream, torch_zip


def open_file(f: Any, context: ReadState) -> Contents:
    path = path_of(f)
    names = context.files.names_at(path) if path and is_url(path) else None
    if path and (names is not None or os.path.isdir(path)):
        from . import detect_folder  # it imports every format of folder

        return detect_folder.open_folder(path, names, context, _opener(context))
    source, name = context.open_beside(f), os.path.basename(path or "")
    # A file of chunks would pass for its first chunk, and the outline for a checkpoint of markers.
    if parts.is_only_of_sharded_folder(name):
        raise FormatError("it is only one file of a sharded folder. Pass the folder.")
    if parts.is_index(source):
        return _open_index(source, path, context)
    contents = _open(source, context, outermost=True)
    if parts.is_one_ranks(name):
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
    if format := table.format_of(source, "file"):
        contents = format.open(source, context)
    elif listed := _list_members(source, context):
        kind, members, end = listed
        if format := table.format_of(members, "members"):
            contents = format.open(members, context)
        elif outermost:  # a folder may lie at any depth, and beside other checkpoints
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


def _list_members(source: Source, context: ReadState) -> tuple[str, Members, int] | None:
    """For a zip or a tar: which of the two it is, its members, and where it ends."""
    head = source.read(0, 1024)
    if head.startswith((zip_index.LOCAL_MAGIC, zip_index.END_MAGIC)):
        try:
            return "zip", *zip_index.read_directory(source, context)
        except zip_index.NoDirectory as error:
            raise torch_zip.shortfall(source, context) or error from None
    return ("tar", *tar_index.read_directory(source, context)) if tar_index.matches(head) else None


def _open_archive(kind: str, members: Members, context: ReadState) -> Contents:
    from . import archive  # it imports every format of folder

    def open_member(source: Source) -> Contents | None:
        try:
            contents = _recognise(source, context, outermost=False)
        except FormatError as error:
            general = plain_pickle.matches(source) or compression.kind_of(source.read(0, 16))
            if general and not torch_stream.matches(source) and not isinstance(error, OverLimit):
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
