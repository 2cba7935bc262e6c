"""The three formats that are written: choosing one for a destination, and laying a draft out in it."""

from __future__ import annotations

from typing import Any

from .._core.errors import CheckpointError
from .._storage.opening import is_url, path_of
from .draft import Draft, Output
from .opened import Kind


def format_for(f: Any, *, sharded: bool = False) -> Kind:
    path = path_of(f) or ""
    name = (path.partition("?")[0] if is_url(path) else path).rstrip("/").lower()
    is_safetensors = name.endswith(".safetensors")
    if not sharded:
        return Kind.SAFETENSORS if is_safetensors else Kind.TORCH_ZIP
    if not path or is_url(path):
        raise CheckpointError("sharded=True writes a folder, so it needs a path that every rank can reach.")
    if is_safetensors:
        raise CheckpointError(
            "its name asks for one safetensors file, and sharded=True for a folder. Choose one of them."
        )
    return Kind.SHARDED


def lay_out(draft: Draft, format: Kind) -> Output:
    """Collective. Give every byte its place, or refuse a draft that the format cannot hold."""
    if format is Kind.SHARDED:
        from .torch import dcp_writer

        return dcp_writer.lay_out(draft)
    with draft.ranks.together():
        if format is Kind.SAFETENSORS:
            from . import safetensors

            return safetensors.lay_out(draft)
        from .torch import torch_zip_writer

        return torch_zip_writer.lay_out(draft)
