"""Keeping the ranks of a process group in step, so that a failure on one is a failure on all.

Objects go over our own channel, as torch's functions for that need numpy, and use whichever device is current.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import datetime
import functools
import hashlib
import os
import pickle
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._core import compat
from ._core.errors import (
    CheckpointError,
    DeviceError,
    FormatError,
    MismatchError,
    facts_of,
    listing,
    summarised,
)
from ._devices import CPU, own_device, rank_and_size

BY_RANK = "portable_ckpt.by_rank"  # the only key of a data loader's state, if several ranks saved it

_BUSY = "busy"
_PULSE = 0.5  # seconds between the words of a rank that keeps the others waiting
_SHORT = 56  # a message up to this size travels with its length
_MOST_AT_ONCE = 8 << 20  # bytes that a rank receives in one collective
_CONNECTING = 60  # seconds for a rank to reach the others, in a small group


def digest(*values: object) -> bytes:
    """Something small for ranks to compare, which is equal only for values with the same `repr`."""
    return hashlib.sha256(repr(values).encode()).digest()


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
        self._speaking = threading.Lock()
        if group is not None and self.size > 1:
            kind = compat.sole_device_kind(group)
            device = (getattr(group, "bound_device_id", None) or own_device(kind)) if kind else CPU
            self._channel = ObjectChannel(group, device)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @functools.cached_property
    def members(self) -> list[int]:
        """The global ranks."""
        return [] if self.group is None else dist.get_process_group_ranks(self.group)

    def aside(self) -> Ranks:
        """Collective. The same ranks over connections of their own, for a thread that works beside the training."""
        twin = copy.copy(self)
        twin.members, twin._speaking = (
            self.members,
            threading.Lock(),
        )  # the group may be destroyed before it ends
        if self.size > 1:
            twin._channel = self._channel.aside(functools.partial(self.together, slow=True))
        return twin

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        return [value] if self.size == 1 else self._channel.all_gather(value)

    def collect(self, value: Any) -> list[Any]:
        """Every rank's value on the first rank, and an empty list on the others."""
        return [value] if self.size == 1 else self._channel.all_gather(value, keeps=self.is_first)

    def deal(self, values: Sequence[Any]) -> Any:
        """This rank's item of the list that the first rank passes."""
        if self.size == 1:
            return values[0]
        return pickle.loads(self.from_first(list(map(pickle.dumps, values)))[self.rank])

    def from_first(self, value: Any) -> Any:
        """The first rank's value, on every rank."""
        return value if self.size == 1 else self._channel.from_first(value)

    def broadcast(self, data: Tensor, sender: int, *, keeps: bool) -> None:
        """Send one rank's tensor, on the host, into that of each other rank that `keeps` it."""
        self._channel.broadcast(data, self.members[sender], sends=sender == self.rank, keeps=keeps)

    def odd_one_out(self, value: Any) -> tuple[int, Any, Any] | None:
        """The first global rank whose value is not the first rank's, its value, and the first rank's."""
        values = self.gather(value)
        odd = (index for index, other in enumerate(values) if other != values[0])
        return next(((self.members[index], values[index], values[0]) for index in odd), None)

    def together(self, *, slow: bool = False) -> contextlib.AbstractContextManager[None]:
        """Leave the block when every rank does, and raise on all if any raised.

        The block must make no collective call that a failure would skip. A `slow` one may outlast the group's
        timeout, and makes its collective calls within `meeting`.
        """
        return contextlib.nullcontext() if self.group is None else self._together(slow)

    @contextlib.contextmanager
    def meeting(self) -> Iterator[None]:
        """Enter the block when every rank does."""
        with self._speaking:
            self._gather_when_ready(None)
            yield

    @contextlib.contextmanager
    def _together(self, slow: bool) -> Iterator[None]:
        try:
            with self._pulse() if slow and self.size > 1 else contextlib.nullcontext():
                yield
        except BaseException as error:
            accounts = self._gather_when_ready(_account(error))
            accounts[self.rank] = _account(error)  # as it was, not as it came back pickled
            if isinstance(error, Exception):  # Ctrl-C stays what it is
                raise self._agreed_error(accounts) from error
            raise
        if any(accounts := self._gather_when_ready(None)):
            raise self._agreed_error(accounts)

    def _gather_when_ready(self, value: Any) -> list[Any]:
        while _BUSY in (values := self.gather(value)):
            pass
        return values

    @contextlib.contextmanager
    def _pulse(self) -> Iterator[None]:
        """Keep telling the ranks that wait that this one is busy, so that none of their waits is long."""

        def beat() -> None:
            with contextlib.suppress(RuntimeError):  # the caller's next call finds the group broken too
                while not over.wait(_PULSE):
                    with self._speaking:
                        if not over.is_set():
                            self.gather(_BUSY)

        over = threading.Event()
        thread = threading.Thread(target=beat, name="portable_ckpt-pulse")
        try:
            with contextlib.suppress(RuntimeError):  # no thread can be started, as at interpreter exit
                thread.start()
            yield
        finally:
            over.set()
            if thread.is_alive():
                thread.join()

    def _agreed_error(self, accounts: list[Any]) -> CheckpointError:
        """The error that names the ranks that failed, with this one's own cause if it is among them."""
        failed = {self.members[index]: account for index, account in enumerate(accounts) if account}
        kind, cause, facts = accounts[self.rank] or next(iter(failed.values()))
        error: CheckpointError = kind(cause)
        vars(error).update(facts)
        error._ranks = error._ranks or f"rank{'s' if len(failed) > 1 else ''} {listing(failed)}"
        return error


