"""Telling a file's format from its content, never from its name."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from .._errors import FormatError, listing
from .._limits import OverLimit
from .._storage import remote
from .._storage.folders import contained
from .._storage.opening import is_url, path_of
from .._tree import Blob, Ref, Source, walk
from . import diagnosis
from .containers import compressed, tar_index, zip_index
from .kinds import (
    archive,
    dcp,
    folder,
    huggingface,
    plain_pickle,
    safetensors,
    torch_stream,
    torch_tar,
    torch_zip,
    torchscript,
)
from .opened import Contents, Context


def open_file(f: Any, context: Context) -> Contents:
    path = path_of(f)
    if path and is_url(path) and (names := remote.names_in(path, context.files.storage_options)) is not None:
        if dcp.METADATA in names:
            return dcp.open_folder(path, context)
        known = [name for name in huggingface.WEIGHT_FILES if name in names]
        if not known:
            raise FormatError(f"it is a folder. Pass one of the files in it: {listing(names, 12)}.")
        f = path = contained(path, known[0])
    elif path is not None and os.path.isdir(path):
        if dcp.matches(path):
            return dcp.open_folder(path, context)
        inner = folder.weights_file(path)
        if inner is None:
            members = folder.unzipped_members(path, context)
            if (contents := _torch_archive(members, 0, context)) is None:
                raise folder.refusal(path, _looks_loadable)
            contents.format += ", unzipped"
            return contents
        f = path = inner
    source = context.open_beside(f)
    if not huggingface.matches(source):
        return _open(source, context, outermost=True)
    if path is None:
        raise FormatError("it is an index of shards, which lie beside it. Pass its path, or its folder's.")
    home = os.path.dirname(path) or os.curdir
    return huggingface.open_index(
        source,
        context,
        lambda name: _open(context.open_beside(contained(home, name)), context, outermost=False),
    )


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
    head = source.read(0, 1024)
    contents: Contents | None = None
    if safetensors.matches(head):  # first, as it starts with a length, which may look like any signature
        contents = safetensors.open_safetensors(source, context)
    elif tar_index.matches(head) and not head.startswith((zip_index.LOCAL_MAGIC, b"\x80\x02")):
        members, end = tar_index.read_directory(source, context)
        if torch_tar.matches(members):
            return torch_tar.open_tar(members, end, context)
        contents = _torch_archive(members, end, context) or _others("tar", members, end, context, outermost)
    elif head.startswith((zip_index.LOCAL_MAGIC, zip_index.END_MAGIC)):
        try:
            members, end = zip_index.read_directory(source, context)
        except zip_index.NoDirectory as error:
            raise torch_zip.shortfall(source, context) or error from None
        contents = _torch_archive(members, end, context) or _others("zip", members, end, context, outermost)
    elif torch_stream.matches(head):
        contents = torch_stream.open_stream(source, context)
    elif not packed and (kind := compressed.kind_of(head)):
        inner, end = compressed.decompress(source, kind, context)
        contents = _recognise(inner, context, outermost=outermost, packed=True)
        if contents is None and outermost:
            raise FormatError(f"inside its {kind} compression, {diagnosis.of_unknown(inner)}")
        if contents is not None:
            contents.format, contents.end, contents.checksummed = f"{contents.format}, in {kind}", end, True
    elif plain_pickle.matches(head, source.read(max(0, source.size - 1), 1)):
        contents = plain_pickle.open_pickle(source, context)
    if contents is not None and contents.source is None:
        contents.source = source
    return contents


def _torch_archive(members: Mapping[str, Blob], end: int, context: Context) -> Contents | None:
    for marker in (torch_zip.PICKLE, torchscript.FIRST_GENERATION):
        if (top := torch_zip.top_folder(members, marker)) is not None:
            records = torch_zip.Records(members, top, context)
            opener = torchscript.open_script if torchscript.matches(records) else torch_zip.open_records
            contents = opener(records, end)
            if others := [name for name in members if not name.startswith(top) and not archive.is_junk(name)]:
                contents.caveats.append(
                    f"the files beside the checkpoint in it are left out: {listing(others)}"
                )
            return contents
    return None


def _others(
    kind: str, members: Mapping[str, Blob], end: int, context: Context, outermost: bool
) -> Contents | None:
    def open_member(source: Source) -> Contents | None:
        try:
            contents = _recognise(source, context, outermost=False)
        except FormatError as error:
            head = source.read(0, 1024)
            general = plain_pickle.matches(head, b".") or compressed.kind_of(head)
            if general and not torch_stream.matches(head) and not isinstance(error, OverLimit):
                raise archive.Unreadable(str(error)) from error
            raise
        if contents is not None and contents.format.startswith(
            "pickle"
        ):  # as likely a scaler or a vocabulary
            names = (getattr(node, "class_name", "") for node in walk(contents.root))
            holds = any(isinstance(node, Ref) for node in walk(contents.root)) or any(
                "numpy" in n for n in names
            )
            return contents if holds else None
        return contents

    if not outermost:
        return None
    if any(name.endswith("/" + torch_zip.PICKLE) for name in members) and any(
        "/data/" in name for name in members
    ):
        raise torch_zip.incomplete()
    return archive.open_archive(kind, members, end, context, open_member)


def _looks_loadable(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            head = file.read(1024)
    except OSError:
        return False
    tests = (safetensors.matches, tar_index.matches, torch_stream.matches, compressed.kind_of)
    return (
        head.startswith(zip_index.LOCAL_MAGIC)
        or plain_pickle.matches(head, b"")
        or any(t(head) for t in tests)
    )
