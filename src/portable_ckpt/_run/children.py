"""Signals in child processes, while a run handles them in their parent.

torchrun and SLURM signal a data loader's workers along with the script. If a worker died, the loader would raise
before the script could save. So workers ignore the run's signals while it listens. Other children still end on SIGTERM.
"""

from __future__ import annotations

import functools
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
from collections.abc import Collection
from typing import Any

from .. import _compat
from .._errors import warn

_tables: dict[int, Listeners] = {}  # by the process that they belong to
_forking = threading.local()


class Listeners:
    """How many runs of one process listen for each signal, in memory that it shares with its children."""

    def __init__(self, counts: Any) -> None:
        self._counts = counts  # -1 for a signal that no run was given

    @staticmethod
    def of_this_process() -> Listeners:
        if (table := _tables.get(os.getpid())) is None:
            table = _tables[os.getpid()] = Listeners(multiprocessing.RawArray("i", [-1] * signal.NSIG))
            _watch_forks()
            # multiprocessing sends these settings to each child that it starts without a fork.
            multiprocessing.current_process()._config["portable_ckpt"] = table  # type: ignore[attr-defined]
            # At exit it terminates the workers and waits for them, even if a block was never left.
            multiprocessing.util.Finalize(None, table._stop_all, exitpriority=0)
            _shelter_running_workers()
        return table

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_a_child, (self._counts,)

    def add(self, signals: Collection[int], change: int) -> None:
        """A `change` of 0 only announces them, for the workers that start before the run listens."""
        for number in signals:
            self._counts[number] = max(0, max(0, self._counts[number]) + change)

    def _stop_all(self) -> None:
        self._counts[:] = [min(0, count) for count in self._counts]


def _in_a_child(counts: Any) -> Listeners:
    """If this process turns out to be a loader's worker, replace the handlers that torch gives it."""

    def handle(number: int, _: object) -> None:
        if counts[number] <= 0:
            os._exit(0)  # as torch's handler does when the parent terminates the worker

    def install() -> None:
        for number, count in enumerate(counts):
            if count >= 0:
                signal.signal(number, handle)

    _compat.when_loader_worker_starts(install)
    return Listeners(counts)


@functools.cache
def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
        )


def _before_fork() -> None:
    """A `terminate()` that follows at once must wait until the child has its old handler back."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    while isinstance(handler := signal.getsignal(signal.SIGTERM), Handler):
        signal.signal(signal.SIGTERM, handler.replaced)
    if (table := _tables.get(os.getppid())) is not None:
        _in_a_child(table._counts)
    _after_fork()


class Handler:
    """A run's handler of one signal. It only counts."""

    def __init__(self, number: int) -> None:
        self.replaced = signal.getsignal(number) or signal.SIG_DFL  # None is a handler that is not Python's
        self.arrivals = 0

    def __call__(self, *_: object) -> None:
        self.arrivals += 1


def _shelter_running_workers() -> None:
    """Workers that have started already keep torch's handlers. Take them out of the group that torchrun signals."""
    for worker in (
        _compat.loader_workers() if multiprocessing.active_children() and sys.platform != "win32" else ()
    ):
        try:
            os.setpgid(worker, worker)
        except OSError:  # only a forked child can be moved
            warn(
                "A DataLoader's workers were started before this Run, so a signal to all processes will end them, and "
                "the loader will raise before the run can save. Make the Run before you iterate over the loader."
            )
            return
