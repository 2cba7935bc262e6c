"""Asking the libraries of a model what they make of the keys that do not match.

Like a module's load hook, their answer is no guess.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from torch import nn

from .._core.errors import log, summarised
from .._state.model_keys import ModelKeys, shape_of
from .._transfer.lazy import Values

# In this order, as an adapter lies around a transformers model.
_LIBRARIES = ("peft", "transformers")


@dataclass
class LibraryKeyRules:
    """What one library declares, for one model and one set of weights. All names are the model's, in full."""

    library: str
    moved: dict[str, str] = field(default_factory=dict)  # the new name of each entry that has another
    # New entries, and their sources.
    made: dict[str, tuple[Sequence[str], Values]] = field(default_factory=dict)
    surplus: set[str] = field(default_factory=set)  # entries to disregard
    optional: set[str] = field(default_factory=set)  # keys of the model that the file need not have
    other_heads: set[str] = field(default_factory=set)  # entries of heads that its other classes have
    failure: str = ""  # why the library declared nothing


def declarations(
    model_keys: ModelKeys, entries: Callable[[], Mapping[str, Any]]
) -> Iterator[LibraryKeyRules]:
    """`entries` gives the weights as they are by then."""
    for library in _imported():
        if not _fits(model_keys, entries()):
            for module, prefix in _outermost(model_keys, library.owns):
                own = {key: node for key, node in entries().items() if key.startswith(prefix)}
                try:
                    declared = library.declare(module, prefix, own, model_keys)
                except Exception as error:  # its interface is not what we know
                    declared = _failure(library, error)
                yield declared


def _failure(library: ModuleType, error: Exception) -> LibraryKeyRules:
    name = library.__name__.rpartition(".")[2]
    log.debug("%s could not be asked about its keys", name, exc_info=error)
    installed = f"{name} {getattr(sys.modules[name], '__version__', '')}".strip()
    return LibraryKeyRules(
        name,
        failure=f"the key rules of {installed} could not be used ({summarised(error)}), so a key that it would "
        f"rename does not match. Use {library.RELEASES}",
    )


def has_library(model_keys: ModelKeys) -> bool:
    return any(any(_outermost(model_keys, library.owns)) for library in _imported())


def _imported() -> list[ModuleType]:
    """Our module for each library that the program has imported. No other library can have made the model."""
    return [importlib.import_module(f".{name}", __package__) for name in _LIBRARIES if name in sys.modules]


def _fits(model_keys: ModelKeys, entries: Mapping[str, Any]) -> bool:
    shapes = model_keys.shapes
    return shapes.keys() == entries.keys() and all(shape_of(entries[key]) == shapes[key] for key in shapes)


def _outermost(model_keys: ModelKeys, owns: Callable[[nn.Module], bool]) -> Iterator[tuple[nn.Module, str]]:
    inside = None
    for module, prefix, *_ in model_keys.places:
        if (inside is None or not prefix.startswith(inside)) and owns(module):
            yield module, (inside := prefix)
