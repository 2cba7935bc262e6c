"""Which checkpoints a run keeps, and which is its best."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from .shelf import Saved


class Policy:
    """The options `keep`, `keep_every` and `best`, checked."""

    def __init__(self, keep: int | None, keep_every: int | None, best: tuple[str, str] | None) -> None:
        self.keep = None if keep is None else natural("keep", keep, least=1)
        self._every = None if keep_every is None else natural("keep_every", keep_every, least=1)
        is_pair = isinstance(best, (tuple, list)) and len(best) == 2 and isinstance(best[0], str)
        if best is not None and not (is_pair and best[1] in ("min", "max")):
            raise ValueError(
                f'best is a metric and its direction, such as ("loss", "min") or ("accuracy", "max"), not {best!r}.'
            )
        self._best, self.metric = best, best and best[0]

    def best(self, saved: Iterable[Saved]) -> Saved | None:
        """Of equals, the earliest."""
        if self._best is None:
            return None
        name, sign = self._best[0], 1 if self._best[1] == "min" else -1
        ranked = (each for each in saved if not math.isnan(each.metrics.get(name, math.nan)))
        return min(ranked, key=lambda each: (sign * each.metrics[name], each.step), default=None)

    def spares(self, steps: Sequence[int]) -> bool:
        """Whether all these steps, the newest first, are kept whatever their checkpoints hold."""
        return self.keep is None or all(map(self._is_periodic, steps[self.keep :]))

    def _is_periodic(self, step: int) -> bool:
        return self._every is not None and step % self._every == 0

    def surplus(self, saved: Iterable[Saved]) -> list[Saved]:
        """Those to remove, the oldest first, of checkpoints that come the newest first."""
        if self.keep is None:
            return []
        everything = list(saved)
        best = self.best(everything)
        older = reversed(everything[self.keep :])
        return [each for each in older if each is not best and not self._is_periodic(each.step)]


def natural(name: str, value: Any, *, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} is a whole number, not {value!r:.60}.")
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number
