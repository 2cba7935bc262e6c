"""The share of a load that concerns one object, and the simplest such job: a bare tensor's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._building.values import ValueLoader
from ..._core import compat
from ..._core.tree import Blob, KeyPath, Shape
from ..._libraries import accelerate
from ..._matching.comparison import Advice, Comparison
from ..._state import moving
from ..._state.model_keys import shape_of
from ..._state.moving import Undo
from ..._transfer.pieces import collapsed
from ..own_code.snapshot import Snapshot
from .copies import Copies, Copy, has_values

if TYPE_CHECKING:
    from ..own_code.trial import HookedModule


class Resized(NamedTuple):
    """A weight that has another shape in the model than in the file, as a new head has."""

    key: str
    old: Shape
    new: Shape
    is_left_out: bool  # as opposed to adapted


@dataclass
class Steps:
    """What a job has left to do once its object has room for the values. `commit` puts all jobs' steps in order.

    Attributes:
        load: Hands the object its state, in a way that can be undone.
        overwrites: Overwrite live tensors, in torch's order. Only a snapshot can undo these.
        last: Must come after all of the caller's code.
    """

    load: Callable[[], None] | None = None
    overwrites: Sequence[Copy | HookedModule] = ()
    last: Sequence[Callable[[], None]] = ()


class Job:
    """All that one load does to one object of the target: a module, an optimizer or anything else with state.

    Making a job compares names and shapes, and changes nothing. A load then calls `reads`, `check` and `steps`.
    It calls `advise` only on a mismatch.
    """

    obj: Any  # the object that it loads
    path: KeyPath  # the entry of the checkpoint that it uses
    comparison: Comparison
    warnings: Sequence[str] = ()
    runs_own_code = False  # whether the step `load` runs the caller's code, as opposed to torch's or ours
    needs_key = False  # whether a fix must name `path`, as another entry could be meant
    copies: Copies | None = None  # into the tensors of a module, or into a bare tensor
    side_data: Mapping[str, Any] = MappingProxyType({})  # what lay among the weights, but is not the object's

    def reads(self) -> Iterable[Copy | Blob]:
        """What the job will read into tensors, and the blobs that it will read whole."""
        return ()

    def check(self, device: torch.device | None) -> None:
        """Add to the comparison what only the values can tell. `device` is where the target will move."""

    def steps(self, device: torch.device | None, undo: Undo) -> Steps:
        """Make room for the values, by moving tensors or making new ones. Each change adds its way back to `undo`."""
        return Steps()

    def advise(self) -> Advice:
        return Advice(self.comparison, possible=False)


class TensorJob(Job):
    """The job for a bare tensor or parameter. It is filled in place, and the host keeps its old values meanwhile."""

    copies: Copies

    def __init__(self, tensor: Tensor, path: KeyPath, node: Any, loader: ValueLoader) -> None:
        self.obj, self.path, self._reader = tensor, path, loader.reader
        self.comparison = c = Comparison(type(tensor).__name__, {"": shape_of(node)}, {"": shape_of(tensor)})
        self.copies = Copies(c, loader)
        if isinstance(node, Tensor) and has_values(node):  # it may be another entry of the target
            node = loader.materialise(node)
        self.copies.add("", tensor, node)
        c.matched = int(c.ok)

    def reads(self) -> Iterable[Copy]:
        return (*self.copies.plain, *self.copies.inner)

    def check(self, device: torch.device | None) -> None:
        self.copies.check_values(device)

    def steps(self, device: torch.device | None, undo: Undo) -> Steps:
        if self.obj.is_meta or not compat.is_dtensor(self.obj):
            moving.move([self.obj], device, undo)
        return Steps(partial(self._load, undo))

    def _load(self, undo: Undo) -> None:
        copies = (*self.copies.plain, *self.copies.into_wrappers())
        changed = {id(copy.target): copy.target for copy in copies}
        undo.append(Snapshot(changed.values(), copied=changed, skip=lambda _: False).restore)
        self._reader.fill([collapsed(copy.target, copy.values) for copy in copies])


def is_callers_code(obj: object) -> bool:
    """Whether an object's `load_state_dict` may do anything, unlike those whose code we know."""
    home = getattr(obj.load_state_dict, "__module__", None) or ""  # type: ignore[attr-defined]
    known = home.partition(".")[0] in ("torch", "torchdata", "portable_ckpt") or accelerate.is_thin_wrapper(
        obj
    )
    return not known or (isinstance(obj, Optimizer) and bool(compat.optimizer_load_hooks(obj)))
