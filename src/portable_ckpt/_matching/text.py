"""The lines that the text of every report has: the tally, what is left out, and the notes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .._core.errors import listing, printable
from .comparison import Comparison
from .patterns import covering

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


def labelled(label: str, text: str) -> str:
    return f"  {label:<10}{text}"


def notes(texts: Sequence[str], room: int) -> list[str]:
    shown = (
        list(texts)
        if len(texts) <= room
        else [*texts[: room - 1], f"and {len(texts) - room + 1} more in .notes"]
    )
    return [labelled("" if i else "note", printable(text, 300)) for i, text in enumerate(shown)]
