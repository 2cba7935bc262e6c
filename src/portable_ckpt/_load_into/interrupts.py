"""Making Ctrl-C wait while weights that cannot be put back are being overwritten."""

from __future__ import annotations

import signal
import threading
from typing import Any


class HeldInterrupt:
    """From `hold` to the end of its `with` block, Ctrl-C is only noted. `deliver` then passes it on."""

    def __init__(self) -> None:
        self._is_holding = self._was_signalled = False
        self._handler: Any = None  # the one that ours has replaced
        self._raised: KeyboardInterrupt | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)

    def hold(self) -> None:
        self._is_holding = True
        # Only the main thread is interrupted, and only a handler of Python's raises.
        if threading.current_thread() is threading.main_thread() and callable(
            signal.getsignal(signal.SIGINT)
        ):
            self._handler = signal.signal(signal.SIGINT, self._note)

    def keep(self, raised: KeyboardInterrupt) -> bool:
        """Keep for later one that has been raised all the same. Returns False if Ctrl-C is not being held."""
        if self._is_holding:
            self._raised = raised
        return self._is_holding

    def deliver(self) -> None:
        if self._raised is not None:
            raise self._raised
        if self._was_signalled:
            signal.raise_signal(signal.SIGINT)

    def _note(self, *_: object) -> None:
        self._was_signalled = True
