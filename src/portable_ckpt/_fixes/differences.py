"""The lines of a diff that say what differs: grouped by cause, folded and short."""

from __future__ import annotations

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from .._core.errors import counted, listing, printable, quoted
from .._core.tree import Shape
from .._matching.comparison import Advice, Comparison, Move, Shapes
from .._matching.patterns import fold
from .._matching.rules import Side
from .._matching.text import Sides, labelled
from .layers import Layer, layers_in

_WIDTH = 110
_INDENT = " " * 14
_BY_NAME = "by name and shape"


def differences(before: Comparison, advice: Advice, sides: Sides, room: int) -> list[str]:
    """One comparison, in as much detail as fits in `room` lines."""
    after = advice.after
    unsettled = not advice.possible and after.missing and after.unexpected and after.model
    for detail in (6, 4, 3, 2):
        lines = _dropped(before, advice) + _renamed(advice, sides, detail) + _adapted(advice, detail)
        mismatched = _mismatched(after, sides, detail)
        if not unsettled:
            lines += _absent(after, sides, detail)
        elif (rows := room - len(lines) - len(mismatched) - 1) >= 2 * detail or detail == 2:
            lines += _side_by_side(advice, sides, max(2, rows))
        else:
            continue
        if len(lines := lines + mismatched) <= room:
            break
    return lines[:room]


def _keys(keys: Sequence[str], detail: int) -> list[str]:
    text = ", ".join(part.replace(" ", "\0") for part in fold(keys, detail))
    lines = textwrap.wrap(text, _WIDTH - len(_INDENT), break_long_words=False, break_on_hyphens=False)
    return [_INDENT + line.replace("\0", " ") for line in lines]


def _dropped(before: Comparison, advice: Advice) -> list[str]:
    if not advice.drops_rules:
        return []
    faults = [name for name in before.mismatched if name in before.firm and name not in advice.after.firm][:1]
    lines = [
        labelled("refused", f"{printable(x)} {printable(before.mismatched[x].cause, 400)}") for x in faults
    ]
    return [*lines, labelled("rename", "what follows is without those of your rules that do not help")]


def _renamed(advice: Advice, sides: Sides, detail: int) -> list[str]:
    lines: list[str] = []
    moves = sorted(
        advice.moves, key=lambda move: (_is_prefix(move), _evidence(move), len(move.keys)), reverse=True
    )
    shown = detail - 1
    for move in moves[:shown]:
        lines.append(labelled("" if lines else "renamed", _described(move, sides)))
        lines += _keys(move.keys, detail) if _is_prefix(move) else []
    by_evidence: dict[str, list[str]] = defaultdict(list)
    for move in moves[shown:]:
        by_evidence[_evidence(move)].append(_side(move.old))
    for evidence, olds in by_evidence.items():
        named = "" if evidence == _BY_NAME else f": {listing(olds, 3)}"  # those are the ones to check
        lines.append(labelled("", f"and {counted(len(olds), 'more rule')}, {evidence}{named}"))
    if advice.rivals:
        lines.append(
            labelled("", f"{quoted(advice.rivals[0])} would fit as well: choose the one that you want")
        )
    return lines


def _is_prefix(move: Move) -> bool:
    """Whether it only adds or removes one, which says itself that the rest of each name is the same."""
    return not (move.old and move.new)


def _described(move: Move, sides: Sides) -> str:
    subject = f"{counted(len(move.keys), 'tensor')} {'has' if len(move.keys) == 1 else 'have'}"
    if not _is_prefix(move):
        text = f"{_side(move.old)} in the {sides.file} and {_side(move.new)} in the {sides.model}"
        return f"{subject} {text}, {_evidence(move)}"
    return f"{subject} the prefix {_side(move.old or move.new)} in the {sides.file if move.old else sides.model} only"


def _side(side: Side) -> str:
    return quoted(side) if isinstance(side, str) else " + ".join(map(quoted, side))


def _evidence(move: Move) -> str:
    """The weakest that any of its keys rests on."""
    words = {"outputs": "by their outputs", "order": "by order and shape", "shape": "by shape"}
    return next((text for evidence, text in words.items() if evidence in move.evidence), _BY_NAME)


def _adapted(advice: Advice, detail: int) -> list[str]:
    lines: list[str] = []
    for how in dict.fromkeys(advice.adapted.values()):
        keys = [key for key, way in advice.adapted.items() if way == how]
        text = f"the shapes of {counted(len(keys), 'tensor')} call for {quoted(how)}"
        lines += [labelled("" if lines else "adapted", text), *_keys(keys, min(3, detail))]
    return lines


def _side_by_side(advice: Advice, sides: Sides, rows: int) -> list[str]:
    """The keys as a rule would have to spell them. Those that may belong together come first."""
    c, first = advice.after, advice.doubt.keys if advice.doubt else ()
    origins = c.origins()
    file = _column({origins.get(name, name): c.file.get(name) for name in c.unexpected}, first, rows)
    model = _column({name: c.model.get(name) for name in c.missing}, first, rows)
    file.insert(0, f"unexpected: {counted(len(c.unexpected), 'key')} in the {sides.file} only")
    model.insert(0, f"missing: {counted(len(c.missing), 'key')} in the {sides.model} only")
    width = max(map(len, file))
    return [
        f"  {left:<{width}}  |  {right}".rstrip()
        for left, right in itertools.zip_longest(file, model, fillvalue="")
    ]


def _column(shapes: Shapes, first: Collection[str], rows: int) -> list[str]:
    """One row for the layers that differ only in their numbers. Those of one shape lie together."""
    groups: dict[Hashable, list[Layer]] = defaultdict(list)
    for layer in layers_in(shapes):
        groups[layer.template, layer.shape].append(layer)
    ranked = sorted(groups.values(), key=lambda x: (x[0].keys[x[0].role] not in first, x[0].outline))
    shown = ranked if len(ranked) <= rows else ranked[: rows - 1]
    lines = [f"  {fold([_named(layer) for layer in layers], 1)[0]}  {layers[0].shape}" for layers in shown]
    rest = sum(len(layer.keys) for layers in ranked[len(shown) :] for layer in layers)
    return [*lines, f"  and {counted(rest, 'more key')}"] if rest else lines


def _named(layer: Layer) -> str:
    key = layer.keys[layer.role]
    return key if len(layer.keys) == 1 else key.removesuffix(layer.leaf) + "*"


def _absent(comparison: Comparison, sides: Sides, detail: int) -> list[str]:
    if comparison.missing == [""]:
        return [labelled("missing", f"the {sides.file} has no entry for it")]
    lines, origins = [], comparison.origins()
    for label, keys, side in (
        ("missing", comparison.missing, sides.model),
        ("unexpected", [origins.get(name, name) for name in comparison.unexpected], sides.file),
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
