"""Summing up any number of keys in a few short patterns: to read in a diff, or to pass as globs."""

from __future__ import annotations

import fnmatch
import glob
import re
import string
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from .._core.errors import printable
from .rules import prefixes

_NUMBER = re.compile(r"\d{1,30}")
_HOLE = "\0"
_FEW = 4
_MOST_TRIES = 24  # each try reads all the keys
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass
class _Group:
    """Keys that one pattern stands for: how many, and the numbers seen at each place in them."""

    count: int
    numbers: list[set[int]]
    templates: set[str]


def fold(keys: Collection[str], limit: int = 6, *, counted: bool = True) -> list[str]:
    """At most `limit` patterns, such as `layer{1-4}.* (312)`, as detailed as that allows."""
    if len(keys) <= min(limit, 4 if counted else 1):
        return [printable(key) for key in keys]
    groups: dict[str, _Group] = {}
    for key in keys:
        key = key.replace(_HOLE, "?")
        template = _NUMBER.sub(_HOLE, key)
        _merge(groups, template, _Group(1, [{int(number)} for number in _NUMBER.findall(key)], {template}))
    depth = min(12, max(template.count(".") for template in groups))
    while len(groups) > limit and depth >= 1:
        names = {template: ".".join(template.split(".")[:depth]) for template in groups}
        if depth == 1 and len(set(names.values())) == 1 and len(groups) > 3 * limit > 3:
            break  # "everything under one prefix" says less than a list that is cut short
        coarser: dict[str, _Group] = {}
        for template, group in groups.items():
            _merge(coarser, names[template], group)
        groups, depth = coarser, depth - 1
    ranked = list(groups.items())
    if len(ranked) <= limit:
        return [_describe(*item, counted) for item in ranked]
    ranked.sort(key=lambda item: -item[1].count)
    rest = sum(group.count for _, group in ranked[limit - 1 :])
    return [*(_describe(*item, counted) for item in ranked[: limit - 1]), f"and {rest:,} more"]


def _merge(groups: dict[str, _Group], name: str, group: _Group) -> None:
    known = groups.setdefault(name, group)
    if known is not group:
        known.count += group.count
        known.templates |= group.templates
        for numbers, more in zip(known.numbers, group.numbers):
            numbers |= more


def _describe(name: str, group: _Group, counted: bool) -> str:
    first, *rest = (next(iter(group.templates)) if len(group.templates) == 1 else name + ".*").split(_HOLE)
    text = first + "".join(_ranges(numbers) + part for numbers, part in zip(group.numbers, rest))
    return printable(text, 90) + (f" ({group.count:,})" if counted and group.count > 1 else "")


def _ranges(numbers: Iterable[int]) -> str:
    ordered = sorted(numbers)
    runs: list[list[int]] = []
    for number in ordered:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    parts = [str(low) if low == high else f"{low}-{high}" for low, high in runs]
    text = ",".join(parts if len(parts) <= 4 else [*parts[:2], "...", parts[-1]])
    return text if len(ordered) == 1 else f"{{{text}}}"


def covering(unwanted: Collection[str], kept: Collection[str]) -> list[str]:
    shared = {prefix for key in kept for prefix in prefixes(key)} | {""}
    found: dict[str, None] = {}
    for key in unwanted:
        prefix = next((prefix for prefix in prefixes(key) if prefix not in shared), None)
        found[glob.escape(key) if prefix is None else glob.escape(prefix) + "*"] = None
    patterns = list(found)
    for widen in (any_index, _ending):
        if len(patterns) > _FEW:
            groups: dict[str, list[str]] = defaultdict(list)
            for pattern in patterns:
                groups[widen(pattern)].append(pattern)
            largest = sorted(groups, key=lambda wide: -len(groups[wide]))[:_MOST_TRIES]
            safe = {wide for wide in largest if len(groups[wide]) > 1 and not _hits(wide, kept)}
            patterns = [p for wide, group in groups.items() for p in ([wide] if wide in safe else group)]
    return _join_digits(patterns) if len(patterns) > _FEW else patterns


def any_index(pattern: str) -> str:
    """`blocks.0.norm` becomes `blocks.*.norm`."""
    return _INDEX.sub("*", pattern)


def _ending(pattern: str) -> str:
    segments = pattern.split(".")
    return "*." + ".".join(segments[-2:]) if len(segments) > 2 and not segments[-2].isdecimal() else pattern


def _hits(pattern: str, keys: Collection[str]) -> bool:
    return any(map(re.compile(fnmatch.translate(pattern)).match, keys))


def _join_digits(patterns: list[str]) -> list[str]:
    """`layer.2.*` to `layer.5.*` become `layer.[2-5].*`, which matches exactly the same keys."""
    groups: dict[tuple[str, str], str] = defaultdict(str)
    for pattern in patterns:
        match = re.fullmatch(r"([^[]*)([0-9])([^[0-9]*)", pattern)
        start, digit, end = match.groups() if match else (pattern, "", "\0")
        groups[start, end] += digit
    ordered = sorted(groups, key=lambda group: (re.sub(r"\d", "", group[0]), len(group[0]), group))
    return [start + _any_of(groups[start, end]) + end.strip("\0") for start, end in ordered]


def _any_of(digits: str) -> str:
    digits = "".join(sorted(digits))
    if len(digits) > 2 and digits in string.digits:
        return f"[{digits[0]}-{digits[-1]}]"
    return f"[{digits}]" if len(digits) > 1 else digits
