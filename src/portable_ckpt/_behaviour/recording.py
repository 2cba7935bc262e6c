"""Recording in a manifest how the modules of a state compute: their settings, and their outputs on an example."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .._core.errors import dotted, listing
from .._core.tree import KeyPath
from .._formats.manifest import Manifest
from .._state import wrappers
from . import unsaved
from .settings import settings_of


def record_behaviour(
    manifest: Manifest,
    modules: Mapping[KeyPath, nn.Module],
    example: Any,
    dtype: torch.dtype | None = None,
    written: Any = None,
) -> None:
    """`example` is the caller's, or None. The weights in the nest `written` will be cast to `dtype`."""
    for path, module in modules.items():
        manifest.settings[path] = settings_of(wrappers.places(module, loading=True))
    if example is not None:
        from .example import by_module, record

        for path, inputs in by_module(example, modules).items():
            manifest.examples[path] = record(modules[path], inputs, dtype, written)


def warnings_for_a_save(manifest: Manifest, modules: Mapping[KeyPath, nn.Module]) -> list[str]:
    """What a checkpoint with this manifest will lack, though the caller may expect it."""
    found = [
        f"holds no example for {dotted(path) or 'the model'}, as {record['skipped']}."
        for path, record in manifest.examples.items()
        if "skipped" in record
    ]
    if lost := [
        dotted((*path, name))
        for path, module in modules.items()
        for name in unsaved.unsaved_in(module, manifest.settings[path], modules.values())
    ]:
        found.append(
            f"lacks the values of {listing(lost)}, which are in no state dict. A model that is built again will have "
            f"other values there. {unsaved.ADVICE}"
        )
    return found
