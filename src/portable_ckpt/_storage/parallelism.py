"""How much to do at once: by the cores that are this process's to use, and by the storage's latency."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath

import torch

MOST_REQUESTS = 32

_MOST_THREADS = 8  # more only contend for the memory bus
_BYTES_PER_THREAD = 2 << 20  # less is done before a thread has started
_NEAR = 0.001  # seconds. A cache or a local SSD answers sooner.
_WAIT_PER_REQUEST = 0.00025  # so many seconds of latency are hidden by one more request


def thread_count(nbytes: int) -> int:
    """For work that keeps a core busy. torch's own count is no guide, as torchrun sets it to 1."""
    if nbytes < 2 * _BYTES_PER_THREAD:
        return 1
    return min(_own_cores(), _MOST_THREADS, nbytes // _BYTES_PER_THREAD)


def requests_in_flight(
    request: Callable[[int], object], offsets: Iterable[int], most: int = MOST_REQUESTS
) -> int:
    """For work that waits. Tiny requests are timed: some may hit a cache, and one may be slow by chance."""
    slow = []
    for offset in offsets:
        start = time.perf_counter()
        request(offset)
        if (latency := time.perf_counter() - start) >= _NEAR:
            slow.append(latency)
        if len(slow) == 2:
            return min(most, int(min(slow) / _WAIT_PER_REQUEST))
    return 1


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
        with contextlib.suppress(
            OSError
        ):  # a rank that is bound to some of its launcher's has its share already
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
