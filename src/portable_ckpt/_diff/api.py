"""`diff`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from .._building.values import Supply
from .._limits import Limits
from .._load_into import report_text
from .._load_into.arguments import as_argument, is_target, open_any
from .._load_into.plan import Plan
from .._matching.report import Report
from .._matching.rules import Ignore, Rename, Rules
from .._matching.text import Call, Sides
from .._storage.opening import Readable
from .._storage.remote import StorageOptions
from . import tables

Comparable = nn.Module | Mapping[Any, Any] | Readable


def diff(
    a: Comparable,
    b: Comparable,
    *,
    key: Any = None,
    rename: Rename = None,
    ignore: Ignore = (),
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
        limits: What a file may make this call spend.
        storage_options: For fsspec, if a file is a URL.

    Example:
        >>> report = diff(nn.Linear(2, 1), nn.Linear(2, 1, bias=False))
        >>> report.ok, report.missing_keys
        (False, ['bias'])
    """
    rules = Rules(rename, ignore)
    with open_any(b, limits, storage_options=storage_options, rewind=True) as second:
        shapes_only = isinstance(b, nn.Module) and any(parameter.is_meta for parameter in b.parameters())
        if is_target(a) and not shapes_only:
            call = report_text.call_to_load(a, b, limits=limits, storage_options=storage_options)
            plan = Plan(a, Supply(second), rules, key)
            plan.check_values()
            return plan.report(report_text.Wording(second.label, call, key), plan.extra(call.positional[1]))
        with open_any(a, limits, storage_options=storage_options, rewind=True) as first:
            ours, theirs = tables.pair_up(first, second, key, rules)
            comparison = tables.compare(ours, theirs, rules)
            comparison.kind = first.label
            notes = rules.unused()
            part = report_text.Part(
                (), comparison, tables.advice_for(ours, theirs, rules, comparison), theirs.path
            )
            call = Call("diff", [as_argument(a, "a"), as_argument(b, "b")])
            wording = report_text.Wording(second.label, call, key, sides=Sides("second", "first"))
            return report_text.report([part], notes, wording, {})
