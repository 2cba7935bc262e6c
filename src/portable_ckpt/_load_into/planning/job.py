"""The share of a load that concerns one object."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from ..._core import compat
from ..._core.tree import Blob, KeyPath, Shape
from ..._libraries import accelerate
from ..._matching.advice import Advice
from ..._matching.comparison import Comparison
from ..._state.moving import Undo
from ..own_code.trial import HookedModule
from .copy_checks import Copy


class Resized(NamedTuple):
    """A weight that has another shape in the model than in the file, as a new head has."""

    key: str
    old: Shape
    new: Shape
    is_left_out: bool  # as opposed to adapted


class Job:
    """All that one load does to one object of the target: a module, an optimizer or anything else with state.

    Making a job changes nothing. `commit` says in which order its steps are then taken.
    """

    obj: Any  # the object that it loads
    path: KeyPath  # the entry of the checkpoint that it uses
    comparison: Comparison
    warnings: Sequence[str] = ()
    runs_own_code = False  # whether `load` runs the caller's code, as opposed to torch's or ours

    def blobs(self) -> Iterable[Blob]:
        """What it will read whole."""
        return ()

    def reads(self) -> Iterable[Copy]:
        """What it will read into tensors. Of a sharded one, each rank reads only its part."""
        return ()

    def check_values(self, device: torch.device | None = None) -> None:
        """Add to the comparison what only the data can tell. `device` is where the target will move."""

    def settled(self) -> Comparison:
        """The comparison without the differences that loading code which has not run yet may bridge."""
        return self.comparison

    def prepare(self, device: torch.device | None, undo: Undo) -> None:
        """Make room for the values: move tensors, or make new ones. Record in `undo` how to take that back."""

    def load(self, device: torch.device | None, undo: Undo) -> None:
        """Hand the object its state, and record in `undo` how to take that back."""

    def overwrites(self) -> Iterable[Copy | HookedModule]:
        """The steps that overwrite live tensors, in torch's order. These can be undone only from a snapshot."""
        return ()

    def finish(self) -> None:
        """Do what must come after all of the caller's code."""

    def advise(self) -> Advice:
        return Advice(self.comparison, possible=False)

    def leftovers(self) -> dict[str, object]:
        """Side data that lay among the weights."""
        return {}


def is_callers_code(obj: object) -> bool:
    """Whether an object's `load_state_dict` may do anything, unlike those whose code we know."""
    home = getattr(obj.load_state_dict, "__module__", None) or ""  # type: ignore[attr-defined]
    known = home.partition(".")[0] in ("torch", "torchdata", "portable_ckpt") or accelerate.is_thin_wrapper(
        obj
    )
    return not known or (isinstance(obj, Optimizer) and bool(compat.optimizer_load_hooks(obj)))
