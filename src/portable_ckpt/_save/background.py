"""Saves that go on after their call returns: in order, in bounded memory, and finished before exit."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from .._errors import log
from .._storage.checksums import crc32
from .._transfer.detaching import Room

Prepare = Callable[[Room], Callable[[], None]]  # copies the state into a room, and returns a way to write it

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
    complaint()  # this does nothing if the complaint has been made or withdrawn


@dataclass(eq=False)
class _Save:
    """One call of `save_async`, from when it takes its place in the order until it has landed."""

    destination: object
    label: str
    caller: int = field(default_factory=threading.get_ident)
    outcome: _Outcome = field(default_factory=_Outcome)
    room: Room | None = None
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
        self._saves: list[_Save] = []
        self._turn = threading.RLock()  # held while a save is written and its callbacks run
        self._writer: int | None = None  # the thread that holds it
        self._writing = False
        self._spare: list[Room] = []  # that of the last save, for the next

    def submit(self, save: _Save, prepare: Prepare) -> None:
        try:
            self._saves.append(save)
            ahead = list(itertools.takewhile(lambda other: other is not save, list(self._saves)))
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
        self._land(save)

    def _room(self) -> Room:
        try:
            return self._spare.pop()
        except IndexError:
            return Room()

    def _remove(self, save: _Save) -> None:
        if save.room is not None:
            self._spare[:], save.room = [save.room], None
        with contextlib.suppress(ValueError):
            self._saves.remove(save)
        save.end()

    def pending(self, destination: object) -> list[_Save]:
        return [save for save in list(self._saves) if save.destination == destination]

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
                    self._write(next(save for save in list(self._saves) if save.write is not None))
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
            outcome.set_result(None) if failure is None else outcome.fail(failure, save.label)
            if isinstance(failure, (KeyboardInterrupt, SystemExit)) and not save.has_thread:
                raise failure  # it was meant for the caller, who was writing in the thread's place
        finally:
            del outcome, failure


_queues: dict[int, _Queue] = {}  # by process: a forked child has its parent's queue, but not its thread


def submit(destination: object, label: str, prepare: Prepare) -> Future[None]:
    """Call `prepare` now, once there is room, and what it returns later."""
    # Import the checksum's library now: a fork during an import in the worker would inherit its lock.
    crc32(b"")
    save = _Save(destination, label)
    outcome = save.outcome
    _queues.setdefault(os.getpid(), _Queue()).submit(save, prepare)
    return outcome


def wait_for(destination: Callable[[], object]) -> None:
    """Let earlier saves to a destination land. It is a function, as working it out is usually not needed."""
    if (queue := _queues.get(os.getpid())) is not None:
        queue.wait_for(queue.pending(destination()))
