"""The caller's `rename`, `ignore` and `adapt`."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, get_args

import torch

from .._core.compat import WRAPPER_SEGMENTS
from .._core.errors import quoted
from .renaming import RenamedKey, Renaming, Rule

Rename = Mapping[Any, Any] | Callable[[str], str] | None  # each side is a text, or a tuple of them
Ignore = str | Iterable[str]
Named = Literal["overlap", "transpose", "reshape"]
How = Named | Callable[[torch.Tensor, torch.Size], torch.Tensor]
Adapt = Mapping[str, How] | None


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
