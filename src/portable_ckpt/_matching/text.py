"""The diff as text: grouped by cause, folded, short, and ending in the fix."""

from __future__ import annotations

import json
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._errors import counted, printable, quoted
from .._tree import Shape
from .advice import Advice
from .comparison import Comparison
from .folding import fold
from .suggest_rename import Substitution

_WIDTH = 110
_INDENT = " " * 14
MOST_LINES = 25


@dataclass(frozen=True)
class Sides:
    """The words for the two things that are compared."""

    file: str = "file"
    model: str = "model"


@dataclass
class Call:
    """A call to print, as source text."""

    function: str
    positional: Sequence[str]
    options: dict[str, str] = field(default_factory=dict)

    def amended(self, advice: Advice) -> str:
        options = dict(self.options)
        if advice.rename:
            options["rename"] = source(advice.rename)
        if advice.ignore:
            options["ignore"] = source(advice.ignore)
        if advice.lenient and self.function == "load_into":
            options["strict"] = "False"
        arguments = [*self.positional, *(f"{name}={value}" for name, value in options.items())]
        return f"{self.function}({', '.join(arguments)})"


def source(value: Any) -> str:
    """Python source for an argument."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if value.isprintable() else ascii(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{source(key)}: {source(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(source, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(source, value))}{',' if len(value) == 1 else ''})"
    if callable(value) and not isinstance(value, Substitution):
        name = getattr(value, "__name__", "")
        return name if name.isidentifier() else "rename"
    return repr(value)


def differences(advice: Advice, sides: Sides, room: int) -> list[str]:
    """One comparison, in as much detail as fits in `room` lines."""
    for detail in (6, 4, 3, 2):
        lines = _renamed(advice, sides, detail) + _absent(advice.after, sides, detail)
        lines += _mismatched(advice.after, sides, detail)
        if len(lines) <= room:
            break
    return lines[:room]


def labelled(label: str, text: str) -> str:
    return f"  {label:<10}{text}"


def _keys(keys: Sequence[str], detail: int) -> list[str]:
    text = ", ".join(part.replace(" ", "\0") for part in fold(keys, detail))
    lines = textwrap.wrap(text, _WIDTH - len(_INDENT), break_long_words=False, break_on_hyphens=False)
    return [_INDENT + line.replace("\0", " ") for line in lines]


def _renamed(advice: Advice, sides: Sides, detail: int) -> list[str]:
    lines: list[str] = []
    moves = sorted(advice.moves.items(), key=lambda move: -len(move[1]))
    shown = max(1, detail // 2)
    for (old, new), keys in moves[:shown]:
        subject = f"{counted(len(keys), 'tensor')} {'has' if len(keys) == 1 else 'have'}"
        if not new:
            text = f"{subject} the prefix {quoted(old)} in the {sides.file} only"
        elif not old:
            text = f"{subject} the prefix {quoted(new)} in the {sides.model} only"
        else:
            text = f"{subject} {quoted(old)} in the {sides.file} and {quoted(new)} in the {sides.model}, by shape"
        lines += [labelled("" if lines else "renamed", text), *_keys(keys, detail)]
    if len(moves) > shown:
        lines.append(labelled("", f"and {counted(len(moves) - shown, 'more rule')}, as in the call below"))
    if advice.rivals:
        lines.append(
            labelled("", f"{quoted(advice.rivals[0])} would fit as well: choose the one that you want")
        )
    return lines


def _absent(comparison: Comparison, sides: Sides, detail: int) -> list[str]:
    if comparison.missing == [""]:
        return [labelled("missing", f"the {sides.file} has no entry for it")]
    lines = []
    for label, keys, side in (
        ("missing", comparison.missing, sides.model),
        ("unexpected", comparison.unexpected, sides.file),
    ):
        if keys:
            text = f"{counted(len(keys), 'key')} in the {side} only"
            lines += [f"  {label:<9} {text}", *_keys(keys, detail)]
    return lines


def _mismatched(comparison: Comparison, sides: Sides, detail: int) -> list[str]:
    shapes: dict[tuple[Shape | None, Shape | None], list[str]] = defaultdict(list)
    causes: dict[str, list[str]] = defaultdict(list)
    for key, mismatch in comparison.mismatched.items():
        (
            shapes[mismatch.file, mismatch.model] if mismatch.cause == "shape" else causes[mismatch.cause]
        ).append(key)
    rows = [(", ".join(fold(keys, 2)), *map(str, pair)) for pair, keys in list(shapes.items())[:detail]]
    name_width, shape_width = (min(50, max((len(row[i]) for row in rows), default=0)) for i in (0, 1))
    lines = [
        labelled(
            "" if i else "shape",
            f"{name:<{name_width}}   {sides.file} {ours:<{shape_width}}   {sides.model} {theirs}",
        )
        for i, (name, ours, theirs) in enumerate(rows)
    ]
    lines += _more(list(shapes.values())[detail:])
    for i, (cause, keys) in enumerate(list(causes.items())[:detail]):
        lines.append(
            labelled("" if i else "refused", f"{', '.join(fold(keys, 3))} {printable(cause, 400)}".strip())
        )
    return lines + _more(list(causes.values())[detail:])


def _more(groups: list[list[str]]) -> list[str]:
    keys = [key for group in groups for key in group]
    return [labelled("", f"and {len(keys):,} more: {', '.join(fold(keys, 3))}")] if keys else []


def notes(texts: Sequence[str], room: int) -> list[str]:
    shown = (
        list(texts)
        if len(texts) <= room
        else [*texts[: room - 1], f"and {len(texts) - room + 1} more in .notes"]
    )
    return [labelled("" if i else "note", printable(text, 300)) for i, text in enumerate(shown)]
