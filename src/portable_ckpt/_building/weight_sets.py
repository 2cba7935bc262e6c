"""The entries of a checkpoint that may be a model's weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._core import compat
from .._core.tree import SCALARS, Frozen, Instance, KeyPath
from .._formats.checkpoint import Checkpoint, as_tensor
from .._formats.pickling.pickled_modules import is_module
from .._formats.pickling.torch_values import makes_subclass
from .._state.model_keys import shape_of


@dataclass
class Weights:
    """A candidate: an entry of the checkpoint with tensors under names."""

    path: KeyPath
    table: dict[str, Any]
    metadata: Any = None
    from_module: bool = False  # so its versions are those of today's classes, as unpickling would find
    rivalled: bool = False  # another candidate has some of the same keys


def candidates(checkpoint: Checkpoint, start: KeyPath, *, with_frozen: bool = False) -> list[Weights]:
    """Every candidate at or below `start`. With no tensors anywhere, `start` itself.

    `with_frozen`, their tables also have the parameters that were left out, for a model to be checked against.
    """
    found, fallback = [], Weights(start, {})
    frozen: dict[KeyPath, list[tuple[str, Frozen]]] = {}
    if with_frozen:
        for path, ref in checkpoint.contents.manifest.frozen.items():
            if path and type(path[-1]) is str:
                frozen.setdefault(path[:-1], []).append((path[-1], ref))
    for path, node, entries in checkpoint.descend(start):
        table, tensors = {}, False
        for key, value in entries.items():
            if type(key) is str:
                as_it_is = type(value) in SCALARS or key.endswith(compat.EXTRA_STATE)
                tensor = None if as_it_is else as_tensor(value)
                table[key] = value if tensor is None else tensor
                tensors = (
                    tensors or tensor is not None or key.endswith(compat.EXTRA_STATE) or makes_subclass(value)
                )
        if path in frozen:
            table, tensors = _among(table, frozen[path]), True
        attributes = node.state if isinstance(node, Instance) else getattr(node, "__dict__", None)
        metadata = attributes.get(compat.METADATA) if isinstance(attributes, Mapping) else None
        if tensors:
            home = path[:-1] if path in checkpoint.parts else path
            whole = (
                is_module(node if home is path else checkpoint.select(home))
                or home in checkpoint.contents.scripts
            )
            found.append(Weights(path, table, metadata, whole))
        elif path == start:
            fallback = Weights(path, table, metadata)
    return found or [fallback]


def _among(table: dict[str, Any], frozen: list[tuple[str, Frozen]]) -> dict[str, Any]:
    """The table with each frozen parameter where it was. One that has been put back since keeps its values."""
    whole, rest = dict[str, Any](), iter(table.items())
    for key, ref in frozen:
        whole.update(itertools.islice(rest, max(0, min(ref.position - len(whole), len(table)))))
        whole[key] = ref
    return whole | table


def elements(weights: Weights) -> int:
    return sum(math.prod(shape_of(value) or ()) for value in weights.table.values())


def outermost_sets(checkpoint: Checkpoint, start: KeyPath) -> list[Weights]:
    """The sets of weights, none inside another."""
    found = [each for each in candidates(checkpoint, start) if _may_be_weights(each, checkpoint, start)]
    if checkpoint.unrecoverable:
        raise checkpoint.unrecoverable[0]
    largest_below: dict[KeyPath, int] = {}
    for each in found:
        size = elements(each)
        for depth in range(len(each.path)):
            largest_below[each.path[:depth]] = max(size, largest_below.get(each.path[:depth], 0))
    tables: dict[KeyPath, Weights] = {}
    for each in found:  # shallowest first
        inside = any(each.path[:depth] in tables for depth in range(len(each.path)))
        # A dict may only have stray tensors beside the entries that hold the weights.
        named_as_weights = any(
            "." in key and as_tensor(value) is not None for key, value in each.table.items()
        )
        stray = not named_as_weights and largest_below.get(each.path, -1) >= elements(each)
        if not inside and not stray:
            tables[each.path] = each
    return list(tables.values())


def _may_be_weights(found: Weights, checkpoint: Checkpoint, start: KeyPath) -> bool:
    """Not an optimizer's state, nor scores and counters, such as a callback keeps."""
    parents = (checkpoint.select(found.path[:depth]) for depth in range(len(found.path)))
    if any("param_groups" in (checkpoint.entries(parent) or ()) for parent in parents):
        return False
    sized = any(shape_of(value) for value in found.table.values())
    tensors = any(as_tensor(value) is not None for value in found.table.values())
    named_so = any(str(key).lower().startswith("optim") for key in found.path[len(start) :])
    return tensors and not named_so and (sized or found.path == start)
