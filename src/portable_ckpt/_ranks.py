"""Keeping the ranks of a process group in step, so that a failure on one is a failure on all."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist

from ._devices import rank_and_size
from ._errors import CheckpointError, DeviceError, FormatError, MismatchError, listing

BY_RANK = "portable_ckpt.by_rank"  # the only key of a data loader's state, if several ranks saved it


def own_rank_among(saved: Sequence[int]) -> int:
    """Which of the ranks that saved stands for this one. Ranks that are new take turns."""
    rank, _ = rank_and_size()
    return rank if rank in saved else saved[rank % len(saved)]


class Ranks:
    """A process group. With no group it is this process alone, and nothing is ever sent."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                f"group takes a process group, such as torch.distributed.group.WORLD, not {group!r}."
            )
        self.group = group
        self.rank, self.size = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def members(self) -> list[int]:
        """The global ranks."""
        return [] if self.group is None else dist.get_process_group_ranks(self.group)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def collect(self, value: Any) -> list[Any]:
        """Every rank's value on the first rank, and an empty list on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_first else []
        dist.gather_object(value, values or None, self.members[0], self.group)
        return values

    def deal(self, values: Sequence[Any]) -> Any:
        """This rank's item of the list that the first rank passes."""
        if self.size == 1:
            return values[0]
        own: list[Any] = [None]
        dist.scatter_object_list(own, list(values) if self.is_first else None, self.members[0], self.group)
        return own[0]

    def from_first(self, value: Any) -> Any:
        """The first rank's value, on every rank."""
        return self.deal([value] * self.size)

    def odd_one_out(self, value: Any) -> tuple[int, Any, Any] | None:
        """The first global rank whose value is not the first rank's, its value, and the first rank's."""
        values = self.gather(value)
        odd = (index for index, other in enumerate(values) if other != values[0])
        return next(((self.members[index], values[index], values[0]) for index in odd), None)

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Leave the block when every rank does, and raise on all if any raised.

        The block must make no collective call that a failure would skip.
        """
        return contextlib.nullcontext() if self.group is None else self._together()

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            accounts = self.gather(_account(error))
            accounts[self.rank] = _account(error)  # as it was, not as it came back pickled
            if isinstance(error, Exception):  # Ctrl-C stays what it is
                raise self._agreed_error(accounts) from error
            raise
        if any(accounts := self.gather(None)):
            raise self._agreed_error(accounts)

    def _agreed_error(self, accounts: list[Any]) -> CheckpointError:
        """The error that names the ranks that failed, with this one's own cause if it is among them."""
        failed = {self.members[index]: account for index, account in enumerate(accounts) if account}
        kind, text, report = accounts[self.rank] or next(iter(failed.values()))
        message = f"Failed on rank{'s' if len(failed) > 1 else ''} {listing(failed)}: {text}"
        error: CheckpointError = MismatchError(message, report) if kind is MismatchError else kind(message)
        vars(error)["_names_file"] = True
        return error


def _account(error: BaseException) -> tuple[type[CheckpointError], str, Any]:
    """An error in a form that is sure to cross to other processes."""
    for kind in (MismatchError, FormatError, DeviceError, CheckpointError):
        if isinstance(error, kind):
            return kind, str(error), getattr(error, "report", None)
    return CheckpointError, f"{type(error).__name__}: {error}", None
