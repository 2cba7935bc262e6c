"""Turning the comparisons of a plan into one `Report`."""

from __future__ import annotations

import glob
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..._core.errors import dotted, printable
from ..._core.tree import KeyPath
from ..._formats.checkpoint import as_key, as_path
from ..._matching import text
from ..._matching.comparison import Advice, Comparison, Mismatch
from ..._matching.fix import Call, source
from ..._matching.patterns import any_index
from ..._matching.report import Report
from ..._matching.rules import Rules
from ..._matching.text import Sides
from .arguments import as_argument

_MOST_SECTIONS = 4
_NOT_REPEATED = ("key", "rename", "ignore", "adapt", "progress")


@dataclass
class Part:
    """One object of the target. Its name is empty unless the target is a dict."""

    name: KeyPath
    comparison: Comparison
    advice: Advice
    path: KeyPath  # its entry in the checkpoint
    needs_key: bool = False  # with the advice followed, another entry would fit as well
    is_module: bool = True
    is_plain: bool = False  # a number or the like, which is restored only within the caller's own dict

    @property
    def changed(self) -> dict[str, tuple[Any, Any]]:
        return self.comparison.changed if self.advice.changed is None else self.advice.changed

    @property
    def checked(self) -> list[str]:
        """The note on an example that showed no difference, or was not run."""
        check = self.comparison.check
        return [] if check is None or check.layer is not None else [check.text]


@dataclass
class Wording:
    """How the report refers to the file, to the caller's own call, and to the two sides."""

    label: str
    call: Call
    key: Any
    verdict: str = ""  # what became of the target
    sides: Sides = Sides()  # noqa: RUF009 (frozen)
    is_loaded: bool = False  # what matches has been loaded, or is about to be


def call_to_load(target: Any, f: Any, options: Mapping[str, Any]) -> Call:
    """A call of `load_into` as the caller might have written it."""
    arguments = ["state" if isinstance(target, Mapping) else "model", as_argument(f, "f")]
    return Call("load_into", arguments, shown_options(**options))


def shown_options(**options: Any) -> dict[str, Any]:
    """The options of a load that a printed fix repeats as they are: not its rules, nor those left at their defaults."""
    shown = {}
    for name, value in options.items():
        if name == "classes" and not isinstance(value, (Mapping, list)):
            value = [value] if callable(value) else list(value) if isinstance(value, Collection) else value
        if name == "device" and isinstance(value, torch.device):
            value = str(value)
        is_default = value is None or value is True or (isinstance(value, (list, dict)) and not value)
        if name not in _NOT_REPEATED and not is_default:
            shown[name] = value
    return shown


def report(parts: Sequence[Part], notes: list[str], wording: Wording, extra: Mapping[Any, Any]) -> Report:
    def named(part: Part, key: str) -> str:
        return dotted((*part.name, key) if key else part.name)

    def noted(notes_of: Callable[[Part], list[str]]) -> list[str]:
        own = ((part.name, note) for part in parts for note in notes_of(part))
        return [f"{dotted(name)}: {note}" if name else note for name, note in own] + notes

    failing = [part for part in parts if not part.comparison.ok]
    calls = _fixes(parts, wording) if failing else []
    whole = len(calls) == 1 and calls[0].positional == list(wording.call.positional)
    is_guess = any(part.advice.guess for part in failing if part.advice.possible)
    calls = [replace(call, held_in="guess") for call in calls] if is_guess else calls
    mismatched = {named(part, key): why for part in parts for key, why in part.comparison.mismatched.items()}
    for part in parts:
        if (check := part.comparison.check) is not None and check.layer is not None:
            mismatched[named(part, check.layer or "output")] = Mismatch(None, None, check.text)
    changed = {named(part, name): pair for part in parts for name, pair in part.changed.items()}
    shown_notes = noted(lambda part: part.comparison.changes + part.advice.after.notes)
    options = calls[0].options if whole else None
    return Report(
        missing_keys=[named(part, key) for part in parts for key in part.comparison.missing],
        unexpected_keys=[named(part, key) for part in parts for key in part.comparison.unexpected],
        mismatched=mismatched,
        renamed={named(p, old): named(p, new) for p in parts for old, new in p.comparison.renamed.items()},
        notes=noted(lambda part: part.comparison.changes + part.comparison.notes + part.checked),
        extra=extra,
        _text="\n".join(_lines(parts, shown_notes, _behaviour(parts, changed, wording), calls, wording)),
        ignored=[named(part, key) for part in parts for key in part.comparison.ignored],
        fix=None if is_guess else options,
        guess=options if is_guess else None,
        changed=changed,
    )


