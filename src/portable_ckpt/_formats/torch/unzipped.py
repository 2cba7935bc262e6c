"""A torch zip that was unzipped into a folder."""

from __future__ import annotations

import os

from ..._core.tree import Blob
from ..._storage.folders import contained
from ..._storage.sources import ClosedFile
from ..opened import ReadState
from . import torch_zip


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
