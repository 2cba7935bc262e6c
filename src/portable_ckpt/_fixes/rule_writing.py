"""Finding a few `rename` rules that send each key where it is wanted."""

from __future__ import annotations

import difflib
import functools
import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from .._matching.rules import Pattern, RenamedKey, Rule, RuleMatch, Segments, Side, spell

_ELSEWHERE = "unused."  # for a key that would otherwise take another's place
_INDEX = re.compile(r"(?<![^.])(\d+)(?![^.])")
_WILD = 20  # a rule that may match this many times more keys than it is meant for is not worth trying


class _Draft(NamedTuple):
    """A rule that would be right for at least one key."""

    olds: tuple[Pattern, ...]
    news: tuple[Pattern, ...]
    whole_key: bool

    def rule(self) -> Rule:
        sides = (
            [spell(pattern, whole_key=self.whole_key) for pattern in side] for side in (self.olds, self.news)
        )
        old, new = (texts[0] if len(texts) == 1 else tuple(texts) for texts in sides)
        return Rule(old, new)


class RuleWriter:
    """Takes the rule that puts most keys right, again and again. A more specific one may overrule it later.

    Args:
        keys: All of the file's, without wrappers.
        wanted: Where some must land. The others may land anywhere else.
        given: The caller's rules. Those that put a key right are kept.

    Attributes:
        matches: The rule that applies to each key, if one does.
        wrong: The keys that no rule could put right.
    """

    def __init__(self, keys: Iterable[str], wanted: Mapping[str, RenamedKey], given: Sequence[Rule]) -> None:
        self._segments = {key: tuple(key.split(".")) for key in keys}
        self._wanted = wanted
        self._taken = {name for destination in wanted.values() for name in destination.names}
        # The keys, by each segment and each start.
        self._having: dict[str | Pattern, set[str]] = defaultdict(set)
        for key, segments in self._segments.items():
            for end, segment in enumerate(segments, 1):
                self._having[segment].add(key)
                self._having[segments[:end]].add(key)
        self.matches: dict[str, RuleMatch] = {}
        self.wrong = {key for key in self._segments if not self._is_right(key, RenamedKey((key,)))}
        self._queue: list[tuple[int, int, int, int, _Draft, list[str]]] = []
        self._ticket = itertools.count()
        for rule in given:
            changes = self._changes(rule, self._in_reach(rule.olds))
            if any(key in wanted and right for key, (_, right) in changes.items()):
                self._adopt(changes)
        for by_sample in (True, False):
            self._draft_for([key for key in self._segments if key in self.wrong], by_sample=by_sample)
            while self.wrong and self._queue:
                self._try_best()

    @property
    def rename(self) -> dict[Side, Side]:
        """In the order of the file."""
        rules = (self.matches[key].rule for key in self._segments if key in self.matches)
        return {rule.old: rule.new for rule in rules}

    def _is_right(self, key: str, destination: RenamedKey) -> bool:
        if key in self._wanted:
            return destination == self._wanted[key]
        return (
            len(destination.names) == 1 and not destination.joined and destination.names[0] not in self._taken
        )

    def _draft_for(self, keys: Iterable[str], *, by_sample: bool = False) -> None:
        """`by_sample`, one key stands for all that differ from it only in indexes which are carried over."""
        alike: dict[Hashable, tuple[RenamedKey, list[str]]] = {}
        for key in keys:
            destination = self._wanted.get(key) or RenamedKey((_ELSEWHERE + key,))
            old, new = (_INDEX.split(text) for text in (key, destination.names[0]))
            group = (tuple(old[::2]), tuple(new[::2])) if by_sample and old[1::2] == new[1::2] else key
            alike.setdefault(group, (destination, []))[1].append(key)
        served: dict[_Draft, list[str]] = defaultdict(list)
        for destination, its_keys in alike.values():
            for draft in _drafts(destination.joined or its_keys[:1], destination.names):
                served[draft] += its_keys
        for draft, its_keys in served.items():
            self._enqueue(draft, its_keys, len(its_keys))

    def _enqueue(self, draft: _Draft, keys: list[str], hope: int) -> None:
        """Of rules that do as much, a person would write the one with fewer stars, and then the shorter."""
        old = draft.olds[0]
        heapq.heappush(self._queue, (-hope, old.count(None), len(old), next(self._ticket), draft, keys))

    def _try_best(self) -> None:
        less_hope, *_, draft, keys = heapq.heappop(self._queue)
        hope, gain = -less_hope, sum(key in self.wrong for key in keys)
        if gain >= hope:
            if len(reach := self._in_reach(draft.olds)) > _WILD * (gain + 4):
                return
            changes = self._changes(draft.rule(), reach)
            gain = sum((key in self.wrong) - (not right) for key, (_, right) in changes.items())
            if gain >= hope:
                spoilt = [key for key, (_, right) in changes.items() if not right and key not in self.wrong]
                self._adopt(changes)
                self._draft_for(sorted(spoilt))
                return
        if gain > 0:
            self._enqueue(draft, keys, gain)

    def _in_reach(self, patterns: Iterable[Pattern]) -> Collection[str]:
        """The keys that have all the segments that a pattern spells out."""
        reach: set[str] = set()
        for pattern in patterns:
            start = tuple(itertools.takewhile(lambda segment: segment is not None, pattern))
            sets = sorted((self._having[each] for each in (start, *pattern[len(start) :]) if each), key=len)
            if not sets:
                return self._segments
            reach |= set.intersection(*sets)
        return reach

    def _changes(self, rule: Rule, keys: Iterable[str]) -> dict[str, tuple[RuleMatch, bool]]:
        """The keys that a new rule would apply to, each with whether it would then be right."""
        changes = {}
        for key in keys:
            match = max(rule.matches(self._segments[key]), key=lambda match: match.rank, default=None)
            if match and (key not in self.matches or match.rank > self.matches[key].rank):
                changes[key] = match, self._is_right(key, match.destination)
        return changes

    def _adopt(self, changes: Mapping[str, tuple[RuleMatch, bool]]) -> None:
        for key, (match, right) in changes.items():
            self.matches[key] = match
            (self.wrong.discard if right else self.wrong.add)(key)


