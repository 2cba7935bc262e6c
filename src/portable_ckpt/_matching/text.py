"""The lines that the text of every report has: the tally, what is left out, and the notes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._core.errors import listing, printable
from .comparison import Comparison
from .patterns import covering, fold

MOST_LINES = 25  # with the fix counted as one


@dataclass(frozen=True)
class Sides:
    """The words for the two things that are compared."""

    file: str = "file"
    model: str = "model"


def tally(comparison: Comparison) -> str:
    is_plain = comparison.file and all(shape is None for shape in comparison.file.values())
    return f"{min(comparison.matched, comparison.total):,} of {comparison.total:,} {'keys' if is_plain else 'tensors'}"


def left_out(comparison: Comparison, *, loading: bool) -> str:
    """The model's keys that get no new values, or an empty text."""
    left = dict.fromkeys([*comparison.ignored, *comparison.missing])
    patterns = covering(left, [key for key in comparison.model if key not in left])
    one, several = ("stays as it is", "stay as they are") if loading else ("is left out", "are left out")
    return f"{listing(patterns, 4)} {one if len(patterns) == 1 else several}" if left else ""


def changed(settings: Mapping[str, tuple[Any, Any]], sides: Sides, room: int = 6) -> list[str]:
    """The settings that differ. Those with the same name and the same two values share a line."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, pair in settings.items():
        groups[(name.rpartition(".")[2], *map(_value, pair))].append(name)
    rows = [
        f"{', '.join(fold(names, 2, counted=False))}  {sides.file} {old}  {sides.model} {new}"
        for (_, old, new), names in groups.items()
    ]
    if len(rows) > room:
        rows[room - 1 :] = [f"and {len(rows) - room + 1:,} more in .changed"]
    return [labelled("" if at else "changed", row) for at, row in enumerate(rows)]


def _value(value: Any) -> str:
    if isinstance(value, tuple) and len(value) > 4:  # samples of a tensor
        return printable(f"({', '.join(map(str, value[:3]))}, ...)", 60)
    return printable(str(value), 60)


def labelled(label: str, text: str) -> str:
    return f"  {label:<10}{text}"


def notes(texts: Sequence[str], room: int) -> list[str]:
    shown = (
        list(texts)
        if len(texts) <= room
        else [*texts[: room - 1], f"and {len(texts) - room + 1} more in .notes"]
    )
    return [labelled("" if i else "note", printable(text, 300)) for i, text in enumerate(shown)]
