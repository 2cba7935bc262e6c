"""`diff`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from .._building.values import Supply
from .._formats.checkpoint import Checkpoint, as_path
from .._limits import Limits
from .._load_into import report_text
from .._load_into.arguments import as_argument, is_target, open_any
from .._load_into.plan import Plan
from .._matching.fix import Call
from .._matching.report import Report
from .._matching.rules import Adapt, Ignore, Rename, Rules
from .._matching.text import Sides
from .._storage.opening import Readable
from .._storage.remote import StorageOptions
from .._transfer.fitting import localised
from . import tables
from .values import Differences, differing_entries, differing_tensors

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
    with open_any(b, limits, storage_options=storage_options, rewind=True) as second:
        shapes_only = isinstance(b, nn.Module) and any(parameter.is_meta for parameter in b.parameters())
        if is_target(a) and not shapes_only and (isinstance(a, nn.Module) or not values):
            call = report_text.call_to_load(a, b, **options)
            plan = Plan(a, Supply(second), rules, key)
            plan.check_values()
            report = plan.report(report_text.Wording(second.label, call, key), plan.extra(call.positional[1]))
            return with_values(report, _differing_weights(plan)) if values else report
        given = {name: value for name, value in (options | {"values": values}).items() if value}
        call = Call("diff", [as_argument(a, "a"), as_argument(b, "b")], given)
        with open_any(a, limits, storage_options=storage_options, rewind=True) as first:
            report, differences = compare(first, second, key, rules, call)
            return with_values(report, differences) if values else report


def compare(
    first: Checkpoint, second: Checkpoint, key: Any, rules: Rules, call: Call
) -> tuple[Report, Differences]:
    """The diff of keys and shapes, and if `call` asks for them, the values that differ."""
    ours, theirs = tables.pair_up(first, second, key, rules, shell=call.shell)
    match = tables.Match(ours, theirs, rules, second.reader)
    match.comparison.kind = first.label
    notes = rules.unused() + [weights.warning for weights in (ours, theirs) if weights.warning]
    advice = match.advise(ordered=first.keeps_order and second.keeps_order)
    part = report_text.Part((), match.comparison, advice, theirs.path)
    wording = report_text.Wording(second.label, call, key, sides=Sides("second", "first"))
    differences = Differences()
    if call.options.get("values"):
        a, b, path = Supply(first), Supply(second), as_path(key)
        differences.tensors = differing_tensors(a, match.ours, b, match.theirs)
        starts = [path if each.has(path) else () for each in (first, second)]
        same_layout = ours.path[len(starts[0]) :] == theirs.path[len(starts[1]) :]
        sides = (a, first.select(starts[0])), (b, second.select(starts[1]))
        differences.entries = differing_entries(*sides, rules, same_layout=same_layout)
    return report_text.report([part], notes, wording, {}), differences


def _differing_weights(plan: Plan) -> Differences:
    """Between what a model has, and what it would be given."""
    pairs = {
        copy.key: localised(copy.target, copy.values)
        for job in plan.modules.values()
        for copy in job.sound_copies()
    }
    ours, theirs = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    return Differences(differing_tensors(plan.supply, ours, plan.supply, theirs))


def with_values(report: Report, differences: Differences) -> Report:
    first, *rest = str(report).split("\n")
    # A fix stays at the end.
    lines = [first, *rest, *differences.lines()] if report.ok else [first, *differences.lines(), *rest]
    return replace(report, mismatched=report.mismatched | differences.mismatched(), _text="\n".join(lines))