def about_settings(label: str, changed: Mapping[str, tuple[Any, Any]]) -> str:
    """The warning for a load whose keys fit, and whose settings differ."""
    lines = [f"{label} was saved from a model with other settings, so this one may compute something else."]
    lines += text.changed(changed, Sides())
    if any(isinstance(old, tuple) and all(type(x) is float for x in old) for old, _ in changed.values()):
        lines.append(
            "A list of values shows samples of tensors or layers that are in no state dict, and were not loaded."
        )
    pattern = [any_index(glob.escape(next(iter(changed))))]
    return "\n".join(
        [*lines, f"If you meant to change a setting, ignore it by name, as in ignore={source(pattern)}."]
    )


def _behaviour(parts: Sequence[Part], changed: Mapping[str, tuple[Any, Any]], wording: Wording) -> list[str]:
    """The lines on the example and on the settings. The settings nearest to a layer that differs come first."""
    lines, near = [], []
    for part in parts:
        name, check = f"{printable(dotted(part.name))}: " if part.name else "", part.comparison.check
        if check is not None:
            lines.append(text.labelled("example", name + printable(check.text, 400)))
        if check is not None and check.layer is not None:
            near.append(dotted((*part.name, check.layer)))

    def is_far(name: str) -> bool:
        layer = name.rpartition(".")[0]
        return not any(f"{each}.".startswith(f"{layer}.") for each in near)

    return lines[:_MOST_SECTIONS] + text.changed(
        dict(sorted(changed.items(), key=lambda x: is_far(x[0]))), wording.sides
    )


def _lines(
    parts: Sequence[Part], notes: list[str], behaviour: list[str], calls: Sequence[Call], wording: Wording
) -> list[str]:
    failing = [part for part in parts if not part.comparison.ok]
    fits, loading = "does not fit" if failing else "fits", wording.call.function != "diff"
    if parts[0].name:
        lines = [
            f"{wording.label} {fits} the target: {len(parts) - len(failing)} of {len(parts)} entries match."
        ]
    else:
        where = f" (entry {source(as_key(parts[0].path))})" if parts[0].path else ""
        tally = f": {text.tally(parts[0].comparison)} match" if parts[0].is_module else ""
        if failing and parts[0].comparison.fits:
            fits, tally = "fits", f"{tally}, but the model computes something else"
        lines = [f"{wording.label}{where} {fits} {parts[0].comparison.kind}{tally}."]
    if not failing:
        partial = [part for part in parts if part.comparison.ignored]
        lines += (_outcome("ignored", part, part.comparison, loading) for part in partial[:_MOST_SECTIONS])
        return lines + behaviour + text.notes(notes, 10)
    from ..._fixes.differences import differences  # only a mismatch needs it

    shown_notes = behaviour + text.notes(notes, 3)
    # Hide optimizers that would fit once their module's fix is applied.
    shown = [part for part in failing if part.is_module or not part.advice.after.ok] or failing
    hidden, shown = len(shown) - _MOST_SECTIONS, shown[:_MOST_SECTIONS]
    outcomes = []
    for part in (part for part in shown if part.is_module and part.advice.possible):
        advice = part.advice
        outcomes.append(
            _outcome("guess" if advice.guess else "fix", part, advice.final or advice.after, loading)
        )
        if advice.proof or advice.partial_proof:
            outcomes.append(
                text.labelled("proven" if advice.proof else "tried", advice.proof or advice.partial_proof)
            )
    adds_nothing = wording.is_loaded and not any(_loads_more(part) for part in failing)
    if adds_nothing and any(part.advice.lenient for part in failing):
        calls = []  # it would be the caller's own call
    closing = _closing(failing, bool(calls), wording, adds_nothing=adds_nothing)
    if loading and not parts[0].name and parts[0].advice.untie:
        closing, calls = _untying(parts[0].advice, wording), [_call(parts, parts, wording, parts[0].advice)]
    room = (text.MOST_LINES - 2 - len(closing) - len(calls) - len(outcomes) - len(shown_notes)) // len(shown)
    for part in shown:
        if part.name:
            tally = (
                f": {text.tally(part.comparison)} match" if part.is_module and part.comparison.model else ""
            )
            lines.append(f"{printable(dotted(part.name))} ({part.comparison.kind}){tally}")
        absent = part.comparison.missing == [""]
        advice = Advice(part.comparison) if absent else part.advice
        lines += differences(part.comparison, advice, wording.sides, max(2, room - bool(part.name)))
    if hidden > 0:
        lines.append(f"and {hidden} more entries")
    return lines + shown_notes + outcomes + closing + ["  " + line for call in calls for line in call.lines()]


