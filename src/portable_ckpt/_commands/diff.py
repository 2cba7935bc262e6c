"""`diff`. With a model it plans a load. With two checkpoints it compares their tables of weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from .._building.naming import Labels, find_entry, labelled, look_for, names_of, parameter_labels
from .._building.values import ValueLoader
from .._building.weight_sets import Weights, candidates
from .._core.errors import counted, dotted
from .._core.limits import Limits
from .._core.tree import Frozen, KeyPath
from .._formats.checkpoint import Checkpoint, as_path, as_tensor
from .._load_into.planning import behaviour, find_weights, report_text
from .._load_into.planning.arguments import as_argument, describe, is_target, open_any
from .._load_into.planning.optimizer_job import OptimizerJob
from .._load_into.planning.plan import Plan
from .._matching.comparison import Comparison
from .._matching.fix import IN_SHELL, Call, option
from .._matching.report import Report
from .._matching.rules import Adapt, Ignore, Rename, Rules
from .._matching.text import Sides
from .._state import optimizers
from .._state.capture import Capture
from .._steps.latest import latest_if_run
from .._storage.opening import Readable
from .._storage.remote import StorageOptions
from .._transfer.pieces import localised
from .differences import Differences
from .table_match import TableMatch
from .values import Comparer

Comparable = nn.Module | Mapping[Any, Any] | Readable

_TWO_FILES = Sides("second", "first")


def diff(
    a: Comparable,
    b: Comparable,
    *,
    key: Any = None,
    rename: Rename = None,
    ignore: Ignore = (),
    adapt: Adapt = None,
    values: bool = False,
    example: Any = None,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
) -> Report:
    """Compare the keys and shapes of any two of module, mapping and file, changing nothing.

    `a` takes the model's part: its keys that `b` lacks are missing, and `rename` applies to `b`. If
    `a` is something that `load_into` takes, the report is the one that `load_into(a, b)` would give.

    Args:
        a: A module, a dict of them, a mapping or a file.
        b: The same. The folder of a `Run` stands for its latest sound checkpoint.
        key: As in `load_into`. Between two checkpoints, it applies to each that has the entry.
        rename: As in `load_into`.
        ignore: As in `load_into`.
        adapt: As in `load_into`.
        values: Also compare the values of tensors and of plain entries, such as a learning rate. Those that
            differ are in `mismatched`, by layer, with the largest relative change first.
        example: For two live models, an input on which their layers' outputs are compared, as in `save`. `a` is run
            with the weights of `b`, unless it has some of them already. It is then run with its own, to check a port.
        limits: What a file may make this call spend.
        storage_options: For fsspec, if a file is a URL.

    Example:
        >>> report = diff(nn.Linear(2, 1), nn.Linear(2, 1, bias=False))
        >>> report.ok, report.missing_keys
        (False, ['bias'])
    """
    rules, options = Rules(rename, ignore, adapt), {"limits": limits, "storage_options": storage_options}
    a, b = (latest_if_run(each, storage_options, limits) for each in (a, b))
    opened = partial(open_any, limits=limits, storage_options=storage_options, rewind=True)
    shapes_only = isinstance(b, nn.Module) and any(parameter.is_meta for parameter in b.parameters())
    if is_target(a) and not shapes_only:
        target, call = describe(a, key), report_text.call_to_load(a, b, options | {"example": example})
        with opened(b, example=example, **target.view) as checkpoint:
            plan = Plan(target, ValueLoader(checkpoint), rules, call)
            plan.check_values()
            plan.check_outputs(is_loaded=False)
            report = plan.report(extra=plan.extra(call.positional[1]))
            return _with_values(report, _from_target(plan) if values else None)
    if example is not None:
        raise TypeError(
            "example compares two live models that have values. Pass the new model, and then the old one."
        )
    given = {name: value for name, value in (options | {"values": values}).items() if value}
    stand_ins = ("URL_A", "URL_B") if IN_SHELL.get() else ("a", "b")
    call = Call("diff", [as_argument(a, stand_ins[0]), as_argument(b, stand_ins[1])], given)
    with opened(b, embedded=True) as second, opened(a, embedded=True) as first:
        return _with_values(*_compare(first, second, key, rules, call))


def _compare(
    first: Checkpoint, second: Checkpoint, key: Any, rules: Rules, call: Call
) -> tuple[Report, Differences | None]:
    """The diff of keys and shapes, and if `call` asks for them, the values that differ.

    Two files are open here, so each step that may find one damaged says which file it reads.
    """
    first = _with_entries_of(second, first, key)
    second = _with_entries_of(first, second, key)
    starts, labels = _starts(first, second, key), _labels(first, second, rules)
    ours, theirs = _pair_up(first, second, starts, labels, rules)
    match = TableMatch(ours, theirs, rules, second)
    match.comparison.kind = first.label
    match.comparison.changed = _changed_settings(first, second, ours, theirs, match.comparison, rules)
    notes = rules.unused()
    notes += [
        f"{each.label} leaves out {counted(len(frozen), 'frozen parameter')}"
        for each in (first, second)
        if (frozen := each.contents.manifest.frozen)
    ]
    advice = match.advise(ordered=first.keeps_order and second.keeps_order)
    if advice.possible and advice.rules.rename != rules.rename:  # other layers are then paired
        changed = _changed_settings(first, second, ours, theirs, advice.after, advice.rules)
        advice = replace(advice, changed=changed)
    part = report_text.Part((), match.comparison, advice, theirs.path)
    wording = report_text.Wording(second.label, call, key, sides=_TWO_FILES)
    report = report_text.report([part], notes, wording, {})
    if not call.options.get("values"):
        return report, None

    comparer = Comparer(ValueLoader(first), ValueLoader(second), rules, _TWO_FILES)
    for checkpoint, own in zip((first, second), labels):
        for path, names in own.items():
            comparer.label(checkpoint.select(path), names)
    comparer.found.not_compared += sorted(match.padded)
    for name in (name for name in match.ours if name in match.theirs and name not in match.padded):
        comparer.trees((name,), match.ours[name], match.theirs[name], tensors=True, one_sided=True)
    # If the weights lie at the same place in both, the walk of the whole finds the plain entries among them too.
    if alike := ours.path[len(starts[0]) :] == theirs.path[len(starts[1]) :]:
        comparer.found.entries.clear()
    comparer.trees((), first.select(starts[0]), second.select(starts[1]), tensors=False, one_sided=alike)
    _compare_bases(first.contents.manifest.frozen, second.contents.manifest.frozen, comparer.found)
    return report, comparer.found


def _changed_settings(
    first: Checkpoint, second: Checkpoint, ours: Weights, theirs: Weights, c: Comparison, rules: Rules
) -> dict[str, tuple[Any, Any]]:
    sides = []
    for checkpoint, weights in ((second, theirs), (first, ours)):
        with checkpoint.naming_errors():
            found = behaviour.saved_settings(checkpoint, weights)
        if not found and not weights.path:  # several modules are compared as one table, each under its path
            recorded = checkpoint.contents.manifest.settings
            found = {
                dotted((*at, x) if x else at): each for at in recorded for x, each in recorded[at].items()
            }
        sides.append(found)
    return behaviour.not_ignored(behaviour.between(sides[0], sides[1], c, rules), rules)


def _with_entries_of(other: Checkpoint, checkpoint: Checkpoint, key: Any) -> Checkpoint:
    """The view of a checkpoint that has the entry `key`, or without one, the entries of the other checkpoint."""
    names = other.root if isinstance(other.root, dict) else ()
    with checkpoint.naming_errors():
        return checkpoint.with_entries([as_path(key)] if as_path(key) else [(name,) for name in names])


def _starts(first: Checkpoint, second: Checkpoint, key: Any) -> list[KeyPath]:
    """The entry that `key` names in each checkpoint. If only one has it, the other may be just that entry."""
    words = as_path(key)
    ours, theirs = words, words
    if not (first.has(words) or second.has(words)):
        ours, theirs = look_for(first, words), look_for(second, words)
    if not first.has(ours):
        return [_counterpart(first, words, second, theirs := find_entry(second, theirs)), theirs]
    return [ours, theirs if second.has(theirs) else _counterpart(second, words, first, ours)]


def _counterpart(checkpoint: Checkpoint, words: KeyPath, other: Checkpoint, path: KeyPath) -> KeyPath:
    """The place in `checkpoint` of what lies at `path` in the other. A tensor or a layer must be there."""
    if checkpoint.has(path):  # as when only the other has names for an optimizer's parameters
        return path
    if path not in other.parts and as_tensor(other.select(path)) is None:
        return ()
    if not (path[:-1] and checkpoint.has(path[:-1])) and checkpoint.has(
        bare := look_for(checkpoint, path[-1:])
    ):
        return bare
    return find_entry(checkpoint, words)


def _labels(first: Checkpoint, second: Checkpoint, rules: Rules) -> list[Labels]:
    """The parameters' names in the optimizers for which both checkpoints have them. The others go by number."""
    with first.naming_errors():
        ours = parameter_labels(first)
    with second.naming_errors():
        theirs = parameter_labels(second, rules.trial().renamed)
    both = [path for path in ours if path in theirs]
    return [{path: each[path] for path in both} for each in (ours, theirs)]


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
    comparer = Comparer(
        ValueLoader(Checkpoint.in_memory(states, "the target")), plan.loader, plan.rules, Sides()
    )
    for name, state in states.items():
        job = plan.jobs[name]
        saved = plan.checkpoint.select(job.path)
        if isinstance(job, OptimizerJob) and job.labels:
            live = enumerate(optimizers.parameters_of(job.optimizer))
            comparer.label(
                state.get("state"), {at: job.parameters.labels.get(id(p), str(at)) for at, p in live}
            )
            comparer.label((plan.checkpoint.entries(saved) or {}).get("state"), job.labels)
        comparer.trees(name, state, saved, tensors=True, one_sided=False)
    for name, job in plan.modules.items():
        model_keys, entries = job.model_keys, job.given.arranged.entries
        copies = {
            copy.key: localised(copy.target, copy.values) for copy in (*job.copies.sound(), *job.copies.inner)
        }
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


