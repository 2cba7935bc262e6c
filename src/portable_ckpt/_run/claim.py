"""Deciding which `Run` may write to a folder."""

from __future__ import annotations

import os
import weakref

from .._core.errors import CheckpointError
from .._storage.folder_lock import FolderLock
from .._storage.opening import identify, is_url, label_of

_claims: weakref.WeakValueDictionary[object, Claim] = weakref.WeakValueDictionary()  # by process and folder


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