def _outcome(label: str, part: Part, comparison: Comparison, loading: bool) -> str:
    """How much of the whole model some rules load, and what they leave."""
    of = f" of {printable(dotted(part.name))}" if part.name else ""
    clauses = [
        f"{'loads' if loading else 'matches'} {text.tally(comparison)}{of}",
        text.left_out(comparison, loading=loading),
    ]
    return text.labelled(label, "; ".join(filter(None, clauses)))


def _loads_more(part: Part) -> bool:
    return part.advice.possible and (part.needs_key or part.advice.after.matched > part.comparison.matched)


def _untying(advice: Advice, wording: Wording) -> list[str]:
    lines = [f"{wording.verdict} Untie them, before you wrap the model or build its optimizer:".lstrip()]
    for key in advice.untie:
        path, _, name = key.rpartition(".")
        layer = f"{wording.call.positional[0]}.get_submodule({source(path)})"
        old = f"{wording.call.positional[0]}.get_parameter({source(key)})"
        lines.append(f"  {layer}.register_parameter({source(name)}, copy.deepcopy({old}))")
    return [lines[0], "  import copy", *lines[1:]]


def _closing(failing: Sequence[Part], has_fix: bool, wording: Wording, *, adds_nothing: bool) -> list[str]:
    """What became of the target, and what to do next. `adds_nothing` if the fix loads what has been loaded."""
    steps = [part.advice.doubt.advice for part in failing if part.advice.doubt][:1]
    guesses = [part.advice for part in failing if part.advice.possible and part.advice.guess]
    if has_fix and guesses:
        steps += filter(None, [guesses[0].steps])
        steps.append(f"A guess, to check: {printable(guesses[0].guess, 600)}.")
        if not guesses[0].partial_proof:
            steps.append(
                "To settle it, save the old model with example=x, or call diff(model, old_model, example=x)."
            )
    elif has_fix and adds_nothing:
        steps.append("If that is what you meant, this call loads the same without a warning:")
    elif has_fix and wording.is_loaded:
        steps.append("This call loads more:")
    elif has_fix:
        partial = any(not part.advice.possible or not part.advice.after.ok for part in failing)
        action = "To compare" if wording.call.function == "diff" else "To load"
        steps.append(f"{action} {'the rest' if partial else 'it'}:")
    elif not steps and all(part.comparison.fits for part in failing):
        what = "settings" if any(part.changed for part in failing) else "code"
        otherwise = "" if wording.call.function == "diff" else " If the change is meant, pass check=False."
        steps.append(f"Compare the model's {what} with the saved one's.{otherwise}")
    elif not steps and not any(part.comparison.file for part in failing):
        steps.append("It holds nothing for this target: check that it is the right file.")
    elif not steps and all(part.comparison.is_uncertain for part in failing):
        steps.append("The model's own loading code may bridge this: only load_into can tell.")
    elif not steps and not any(part.is_module for part in failing):
        steps.append("Build it as it was built when it was saved, or start it afresh.")
    elif not steps:
        steps.append(
            "No rename is sure to make it fit: check the file, and the class and sizes of the model."
        )
    return [f"{wording.verdict} {steps[0]}".lstrip(), *steps[1:]]


