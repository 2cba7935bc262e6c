"""Predicting whether the installed `torch.load` opens a file, with its safe defaults and no GPU."""

from __future__ import annotations

from typing import Any

from .._core import compat
from .._core.errors import listing
from .._core.tree import Instance, StorageRef, TensorRef, walk
from .._formats.checkpoint import Checkpoint
from .._formats.opened import Kind
from .._storage.opening import path_of


def why_torch_refuses(checkpoint: Checkpoint, f: Any) -> str | None:
    contents, context = checkpoint.contents, checkpoint.context
    kind = None if contents.packing else contents.kind
    if (path_of(f) or "").endswith(".safetensors") and compat.loads_safetensors_by_name():
        return None if kind is Kind.SAFETENSORS else "its name says safetensors"
    if kind in (Kind.TORCH_TAR, Kind.TORCHSCRIPT):
        return None if compat.runs_code_regardless() else "it reads this format only if the file may run code"
    if kind not in (Kind.TORCH_ZIP, Kind.TORCH_STREAM):
        return f"it does not read this format ({contents.description})"
    if context.protocol > 3 or context.rare_opcodes:
        return "its restricted unpickler does not know all of the pickle's opcodes"
    allowed = compat.weights_only_names()
    if refused := [name.dotted for name in context.names if name.dotted not in allowed]:
        return f"it does not trust {listing(refused, 3)}"
    if contents.manifest.version is not None:
        return None
    nodes = list(walk(checkpoint.root))
    if any(isinstance(node, Instance) and (node.elements or node.items) for node in nodes):
        return "its restricted unpickler fills only plain lists and dicts"
    devices = {node.blob.device for node in nodes if isinstance(node, (TensorRef, StorageRef))} - {"cpu"}
    if devices:
        return f"it needs map_location for {listing(sorted(devices), 3)}"
    return None