def _account(error: BaseException) -> tuple[type[CheckpointError], str, dict[str, Any]]:
    """An error's class, cause and other facts, in a form that is sure to cross to other processes."""
    for kind in (MismatchError, FormatError, DeviceError, CheckpointError):
        if isinstance(error, kind):
            return kind, BaseException.__str__(error), facts_of(error)
    return CheckpointError, f"{type(error).__name__}: {error}", {}


class ObjectChannel:
    """The collectives of one group, on one device.

    It uses only `all_gather` and `broadcast`. For `gather` and `scatter`, NCCL would open a connection to each rank,
    and keep memory on the first rank's GPU for each.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group, self._device, self._size = group, device, dist.get_world_size(group)
        self._first, self._is_first = dist.get_global_rank(group, 0), dist.get_rank(group) == 0

    def aside(self, together: Callable[[], contextlib.AbstractContextManager[None]]) -> ObjectChannel:
        """A post for another thread, as the collectives of two threads on one group would get mixed up.

        `together` makes a block fail on all ranks if it fails on one.
        """
        if self._group not in _side_posts:
            name = self.from_first(os.urandom(6).hex())  # the store may have served an earlier group
            with together():
                post = _SidePost(self._group, name)
            _side_posts[self._group] = post
        return _side_posts[self._group]

    def all_gather(self, value: Any, *, keeps: bool = True) -> list[Any]:
        """Every rank's value, or nothing for a rank that does not keep them.

        Long messages travel in slices, so that the device needs little memory.
        """
        data = pickle.dumps(value)
        sizes, messages = self._announce(data)
        step = max(_SHORT, _MOST_AT_ONCE // self._size)
        for start in range(_SHORT, max(sizes), step):
            length = min(step, max(sizes) - start)
            self._exchange(tensors := self._empty(length), self._tensor(data[start : start + length], length))
            for message, size, tensor in zip(messages, sizes, tensors):
                if keeps and start < size:
                    message += _bytes(tensor)
        return list(map(pickle.loads, messages)) if keeps else []

    def from_first(self, value: Any) -> Any:
        """The first rank's value."""
        data = pickle.dumps(value) if self._is_first else b""
        sizes, (message, *_) = self._announce(data)
        for start in range(_SHORT, sizes[0], _MOST_AT_ONCE):
            length = min(_MOST_AT_ONCE, sizes[0] - start)
            dist.broadcast(
                tensor := self._tensor(data[start : start + length], length), self._first, self._group
            )
            message += _bytes(tensor)
        return pickle.loads(message)

    def broadcast(self, data: Tensor, sender: int, *, sends: bool, keeps: bool) -> None:
        on_host = self._device.type == "cpu"
        carrier = data.to(self._device) if sends or on_host else torch.empty_like(data, device=self._device)
        dist.broadcast(carrier, sender, self._group)
        if keeps and not on_host:
            data.copy_(carrier)

    def _announce(self, data: bytes) -> tuple[list[int], list[bytearray]]:
        """The length of every rank's message, and its start."""
        own = self._tensor(len(data).to_bytes(8, "little") + data[:_SHORT], 8 + _SHORT)
        self._exchange(tensors := self._empty(8 + _SHORT), own)
        heads = list(map(_bytes, torch.stack(tensors).cpu()))
        return [int.from_bytes(head[:8], "little") for head in heads], [bytearray(head[8:]) for head in heads]

    def _exchange(self, everyones: list[Tensor], own: Tensor) -> None:
        dist.all_gather(everyones, own, self._group)

    def _empty(self, size: int) -> list[Tensor]:
        return list(torch.empty(self._size, size, dtype=torch.uint8, device=self._device))

    def _tensor(self, data: bytes, size: int) -> Tensor:
        """Padded, as pickle stops at its own end."""
        return torch.frombuffer(bytearray(data).ljust(size), dtype=torch.uint8).to(self._device)


class _SidePost(ObjectChannel):
    """Sends over gloo, between the ranks of a group of any backend. Unlike `new_group`, it needs no other rank."""

    def __init__(self, group: dist.ProcessGroup, name: str) -> None:
        self._device, self._size = torch.device("cpu"), dist.get_world_size(group)
        self._timeout = datetime.timedelta(seconds=_CONNECTING + self._size // 4)
        try:
            self._gloo = compat.private_gloo(group, f"portable_ckpt/{name}", self._timeout)
            self.all_gather(None)  # gloo may connect only now
        except RuntimeError as error:
            raise CheckpointError(
                f"Background saves need gloo connections between the ranks, and these failed ({summarised(error)}). "
                "Set GLOO_SOCKET_IFNAME to the network interface that joins the hosts, such as eth0: gloo does not "
                "read NCCL_SOCKET_IFNAME."
            ) from error
        self._timeout = dist.default_pg_timeout

    def from_first(self, value: Any) -> Any:
        return self.all_gather(value)[0]

    def _exchange(self, everyones: list[Tensor], own: Tensor) -> None:
        # Kept, because gloo's thread would abort the process if it freed the tensors while Python exits.
        self._work = compat.start_all_gather(self._gloo, everyones, own, self._timeout)
        self._work.wait()


_side_posts: weakref.WeakKeyDictionary[dist.ProcessGroup, ObjectChannel] = weakref.WeakKeyDictionary()


def _bytes(tensor: Tensor) -> bytes:
    on_host = tensor.cpu()
    return bytes((ctypes.c_char * len(on_host)).from_address(on_host.data_ptr()))
