"""The share of a load that concerns one object."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch

from .._matching.advice import Advice
from .._matching.comparison import Comparison
from .._state.moving import Undo
from .._tree import Blob, Path
from .copy_checks import Copy


class Job(ABC):
    """Making a job changes nothing. A plan checks all of its jobs, prepares them all, and only then copies."""

    path: Path  # the entry of the checkpoint that it uses
    comparison: Comparison
    warnings: Sequence[str] = ()

    @abstractmethod
    def blobs(self) -> Iterable[Blob]:
        """What it will read whole."""

    def reads(self) -> Iterable[Copy]:
        """What it will read into tensors. Of a sharded one, each rank reads only its part."""
        return self.copies()

    def check_values(self) -> None:  # noqa: B027 (most jobs have nothing to check)
        """Add to the comparison what only the data can tell."""

    @abstractmethod
    def prepare(self, device: torch.device | None, undo: Undo) -> None:
        """Make the changes that can be taken back, and record how in `undo`."""

    def has_finish(self) -> bool:
        """Whether `finish` has anything to do."""
        return False

    def finish(self) -> None:  # noqa: B027
        """Run loading code that would cost too much memory to take back."""

    def copies(self) -> list[Copy]:
        """What remains: plain copies into live tensors."""
        return []

    def advise(self) -> Advice:
        return Advice(self.comparison, possible=False)

    def leftovers(self) -> dict[str, object]:
        """Side data that lay among the weights."""
        return {}
