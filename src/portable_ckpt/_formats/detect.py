"""Opening a file or a folder: taking off its containers, and telling its format from its content."""

from __future__ import annotations

import contextlib
import itertools
import os
from functools import partial
from typing import Any

from .. import _compat
from .._errors import FormatError, dotted, listing
from .._limits import OverLimit
from .._nests import members as members_of
from .._storage.opening import is_url, path_of
from .._storage.sources import BytesSource, ClosedFile
from .._tree import Ref, Source, walk
from . import diagnosis, table
from .containers import compression, tar_index, zip_index
from .containers.directory import Directory
from .folder import Folder
from .kinds import (
    archive,
    dcp,
    dcp_shards,
    huggingface,
    per_rank,
    plain_pickle,
    torch_archive,
    torch_stream,
    torch_zip,
    unzipped,
    zero,
)
from .opened import Contents, Context, Kind, Members, check_structure

_MOST_LISTED = 200


def open_file(f: Any, context: Context) -> Contents:
    path = path_of(f)
    if path and (folder := _folder_at(path, context)) is not None:
        return _open_folder(path, folder)
    source = context.open_beside(f)
    dcp.refuse_lone_part(path or "")
    if not huggingface.matches(source):
        contents = _open(source, context, outermost=True)
        if any(kind.is_part(os.path.basename(path or "")) for kind in (dcp_shards, per_rank, zero)):
            contents.caveats.append("it is one rank's part of a checkpoint: pass its folder for the whole")
        return contents
    if path is None:
        raise FormatError("it is an index of shards, which lie beside it. Pass its path, or its folder's.")
    home = Folder(Directory(os.path.dirname(path) or os.curdir, (), context), context, _opener(context))
    return huggingface.open_index(source, context, lambda name: home.recognise(home.source(name)))


def _opener(context: Context) -> partial[Contents]:
    return partial(_open, context=context, outermost=True)


def _folder_at(path: str, context: Context) -> Folder | None:
    def directory(names: list[str]) -> Directory:
        return Directory(path, names, context, followed=[huggingface.weights_file(names) or ""])

    if is_url(path):
        names = context.files.names_at(path)
        files = None if names is None else directory(names)
    else:
        files = dcp.held_open(path, directory) if os.path.isdir(path) else None
    if files is None:
        return None
    return Folder(
        files, context, _opener(context), lambda name: _folder_at(f"{path.rstrip('/')}/{name}", context)
    )


def _open_folder(path: str, folder: Folder) -> Contents:
    if format := table.format_of(folder, "folder"):
        contents = format.open(folder)
        in_archive = contents.unread
        contents.unread = lambda: [*in_archive(), *folder.unread()]
        return contents
    if is_url(path):
        raise FormatError(f"it is a folder. Pass one of the files in it: {listing(list(folder), 12)}.")
    if not torch_archive.matches(members := unzipped.unzipped_members(path, folder.context)):
        raise _refusal(path, folder)
    contents = torch_archive.open_archive(members, folder.context)
    contents.packing.append("unzipped")
    return contents


def _refusal(path: str, folder: Folder) -> FormatError:
    """Say what in a local folder, or one level down, might be meant."""
    names, found = [], []
    for name in itertools.islice(folder, _MOST_LISTED):
        inner = folder.inner(name) if os.access(os.path.join(path, name), os.R_OK) else None
        if inner is not None and table.format_of(inner, "folder"):
            found.append(name)
            continue
        files = (
            [name] if inner is None else [f"{name}/{each}" for each in itertools.islice(inner, _MOST_LISTED)]
        )
        names += files
        found += [file for file in files if _looks_loadable(os.path.join(path, file))]
    if found:
        return FormatError(f"it is a folder. Pass one of the checkpoints in it: {listing(found, 12)}.")
    return FormatError(f"it is a folder with no checkpoint in it. It holds: {listing(names) or 'nothing'}.")


def open_embedded(contents: Contents, context: Context) -> None:
    """In a file with no tensors, open the checkpoints that it holds as bytes, as a pickle of skorch's does."""
    if contents.manifest.version is not None or any(isinstance(node, Ref) for node in walk(contents.root)):
        return
    for node in [node for node in walk(contents.root) if isinstance(node, (dict, list))]:
        for key, value in list(members_of(node)):
            if (
                type(value) is bytes
                and b"_rebuild_" in value
                and not dotted([key]).endswith(_compat.EXTRA_STATE)
            ):
                context.budget.spend(len(value), "shared data")
                with contextlib.suppress(FormatError):  # bytes may be anything
                    if inner := _recognise(BytesSource(value), context, outermost=False):
                        check_structure(inner.root, context.limits)
                        node[key] = inner.root
                        contents.remarks.append(f"the bytes of {listing([key])} are read as a checkpoint")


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
    if not os.path.isfile(path):
        return False
    try:
        head = (source := ClosedFile(path)).read(0, 1024)
        packed = (
            head.startswith(zip_index.LOCAL_MAGIC) or tar_index.matches(head) or compression.kind_of(head)
        )
        return bool(packed or table.format_of(source, "file"))
    except (OSError, FormatError):
        return False
