"""Saves that go on after their call returns: in order, in bounded memory, and finished before exit."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from .._errors import log
from .._storage.checksums import crc32
from .._transfer.layout import Layout, detach
from .._transfer.memory import allocate, as_buffer

_MOST_PENDING = 2  # one being written and one waiting; a third call waits for room


class _Outcome(Future[None]):
    """A future whose failure is logged, once it is dropped or at exit, if nobody has asked for it."""

    _complaint: Any = None

    def fail(self, error: BaseException, label: str) -> None:
        details = "".join(traceback.format_exception(error))
        self._complaint = weakref.finalize(
            self, log.error, "Saving %s failed, unnoticed:\n%s", label, details
        )
        if multiprocessing.parent_process() is not None:  # a forked one skips `atexit`, but waits for threads
            with contextlib.suppress(RuntimeError):
                threading.Thread(
                    target=_call_at_exit, args=(self._complaint,), name="portable_ckpt-exit"
                ).start()
        self.set_exception(error)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if self._complaint is not None:
            self._complaint.detach()
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()


def _call_at_exit(complaint: Any) -> None:
    while complaint.alive and threading.main_thread().is_alive():
        threading.main_thread().join(0.2)
    complaint()  # which does nothing if it has been called or withdrawn


@dataclass
class _Save:
    destination: object
    label: str
    write: Callable[[], None]
    memory: memoryview
    outcome: _Outcome


class _Queue:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._saves: deque[_Save] = deque()
        self._admitted = 0
        self._spare: memoryview | None = None  # kept, as fresh memory takes longer to fault in than to fill
        self._worker: threading.Thread | None = None

    def submit(
        self, layout: Layout, destination: object, label: str, write: Callable[[], None]
    ) -> Future[None]:
        nbytes = sum(record.nbytes for record in layout.tensors)
        with self._changed:
            if threading.current_thread() is not self._worker:  # a callback would wait for itself
                self._changed.wait_for(lambda: self._admitted < _MOST_PENDING)
            self._admitted += 1
            memory, self._spare = self._spare, None
        try:
            if memory is None or not nbytes <= len(memory) <= 2 * nbytes:
                del memory
                memory = as_buffer(allocate(nbytes), nbytes)
            detach(layout, memory)
        except BaseException:
            self._release(None)
            raise
        outcome = _Outcome()
        outcome.set_running_or_notify_cancel()  # its place in the order is taken, so it cannot be cancelled
        with self._changed:
            self._saves.append(_Save(destination, label, write, memory, outcome))
            if self._worker is not None:
                return outcome
            # Not a daemon, so the interpreter waits for it. Once that wait is over, as in `atexit`, we do.
            self._worker = threading.Thread(target=self._work, name="portable_ckpt-save", daemon=False)
            try:
                if threading.main_thread().is_alive():
                    self._worker.start()
                    return outcome
            except RuntimeError:
                pass
        self._work()
        return outcome

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._saves:
                    self._worker = None
                    return
            self._finish_first()

    def _finish_first(self) -> None:
        save, failure = self._saves[0], None
        try:
            save.write()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the snapshot
            failure = error
        with self._changed:
            self._saves.popleft()
        self._release(save.memory)
        if failure is None:
            save.outcome.set_result(None)
        else:
            save.outcome.fail(failure, save.label)
        del save, failure  # this frame is in the traceback, and must not keep the future alive

    def _release(self, memory: memoryview | None) -> None:
        with self._changed:
            self._admitted -= 1
            self._spare = self._spare if memory is None else memory
            self._changed.notify_all()

    def wait_for(self, destination: object) -> None:
        with self._changed:
            if threading.current_thread() is not self._worker:  # a callback would wait for itself
                self._changed.wait_for(lambda: all(save.destination != destination for save in self._saves))


_queues: dict[int, _Queue] = {}  # by process: a forked child has its parent's queue, but not its thread


def submit(layout: Layout, destination: object, label: str, write: Callable[[], None]) -> Future[None]:
    """Copy the layout's tensors now, and call `write` later."""
    # Import the checksum's library now: a fork during an import in the worker would inherit its lock.
    crc32(b"")
    return _queues.setdefault(os.getpid(), _Queue()).submit(layout, destination, label, write)


def wait_for(destination: Callable[[], object]) -> None:
    """Let earlier saves to a destination land. It is a function, as working it out is usually not needed."""
    if (queue := _queues.get(os.getpid())) is not None:
        queue.wait_for(destination())
