"""Finding a few glob patterns that cover some keys and none of the others."""

from __future__ import annotations

import fnmatch
import glob
import re
import string
from collections import defaultdict
from collections.abc import Collection

from .rules import prefixes

_FEW = 4
_MOST_TRIES = 24  # each try reads all the keys
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def covering(unwanted: Collection[str], kept: Collection[str]) -> list[str]:
    shared = {prefix for key in kept for prefix in prefixes(key)} | {""}
    found: dict[str, None] = {}
    for key in unwanted:
        prefix = next((prefix for prefix in prefixes(key) if prefix not in shared), None)
        found[glob.escape(key) if prefix is None else glob.escape(prefix) + "*"] = None
    patterns = list(found)
    for widen in (lambda pattern: _INDEX.sub("*", pattern), _ending):
        if len(patterns) > _FEW:
            groups: dict[str, list[str]] = defaultdict(list)
            for pattern in patterns:
                groups[widen(pattern)].append(pattern)
            largest = sorted(groups, key=lambda wide: -len(groups[wide]))[:_MOST_TRIES]
            safe = {wide for wide in largest if len(groups[wide]) > 1 and not _hits(wide, kept)}
            patterns = [p for wide, group in groups.items() for p in ([wide] if wide in safe else group)]
    return _join_digits(patterns) if len(patterns) > _FEW else patterns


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
