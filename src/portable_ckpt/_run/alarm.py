"""Knowing when a save is due: by the clock, or on a signal."""

from __future__ import annotations

import signal
import time
from collections.abc import Iterable
from typing import Any


class Alarm:
    """One process's view of the options `interval` and `signals`."""

    def __init__(self, interval: float | None, signals: Iterable[int] | int) -> None:
        if interval is not None and not interval >= 0:
            raise ValueError(f"interval is a number of seconds, not {interval!r}.")
        self._interval = interval
        self._signals = list(
            dict.fromkeys(map(signal.Signals, [signals] if isinstance(signals, int) else signals))
        )
        self._before: dict[signal.Signals, Any] = {}  # the handlers that ours have replaced
        self.arrivals = 0
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()

    @property
    def has_elapsed(self) -> bool:
        return self._interval is not None and time.monotonic() - self._since >= self._interval

    @property
    def is_deaf(self) -> bool:
        """Whether it was given signals, and is not listening for them."""
        return bool(self._signals) and not self._before

    def listen(self) -> None:
        try:
            for number in self._signals:
                self._before[number] = signal.signal(number, self._note)
        except BaseException:
            self.stop_listening()
            raise

    def stop_listening(self) -> None:
        while self._before:
            number, handler = self._before.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)  # None: it was not Python's

    def _note(self, *_: object) -> None:
        self.arrivals += 1
