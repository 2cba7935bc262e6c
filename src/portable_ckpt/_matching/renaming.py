"""The rules of a `rename` dict: what each one matches, and which of them applies to a key."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .._core.compat import WRAPPER_SEGMENTS
from .._core.errors import quoted

Side = str | tuple[str, ...]  # of a rule, as the caller writes it
Segments = tuple[str, ...]
Pattern = tuple[str | None, ...]  # segments, with None for each `*`


class RenamedKey(NamedTuple):
    """Where `rename` sends one key."""

    names: tuple[str, ...]  # several, if its tensor is split
    joined: tuple[str, ...] = ()  # if it is concatenated with others: all of their keys, in order
    part: int = 0  # its place among those


def parse(text: str) -> Pattern:
    segments = text.strip(".").split(".") if text.strip(".") else []
    if any(segment != "*" and "*" in segment.replace("[*]", "") for segment in segments):
        raise ValueError(
            f'In the rename rule {quoted(text)}, a * is part of a segment. It stands for whole ones, as in "layer.*.'
            'attn.". For anything else, pass a function of the key.'
        )
    return tuple(None if segment == "*" else segment.replace("[*]", "*") for segment in segments)


def spell(pattern: Pattern, *, whole_key: bool) -> str:
    """The text that `parse` reads as this pattern. A prefix ends in a dot."""
    text = ".".join("*" if segment is None else segment.replace("*", "[*]") for segment in pattern)
    return text if whole_key or not text else text + "."


class Rule:
    """One entry of a `rename` dict. Several patterns on the left concatenate, and on the right split."""

    def __init__(self, old: Side, new: Side) -> None:
        self.old, self.new = old, new
        self.olds, self.news = (
            [parse(text) for text in ([x] if isinstance(x, str) else x)] for x in (old, new)
        )
        problem = ""
        if not self.olds or not self.news:
            problem = "has an empty tuple"
        elif len(self.olds) > 1 and len(self.news) > 1:
            problem = "has a tuple on both sides. One on the left concatenates, and one on the right splits"
        elif any(len(set(side)) < len(side) for side in (self.olds, self.news)):
            problem = "names one part twice"
        elif len({pattern.count(None) for pattern in (*self.olds, *self.news)}) > 1:
            problem = "needs the same number of * on both sides, as each is carried over in order. A real star is [*]"
        if problem:
            raise ValueError(f"The rename rule {old!r}: {new!r} {problem}.")

    def matches(self, segments: Segments) -> Iterator[RuleMatch]:
        for part in range(len(self.olds)):
            if match := self.match(part, segments):
                yield match

    def match(self, part: int, segments: Segments) -> RuleMatch | None:
        """Wrappers in the key are skipped, unless the rule spells one out."""
        pattern = self.olds[part]
        literal = [segment for segment in pattern if segment is not None]
        places: Sequence[int] = range(len(segments))
        if not WRAPPER_SEGMENTS.isdisjoint(segments[:-1]):
            bare = [at for at in places if segments[at] not in WRAPPER_SEGMENTS or at == places[-1]]
            # A key's last segment names a tensor, even if that is called `module`.
            if WRAPPER_SEGMENTS.isdisjoint(literal) or pattern == tuple(segments[at] for at in bare):
                places = bare
        old = self.old if isinstance(self.old, str) else self.old[part]
        found = _captures(pattern, tuple(segments[at] for at in places), to_end=old.endswith("*"))
        if found is None:
            return None
        captured, count = found
        end = places[count - 1] + 1 if count else 0
        named = sum(segment not in WRAPPER_SEGMENTS for segment in literal)
        named += end == len(segments) and segments[-1] in WRAPPER_SEGMENTS
        rank = named, end, len(literal), -len(captured), tuple(segment is not None for segment in pattern)
        return RuleMatch(rank, self, part, captured, segments[end:])


class RuleMatch(NamedTuple):
    """How one rule fits one key."""

    rank: tuple[object, ...]  # higher for a more specific rule
    rule: Rule
    part: int
    captured: list[Segments]  # what each `*` stands for
    rest: Segments

    @property
    def destination(self) -> RenamedKey:
        joined = self.rule.olds if len(self.rule.olds) > 1 else ()
        return RenamedKey(
            tuple(map(self._filled, self.rule.news)), tuple(map(self._filled, joined)), self.part
        )

    def _filled(self, pattern: Pattern) -> str:
        captured = iter(self.captured)
        start = (each for segment in pattern for each in (next(captured) if segment is None else [segment]))
        return ".".join([*start, *self.rest])


def _captures(pattern: Pattern, segments: Segments, *, to_end: bool) -> tuple[list[Segments], int] | None:
    """What each `*` stands for, as few segments as will do, and how many the pattern covers."""
    runs: list[list[str]] = [[]]  # the literal segments before the first `*`, and after each
    for segment in pattern:
        if segment is None:
            runs.append([])
        else:
            runs[-1].append(segment)
    if list(segments[: (end := len(runs[0]))]) != runs[0]:
        return None
    captured = []
    for number, run in enumerate(map(tuple, runs[1:]), 2):
        first = max(end + 1, len(segments)) if to_end and number == len(runs) else end + 1
        starts = range(first, len(segments) - len(run) + 1)
        start = next((at for at in starts if segments[at : at + len(run)] == run), None)
        if start is None:
            return None
        captured.append(segments[end:start])
        end = start + len(run)
    return captured, end


class Renaming:
    """Some rules, filed so that a long list costs a key no more than a short one."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = list(rules)
        self._plain: dict[Pattern, tuple[Rule, int]] = {}
        self._starred: dict[str | None, list[tuple[Rule, int]]] = defaultdict(list)  # by their last name
        for rule in self.rules:
            for part, pattern in enumerate(rule.olds):
                if None in pattern:
                    self._starred[next(filter(None, reversed(pattern)), None)].append((rule, part))
                else:
                    self._plain[pattern] = rule, part
        self._lengths = sorted(set(map(len, self._plain)))

    def best(self, key: str) -> RuleMatch | None:
        """The most specific rule: the one that spells out most segments, or else reaches furthest."""
        segments = tuple(key.split("."))
        bare = (*(segment for segment in segments[:-1] if segment not in WRAPPER_SEGMENTS), segments[-1])
        starts = {each[:length] for each in (segments, bare) for length in self._lengths}
        tried = [self._plain[start] for start in starts if start in self._plain]
        if self._starred:
            for segment in dict.fromkeys((None, *segments)):
                tried += self._starred.get(segment, ())
        matches = (rule.match(part, segments) for rule, part in tried)
        return max(filter(None, matches), key=lambda match: match.rank, default=None)
