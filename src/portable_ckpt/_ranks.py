"""Keeping the ranks of a process group in step, so that a failure on one is a failure on all."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from ._errors import CheckpointError, DeviceError, FormatError, MismatchError, listing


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

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Leave the block when every rank does, and raise on all if any raised. It must hold no collective."""
        if self.group is None:
            yield
            return
        failure: BaseException | None = None
        try:
            yield
        except BaseException as error:
            failure = error
        accounts = self.gather(None if failure is None else _account(failure))
        failed = {self.members[index]: account for index, account in enumerate(accounts) if account}
        if not failed:
            return
        if failure is not None and not isinstance(failure, Exception):
            raise failure
        kind, text, report = accounts[self.rank] or next(iter(failed.values()))
        message = f"Failed on rank{'s' * (len(failed) > 1)} {listing([str(rank) for rank in failed])}: {text}"
        agreed = MismatchError(message, report) if kind is MismatchError else kind(message)
        vars(agreed)["_names_file"] = True
        raise agreed from failure


def _account(error: BaseException) -> tuple[type[CheckpointError], str, Any]:
    """An error in a form that is sure to cross to other processes."""
    for kind in (MismatchError, FormatError, DeviceError, CheckpointError):
        if isinstance(error, kind):
            return kind, str(error), getattr(error, "report", None)
    return CheckpointError, f"{type(error).__name__}: {error}", None
