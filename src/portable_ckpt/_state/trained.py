"""Remembering which parameters have been trained, for as long as their modules live.

Nothing on a frozen parameter shows that it was trained earlier, and `trainable_only` must not leave such a one out.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import nn

from .._core import compat
from .._core.tree import KeyPath
from . import wrappers

_names: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


class OwnedParameter(NamedTuple):
    """A parameter, with the layer that holds it and its name there."""

    layer: nn.Module
    name: str
    tensor: nn.Parameter

    @property
    def was_trained(self) -> bool:
        return self.name in _names.get(self.layer, ())

    def note_trained(self) -> None:
        _names.setdefault(self.layer, set()).add(self.name)


def parameters_in(modules: Mapping[KeyPath, nn.Module]) -> Iterator[tuple[KeyPath, OwnedParameter]]:
    """Each parameter, by the path of its module and its key there."""
    for path, module in modules.items():
        for place in wrappers.places(wrappers.peel(module)):
            for name, tensor, _ in compat.own_tensors(place.module):
                if isinstance(tensor, nn.Parameter):
                    yield (*path, place.prefix + name), OwnedParameter(place.module, name, tensor)
