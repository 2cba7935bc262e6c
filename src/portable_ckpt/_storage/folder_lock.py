"""A mark that a live process is writing to a folder. It dies with the process, and leaves nothing behind."""

from __future__ import annotations

import functools
import os
import sys
import weakref

from . import atomic

if sys.platform != "win32":
    import fcntl

_locks: weakref.WeakSet[FolderLock] = weakref.WeakSet()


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
