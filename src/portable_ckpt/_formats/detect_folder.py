"""Opening a folder: telling its format from the files in it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable

from .._core.errors import FormatError, listing
from .._core.tree import Source
from .._storage.opening import is_url
from .._storage.sources import ClosedFile
from . import table
from .containers import compression, tar_index, zip_index
from .containers.directory import Directory
from .draft import Draft, Output
from .folder import Folder
from .opened import Contents, ReadState
from .table import Format
from .torch import dcp, dcp_shards, torch_archive, unzipped
from .trainers import diffusers, huggingface, lightning, per_rank, trainer, zero

Opener = Callable[[Source], Contents]  # opens one file

_MOST_LISTED = 200


def _lay_out_folder(draft: Draft) -> Output:
    from .torch import dcp_writer  # imports torch.distributed.checkpoint, which is slow

    return dcp_writer.lay_out(draft)


SHARDED = Format("folder", dcp.matches, dcp.open_folder, _lay_out_folder)

# In the order in which they are tried.
_FORMATS = [
    Format("folder", lightning.matches, lightning.open_folder),
    SHARDED,
    Format("folder", trainer.matches, trainer.open_folder),
    Format("folder", huggingface.matches_folder, huggingface.open_folder),
    Format("folder", dcp_shards.matches, dcp_shards.open_folder),
    Format("folder", zero.matches, zero.open_folder),
    Format("folder", per_rank.matches, per_rank.open_folder),
    Format("folder", diffusers.matches, diffusers.open_folder),
]


def open_folder(path: str, names: list[str] | None, context: ReadState, opener: Opener) -> Contents:
    """Open a local folder, or one behind a URL, which holds `names`."""
    folder = _folder(path, names, context, opener)
    if format := _format_of(folder):
        contents = format.open(folder)
        in_archive = contents.unread
        contents.unread = lambda: [*in_archive(), *folder.unread()]
        return contents
    if is_url(path):
        raise FormatError(f"it is a folder. Pass one of the files in it: {listing(list(folder), 12)}.")
    if not torch_archive.matches(members := unzipped.unzipped_members(path, context)):
        raise _refusal(path, folder)
    contents = torch_archive.open_archive(members, context)
    contents.description += ", unzipped"
    return contents


def open_index(index: Source, path: str, context: ReadState, opener: Opener) -> Contents:
    """Open an index of shards, which lie in the folder at `path`."""
    home = Folder(Directory(path, (), context), context, opener)
    return huggingface.open_index(index, context, lambda name: home.recognise(home.source(name)))


def _format_of(folder: Folder) -> Format | None:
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
        packed = (
            head.startswith(zip_index.LOCAL_MAGIC) or tar_index.matches(head) or compression.kind_of(head)
        )
        return bool(packed or table.format_of(source, "file"))
    except (OSError, FormatError):
        return False
