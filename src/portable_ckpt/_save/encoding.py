"""From captured state to a laid-out file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from .._errors import CheckpointError, listing, warn
from .._formats.kinds import safetensors, torch_zip_writer
from .._formats.manifest import Manifest
from .._formats.pickling import pickler
from .._state import optimizers, wrappers
from .._state.capture import Capture
from .._storage.opening import label_of, path_of
from .._transfer.layout import Layout


@contextlib.contextmanager
def refusals(f: Any) -> Iterator[None]:
    """Add the file's name to what the block refuses."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"Cannot save {label_of(f)}: {error} Nothing was written.") from error.__cause__


def manifest_of(state: Capture) -> Manifest:
    manifest, modules = Manifest(), state.modules
    for path, obj in state.stateful.items():
        if path in modules:
            manifest.modules[path] = type(wrappers.peel(obj)).__name__
            manifest.wrappers[path] = state.wrappers[id(obj)]
            continue
        manifest.objects[path] = optimizers.class_name(obj)
        if isinstance(obj, Optimizer):
            manifest.optimizers[path] = optimizers.parameter_names(obj, modules)
    return manifest


def encode(state: Capture, f: Any, protocol: int = 2, *, quiet: bool = False) -> Layout:
    return lay_out(
        state.root, manifest_of(state), f, protocol, quiet=quiet, whole_objects=state.keeps_modules
    )


def lay_out(
    root: Any,
    manifest: Manifest,
    f: Any,
    protocol: int = 2,
    *,
    quiet: bool = False,
    whole_objects: bool = False,
) -> Layout:
    """With `whole_objects`, the caller knows that loading will need their classes."""
    if (path_of(f) or "").endswith(".safetensors"):
        layout, separated = safetensors.lay_out(root, manifest)
    else:
        pickled = pickler.dump(root, protocol, wrappers.peel)
        layout, separated = torch_zip_writer.lay_out(pickled, manifest), pickled.separated
        if not quiet and not whole_objects:
            warn_of_foreign(pickled, f)
    if separated and not quiet:
        warn(
            f"{listing(separated)} in {label_of(f)} will no longer share memory with another tensor: the format "
            "cannot express how they do, so they are stored apart."
        )
    return layout


def warn_of_foreign(pickled: pickler.Pickled, f: Any) -> None:
    if pickled.foreign:
        warn(
            f"{label_of(f)} holds objects that a default load will not bring back: {listing(pickled.foreign)}. "
            "Save plain data instead, or load with classes=[...]."
        )
