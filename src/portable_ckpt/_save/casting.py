"""Casting weights on their way to a file. No value is cast until it is written."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._building.weight_sets import outermost_sets
from .._core import compat
from .._core.errors import CheckpointError, dotted, quoted
from .._core.nests import map_nest, walk_nest
from .._core.tree import KeyPath, Lazy
from .._formats.checkpoint import Checkpoint
from .._formats.draft import Draft
from .._transfer.casts import cast_problem
from .._transfer.lazy import Gathered, cast
from .._transfer.reading import Reader
from .._transfer.views import live_cast


class Caster:
    """Casts dense floating-point tensors, live or lazy, and refuses an overflow. Tied ones stay tied.

    Attributes:
        count: How many it has cast.
    """

    def __init__(self, dtype: torch.dtype | None, reader: Reader) -> None:
        self._dtype, self._reader, self.count = dtype, reader, 0
        self._done: dict[int, Lazy] = {}  # by the id of the original
        self._gathers: dict[Callable[[], Tensor], Callable[[], Tensor]] = {}

    def cast(self, name: str, value: Any) -> Any:
        """The value, or its cast."""
        if (
            self._dtype is None
            or not _is_dense(value)
            or self._dtype == value.dtype
            or not value.dtype.is_floating_point
        ):
            return value
        if id(value) not in self._done:
            own = compat.local_part(value.local) if isinstance(value, Gathered) else value
            if problem := cast_problem(own, self._dtype, self._reader, where="wanted"):
                raise CheckpointError(f"{quoted(name)} {problem}.")
            self._done[id(value)] = self._lazily(value, self._dtype)
        self.count += 1
        return self._done[id(value)]

    def _lazily(self, value: Tensor | Lazy, dtype: torch.dtype) -> Lazy:
        if isinstance(value, Gathered):
            gather = self._gathers.setdefault(value.gather, partial(_gathered_as, value.gather, dtype))
            return replace(value, dtype=dtype, gather=gather)
        return live_cast(value, dtype) if isinstance(value, Tensor) else cast(value, dtype)


def _gathered_as(gather: Callable[[], Tensor], dtype: torch.dtype) -> Tensor:
    return gather().to(dtype)


def _is_dense(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return isinstance(value, Lazy)
    if type(value) not in (Tensor, torch.nn.Parameter) or compat.holds_no_data(value):
        return False
    return compat.has_memory(value) or compat.is_out_of_reach(value)


def with_cast_weights(draft: Draft, dtype: torch.dtype) -> Draft:
    """For live objects. Where no module says which are weights, they are those that `convert` would take."""
    tables = {
        path
        for path, value in walk_nest(draft.root)
        if type(value) is OrderedDict and hasattr(value, compat.METADATA)
    }
    tables |= draft.manifest.modules.keys()
    tables = tables or {each.path for each in outermost_sets(Checkpoint.in_memory(draft.root), ())}
    caster = Caster(dtype, draft.reader)

    def change(path: KeyPath, value: Any) -> Any:
        is_weight = path[:-1] in tables if tables else all(type(key) is int for key in path)
        return (
            caster.cast(dotted(path), value) if is_weight or isinstance(value, torch.nn.Parameter) else value
        )

    return replace(draft, root=map_nest(change, draft.root))
