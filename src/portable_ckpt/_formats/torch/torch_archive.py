"""Telling torch's two archives apart: a checkpoint and a TorchScript module, zipped or not."""

from __future__ import annotations

from ..._core.errors import listing
from .. import parts
from ..opened import Contents, Members, ReadState
from . import torch_zip, torchscript


def _top_folder(members: Members) -> str | None:
    tops = (
        torch_zip.top_folder(members, marker) for marker in (torch_zip.PICKLE, torchscript.FIRST_GENERATION)
    )
    return next((top for top in tops if top is not None), None)


def matches(members: Members) -> bool:
    return _top_folder(members) is not None


def open_archive(members: Members, context: ReadState) -> Contents:
    top = _top_folder(members) or ""
    records = torch_zip.Records(members, top, context)
    contents = (torchscript.open_script if torchscript.matches(records) else torch_zip.open_records)(records)
    if others := [name for name in members if not name.startswith(top) and not parts.is_junk(name)]:
        contents.caveats.append(f"the files beside the checkpoint in it are left out: {listing(others)}")
    return contents
