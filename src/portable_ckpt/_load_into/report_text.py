"""Turning the comparisons of a plan into one `Report`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .._errors import dotted, printable
from .._formats.checkpoint import as_key, as_path
from .._matching import text
from .._matching.advice import Advice
from .._matching.comparison import Comparison
from .._matching.report import Report
from .._matching.rules import Rules
from .._matching.text import Call, Sides, source
from .._tree import KeyPath
from .arguments import as_argument

_MOST_SECTIONS = 4


@dataclass
class Part:
    """One object of the target. Its name is empty unless the target is a dict."""

    name: KeyPath
    comparison: Comparison
    advice: Advice
    path: KeyPath  # its entry in the checkpoint
    needs_key: bool = False  # with the advice followed, another entry would fit as well
    is_module: bool = True


@dataclass
class Wording:
    """How the report refers to the file, to the caller's own call, and to the two sides."""

    label: str
    call: Call
    key: Any
    verdict: str = ""  # what became of the target
    sides: Sides = Sides()  # noqa: RUF009 (frozen)


def call_to_load(target: Any, f: Any, **options: Any) -> Call:
    """A call of `load_into` as the caller might have written it, without the options left at their defaults."""
    shown = {}
    for name, value in options.items():
        if name == "classes":
            value = (
                value if isinstance(value, (Mapping, list)) else [value] if callable(value) else list(value)
            )
        if name == "device" and isinstance(value, torch.device):
            value = str(value)
        if value is not None and value is not True and value not in ([], {}):
            shown[name] = name if name in ("limits", "group", "storage_options") else source(value)
    return Call(
        "load_into", ["state" if isinstance(target, Mapping) else "model", as_argument(f, "f")], shown
    )


def report(parts: Sequence[Part], notes: list[str], wording: Wording, extra: Mapping[Any, Any]) -> Report:
    def named(part: Part, key: str) -> str:
        return dotted((*part.name, key) if key else part.name)

    def noted(comparisons: Iterable[Comparison]) -> list[str]:
        own = ((part.name, note) for part, comparison in zip(parts, comparisons) for note in comparison.notes)
        return [f"{dotted(name)}: {note}" if name else note for name, note in own] + notes

    return Report(
        [named(part, key) for part in parts for key in part.comparison.missing],
        [named(part, key) for part in parts for key in part.comparison.unexpected],
        {named(part, key): why for part in parts for key, why in part.comparison.mismatched.items()},
        {named(p, old): named(p, new) for p in parts for old, new in p.comparison.renamed.items()},
        noted(part.comparison for part in parts),
        extra,
        "\n".join(_lines(parts, noted(part.advice.after for part in parts), wording)),
    )


def _tally(comparison: Comparison) -> str:
    total = len(comparison.model)
    return f"{min(comparison.matched, total):,} of {total:,} tensors match"


def _lines(parts: Sequence[Part], notes: list[str], wording: Wording) -> list[str]:
    failing = [part for part in parts if not part.comparison.ok]
    fits = "does not fit" if failing else "fits"
    if parts[0].name:
        lines = [
            f"{wording.label} {fits} the target: {len(parts) - len(failing)} of {len(parts)} entries match."
        ]
    else:
        where = f" (entry {source(as_key(parts[0].path))})" if parts[0].path else ""
        tally = f": {_tally(parts[0].comparison)}" if parts[0].is_module else ""
        lines = [f"{wording.label}{where} {fits} {parts[0].comparison.kind}{tally}."]
    if not failing:
        return lines + text.notes(notes, 10)
    closing, shown_notes = _closing(parts, failing, wording), text.notes(notes, 3)
    # Hide optimizers that would fit once their module's fix is applied.
    shown = [part for part in failing if part.is_module or not part.advice.after.ok] or failing
    hidden, shown = len(shown) - _MOST_SECTIONS, shown[:_MOST_SECTIONS]
    room = (text.MOST_LINES - 2 - len(closing) - len(shown_notes)) // len(shown)
    for part in shown:
        if part.name:
            tally = f": {_tally(part.comparison)}" if part.is_module and part.comparison.model else ""
            lines.append(f"{printable(dotted(part.name))} ({part.comparison.kind}){tally}")
        absent = part.comparison.missing == [""]
        lines += text.differences(
            Advice(part.comparison) if absent else part.advice, wording.sides, max(2, room - bool(part.name))
        )
    if hidden > 0:
        lines.append(f"and {hidden} more entries")
    return lines + shown_notes + closing


