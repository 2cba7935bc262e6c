"""Deciding which `Run` may write to a folder, within one process and between processes."""

from __future__ import annotations

import functools
import os
import sys
import weakref

from .._core.errors import CheckpointError
from .._storage import atomic
from .._storage.opening import identify, is_url, label_of

_claims: weakref.WeakValueDictionary[object, Claim] = weakref.WeakValueDictionary()  # by process and folder
if sys.platform != "win32":
    import fcntl

_locks: weakref.WeakSet[FolderLock] = weakref.WeakSet()


class Claim:
    """This process's hold on a folder, which its runs share. It ends with the last of them.

    Attributes:
        last_save: A token of the last save that any of them has begun.
    """

    def __init__(self, path: str) -> None:
        self._lock = None if is_url(path) else FolderLock(path)
        self._holders: weakref.WeakSet[object] = weakref.WeakSet()
        self._owner: weakref.WeakSet[object] = weakref.WeakSet()  # at most one
        self.last_save: object = None

    @staticmethod
    def take(path: str, holder: object, *, alone: bool) -> Claim:
        """With `alone`, no other run of this process may take it until `holder` has released it."""
        key = os.getpid(), identify(path)
        try:
            claim = _claims[key] = found if (found := _claims.get(key)) and found._holders else Claim(path)
        except BlockingIOError:
            claim = None
        if claim is None or any(other is not holder for other in claim._owner):
            raise CheckpointError(
                f"Another live job is writing to {label_of(path)}, or another Run of this one is. Stop it, or give "
                "this Run a folder of its own. To read that run, use load_into with its latest or best. Under "
                "torchrun, pass group=."
            )
        claim._holders.add(holder)
        if alone:
            claim._owner.add(holder)
        return claim

    def release(self, holder: object) -> None:
        self._holders.discard(holder)
        self._owner.discard(holder)
        if not self._holders and self._lock is not None:
            self._lock.release()


class FolderLock:
    """Held until `release`, or until it is dropped. Where the file system has no locks, it holds nothing.

    Raises:
        BlockingIOError: Another holds it.
    """

    def __init__(self, folder: str) -> None:
        atomic.make_folders(folder)
        if sys.platform == "win32":  # there a folder cannot be locked, but a file can go when it is closed
            try:
                descriptor = os.open(os.path.join(folder, ".lock"), os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
            except FileExistsError:
                raise BlockingIOError from None
            self.release = weakref.finalize(self, os.close, descriptor)
        else:
            descriptor = os.open(folder, os.O_RDONLY)
            self.release = weakref.finalize(self, os.close, descriptor)
            _leave_behind_at_fork()
            _locks.add(self)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                self.release()
                if isinstance(error, BlockingIOError):
                    raise


@functools.cache
def _leave_behind_at_fork() -> None:
    """A data loader's workers may outlive a job that is killed, and must not keep its restart out."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=lambda: [lock.release() for lock in list(_locks)])
