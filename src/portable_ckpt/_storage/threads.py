"""Running tasks on threads that live for one call, so that a fork or an exit finds none."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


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
