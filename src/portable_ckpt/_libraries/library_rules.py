"""Asking the libraries of a model what they make of the keys that do not match."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from .._core.errors import log
from .._state.model_keys import ModelKeys, shape_of
from . import peft, transformers
from .key_rules import LibraryKeyRules

# In this order, as an adapter lies around a transformers model.
_LIBRARIES = {"peft": peft, "transformers": transformers}


def declarations(
    model_keys: ModelKeys, entries: Callable[[], Mapping[str, Any]]
) -> Iterator[LibraryKeyRules]:
    """`entries` gives the weights as they are by then. No library that has not been imported is asked."""
    for name, room in _LIBRARIES.items():
        if name in sys.modules and not _fits(model_keys, entries()):
            for module, prefix in _outermost(model_keys, room.owns):
                own = {key: node for key, node in entries().items() if key.startswith(prefix)}
                try:
                    declared = room.declare(module, prefix, own, model_keys)
                except Exception:  # its interface is not what we know: the ordinary diff will do
                    log.debug("%s could not be asked about its keys", name, exc_info=True)
                else:
                    yield declared


def has_library(model_keys: ModelKeys) -> bool:
    return any(name in sys.modules and any(_outermost(model_keys, x.owns)) for name, x in _LIBRARIES.items())


def _fits(model_keys: ModelKeys, entries: Mapping[str, Any]) -> bool:
    shapes = model_keys.shapes
    return shapes.keys() == entries.keys() and all(shape_of(entries[key]) == shapes[key] for key in shapes)


def _outermost(model_keys: ModelKeys, owns: Callable[[nn.Module], bool]) -> Iterator[tuple[nn.Module, str]]:
    inside = None
    for module, prefix, *_ in model_keys.places:
        if (inside is None or not prefix.startswith(inside)) and owns(module):
            yield module, (inside := prefix)
