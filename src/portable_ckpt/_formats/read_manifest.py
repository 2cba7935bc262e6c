"""Reading the manifest of one of our own checkpoints, without the cost of its tree."""

from __future__ import annotations

import contextlib
import os

from .._core.errors import FormatError
from .._core.limits import Limits
from .._storage.opening import Files
from .._storage.remote import StorageOptions
from . import parts
from .containers import zip_index
from .manifest import NAME, Manifest
from .opened import ReadState
from .torch import torch_zip


def own_manifest(path: str, storage_options: StorageOptions) -> Manifest | None:
    """None if it is not just as `save` leaves it. Opening it as a whole then says what it is."""
    with contextlib.suppress(FormatError), Files(storage_options) as files:
        if os.path.isdir(path):
            names = os.listdir(path)
            outlines = [name for name in names if name.endswith(parts.OUTLINE_SUFFIX)]
            if len(outlines) != 1 or parts.METADATA not in names:
                return None
            path = os.path.join(path, outlines[0])
        context = ReadState(files, Limits())
        members, _ = zip_index.read_directory(context.open_beside(path), context)
        if (top := torch_zip.top_folder(members)) is not None:
            return Manifest.parse(torch_zip.Records(members, top, context).read(NAME))
    return None
