"""Lightning's sharded folder: torch's, and `meta.pt` with the step and all else that is not sharded."""

from __future__ import annotations

from ..._core.errors import listing
from ..._core.tree import blobs_in
from .. import signatures
from ..folder import Folder
from ..opened import Contents
from ..torch import dcp

META = "meta.pt"


def matches(folder: Folder) -> bool:
    return META in folder and dcp.matches(folder) and not any(map(signatures.OUR_FILE.fullmatch, folder))


def open_folder(folder: Folder) -> Contents:
    contents, meta = dcp.open_folder(folder), folder.part(META)
    entries = meta.root if isinstance(meta.root, dict) else {META: meta.root}
    if both := [name for name in entries if name in contents.root]:
        contents.caveats.append(f"of {META}, what the shards have too is left out: {listing(both)}")
    contents.root |= {name: value for name, value in entries.items() if name not in contents.root}
    contents.members = blobs_in(meta.root)
    return contents
