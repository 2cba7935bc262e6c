"""Sets of positions in a file."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator

Range = tuple[int, int]  # a start and an end


class RangeSet:
    """Some ranges of bytes. Those that touch are one."""

    def __init__(self, ranges: Iterable[Range] = ()) -> None:
        self._edges: list[int] = []  # starts and ends in turn, so an even position among them is outside all
        for start, end in sorted(ranges):
            self.add(start, end)

    def __iter__(self) -> Iterator[Range]:
        return zip(self._edges[::2], self._edges[1::2])

    def add(self, start: int, end: int) -> None:
        if start < end:
            first, last = bisect.bisect_left(self._edges, start), bisect.bisect_right(self._edges, end)
            self._edges[first:last] = [edge for edge, at in ((start, first), (end, last)) if at % 2 == 0]

    def gaps(self, start: int, end: int) -> list[Range]:
        """The parts of a range that are not among them."""
        first, last = bisect.bisect_right(self._edges, start), bisect.bisect_left(self._edges, end)
        points = [start] * (first % 2 == 0) + self._edges[first:last] + [end] * (last % 2 == 0)
        return list(zip(points[::2], points[1::2])) if start < end else []


def cut(ranges: Iterable[Range], most: int) -> list[Range]:
    return [(at, min(at + most, end)) for start, end in ranges for at in range(start, end, most)]
