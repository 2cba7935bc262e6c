"""Knowing when a save is due: by the clock, or on a signal."""

from __future__ import annotations

import signal
import time
from collections.abc import Iterable

from .children import Handler, Listeners


class Alarm:
    """One process's view of the options `interval` and `signals`."""

    def __init__(self, interval: float | None, signals: Iterable[int] | int) -> None:
        if interval is not None and not interval >= 0:
            raise ValueError(f"interval is a number of seconds, not {interval!r}.")
        self._interval = interval
        self._signals = list(
            dict.fromkeys(map(signal.Signals, [signals] if isinstance(signals, int) else signals))
        )
        self._handlers: dict[signal.Signals, Handler] = {}
        self._earlier_arrivals = 0
        if self._signals:
            Listeners.of_this_process().add(self._signals, 0)
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()

    @property
    def has_elapsed(self) -> bool:
        return self._interval is not None and time.monotonic() - self._since >= self._interval

    @property
    def arrivals(self) -> int:
        return self._earlier_arrivals + sum(handler.arrivals for handler in self._handlers.values())

    @property
    def is_deaf(self) -> bool:
        """Whether it was given signals, and is not listening for them."""
        return bool(self._signals) and not self._handlers

    def listen(self) -> None:
        try:
            for number in self._signals:
                signal.signal(number, handler := Handler(number))
                self._handlers[number] = handler
                Listeners.of_this_process().add([number], 1)
        except BaseException:
            self.stop_listening()
            raise

    def stop_listening(self) -> None:
        while self._handlers:
            number, handler = self._handlers.popitem()
            signal.signal(number, handler.replaced)
            self._earlier_arrivals += handler.arrivals
            Listeners.of_this_process().add([number], -1)
