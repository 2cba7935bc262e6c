"""The caller's `rename`, `ignore` and `adapt`: what each rule matches, and which rule applies to a key."""

from __future__ import annotations

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import torch

from .._core.compat import WRAPPER_SEGMENTS
from .._core.errors import quoted

Rename = Mapping[Any, Any] | Callable[[str], str] | None  # each side is a text, or a tuple of them
Ignore = str | Iterable[str]
Named = Literal["overlap", "transpose", "reshape"]
How = Named | Callable[[torch.Tensor, torch.Size], torch.Tensor]
Adapt = Mapping[str, How] | None
Side = str | tuple[str, ...]  # of a rule, as the caller writes it
Segments = tuple[str, ...]
Pattern = tuple[str | None, ...]  # segments, with None for each `*`


def strip(key: str) -> str:
    """A key without wrapper segments. Its last segment names a tensor, so it is never one."""
    if "mod" not in key:
        return key
    *modules, name = key.split(".")
    return ".".join([*(segment for segment in modules if segment not in WRAPPER_SEGMENTS), name])


def prefixes(key: str) -> Iterator[str]:
    """The prefixes of a key that end in a dot, from the shortest, after the empty one."""
    end = 0
    yield ""
    while end := key.find(".", end) + 1:
        yield key[:end]


class Globs:
    """Glob patterns, filed under their literal start, so that a long list costs no more than a short one."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._filed: dict[str, list[tuple[str, re.Pattern[str] | None]]] = {}
        for pattern in patterns:
            literal = re.split(r"[*?[]", pattern)[0]
            compiled = None if literal == pattern else re.compile(fnmatch.translate(pattern))
            start = literal if compiled is None else literal[: literal.rfind(".") + 1]
            self._filed.setdefault(start, []).append((pattern, compiled))

    def matching(self, key: str) -> list[str]:
        return [
            pattern
            for start in ((*prefixes(key), key) if self._filed else ())
            for pattern, compiled in self._filed.get(start, ())
            if (compiled.match(key) if compiled else pattern == key)
        ]


class Rules:
    """The caller's `rename`, `ignore` and `adapt`, with a record of which of them have ever matched a key."""

    def __init__(self, rename: Rename = None, ignore: Ignore = (), adapt: Adapt = None) -> None:
        self.ignore = [ignore] if isinstance(ignore, str) else list(ignore or ())
        _check(rename, self.ignore, adapt)
        self.rename, self.adapt = rename or None, dict(adapt or {})
        pairs = rename.items() if isinstance(rename, Mapping) else ()
        self.renaming = Renaming(Rule(old, new if isinstance(new, str) else tuple(new)) for old, new in pairs)
        self._ignored, self._adapted = Globs(self.ignore), Globs(self.adapt)
        self._used: set[tuple[str, object]] = set()

    def trial(self) -> Rules:
        """The same rules, whose matches do not count as these ones'."""
        return Rules(self.rename, self.ignore, self.adapt)

    def destination(self, key: str) -> RenamedKey:
        if callable(self.rename):
            new = self.rename(strip(key))
            if not isinstance(new, str):
                raise TypeError(
                    f"rename returned {new!r} for {quoted(key)}. To leave a key out, use ignore=."
                )
            if new != strip(key):
                self._used.add(("rename", ""))
                return RenamedKey((new,))
        elif self.rename and (match := self.renaming.best(key)):
            self._used.add(("rename", match.rule.old))
            return match.destination
        return RenamedKey((key,))

    def renamed(self, key: str) -> str:
        """A key's new name, or if it is split, that of its first part."""
        return self.destination(key).names[0] if self.rename else key

    def ignores(self, key: str) -> bool:
        if not self.ignore or not (patterns := self._ignored.matching(key)):
            return False
        self._used.update(("ignore", pattern) for pattern in patterns)
        return True

    def how_to_adapt(self, name: str) -> How | None:
        """Of several patterns, the one that spells out most applies."""
        if not (patterns := self._adapted.matching(name)):
            return None
        pattern = max(patterns, key=lambda pattern: len(re.sub(r"[*?]|\[.*?]", "", pattern)))
        self._used.add(("adapt", pattern))
        return self.adapt[pattern]

    def unused(self) -> list[str]:
        """A note for each rule that has matched nothing."""
        rules = [("rename", rule.old) for rule in self.renaming.rules]
        rules += [(kind, pattern) for kind in ("ignore", "adapt") for pattern in getattr(self, kind)]
        notes = [
            f"{kind} {', '.join(map(quoted, [rule] if isinstance(rule, str) else rule))} matched nothing"
            for kind, rule in rules
            if (kind, rule) not in self._used
        ]
        if callable(self.rename) and ("rename", "") not in self._used:
            notes.append("the rename function changed nothing")
        return notes


def _check(rename: Any, ignore: list[Any], adapt: Any) -> None:
    sides = (*rename, *rename.values()) if isinstance(rename, Mapping) else ()
    texts = (text for side in sides for text in (side if isinstance(side, (tuple, list)) else [side]))
    if not (rename is None or callable(rename) or isinstance(rename, Mapping)) or not _are_texts(texts):
        raise TypeError(
            f'rename is {{"old.prefix.": "new.prefix."}} or a function of the key, not {rename!r}.'
        )
    if not _are_texts(ignore):
        raise TypeError(f'ignore is a glob pattern such as "fc.*", or a list of them, not {ignore!r}.')
    if adapt is not None and not (isinstance(adapt, Mapping) and _are_texts(adapt)):
        raise TypeError(f'adapt is a dict such as {{"embed.weight": "overlap"}}, not {adapt!r}.')
    for pattern, how in (adapt or {}).items():
        if not callable(how) and not (isinstance(how, str) and how in get_args(Named)):
            raise ValueError(
                f'adapt has {how!r} for {quoted(pattern)}. Choose "overlap", "transpose", "reshape", or a function '
                "of (tensor, shape)."
            )


def _are_texts(values: Iterable[Any]) -> bool:
    return all(isinstance(value, str) for value in values)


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
