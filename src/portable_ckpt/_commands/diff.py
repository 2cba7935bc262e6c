"""`diff`. With a model it plans a load. With two checkpoints it compares their tables of weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from .._building.arranging import RenamedWeights
from .._building.values import ValueLoader
from .._building.weight_sets import Weights, candidates
from .._core.errors import counted, dotted
from .._core.limits import Limits
from .._core.tree import Frozen, KeyPath
from .._fixes.advising import advise
from .._formats.checkpoint import Checkpoint, as_path, as_tensor, names_of
from .._load_into.planning import behaviour, find_weights, report_text, subclasses
from .._load_into.planning.arguments import as_argument, describe, is_target, open_any
from .._load_into.planning.plan import Plan
from .._matching import keys
from .._matching.comparison import Advice, Comparison, Hints
from .._matching.fix import Call
from .._matching.report import Report
from .._matching.rules import Adapt, Ignore, Rename, Rules, strip
from .._matching.text import Sides
from .._state.capture import Capture
from .._state.model_keys import shape_of
from .._storage.opening import Readable
from .._storage.remote import StorageOptions
from .._transfer.pieces import localised
from .._transfer.views import ties_in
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
    example: Any = None,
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
    opened = partial(open_any, limits=limits, storage_options=storage_options, rewind=True)
    shapes_only = isinstance(b, nn.Module) and any(parameter.is_meta for parameter in b.parameters())
    if is_target(a) and not shapes_only:
        target, call = describe(a, key), report_text.call_to_load(a, b, options | {"example": example})
        with opened(b, example=example, **target.view) as checkpoint:
            plan = Plan(target, ValueLoader(checkpoint), rules, call)
            plan.check_values()
            plan.check_outputs(is_loaded=False)
            report = plan.report(extra=plan.extra(call.positional[1]))
            return with_values(report, _from_target(plan)) if values else report
    if example is not None:
        raise TypeError(
            "example compares two live models that have values. Pass the new model, and then the old one."
        )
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
    ours, theirs = pair_up(first, second, key, rules, shell=call.shell)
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


def with_values(report: Report, differences: Differences) -> Report:
    first, *rest = str(report).split("\n")
    # A fix stays at the end.
    lines = [first, *rest, *differences.lines()] if report.ok else [first, *differences.lines(), *rest]
    return replace(report, mismatched=report.mismatched | differences.mismatched(), _text="\n".join(lines))


def pair_up(a: Checkpoint, b: Checkpoint, key: Any, rules: Rules, *, shell: bool) -> tuple[Weights, Weights]:
    """The weights to compare. Where both hold several sets, all of them, each under its path."""
    path = as_path(key)
    starts = [path if checkpoint.has(path) else () for checkpoint in (a, b)]
    if path and not any(starts):
        b.select(path)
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
            {path[len(at) :]: node for path, node in each.items()} for each, at in zip(everything, starts)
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
            return ours[0], find_weights.choose(b, starts[1] or None, ours[0].table, rules, fit, shell=shell)
    names, fit = list(map(rules.trial().renamed, theirs[0].table)), partial(compared, second=theirs[0])
    with a.naming_errors():
        return find_weights.choose(a, starts[0] or None, names, Rules(), fit, shell=shell), theirs[0]


def _tensors(found: Weights) -> dict[str, Any]:
    """A table without the side data that lies among its tensors."""
    table = {key: node for key, node in found.table.items() if "." in key or as_tensor(node) is not None}
    return table or found.table


class TableMatch:
    """Two sets of weights, of which the first takes the model's part. The second lies in `file`.

    Attributes:
        ours: The first one's values that are not ignored, by their names without wrappers.
        theirs: The second one's, under the same names.
        padded: Those of them that were filled up to the first one's shape.
    """

    def __init__(self, a: Weights, b: Weights, rules: Rules, file: Checkpoint) -> None:
        self._a, self._b, self._rules, self._file = a, b, rules, file
        whole, table = _tensors(a), _tensors(b)
        bare = {strip(key): key for key in whole}
        wrapped_keys = bare if len(bare) == len(whole) else {}
        whole = {name: whole[key] for name, key in wrapped_keys.items()} or whole
        shapes = {name: shape_of(node) for name, node in whole.items()}
        with file.naming_errors():
            alignment = keys.align(table, whole, wrapped_keys, rules)
            arranged = RenamedWeights(table, alignment, rules, shapes, file.reader)
            arranged.adapt({})
        self.ours = {name: node for name, node in whole.items() if not rules.ignores(name)}
        self.theirs, self.padded = arranged.entries, arranged.padded
        self.comparison = c = arranged.start_comparison("")
        c.ignored = {name: shape for name, shape in shapes.items() if name not in self.ours}
        c.missing = [name for name in self.ours if name not in self.theirs and name not in c.mismatched]
        c.unexpected = [name for name in self.theirs if name not in self.ours]
        c.renamed = {key: name for key, name in arranged.names.items() if key != name and name in self.ours}
        self._compare_common()

    def _compare_common(self) -> None:
        c, ours, theirs = self.comparison, self.ours, self.theirs
        both = [name for name in theirs if name in ours]
        for name in both:
            if c.file[name] != c.model[name]:
                c.refuse(name, "shape")
            elif (one := subclasses.scheme_of(ours[name])) != (other := subclasses.scheme_of(theirs[name])):
                c.refuse(
                    name,
                    f"is {one} in the first, and {other} in the second",
                    "Quantize or convert both alike.",
                )
        c.matched = sum(name not in c.mismatched for name in both)
        dtypes = ((getattr(ours[name], "dtype", None), getattr(theirs[name], "dtype", None)) for name in both)
        for first, second in dict.fromkeys(pair for pair in dtypes if pair[0] != pair[1]):
            c.notes.append(
                f"some tensors are {first} in the first and {second} in the second".replace("torch.", "")
            )

    def advise(self, *, ordered: bool) -> Advice:
        if self.comparison.ok:
            return Advice(self.comparison)
        table = _tensors(self._b)
        hints = Hints(table, ordered, ties_in(table), ties_in(self.ours), of_two_files=True)
        return advise(
            self.comparison,
            self._rules,
            lambda other: TableMatch(self._a, self._b, other, self._file).comparison,
            hints,
        )
