"""Keeping the files of a background save out of the processes that are forked meanwhile.

A data loader's worker that inherited a checkpoint's descriptor would keep its disk space in use after pruning.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterator

_lock = threading.RLock()  # a fork waits until a file that is being opened has been noted
_opened: dict[int, dict[int, os.stat_result]] = {}  # by thread and by descriptor. Some are closed by now.


@contextlib.contextmanager
def hiding_files() -> Iterator[None]:
    """No forked child inherits a file that this thread opens with `opener` within the block."""
    _register()
    _opened[thread := threading.get_ident()] = {}
    try:
        yield
    finally:
        _opened.pop(thread, None)


def opener(path: str, flags: int, mode: int = 0o666) -> int:
    """`os.open`, which also serves as the `opener` of `open`."""
    if (files := _opened.get(threading.get_ident())) is None:
        return os.open(path, flags, mode)
    with _lock:
        descriptor = os.open(path, flags, mode)
        files[descriptor] = os.fstat(descriptor)
    return descriptor


@functools.cache
def _register() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_let_go)


def _let_go() -> None:
    """Each descriptor stays taken, as the object that owns it may yet close it."""
    _lock.release()
    for thread in _opened.keys() - {threading.get_ident()}:
        for descriptor, status in _opened.pop(thread).items():
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(descriptor), status):
                    with open(os.devnull, "rb") as nothing:
                        os.dup2(nothing.fileno(), descriptor, inheritable=False)
