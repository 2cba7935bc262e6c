"""Opening a folder: telling its format from the files in it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from types import ModuleType

from .._core.errors import FormatError, listing
from .._core.tree import Blob, Source
from .._storage.opening import contained, is_url
from .._storage.sources import ClosedFile
from . import signatures
from .containers import compression, zip_index
from .folder import Directory, Folder
from .opened import Contents, ReadState
from .torch import dcp, dcp_shards, torch_zip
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
    members = unzipped_members(path, context)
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
        packed = (
            head.startswith(zip_index.LOCAL_MAGIC) or signatures.is_tar(head) or compression.kind_of(head)
        )
        return bool(
            packed
            or signatures.is_safetensors(source)
            or signatures.is_pickle(source)
            or signatures.is_torch_stream(source)
        )
    except (OSError, FormatError):
        return False


def unzipped_members(folder: str, context: ReadState) -> dict[str, Blob]:
    """The files of a torch archive that lies in the folder, or in its only subfolder that has one."""
    markers = (torch_zip.PICKLE, torch_zip.FIRST_SCRIPT_MODEL)

    def holds_archive(path: str) -> bool:
        has = {
            name: os.path.isfile(os.path.join(path, name)) for name in (*markers, "version", ".data/version")
        }
        return any(has[name] for name in markers) and (has["version"] or has[".data/version"])

    tops = (
        [folder]
        if holds_archive(folder)
        else [e.path for e in list(os.scandir(folder)) if holds_archive(e.path)]
    )
    # A folder that holds anything else is a collection, of which this may be the least interesting part.
    if len(tops) != 1 or (
        tops[0] != folder and any(_is_other(entry, tops[0]) for entry in list(os.scandir(folder)))
    ):
        return {}
    members: dict[str, Blob] = {}
    for parent, _, names in os.walk(tops[0]):
        for name in names:
            relative = os.path.relpath(os.path.join(parent, name), tops[0]).replace(os.sep, "/")
            file = ClosedFile(contained(tops[0], relative))
            context.budget.grow(file.size)
            members[relative] = Blob(file, 0, file.size)
    return members


def _is_other(entry: os.DirEntry[str], top: str) -> bool:
    return entry.path != top and entry.name != "__MACOSX" and not entry.name.startswith(".")
