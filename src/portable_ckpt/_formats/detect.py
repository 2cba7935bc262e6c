"""Opening a file or a folder: taking off its containers, and telling its format from its content."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

from .._errors import FormatError, listing
from .._limits import OverLimit
from .._storage import remote
from .._storage.folders import contained
from .._storage.opening import is_url, path_of
from .._storage.sources import ClosedFile
from .._tree import Ref, Source, walk
from . import diagnosis, table
from .containers import compression, tar_index, zip_index
from .containers.directory import Directory
from .kinds import (
    archive,
    dcp,
    folder,
    huggingface,
    plain_pickle,
    torch_archive,
    torch_stream,
    torch_zip,
    zero,
)
from .opened import Contents, Context, Kind, Members


def open_file(f: Any, context: Context) -> Contents:
    path = path_of(f)
    if path and is_url(path) and (names := remote.names_in(path, context.files.storage_options)) is not None:
        known = [name for name in huggingface.WEIGHT_FILES if name in names]
        if dcp.matches(members := Directory(path, names, context)) and (dcp.METADATA in names or not known):
            return dcp.open_folder(members, context)
        if not known and zero.matches(names):
            return zero.open_folder(names, context, partial(_open_part, path, context))
        if not known:
            raise FormatError(f"it is a folder. Pass one of the files in it: {listing(names, 12)}.")
        f = path = contained(path, known[0])
    elif path is not None and os.path.isdir(path):
        inner = None if os.path.isfile(os.path.join(path, dcp.METADATA)) else folder.weights_file(path)
        if inner is None:
            return _open_folder(path, context)
        f = path = inner
    source = context.open_beside(f)
    dcp.refuse_lone_part(path or "")
    if not huggingface.matches(source):
        return _open(source, context, outermost=True)
    if path is None:
        raise FormatError("it is an index of shards, which lie beside it. Pass its path, or its folder's.")
    home = os.path.dirname(path) or os.curdir
    return huggingface.open_index(source, context, partial(_open_part, home, context))


def _open_part(home: str, context: Context, name: str) -> Contents:
    """One of the files that make up a checkpoint."""
    return _open(context.open_beside(contained(home, name)), context, outermost=False)


def _open_folder(path: str, context: Context) -> Contents:
    if dcp.matches(members := dcp.held_open(path, context)):
        return dcp.open_folder(members, context)
    step = zero.latest_in(path) or path
    if zero.matches(names := os.listdir(step)):
        return zero.open_folder(names, context, partial(_open_part, step, context))
    if not torch_archive.matches(members := folder.unzipped_members(path, context)):
        raise folder.refusal(path, _looks_loadable)
    contents = torch_archive.open_archive(members, context)
    contents.packing.append("unzipped")
    return contents


def _open(source: Source, context: Context, *, outermost: bool) -> Contents:
    try:
        contents = _recognise(source, context, outermost=outermost)
    except FormatError as error:
        raise diagnosis.of_transfer(source) or error from error.__cause__
    if contents is None:
        raise diagnosis.of_unknown(source)
    return contents


def _recognise(source: Source, context: Context, *, outermost: bool, packed: bool = False) -> Contents | None:
    """Open a source, or give None if it is no checkpoint. Only the outermost may be an archive of others."""
    contents: Contents | None = None
    if format := table.format_of(source, members=False):
        contents = format.open(source, context)
    elif listed := _list_members(source, context):
        kind, members, end = listed
        if (format := table.format_of(members, members=True)) and not format.folder:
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
            contents.packing.append(f"in {method}")
    if contents is not None and contents.source is None:
        contents.source = source
    return contents


def _list_members(source: Source, context: Context) -> tuple[str, Members, int] | None:
    """For a zip or a tar: which of the two it is, its members, and where it ends."""
    head = source.read(0, 1024)
    if head.startswith((zip_index.LOCAL_MAGIC, zip_index.END_MAGIC)):
        try:
            return "zip", *zip_index.read_directory(source, context)
        except zip_index.NoDirectory as error:
            raise torch_zip.shortfall(source, context) or error from None
    return ("tar", *tar_index.read_directory(source, context)) if tar_index.matches(head) else None


def _open_archive(kind: str, members: Members, context: Context) -> Contents:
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


def _looks_loadable(path: str) -> bool:
    try:
        head = (source := ClosedFile(path)).read(0, 1024)
        packed = (
            head.startswith(zip_index.LOCAL_MAGIC) or tar_index.matches(head) or compression.kind_of(head)
        )
        return bool(packed or table.format_of(source, members=False))
    except (OSError, FormatError):
        return False
