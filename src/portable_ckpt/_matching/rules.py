"""The caller's `rename` and `ignore`."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from .._compat import WRAPPER_SEGMENTS
from .._errors import quoted

Rename = Mapping[str, str] | Callable[[str], str] | None
Ignore = str | Iterable[str]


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


def _segments(prefix: str) -> tuple[str, ...]:
    return tuple(prefix.strip(".").split(".")) if prefix.strip(".") else ()


class Rules:
    """The caller's `rename` and `ignore`, with a record of which of them have ever matched a key."""

    def __init__(self, rename: Rename = None, ignore: Ignore = ()) -> None:
        self.rename = rename or None
        self.ignore = [ignore] if isinstance(ignore, str) else list(ignore or ())
        pairs = dict(rename) if isinstance(rename, Mapping) else {}
        if not (rename is None or callable(rename) or isinstance(rename, Mapping)) or not all(
            isinstance(prefix, str) for prefix in (*pairs, *pairs.values())
        ):
            raise TypeError(
                f'rename is {{"old.prefix.": "new.prefix."}} or a function of the key, not {rename!r}.'
            )
        if not all(isinstance(pattern, str) for pattern in self.ignore):
            raise TypeError(f'ignore is a glob pattern such as "fc.*", or a list of them, not {ignore!r}.')
        self._prefixes = {_segments(old): (old, _segments(new)) for old, new in pairs.items()}
        # Patterns are filed under their literal start, so that a long list costs no more than a short one.
        self._patterns: dict[str, list[tuple[str, re.Pattern[str] | None]]] = {}
        for pattern in self.ignore:
            literal = re.split(r"[*?[]", pattern)[0]
            compiled = None if literal == pattern else re.compile(fnmatch.translate(pattern))
            start = literal if compiled is None else literal[: literal.rfind(".") + 1]
            self._patterns.setdefault(start, []).append((pattern, compiled))
        self._used: set[tuple[str, str]] = set()

    def trial(self) -> Rules:
        """The same rules, whose matches do not count as these ones'."""
        return Rules(self.rename, self.ignore)

    def renamed(self, key: str) -> str:
        if callable(self.rename):
            new = self.rename(strip(key))
            if not isinstance(new, str):
                raise TypeError(
                    f"rename returned {new!r} for {quoted(key)}. To leave a key out, use ignore=."
                )
            if new == strip(key):
                return key
            self._used.add(("rename", ""))
            return new
        if not self._prefixes:
            return key
        segments = key.split(".")
        kept = [
            i for i, name in enumerate(segments) if name not in WRAPPER_SEGMENTS or i == len(segments) - 1
        ]
        for end in range(len(segments), -1, -1):
            if end and end - 1 not in kept and tuple(segments[:end]) not in self._prefixes:
                continue
            # A rule may spell out a wrapper's segment, or a child that is really called `module`.
            for old in (tuple(segments[:end]), tuple(segments[i] for i in kept if i < end)):
                if old in self._prefixes:
                    written, new_segments = self._prefixes[old]
                    self._used.add(("rename", written))
                    return ".".join([*new_segments, *segments[end:]])
        return key

    def ignores(self, key: str) -> bool:
        found = False
        for start in (*prefixes(key), key) if self._patterns else ():
            for pattern, compiled in self._patterns.get(start, ()):
                if compiled.match(key) if compiled else pattern == key:
                    self._used.add(("ignore", pattern))
                    found = True
        return found

    def unused(self) -> list[str]:
        """A note for each rule that has matched nothing."""
        rules = [("rename", old) for old, _ in self._prefixes.values()] + [("ignore", p) for p in self.ignore]
        notes = [
            f"{kind} {quoted(rule)} matched nothing" for kind, rule in rules if (kind, rule) not in self._used
        ]
        if callable(self.rename) and ("rename", "") not in self._used:
            notes.append("the rename function changed nothing")
        return notes
