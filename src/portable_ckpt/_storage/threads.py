"""Running tasks on threads: how many, by this process's cores and the storage's latency.

Threads live for one call, so that a fork or an exit finds none.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_MOST_REQUESTS = 32
_MOST_THREADS = 8  # more only contend for the memory bus
_BYTES_PER_THREAD = 2 << 20  # less is done before a thread has started
_NEAR = 0.001  # seconds. A cache or a local SSD answers sooner.
_WAIT_PER_REQUEST = 0.00025  # so many seconds of latency are hidden by one more request


def others_may_be_training() -> bool:
    """Whether another thread of the script may be changing tensors. Daemons, which log or load data, do not count."""
    if threading.current_thread() is not (main := threading.main_thread()):
        return True
    others = (thread for thread in threading.enumerate() if thread is not main and not thread.daemon)
    return any(not thread.name.startswith("portable_ckpt") for thread in others)


def run_all(
    work: Callable[[T], object], tasks: Sequence[T], threads: int, *, aside: Sequence[T] = ()
) -> None:
    """Do every task, or raise the first failure. Either way no task is running afterwards.

    The calling thread starts with `tasks`, and the others with those `aside`.
    """
    if threads == 1:
        for task in (*tasks, *aside):
            work(task)
        return
    batch = _Batch(work, tasks, aside)
    try:
        for _ in range(min(threads, len(tasks) + len(aside)) - 1):
            threading.Thread(target=batch.help_out, name="portable_ckpt").start()
    except RuntimeError:  # no thread can be started, as at interpreter exit
        pass
    except BaseException as error:
        batch.failures.append(error)
    batch.finish()


class _Batch:
    """The tasks of one call, and the threads that are at work on them."""

    def __init__(self, work: Callable[[Any], object], tasks: Sequence[Any], aside: Sequence[Any]) -> None:
        self._main, self._side = ([partial(work, task) for task in reversed(each)] for each in (tasks, aside))
        self._helpers: list[threading.Event] = []
        self.failures: list[BaseException] = []

    def help_out(self) -> None:
        # A helper signs in by itself, so the caller never waits for one that a signal has kept from starting.
        self._helpers.append(done := threading.Event())
        self._drain(self._side, self._main)
        done.set()

    def finish(self) -> None:
        self._drain(self._main, self._side)
        self._main.clear()  # a late helper finds nothing to do, and holds no tensor
        self._side.clear()
        for done in self._helpers:
            while not done.is_set():
                try:
                    done.wait()
                except BaseException as error:  # Ctrl-C: helpers still use the caller's memory and file
                    self.failures.append(error)
        try:
            if self.failures:
                raise self.failures[0]
        finally:
            self.failures.clear()  # their tracebacks lead back here

    def _drain(self, *queues: list[partial[object]]) -> None:
        try:
            for queue in queues:
                while not self.failures:
                    try:
                        task = queue.pop()
                    except IndexError:
                        break
                    task()
        except BaseException as error:
            self.failures.append(error)


def thread_count(nbytes: int) -> int:
    """For work that keeps a core busy. torch's own count is no guide, as torchrun sets it to 1."""
    if nbytes < 2 * _BYTES_PER_THREAD:
        return 1
    return min(_own_cores(), _MOST_THREADS, nbytes // _BYTES_PER_THREAD)


def requests_in_flight(
    request: Callable[[int], object], offsets: Iterable[int], most: int = _MOST_REQUESTS
) -> int:
    """For work that waits. Tiny requests are timed: some may hit a cache, and one may be slow by chance."""

    def timed(offset: int) -> float:
        start = time.perf_counter()
        request(offset)
        return time.perf_counter() - start

    slow = list(itertools.islice((latency for latency in map(timed, offsets) if latency >= _NEAR), 2))
    return min(most, int(min(slow) / _WAIT_PER_REQUEST)) if len(slow) == 2 else 1


@contextlib.contextmanager
def in_this_thread() -> Iterator[None]:
    """Keep torch's operators in the calling thread. Other threads are not affected.

    Otherwise each of our threads would start a team of OpenMP's threads, which can also hang after a fork.
    """
    before = torch.get_num_threads()
    _set_team_size()(1)
    try:
        yield
    finally:
        _set_team_size()(before)


@functools.cache
def _set_team_size() -> Callable[[int], object]:
    """OpenMP's own call, where torch's library leads to it. `torch.set_num_threads` would reach other threads."""
    return getattr(ctypes.PyDLL(torch._C.__file__), "omp_set_num_threads", lambda _: None)


def _own_cores() -> int:
    own = host = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        own = host = len(os.sched_getaffinity(0))
        # A rank that is bound to some of its launcher's has its share already.
        with contextlib.suppress(OSError):
            host = max(own, len(os.sched_getaffinity(os.getppid())))
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = min(host, _quota() or host) // max(1, int(ranks) if ranks.isdecimal() else 1)
    return max(1, min(own, share))


@functools.cache
def _quota(root: str = "/") -> int | None:
    """The cores that a container allows: the least of any control group that holds this process."""
    quotas, mount = [], Path(root, "sys/fs/cgroup")
    with contextlib.suppress(OSError, ValueError):
        for line in Path(root, "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            names = (
                ("cpu/{}/cpu.cfs_quota_us", "cpu/{}/cpu.cfs_period_us") if controllers else ("./{}/cpu.max",)
            )
            for group in (PurePosixPath(path), *PurePosixPath(path).parents):
                with contextlib.suppress(OSError, ValueError):  # it is absent, or says "max"
                    text = " ".join((mount / name.format(group)).read_text() for name in names)
                    allowed, period = map(int, text.split())
                    quotas += [math.ceil(allowed / period)] if allowed > 0 else []
    return min(quotas, default=None)
