"""A diffusers pipeline: `model_index.json`, and a folder for each part. It opens as a dict of those with weights."""

from __future__ import annotations

from ..._core.errors import FormatError, listing
from ..folder import Folder, reading
from ..opened import Contents, Kind
from . import huggingface

_INDEX = "model_index.json"


def matches(folder: Folder) -> bool:
    return _INDEX in folder


def open_folder(folder: Folder) -> Contents:
    contents, absent = Contents(Kind.PIPELINE, {}, checksummed=True), []
    for name, described in folder.json(_INDEX).items():
        if not isinstance(described, list) or not any(described):  # a setting, or a part that is switched off
            continue
        if (inner := folder.inner(name)) is None:
            absent.append(name)
        elif huggingface.matches(inner):
            with reading(name, "folder"):
                part = huggingface.open_folder(inner)
            contents.root[name] = part.root
            contents.checksummed &= part.checksummed
            contents.adopt(part, (name,))
        elif variants := huggingface.variants(inner):
            contents.caveats.append(
                f"its part {listing([name])} is left out, having several variants: pass one of {listing(variants)}"
            )
        elif "config.json" in inner:  # as only a model has
            contents.caveats.append(f"its part {listing([name])} has no file of weights")
    if absent:
        contents.caveats.append(f"{_INDEX} names parts that have no folder: {listing(absent)}")
    if not contents.root:
        why = "; ".join(contents.caveats) or "none has any"
        raise FormatError(
            f"it is a diffusers pipeline, but no part's weights can be read ({why}). Download the whole folder "
            "again, or pass one of its files."
        )
    return contents