def _with_values(report: Report, differences: Differences | None) -> Report:
    first, *rest = str(report).split("\n")
    if differences is None:
        unchecked = f"{first} Values were not compared: pass {option('values', True)}."
        return replace(report, _text="\n".join([unchecked, *rest]))
    # A fix stays at the end.
    lines = [first, *rest, *differences.lines()] if report.ok else [first, *differences.lines(), *rest]
    mismatched = report.mismatched | differences.mismatched()
    return replace(report, mismatched=mismatched, _text="\n".join(lines), _values=differences.as_json())


def _pair_up(
    a: Checkpoint, b: Checkpoint, starts: list[KeyPath], labels: list[Labels], rules: Rules
) -> tuple[Weights, Weights]:
    """The weights to compare. Where both hold several sets, all of them, each under its path."""
    with a.naming_errors():
        ours, everything = candidates(a, starts[0]), [a.tensors(starts[0])]
    with b.naming_errors():
        theirs = candidates(b, starts[1])
        everything.append(b.tensors(starts[1]))
    sizes = [sum(as_tensor(node) is not None for node in found[0].table.values()) for found in (ours, theirs)]
    same_layout = {w.path for w in ours} & {w.path for w in theirs} - {starts[0], starts[1]}
    # A bare tensor, or a list of them, has no names.
    unnamed = any(tensors and not size for tensors, size in zip(everything, sizes))
    beyond = [len(tensors) > size for tensors, size in zip(everything, sizes)]
    if unnamed or all(beyond) or (same_layout and any(beyond)):
        below = [
            {labelled(path, names)[len(at) :]: node for path, node in each.items()}
            for each, at, names in zip(everything, starts, labels)
        ]
        spelled = names_of(*below)
        first, second = (
            Weights((), {spelled[path] or "tensor": each[path] for path in each}) for each in below
        )
        return first, second

    def compared(first: Weights, second: Weights) -> Comparison:
        return TableMatch(first, second, rules.trial(), b).comparison

    if len(ours) == 1:
        with b.naming_errors():
            fit = partial(compared, ours[0])
            return ours[0], find_weights.choose(b, starts[1] or None, ours[0].table, rules, fit)
    names, fit = list(map(rules.trial().renamed, theirs[0].table)), partial(compared, second=theirs[0])
    with a.naming_errors():
        return find_weights.choose(a, starts[0] or None, names, Rules(), fit), theirs[0]