def _drafts(old_keys: Sequence[str], new_keys: Sequence[str]) -> Iterator[_Draft]:
    """The rules, from the most general to the whole keys, that make these new keys of these old ones."""
    olds, news = ([tuple(key.split(".")) for key in keys] for keys in (old_keys, new_keys))
    shared = 0  # how many segments all of them end in
    while all(len(each) > shared and each[-1 - shared] == olds[0][-1 - shared] for each in (*olds, *news)):
        shared += 1
    ending = olds[0][len(olds[0]) - shared :]
    heads = _starred(*(tuple(each[: len(each) - shared] for each in side) for side in (olds, news)))
    for kept in dict.fromkeys((0, min(1, shared), min(2, shared), max(0, shared - 1), shared)):
        literal = ending[:kept]
        for tail in dict.fromkeys((literal, tuple(None if x.isdecimal() else x for x in literal))):
            for old_heads, new_heads in heads:
                yield _Draft(
                    tuple([head + tail for head in old_heads]),
                    tuple([head + tail for head in new_heads]),
                    kept == shared,
                )


@functools.lru_cache(16)  # a layer's keys come one after another
def _starred(
    olds: tuple[Segments, ...], news: tuple[Segments, ...]
) -> list[tuple[tuple[Pattern, ...], tuple[Pattern, ...]]]:
    """Ways to write the parts that differ: as they are, or with `*` for some of what both sides have."""
    # Where the parts of a tuple differ, nothing is carried over.
    old, new = ([x[0] if len(set(x)) == 1 else object() for x in zip(*side)] for side in (olds, news))
    runs = difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()[:-1]
    numbers = [(a + i, b + i, 1) for a, b, size in runs for i in range(size) if olds[0][a + i].isdecimal()]
    but_last = [(a, b, size - (not olds[0][a + size - 1].isdecimal())) for a, b, size in runs]
    ways = []
    for spans in dict.fromkeys(
        [(), tuple(numbers), tuple(runs), tuple(span for span in but_last if span[2])]
    ):
        old_spans, new_spans = [(a, size) for a, _, size in spans], [(b, size) for _, b, size in spans]
        ways.append(
            (tuple(_with_stars(x, old_spans) for x in olds), tuple(_with_stars(x, new_spans) for x in news))
        )
    return ways


def _with_stars(segments: Segments, spans: Sequence[tuple[int, int]]) -> Pattern:
    pattern: list[str | None] = list(segments)
    for start, size in reversed(spans):
        pattern[start : start + size] = [None]
    return tuple(pattern)
