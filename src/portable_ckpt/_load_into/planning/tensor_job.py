"""Loading a tensor that is an entry of the target by itself."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..._building.values import Unusable, ValueLoader
from ..._core import compat
from ..._core.tree import KeyPath, Lazy
from ..._matching.comparison import Comparison, Mismatch
from ..._state import moving
from ..._state.model_keys import shape_of
from ..._transfer.fitting import collapsed
from ..own_code.snapshot import Snapshot
from . import copy_checks
from .copy_checks import Copy
from .job import Job


class TensorJob(Job):
    """The job for a bare tensor or parameter. It is filled in place, and the host keeps its old values meanwhile."""

    def __init__(self, tensor: Tensor, path: KeyPath, node: Any, loader: ValueLoader) -> None:
        self.tensor, self.path, self._reader = tensor, path, loader.reader
        self.comparison = Comparison(
            type(tensor).__name__, file={"": shape_of(node)}, model={"": shape_of(tensor)}
        )
        self.comparison.matched, self._copies = 1, list[Copy]()
        try:
            # A live tensor is copied, as it may be another entry of the target.
            values = node if isinstance(node, Lazy) else loader.materialise(node)
        except Unusable as error:
            self._refuse(str(error))
            return
        if not isinstance(values, (Tensor, Lazy)):
            self._refuse(f"is a {type(values).__name__} in the file, not a tensor")
        elif shape_of(values) is None or shape_of(values) != shape_of(tensor):
            self._refuse("shape")
        elif problem := copy_checks.kind_problem(tensor, values):
            self._refuse(problem)
        else:
            self._copies.append(Copy("", tensor, values))

    def _refuse(self, cause: str) -> None:
        c = self.comparison
        c.matched, c.mismatched[""] = 0, Mismatch(c.file[""], c.model[""], cause)

    def reads(self) -> Iterable[Copy]:
        return self._copies

    def sound_copies(self) -> list[Copy]:
        return [] if self.comparison.mismatched else self._copies

    def check_values(self, device: torch.device | None = None) -> None:
        problems = copy_checks.cast_problems(self._copies, self._reader, device)
        for problem in filter(
            None, [*problems, *copy_checks.sharing_problems(self._copies, self._reader).values()]
        ):
            self._refuse(problem)

    def prepare(self, device: torch.device | None, undo: moving.Undo) -> None:
        if self.tensor.is_meta or not compat.is_dtensor(self.tensor):
            moving.move([self.tensor], device, undo)

    def load(self, device: torch.device | None, undo: moving.Undo) -> None:
        undo.append(Snapshot([self.tensor], copied={id(self.tensor)}, skip=lambda _: False).restore)
        self._reader.fill([collapsed(copy.target, copy.values) for copy in self._copies])
