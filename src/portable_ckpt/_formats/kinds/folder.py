"""A folder: a torch zip that was unzipped, or a Hugging Face model."""

from __future__ import annotations

import os
from collections.abc import Callable

from ..._errors import FormatError, listing
from ..._storage.folders import contained
from ..._storage.sources import ClosedFile
from ..._tree import Blob
from ..opened import Context
from . import huggingface, torch_zip, torchscript

_MOST_LISTED = 200


def weights_file(folder: str) -> str | None:
    """The one file that stands for a Hugging Face folder."""
    names = [name for name in huggingface.WEIGHT_FILES if os.path.lexists(os.path.join(folder, name))]
    indexes = [name for name in os.listdir(folder) if name.endswith(".index.json")]
    if names or len(indexes) == 1:
        return os.path.join(folder, (names or indexes)[0])
    return None


def unzipped_members(folder: str, context: Context) -> dict[str, Blob]:
    """The files of a torch archive that lies in the folder, or in its only subfolder that has one."""
    markers = (torch_zip.PICKLE, torchscript.FIRST_GENERATION)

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


def refusal(folder: str, looks_loadable: Callable[[str], bool]) -> FormatError:
    """Say which files in the folder, or one level down, might be meant."""
    names = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name)[:_MOST_LISTED]:
        inner = (
            sorted(os.listdir(entry.path))[:_MOST_LISTED]
            if entry.is_dir() and os.access(entry, os.R_OK)
            else None
        )
        names += [entry.name] if inner is None else [f"{entry.name}/{name}" for name in inner]
    found = [name for name in names if os.path.isfile(p := os.path.join(folder, name)) and looks_loadable(p)]
    if found:
        return FormatError(f"it is a folder. Pass one of the checkpoints in it: {listing(found, 12)}.")
    return FormatError(f"it is a folder with no checkpoint in it. It holds: {listing(names) or 'nothing'}.")
