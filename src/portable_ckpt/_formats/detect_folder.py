"""Opening a folder: telling its format from the files in it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from types import ModuleType

from .._core.errors import FormatError, listing
from .._core.tree import Source
from .._storage.opening import is_url
from .._storage.sources import ClosedFile
from . import parts
from .containers import compression, zip_index
from .containers.directory import Directory
from .folder import Folder
from .opened import Contents, ReadState
from .torch import dcp, dcp_shards, torch_zip, unzipped
from .trainers import diffusers, huggingface, lightning, per_rank, trainer, zero

Opener = Callable[[Source], Contents]  # opens one file

_MOST_LISTED = 200


# In the order in which they are tried. Each module has the functions `matches` and `open_folder`.
_FORMATS = [lightning, dcp, trainer, huggingface, dcp_shards, zero, per_rank, diffusers]


def open_folder(path: str, names: list[str] | None, context: ReadState, opener: Opener) -> Contents:
    """Open a local folder, or one behind a URL, which holds `names`."""
    folder = _folder(path, names, context, opener)
    if format := _format_of(folder):
        contents: Contents = format.open_folder(folder)
        in_archive = contents.unread
        contents.unread = lambda: [*in_archive(), *folder.unread()]
        return contents
    if is_url(path):
        raise FormatError(f"it is a folder. Pass one of the files in it: {listing(list(folder), 12)}.")
    members = unzipped.unzipped_members(path, context)
    if (top := torch_zip.archive_folder(members)) is None:
        raise _refusal(path, folder)
    contents = torch_zip.open_archive(members, top, context)
    contents.description += ", unzipped"
    return contents


def open_index(index: Source, path: str, context: ReadState, opener: Opener) -> Contents:
    """Open an index of shards, which lie in the folder at `path`."""
    home = Folder(Directory(path, (), context), context, opener)
    return huggingface.open_index(index, context, lambda name: home.recognise(home.source(name)))


def _format_of(folder: Folder) -> ModuleType | None:
    return next((each for each in _FORMATS if each.matches(folder)), None)


def _folder(path: str, names: list[str] | None, context: ReadState, opener: Opener) -> Folder:
    def directory(names: list[str]) -> Directory:
        return Directory(path, names, context, followed=[huggingface.weights_file(names) or ""])

    def inner(name: str) -> Folder | None:
        below = f"{path.rstrip('/')}/{name}"
        listed = context.files.names_at(below) if is_url(below) else None
        return _folder(below, listed, context, opener) if listed is not None or os.path.isdir(below) else None

    return Folder(
        dcp.held_open(path, directory) if names is None else directory(names), context, opener, inner
    )


def _refusal(path: str, folder: Folder) -> FormatError:
    """Say what in a local folder, or one level down, might be meant."""
    names, found = [], []
    for name in itertools.islice(folder, _MOST_LISTED):
        inner = folder.inner(name) if os.access(os.path.join(path, name), os.R_OK) else None
        if inner is not None and _format_of(inner):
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


def _looks_loadable(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        head = (source := ClosedFile(path)).read(0, 1024)
        packed = head.startswith(zip_index.LOCAL_MAGIC) or parts.is_tar(head) or compression.kind_of(head)
        return bool(
            packed or parts.is_safetensors(source) or parts.is_pickle(source) or parts.is_torch_stream(source)
        )
    except (OSError, FormatError):
        return False
