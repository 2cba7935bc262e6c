"""`diff`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ..._building.values import ValueLoader
from ..._core.errors import counted, dotted
from ..._core.limits import Limits
from ..._core.tree import Frozen, KeyPath
from ..._formats.checkpoint import Checkpoint, as_path
from ..._load_into.planning import report_text
from ..._load_into.planning.arguments import as_argument, describe, is_target, open_any
from ..._load_into.planning.plan import Plan
from ..._matching.fix import Call
from ..._matching.report import Report
from ..._matching.rules import Adapt, Ignore, Rename, Rules
from ..._matching.text import Sides
from ..._state.capture import Capture
from ..._storage.opening import Readable
from ..._storage.remote import StorageOptions
from ..._transfer.fitting import localised
from . import tables
from .values import Comparer, Differences

Comparable = nn.Module | Mapping[Any, Any] | Readable


def diff(
    a: Comparable,
    b: Comparable,
    *,
    key: Any = None,
    rename: Rename = None,
    ignore: Ignore = (),
    adapt: Adapt = None,
    values: bool = False,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
) -> Report:
    """Compare the keys and shapes of any two of module, mapping and file, changing nothing.

    `a` takes the model's part: its keys that `b` lacks are missing, and `rename` applies to `b`. If
    `a` is something that `load_into` takes, the report is the one that `load_into(a, b)` would give.

    Args:
        a: A module, a dict of them, a mapping or a file.
        b: The same.
        key: As in `load_into`. Between two checkpoints, it applies to each that has the entry.
        rename: As in `load_into`.
        ignore: As in `load_into`.
        adapt: As in `load_into`.
        values: Also compare the values of tensors and of plain entries, such as a learning rate. Those that
            differ are in `mismatched`.
        limits: What a file may make this call spend.
        storage_options: For fsspec, if a file is a URL.

    Example:
        >>> report = diff(nn.Linear(2, 1), nn.Linear(2, 1, bias=False))
        >>> report.ok, report.missing_keys
        (False, ['bias'])
    """
    rules, options = Rules(rename, ignore, adapt), {"limits": limits, "storage_options": storage_options}
    opened = partial(open_any, limits=limits, storage_options=storage_options, rewind=True)
    shapes_only = isinstance(b, nn.Module) and any(parameter.is_meta for parameter in b.parameters())
    if is_target(a) and not shapes_only:
        target, call = describe(a, key), report_text.call_to_load(a, b, options)
        with opened(b, **target.view) as checkpoint:
            plan = Plan(target, ValueLoader(checkpoint), rules, call)
            plan.check_values()
            report = plan.report(extra=plan.extra(call.positional[1]))
            return with_values(report, _from_target(plan)) if values else report
    given = {name: value for name, value in (options | {"values": values}).items() if value}
    call = Call("diff", [as_argument(a, "a"), as_argument(b, "b")], given)
    with opened(b, embedded=True) as second, opened(a, embedded=True) as first:
        report, differences = compare(first, second, key, rules, call)
        return with_values(report, differences) if values else report


def compare(
    first: Checkpoint, second: Checkpoint, key: Any, rules: Rules, call: Call
) -> tuple[Report, Differences]:
    """The diff of keys and shapes, and if `call` asks for them, the values that differ.

    Two files are open here, so each step that may find one damaged says which file it reads.
    """
    first = _with_entries_of(second, first, key)
    second = _with_entries_of(first, second, key)
    ours, theirs = tables.pair_up(first, second, key, rules, shell=call.shell)
    match = tables.TableMatch(ours, theirs, rules, second)
    match.comparison.kind = first.label
    notes = rules.unused()
    notes += [
        f"{each.label} leaves out {counted(len(frozen), 'frozen parameter')}"
        for each in (first, second)
        if (frozen := each.contents.manifest.frozen)
    ]
    advice = match.advise(ordered=first.keeps_order and second.keeps_order)
    part = report_text.Part((), match.comparison, advice, theirs.path)
    wording = report_text.Wording(second.label, call, key, sides=Sides("second", "first"))
    report = report_text.report([part], notes, wording, {})
    if not call.options.get("values"):
        return report, Differences()

    comparer = Comparer(ValueLoader(first), ValueLoader(second), rules)
    comparer.found.not_compared += sorted(match.padded)
    for name in (name for name in match.ours if name in match.theirs and name not in match.padded):
        comparer.trees((name,), match.ours[name], match.theirs[name], tensors=True, one_sided=True)
    starts = [as_path(key) if each.has(as_path(key)) else () for each in (first, second)]
    # If the weights lie at the same place in both, the walk of the whole finds the plain entries among them too.
    if alike := ours.path[len(starts[0]) :] == theirs.path[len(starts[1]) :]:
        comparer.found.entries.clear()
    comparer.trees((), first.select(starts[0]), second.select(starts[1]), tensors=False, one_sided=alike)
    _compare_bases(first.contents.manifest.frozen, second.contents.manifest.frozen, comparer.found)
    return report, comparer.found


def _with_entries_of(other: Checkpoint, checkpoint: Checkpoint, key: Any) -> Checkpoint:
    """The view of a checkpoint that has the entry `key`, or without one, the entries of the other checkpoint."""
    names = other.root if isinstance(other.root, dict) else ()
    with checkpoint.naming_errors():
        return checkpoint.with_entries([as_path(key)] if as_path(key) else [(name,) for name in names])


def _compare_bases(
    first: Mapping[KeyPath, Frozen], second: Mapping[KeyPath, Frozen], found: Differences
) -> None:
    """The parameters that both leave out, by their fingerprints."""
    for path in {**first, **second}:
        a, b = first.get(path), second.get(path)
        if a is None or b is None or a.dtype != b.dtype or not (a.samples and b.samples):
            found.not_compared.append(dotted(path))
        elif (a.samples, a.checksum) != (b.samples, b.checksum) or any(
            ours[:2] == theirs[:2] and ours.crcs != theirs.crcs for ours, theirs in zip(a.blocks, b.blocks)
        ):
            found.entries[dotted(path)] = "frozen, of one base", "frozen, of another"


def _from_target(plan: Plan) -> Differences:
    """Between what each object has, and what it would be given."""
    states = {name: Capture(plan.objects[name]).root for name in plan.present if name not in plan.modules}
    comparer = Comparer(ValueLoader(Checkpoint.in_memory(states, "the target")), plan.loader, plan.rules)
    for name, state in states.items():
        comparer.trees(
            name, state, plan.checkpoint.select(plan.jobs[name].path), tensors=True, one_sided=False
        )
    for name, job in plan.modules.items():
        model_keys, entries = job.model_keys, job.given.arranged.entries
        copies = {copy.key: localised(copy.target, copy.values) for copy in job.copies.sound()}
        for key, (target, values) in copies.items():
            comparer.tensors(dotted((*name, key)), target, values)
        own = {
            prefix + key: x
            for prefix, hooked in model_keys.hooked_modules.items()
            for key, x in model_keys.current_state(hooked).items()
        }
        for key in (key for key in own if key in entries and key not in copies):  # such as extra state
            comparer.trees((*name, key), own[key], entries[key], tensors=True, one_sided=True)
    return comparer.found


def with_values(report: Report, differences: Differences) -> Report:
    first, *rest = str(report).split("\n")
    # A fix stays at the end.
    lines = [first, *rest, *differences.lines()] if report.ok else [first, *differences.lines(), *rest]
    return replace(report, mismatched=report.mismatched | differences.mismatched(), _text="\n".join(lines))
