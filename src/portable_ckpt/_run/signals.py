"""Knowing when a save is due: by the clock, or on a signal.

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
import time
import weakref
from collections.abc import Callable, Collection, Iterable
from multiprocessing.process import BaseProcess
from typing import Any

from .._core import compat
from .._core.errors import warn

_tables: dict[int, Listeners] = {}  # by the process that they belong to
_forking = threading.local()


class Alarm:
    """One process's view of the options `interval` and `signals`."""

    def __init__(self, interval: float | None, signals: Iterable[int] | int) -> None:
        if interval is not None and not interval >= 0:
            raise ValueError(f"interval is a number of seconds, not {interval!r}.")
        self._interval = interval
        self._signals = list(
            dict.fromkeys(map(signal.Signals, [signals] if isinstance(signals, int) else signals))
        )
        self._handlers: dict[signal.Signals, Handler] = {}
        self._earlier_arrivals = 0
        if self._signals:
            Listeners.of_this_process().add(self._signals, 0)
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()

    @property
    def has_elapsed(self) -> bool:
        return self._interval is not None and time.monotonic() - self._since >= self._interval

    @property
    def arrivals(self) -> int:
        return self._earlier_arrivals + sum(handler.arrivals for handler in self._handlers.values())

    @property
    def is_deaf(self) -> bool:
        """Whether it was given signals, and is not listening for them."""
        return bool(self._signals) and not self._handlers

    def listen(self) -> None:
        try:
            for number in self._signals:
                signal.signal(number, handler := Handler(number))
                self._handlers[number] = handler
                Listeners.of_this_process().add([number], 1)
        except BaseException:
            self.stop_listening()
            raise

    def stop_listening(self) -> None:
        while self._handlers:
            number, handler = self._handlers.popitem()
            signal.signal(number, handler.replaced)
            self._earlier_arrivals += handler.arrivals
            Listeners.of_this_process().add([number], -1)


class Handler:
    """A run's handler of one signal. It only counts."""

    def __init__(self, number: int) -> None:
        self.replaced = signal.getsignal(number) or signal.SIG_DFL  # None is a handler that is not Python's
        self.arrivals = 0

    def __call__(self, *_: object) -> None:
        self.arrivals += 1


class Listeners:
    """How many runs of one process listen for each signal, in memory that it shares with its loaders' workers."""

    def __init__(self) -> None:
        self._signals: set[int] = set()
        self._counts: Any = multiprocessing.RawArray("i", signal.NSIG)
        self._workers: weakref.WeakSet[BaseProcess] = weakref.WeakSet()
        multiprocessing.util.Finalize(None, self._end_workers, exitpriority=0)

    @staticmethod
    def of_this_process() -> Listeners:
        if (table := _tables.get(os.getpid())) is None:
            table = _tables[os.getpid()] = Listeners()
            if sys.platform != "win32":  # Windows signals no group of processes
                _watch_new_children()
                _shelter_running_workers()
        return table

    def add(self, signals: Collection[int], change: int) -> None:
        """A `change` of 0 only announces them, for the workers that start before the run listens."""
        self._signals.update(signals)
        for number in signals:
            self._counts[number] += change

    def start_worker(self, worker: Any, start: Callable[[BaseProcess], None]) -> None:
        """The worker inherits the signals blocked, and so none can end it before it has its handlers."""
        worker._target = functools.partial(_work, tuple(self._signals), self._counts, worker._target)
        self._workers.add(worker)
        # A fork server that was started now would keep them blocked for all its children.
        is_served = (worker._start_method or multiprocessing.get_start_method()) == "forkserver"
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, () if is_served else self._signals)
        try:
            start(worker)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _end_workers(self) -> None:
        """At exit, multiprocessing would wait for ever for a worker that ignores SIGTERM, or is stuck in C code."""
        self._counts[:] = [0] * signal.NSIG
        workers = [worker for worker in multiprocessing.active_children() if worker in self._workers]
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.join(1)
            worker.kill()


def _work(signals: Collection[int], counts: Any, loop: Callable[..., None], *arguments: Any) -> None:
    """Run a worker's loop, with our handlers in place of those that torch gives it."""

    def handle(number: int, _: object) -> None:
        if not counts[number]:
            os._exit(0)  # as torch's handler does when the parent terminates the worker

    def install() -> None:
        for number in signals:
            signal.signal(number, handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)

    compat.after_worker_sets_handlers(install)
    loop(*arguments)


@functools.cache
def _watch_new_children() -> None:
    """A loader offers no hook for all its workers, so this wraps `Process.start`. Other processes start as before."""
    start = BaseProcess.start

    @functools.wraps(start)
    def start_any(process: BaseProcess) -> None:
        table = _tables.get(os.getpid())
        if table is not None and compat.is_loader_worker(process):
            return table.start_worker(process, start)
        return start(process)

    BaseProcess.start = start_any  # type: ignore[assignment, method-assign]
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)


def _before_fork() -> None:
    """A `terminate()` that follows at once must wait until the child has its old handler back."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    while isinstance(handler := signal.getsignal(signal.SIGTERM), Handler):
        signal.signal(signal.SIGTERM, handler.replaced)
    _after_fork()


def _shelter_running_workers() -> None:
    """Workers that have started already keep torch's handlers. Take them out of the group that torchrun signals."""
    if not multiprocessing.active_children():
        return
    try:
        for worker in compat.loader_workers():
            os.setpgid(worker, worker)
    except OSError:  # only a forked child can be moved
        warn(
            "A DataLoader's workers were started before this Run, so a signal to all processes will end them, and "
            "the loader will raise before the run can save. Make the Run before you iterate over the loader."
        )
