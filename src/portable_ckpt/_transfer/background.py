"""Saves that go on after their call returns: in order, in bounded memory, and finished before exit."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from .._core.errors import log
from .._storage import forks
from .._storage.checksums import crc32
from .._storage.opening import identify, label_of

if TYPE_CHECKING:  # a load only waits for saves, and should not import the code that writes
    from .detaching import StagingMemory

# Copies the state into the staging memory, and returns a way to write it.
Prepare = Callable[["StagingMemory"], Callable[[], None]]

_MOST_PENDING = 2  # one being written and one waiting; a third call waits for room


class _Failure:
    """The failure of one save. It is logged once its future is dropped, or at exit, unless somebody has seen it."""

    def __init__(self, future: Future[None], error: BaseException, label: str) -> None:
        details = "".join(traceback.format_exception(error))
        self.log: Any = weakref.finalize(
            future, log.error, "Saving %s failed, unnoticed:\n%s", label, details
        )
        self.is_seen = False


class _Outcome(Future[None]):
    """A future that notes whether anybody has asked for its failure."""

    failure: _Failure | None = None

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if self.failure is not None:
            self.failure.is_seen = True
            self.failure.log.detach()
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()


@dataclass(eq=False)
class _Save:
    """One call of `save_async`, from when it takes its place in the order until it has landed."""

    destination: object
    label: str
    caller: int = field(default_factory=threading.get_ident)
    outcome: _Outcome = field(default_factory=_Outcome)
    room: StagingMemory | None = None
    write: Callable[[], None] | None = None  # set once its tensors are copied
    has_thread: bool = False  # set by that thread, once it runs
    over: bool = False
    _wake: SimpleQueue[None] = field(default_factory=SimpleQueue)

    def end(self) -> None:
        self.over, self.write = True, None
        self._wake.put(None)

    def wait(self) -> None:
        """Wait a moment, or until it is over."""
        with contextlib.suppress(Empty):
            self._wake.get(timeout=0.05)


class _Queue:
    """The pending saves of one process, each written by a thread of its own when its turn comes.

    A signal handler may call `save` between any two steps of a caller, and Ctrl-C may end a caller there. So
    callers hold no lock, and nobody waits for a save until its thread is known to run: whoever needs a save
    that has no thread yet writes it.
    """

    def __init__(self) -> None:
        self.saves: list[_Save] = []
        self._turn = threading.RLock()  # held while a save is written and its callbacks run
        self._writer: int | None = None  # the thread that holds it
        self._writing = False
        self.spare: list[StagingMemory] = []  # that of the last save, for the next
        self.failures: list[_Failure] = []
        self.last_has_failed = False

    def submit(self, save: _Save, prepare: Prepare) -> None:
        try:
            self.saves.append(save)
            ahead = list(itertools.takewhile(lambda other: other is not save, list(self.saves)))
            if threading.get_ident() != self._writer:  # a callback may always add one
                self.wait_for(ahead[: max(0, len(ahead) + 1 - _MOST_PENDING)])
            save.room = self._room()
            write = prepare(save.room)
            save.outcome.set_running_or_notify_cancel()  # it has its place in the order, and cannot be cancelled
            save.write = write
        except BaseException:
            if save.write is None:
                self._remove(save)
            raise
        # Not a daemon, so the interpreter waits for it. Once that wait is over, as in `atexit`, we do.
        if threading.main_thread().is_alive():
            with contextlib.suppress(RuntimeError):
                threading.Thread(
                    target=self._work, args=(save,), name="portable_ckpt-save", daemon=False
                ).start()
                return
        self._land(save)

    def _work(self, save: _Save) -> None:
        save.has_thread = True
        with forks.hiding_files():
            self._land(save)

    def _room(self) -> StagingMemory:
        from .detaching import StagingMemory

        try:
            return self.spare.pop()
        except IndexError:
            return StagingMemory()

    def _remove(self, save: _Save) -> None:
        if save.room is not None:
            self.spare[:], save.room = [save.room], None
        with contextlib.suppress(ValueError):
            self.saves.remove(save)
        save.end()

    def pending(self, destination: object = None) -> list[_Save]:
        """The saves to a destination or into it, or with none, all."""
        inside = (f"{destination}/", f"{destination}{os.sep}")
        return [
            save
            for save in list(self.saves)
            if destination in (None, save.destination) or str(save.destination).startswith(inside)
        ]

    def wait_for(self, saves: Iterable[_Save]) -> None:
        me = threading.get_ident()
        for save in saves:
            while not save.over:
                my_turn, copying = self._writer == me, save.write is None
                if my_turn and (self._writing or copying):
                    break  # we are inside a write or a callback, which must end before this save can
                if copying and save.caller == me:
                    break  # a signal has interrupted this save's own call, which can go on only after us
                if not my_turn:
                    save.wait()
                if save.write is not None and (my_turn or not save.has_thread):
                    self._land(save)

    def _land(self, last: _Save) -> None:
        """Write the saves that are ready, in order, up to this one."""
        with self._turn:
            before, self._writer = self._writer, threading.get_ident()
            try:
                # A save that is called during a write, by a progress function or a signal, cannot go first.
                while last.write is not None and not self._writing:
                    self._write(next(save for save in list(self.saves) if save.write is not None))
            finally:
                self._writer = before

    def _write(self, save: _Save) -> None:
        failure = None
        try:
            self._writing = True
            assert save.write is not None
            save.write()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the snapshot
            failure = error
        finally:
            self._remove(save)
            self._writing = False
        # A failure's traceback leads to this frame and to `save`, which must not keep the future alive.
        outcome, save.outcome = save.outcome, _Outcome()
        try:
            self.last_has_failed = failure is not None
            if failure is None:
                outcome.set_result(None)
            else:
                outcome.failure = _Failure(outcome, failure, save.label)
                self.failures.append(outcome.failure)
                outcome.set_exception(failure)
            if isinstance(failure, (KeyboardInterrupt, SystemExit)) and not save.has_thread:
                raise failure  # it was meant for the caller, who was writing in the thread's place
        finally:
            del outcome, failure


_queues: dict[int, _Queue] = {}  # by process: a forked child has its parent's queue, but not its thread


def submit(f: object, prepare: Prepare) -> Future[None]:
    """Queue a save to `f`: call `prepare` now, once there is room, and what it returns later."""
    _set_up()
    save = _Save(identify(f), label_of(f))
    outcome = save.outcome
    _queues.setdefault(os.getpid(), _Queue()).submit(save, prepare)
    return outcome


def wait_for(f: object) -> None:
    """Let the pending saves to a file, or into a folder, land."""
    if (queue := _queues.get(os.getpid())) is not None and queue.saves:
        queue.wait_for(queue.pending(identify(f)))


def free_spare_memory() -> None:
    """Give back the copy of the last save, which is otherwise kept for the next."""
    if (queue := _queues.get(os.getpid())) is not None:
        queue.spare.clear()


@functools.cache
def _set_up() -> None:
    from .._storage import at_exit  # its imports would slow down the first load

    # Import the checksum's library now: a fork during an import in the worker would inherit its lock.
    crc32(b"")
    at_exit.register(_finish, _log_failures)


def _finish() -> None:
    if (queue := _queues.get(os.getpid())) is not None:
        queue.wait_for(queue.pending())


def _log_failures() -> bool:
    """At exit. Returns whether the last save has failed, and nobody has seen that."""
    if (queue := _queues.get(os.getpid())) is None:
        return False
    for failure in queue.failures:
        failure.log()  # this does nothing a second time
    return queue.last_has_failed and not queue.failures[-1].is_seen
