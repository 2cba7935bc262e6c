"""Which checkpoints a run keeps, and which is its best."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from .._core.errors import CheckpointError, quoted
from .._steps.run_folder import SavedStep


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

    def check_names(self, metrics: Collection[str]) -> None:
        """Refuse a metric that is the `best` one in another spelling: the best checkpoint would be pruned."""
        if self.metric is None or self.metric in metrics:
            return
        for name in metrics:
            if _is_spelled_alike(name, self.metric):
                raise CheckpointError(
                    f"best names the metric {quoted(self.metric)}, but save was given {quoted(name)}. Spell it "
                    "the same in both. Nothing was written."
                )

    def ranked(self, saved: Iterable[SavedStep]) -> list[SavedStep]:
        """Those that have a value of the metric, the best first. Of equals, the earliest comes first."""
        if self._best is None:
            return []
        sign = 1 if self._best[1] == "min" else -1
        having = (each for each in saved if not math.isnan(self._score(each)))
        return sorted(having, key=lambda each: (sign * self._score(each), each.step))

    def _score(self, saved: SavedStep) -> float:
        """An earlier job may have spelled the metric another way."""
        assert self.metric is not None
        if self.metric in saved.metrics:
            return saved.metrics[self.metric]
        return next(
            (x for name, x in saved.metrics.items() if _is_spelled_alike(name, self.metric)), math.nan
        )

    def spares(self, steps: Sequence[int]) -> bool:
        """Whether all these steps, the newest first, are kept whatever their checkpoints hold."""
        return self.keep is None or all(map(self.is_periodic, steps[self.keep :]))

    def is_periodic(self, step: int) -> bool:
        return self._every is not None and step % self._every == 0

    def surplus(self, saved: Sequence[SavedStep], needed: Collection[str]) -> list[str]:
        """The names to remove, the oldest first, of checkpoints that come the newest first."""
        older = reversed(saved[self.keep :]) if self.keep else ()
        return [each.name for each in older if each.name not in needed and not self.is_periodic(each.step)]


@functools.lru_cache
def _is_spelled_alike(a: str, b: str) -> bool:
    """Whether two names differ only in case, in their separators, or in the order of their words."""
    ours, theirs = (re.findall(r"[^\W_]+", name.casefold()) for name in (a, b))
    return "".join(ours) == "".join(theirs) or sorted(ours) == sorted(theirs)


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
