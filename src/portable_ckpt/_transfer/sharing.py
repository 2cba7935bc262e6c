"""Ranks that read the same URL fetch each byte once between them, and pass it on through their group."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import platform
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .._ranks import Ranks
from .._storage.opening import Files, is_url, path_of
from .._storage.remote_source import RemoteSource, prefetch
from .._storage.stretches import Range, Stretches, cut
from .memory import allocate, as_buffer, as_bytes

Step = Callable[[], contextlib.AbstractContextManager[Any]]  # a block that fails on all ranks, or on none

_MESSAGE = 8 << 20


class _Message(NamedTuple):
    """Some ranges of one object, which one rank sends to all."""

    sender: int
    key: bytes
    ranges: list[Range]


class Sharing:
    """One rank's part in that. Making it is collective, as are its methods."""

    def __init__(self, f: object, files: Files, ranks: Ranks) -> None:
        self._files, self._ranks, path = files, ranks, path_of(f) or ""
        urls = ranks.gather(
            _digest((path, files.storage_options)) if ranks.size > 1 and is_url(path) else None
        )
        self.is_needed = len(urls) - urls.count(None) > 1
        self._first_leads = urls[0] is not None and urls.count(urls[0]) > 1
        # Such a rank opens the checkpoint after the first, from what that one has fetched.
        self.follows = self._first_leads and not ranks.is_first and urls[ranks.rank] == urls[0]

    def hand_over(self, step: Step) -> None:
        """Give the followers all that the first rank has needed to open the checkpoint, if they see the same."""
        if not self._first_leads:
            return
        sources = self._files.remote.values()
        opened = self._ranks.from_first([(each.url, self._key(each), each.fetched()) for each in sources])
        with (
            step(),
            contextlib.suppress(Exception),
        ):  # one that matters will recur
            for url, _, _ in opened if self.follows else ():
                self._files.open_url(url)
        messages = [_Message(0, key, batch) for _, key, fetched in opened for batch in _batches(fetched)]
        self._pass_round(messages, {source: [(0, source.size)] for source in sources})

    def fetch(self, wanted: Mapping[RemoteSource, Iterable[Range]], step: Step) -> None:
        """What only this rank wants, it fetches. What several want, they take turns to."""
        lacking = {source: source.lacking(ranges) for source, ranges in wanted.items()}
        everyone = self._ranks.gather({self._key(source): ranges for source, ranges in lacking.items()})
        common, messages, turn = {}, list[_Message](), itertools.count()
        for key in dict.fromkeys(itertools.chain(*everyone)):
            readers = [rank for rank, theirs in enumerate(everyone) if key in theirs]
            common[key] = Stretches(_overlaps(each for rank in readers for each in everyone[rank][key]))
            messages += (_Message(readers[next(turn) % len(readers)], key, x) for x in _batches(common[key]))
        own: dict[bytes, list[Range]] = defaultdict(list)
        for message in messages:
            own[message.key] += message.ranges if message.sender == self._ranks.rank else []
        for source, ranges in lacking.items():
            key = self._key(source)
            own[key] += (gap for each in ranges for gap in common[key].gaps(*each))
        with step():
            prefetch({source: own[self._key(source)] for source in lacking})
        self._pass_round(messages, lacking)

    def _key(self, source: RemoteSource) -> bytes:
        """Equal on two ranks for one version of one object. A size alone tells that only within a host."""
        host = platform.node() if source.identity.keys() <= {"size"} else ""
        return _digest((source.url, self._files.storage_options, source.stamp, host))

    def _pass_round(self, messages: list[_Message], wanted: Mapping[RemoteSource, list[Range]]) -> None:
        """No failure may stop a rank here. What does not reach it, it will fetch for itself."""
        sources = {self._key(source): (source, Stretches(ranges)) for source, ranges in wanted.items()}
        storage = allocate(_MESSAGE + 1)
        memory = as_buffer(
            storage, _MESSAGE + 1
        )  # its first byte says whether the sender has filled the rest
        for sender, key, ranges in messages:
            edges = list(itertools.accumulate((end - start for start, end in ranges), initial=1))
            places = [(start, memory[low:high]) for (start, _), low, high in zip(ranges, edges, edges[1:])]
            source, wants = sources.get(key) or (None, Stretches())
            is_sender, memory[0] = sender == self._ranks.rank, False
            if is_sender and source is not None:
                with contextlib.suppress(Exception):
                    for start, place in places:
                        source.read_into(place, start)
                    memory[0] = True
            keeps = not is_sender and any(wants.gaps(*each) != [each] for each in ranges)
            self._ranks.broadcast(as_bytes(storage, 0, edges[-1]), sender, keeps=keeps)
            if keeps and memory[0] and source is not None:
                with contextlib.suppress(OSError):
                    for start, place in places:
                        source.store(start, place)


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()


def _overlaps(ranges: Iterable[Range]) -> Iterator[Range]:
    reached = 0
    for start, end in sorted(ranges):
        if start < reached:
            yield start, min(end, reached)
        reached = max(reached, end)


def _batches(ranges: Iterable[Range]) -> list[list[Range]]:
    """The ranges, in lists that each fit into a message."""
    batches: list[list[Range]] = []
    room = 0
    for start, end in cut(ranges, _MESSAGE):
        if end - start > room:
            batches.append([])
            room = _MESSAGE
        batches[-1].append((start, end))
        room -= end - start
    return batches