def _closing(parts: Sequence[Part], failing: Sequence[Part], wording: Wording) -> list[str]:
    verdict = f"{wording.verdict} " if wording.verdict else ""
    mendable = [part for part in failing if part.advice.possible]
    dropped = [part for part in failing if not part.advice.possible]
    kept = [part for part in parts if part.comparison.ok or part.advice.possible]
    if not kept:
        if not any(part.is_module for part in failing) and any(part.comparison.file for part in failing):
            return [f"{verdict}Build it as it was built when it was saved, or start it afresh."]
        if not any(part.comparison.file for part in failing):
            return [f"{verdict}It holds nothing for this target: check that it is the right file."]
        return [f"{verdict}No rename makes it fit: check the file, and the class and sizes of the model."]
    partial = bool(dropped) or any(not part.advice.after.ok for part in mendable)
    action = "To compare" if wording.call.function == "diff" else "To load"
    lead = f"{verdict}{action} {'the rest' if partial else 'it'}:"
    joint = _joint(kept, mendable)
    if joint is not None:
        return [lead, "  " + _call(kept, parts, wording).amended(joint)]
    # `rename` and `ignore` reach every module of a dict, and these would harm one another.
    sound = [part for part in kept if part.comparison.ok]
    calls = [_call([part], parts, wording).amended(part.advice) for part in mendable]
    calls += [_call(sound, parts, wording).amended(sound[0].advice)] if sound else []
    return [lead, *("  " + call for call in calls)]


def _joint(kept: Sequence[Part], mendable: Sequence[Part]) -> Advice | None:
    """One piece of advice that serves every module, if there is one."""
    modules = [part for part in kept if part.is_module]
    if len(modules) <= 1 or not mendable:
        return replace((modules or kept)[0].advice, lenient=any(part.advice.lenient for part in mendable))
    renames = [part.advice.rename for part in modules if part.advice.rename]
    if any(not isinstance(rename, Mapping) and rename != renames[0] for rename in renames):
        return None
    rename = renames[0] if renames and callable(renames[0]) else {k: v for r in renames for k, v in r.items()}  # type: ignore[union-attr]
    ignore = list(dict.fromkeys(pattern for part in modules for pattern in part.advice.ignore))
    joint = Rules(rename, ignore)
    for part in modules:
        own, c = Rules(part.advice.rename, part.advice.ignore), part.comparison
        origins = {name: key for key, name in c.renamed.items()}
        if any(joint.renamed(origins.get(key, key)) != own.renamed(origins.get(key, key)) for key in c.file):
            return None
        if any(joint.ignores(key) != own.ignores(key) for key in (*part.advice.after.file, *c.model)):
            return None
    return replace(
        mendable[0].advice, rename=rename, ignore=ignore, lenient=any(p.advice.lenient for p in mendable)
    )


def _call(chosen: Sequence[Part], parts: Sequence[Part], wording: Wording) -> Call:
    """The caller's own call, for these parts of its target."""
    target, *others = wording.call.positional
    key = wording.key
    if not parts[0].name:
        key = as_key(parts[0].path) if parts[0].needs_key else key
    else:
        names = [part.name for part in chosen]
        if len(chosen) < len(parts):
            target = _subset(target, names)
        if key is None or isinstance(key, Mapping):
            used = {name[:depth] for name in names for depth in range(len(name) + 1)}
            key = {name: entry for name, entry in (key or {}).items() if as_path(name) in used}
            key = key | {as_key(part.name): as_key(part.path) for part in chosen if part.needs_key} or None
    options = ({} if key is None else {"key": source(key)}) | wording.call.options
    return Call(wording.call.function, [target, *others], options)


def _subset(target: str, names: Sequence[KeyPath]) -> str:
    """Source for a dict with just these objects of the target."""
    if () in names:
        return target
    below: dict[Any, list[KeyPath]] = {}
    for name in names:
        below.setdefault(name[0], []).append(name[1:])
    return (
        "{"
        + ", ".join(f"{source(k)}: {_subset(f'{target}[{source(k)}]', rest)}" for k, rest in below.items())
        + "}"
    )
