"""Finishing work before the process exits, and changing the exit status if that work has failed."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from typing import Any


def register(finish: Callable[[], None], has_failed: Callable[[], bool]) -> None:
    """Call `finish` when the script ends. After all other exit handlers, `has_failed` decides the status."""

    def at_shutdown() -> None:
        finish()
        if multiprocessing.parent_process() is not None:  # a forked child skips `atexit`, and calls this
            leave = os._exit
            os._exit = lambda status: leave(1 if has_failed() else status)

    # Python calls these hooks in reverse order, before `atexit`. Ours must come before the one of
    # `ThreadPoolExecutor`, which stops the executors that an upload needs.
    with contextlib.suppress(RuntimeError):  # the process is exiting already
        importlib.import_module("concurrent.futures.thread")  # which registers its hook
        threading._register_atexit(at_shutdown)  # type: ignore[attr-defined]
    atexit.register(id, _AfterAllHandlers(has_failed))


class _AfterAllHandlers:
    """An argument of an exit handler. Python drops such arguments once the last handler has run."""

    def __init__(self, has_failed: Callable[[], bool]) -> None:
        self._has_failed = has_failed

    def __del__(self) -> None:
        if self._has_failed():
            sys.stderr = _Unflushable(sys.stderr)


class _Unflushable:
    """A stream whose next flush fails.

    An exit handler cannot set the status, and `os._exit` would lose what the script's open files have buffered.
    But Python exits with status 120 if it cannot flush a standard stream, after it has cleaned up as usual.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        sys.stderr = self._stream
        self._stream.flush()
        raise OSError("The last background save has failed.")
