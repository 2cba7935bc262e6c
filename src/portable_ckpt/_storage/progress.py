"""Reporting how many bytes have been moved."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from .._core.errors import import_extra

ProgressOption = bool | Callable[[int, int], object] | None


class Progress:
    """Counts bytes for a callback, which is called by one thread at a time."""

    def __init__(self, callback: Callable[[int, int], object] | None = None) -> None:
        self._callback = callback
        self._lock = threading.Lock()
        self._done = self._total = 0

    def expect(self, nbytes: int) -> None:
        self._total += nbytes

    def advance(self, nbytes: int) -> None:
        if self._callback is not None and nbytes:
            with self._lock:
                self._done += nbytes
                self._callback(min(self._done, self._total), self._total)

    def finish(self) -> None:
        if self._callback is not None and (self._done < self._total or not self._done):
            self._callback(self._total, self._total)


@contextlib.contextmanager
def reporting(option: ProgressOption, label: str) -> Iterator[Progress]:
    with contextlib.ExitStack() as stack:
        if option is True:
            tqdm = import_extra("tqdm", "progress", "progress=True").tqdm
            bar = stack.enter_context(tqdm(desc=label, unit="B", unit_scale=True))

            def show(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            option = show
        elif option and not callable(option):
            raise TypeError(f"progress is True or a function of (done, total), not {option!r}.")
        progress = Progress(option or None)
        yield progress
        progress.finish()