def _fixes(parts: Sequence[Part], wording: Wording) -> list[Call]:
    """The calls that load as much as can be loaded."""
    mendable = [part for part in parts if not part.comparison.ok and part.advice.possible]
    kept = [part for part in parts if part.comparison.ok or part.advice.possible]
    if not kept:
        return []
    joint = _joint(kept, mendable)
    if any(part.is_plain for part in kept) and (joint is None or len(kept) < len(parts)):
        # No call can name only a part of the target. But `strict=False` passes over an entry that the file lacks.
        lacking = all(
            part.comparison.missing == [""]
            for part in parts
            if not (part.comparison.ok or part.advice.possible)
        )
        return [_call(parts, parts, wording, replace(joint, lenient=True))] if joint and lacking else []
    if joint is not None:
        return [_call(kept, parts, wording, joint)]
    # The rules reach every module of a dict, and these would harm one another.
    sound = [part for part in kept if part.comparison.ok]
    calls = [_call([part], parts, wording, part.advice) for part in mendable]
    return [*calls, _call(sound, parts, wording, sound[0].advice)] if sound else calls


def _joint(kept: Sequence[Part], mendable: Sequence[Part]) -> Advice | None:
    """One piece of advice that serves every module, if there is one."""
    modules = [part for part in kept if part.is_module]
    lenient = any(part.advice.lenient for part in mendable)
    if len(modules) <= 1 or not mendable:
        return replace((modules or kept)[0].advice, lenient=lenient)
    renames = [part.advice.rename for part in modules if part.advice.rename]
    tables = [rename for rename in renames if isinstance(rename, Mapping)]
    if len(tables) < len(renames) and any(rename is not renames[0] for rename in renames):
        return None
    merged = {old: new for table in tables for old, new in table.items()}
    joint = replace(
        mendable[0].advice,
        rename=renames[0] if renames and not tables else merged,
        ignore=list(dict.fromkeys(pattern for part in modules for pattern in part.advice.ignore)),
        adapt={pattern: how for part in modules for pattern, how in part.advice.adapt.items()},
        lenient=lenient,
    )
    rules = joint.rules
    return joint if all(_does_the_same(rules, part.advice) for part in modules) else None


def _does_the_same(rules: Rules, advice: Advice) -> bool:
    own, c = advice.rules, advice.after
    keys = [*c.names, *(key for keys in c.made_from.values() for key in keys)]
    return all(rules.destination(key) == own.destination(key) for key in keys) and all(
        rules.ignores(name) == own.ignores(name) and rules.how_to_adapt(name) == own.how_to_adapt(name)
        for name in (*c.file, *c.model, *c.ignored)
    )


def _call(chosen: Sequence[Part], parts: Sequence[Part], wording: Wording, advice: Advice) -> Call:
    """The caller's own call, for these parts of its target, with the advice followed."""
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
    options = ({} if key is None else {"key": key}) | wording.call.options | advice.options
    if advice.lenient and wording.call.function != "diff":
        options["strict"] = False
    return replace(wording.call, positional=[target, *others], options=options)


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
