"""The entries of a checkpoint that no target took."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ..._building.values import ValueLoader
from ..._core.errors import quoted
from ..._core.tree import SCALARS, KeyPath, stored_bytes
from ..._formats.checkpoint import Checkpoint
from ..._matching.fix import source
from ..._matching.report import Extra, Unread

_LARGEST = 8_000_000  # bytes of tensors in an entry that is read without being asked for


def read_extra(loader: ValueLoader, taken: Mapping[KeyPath, Mapping[str, Any]], file: str) -> Extra:
    """`taken` holds the entries that were loaded, each with the side data that lay among its weights."""
    checkpoint, builder = loader.checkpoint, loader.builder()
    entries = dict(checkpoint.contents.facts)
    for key, node in _rest(checkpoint, checkpoint.root, taken).items():
        nbytes = 0 if type(node) in SCALARS else stored_bytes(node)
        if nbytes > _LARGEST:
            entries[builder.build(key)] = Unread(
                f"The entry {quoted(key)} holds {nbytes / 1e6:,.0f} MB of tensors, so it was not read. "
                f"Read it with load({file}, key={source(key)})."
            )
        else:
            entries[builder.build(key)] = builder.build(node)
    return Extra(entries)


def _rest(checkpoint: Checkpoint, node: Any, taken: Mapping[KeyPath, Mapping[str, Any]]) -> dict[Any, Any]:
    if () in taken:
        return dict(taken[()])
    rest = {}
    by_entry: dict[Any, dict[KeyPath, Mapping[str, Any]]] = defaultdict(dict)
    for path, kept in taken.items():
        by_entry[path[0]][path[1:]] = kept
    for key, child in (checkpoint.entries(node) or {}).items():
        below = by_entry.get(key)
        if not below:
            rest[key] = child
        elif remainder := _rest(checkpoint, child, below):
            rest[key] = remainder
    return rest
