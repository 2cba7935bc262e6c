"""Asking the libraries of a model what they make of the keys that do not match."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from .._core.errors import log
from .._state.inventory import Inventory, shape_of
from . import peft, transformers
from .declared import Declared

# In this order, as an adapter lies around a transformers model.
_LIBRARIES = {"peft": peft, "transformers": transformers}


def declarations(inventory: Inventory, entries: Callable[[], Mapping[str, Any]]) -> Iterator[Declared]:
    """`entries` gives the weights as they are by then. No library that has not been imported is asked."""
    for name, room in _LIBRARIES.items():
        if name in sys.modules and not _fits(inventory, entries()):
            for module, prefix in _outermost(inventory, room.owns):
                own = {key: node for key, node in entries().items() if key.startswith(prefix)}
                try:
                    declared = room.declare(module, prefix, own, inventory)
                except Exception:  # its interface is not what we know: the ordinary diff will do
                    log.debug("%s could not be asked about its keys", name, exc_info=True)
                else:
                    yield declared


def has_library(inventory: Inventory) -> bool:
    return any(name in sys.modules and any(_outermost(inventory, x.owns)) for name, x in _LIBRARIES.items())


def _fits(inventory: Inventory, entries: Mapping[str, Any]) -> bool:
    shapes = inventory.shapes
    return shapes.keys() == entries.keys() and all(shape_of(entries[key]) == shapes[key] for key in shapes)


def _outermost(inventory: Inventory, owns: Callable[[nn.Module], bool]) -> Iterator[tuple[nn.Module, str]]:
    inside = None
    for module, prefix, *_ in inventory.places:
        if (inside is None or not prefix.startswith(inside)) and owns(module):
            yield module, (inside := prefix)
