"""Ranks that read the same URL fetch each byte once between them, and pass it on through their group."""

from __future__ import annotations

import contextlib
import itertools
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from .._ranks import Ranks, digest
from .._storage.opening import Files, is_url, path_of
from .._storage.remote_source import RemoteSource, prefetch
from .._storage.sources import Range, RangeSet, cut
from .memory import allocate, as_buffer, as_bytes

_Opened = TypeVar("_Opened")

_MESSAGE = 8 << 20


class _Message(NamedTuple):
    """Some ranges of one object, which one rank sends to all."""

    sender: int
    key: bytes
    ranges: list[Range]


def open_in_turn(f: object, files: Files, ranks: Ranks, open_it: Callable[[], _Opened]) -> _Opened:
    """Collective. Ranks with the first rank's URL open it after that rank, from the bytes that it has fetched.

    Opening a compressed file, or one on a server without ranges, fetches all of it.
    """
    path = path_of(f) or ""
    urls = ranks.gather(digest(path, files.storage_options) if is_url(path) else None)
    if urls[0] is None or urls.count(urls[0]) == 1:
        with ranks.together(slow=is_url(path)):
            return open_it()
    follows = not ranks.is_first and urls[ranks.rank] == urls[0]
    with ranks.together(slow=True):
        opened = None if follows else open_it()
    fetched = ranks.from_first(
        [(url, _key(each, files), each.fetched()) for url, each in files.remote.items()]
    )
    with ranks.together(slow=True), contextlib.suppress(Exception):  # an error that matters will recur
        if follows:
            for url, _, _ in fetched:
                files.open_url(url)
    messages = [_Message(0, key, batch) for _, key, ranges in fetched for batch in _batches(ranges)]
    everything = {_key(each, files): (each, RangeSet([(0, each.size)])) for each in files.remote.values()}
    _pass_round(messages, everything, ranks)
    with ranks.together(slow=True):
        return open_it() if opened is None else opened


def fetch_together(wanted: Mapping[RemoteSource, Iterable[Range]], files: Files, ranks: Ranks) -> None:
    """Collective. A rank fetches what only it wants, and the ranks take turns with what several want."""
    sources = {_key(source, files): source for source in wanted}
    lacking = {key: source.lacking(wanted[source]) for key, source in sources.items()}
    everyone = ranks.gather(lacking)
    if not any(everyone):
        return
    messages: list[_Message] = []
    own: dict[RemoteSource, list[Range]] = {}
    for key in dict.fromkeys(itertools.chain(*everyone)):
        readers = [rank for rank, theirs in enumerate(everyone) if key in theirs]
        common = RangeSet(_overlaps(each for rank in readers for each in everyone[rank][key]))
        if key in sources:
            own[sources[key]] = [gap for each in lacking[key] for gap in common.gaps(*each)]
        for batch in _batches(common):
            sender = readers[len(messages) % len(readers)]
            messages.append(_Message(sender, key, batch))
            if sender == ranks.rank:
                own[sources[key]] += batch
    with ranks.together(slow=True):
        prefetch(own)
    _pass_round(messages, {key: (source, RangeSet(lacking[key])) for key, source in sources.items()}, ranks)


def _key(source: RemoteSource, files: Files) -> bytes:
    """Equal on two ranks for one version of one object. A size alone tells that only within a host."""
    host = platform.node() if source.identity.keys() <= {"size"} else ""
    return digest(source.url, files.storage_options, source.stamp, host)


def _pass_round(
    messages: list[_Message], wanted: Mapping[bytes, tuple[RemoteSource, RangeSet]], ranks: Ranks
) -> None:
    """No failure may stop a rank here. A rank fetches for itself whatever does not reach it."""
    storage = allocate(_MESSAGE + 1)
    # The first byte says whether the sender has filled the rest.
    memory = as_buffer(storage, _MESSAGE + 1)
    for sender, key, ranges in messages:
        edges = list(itertools.accumulate((end - start for start, end in ranges), initial=1))
        places = [(start, memory[low:high]) for (start, _), low, high in zip(ranges, edges, edges[1:])]
        source, wants = wanted.get(key) or (None, RangeSet())
        is_sender, memory[0] = sender == ranks.rank, False
        if is_sender and source is not None:
            with contextlib.suppress(Exception):
                for start, place in places:
                    source.read_into(place, start)
                memory[0] = True
        keeps = not is_sender and any(wants.gaps(*each) != [each] for each in ranges)
        ranks.broadcast(as_bytes(storage, 0, edges[-1]), sender, keeps=keeps)
        if keeps and memory[0] and source is not None:
            with contextlib.suppress(OSError):
                for start, place in places:
                    source.store(start, place)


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
