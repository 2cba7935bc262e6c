"""Running a checkpoint's example through a module: after a load, or on trial, to prove a diff or a fix.

For a trial, the module's tensors get new memory with the file's values, and afterwards their own memory back.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..._behaviour import comparing, example, search
from ..._behaviour.comparing import LeftOut, not_checked
from ..._behaviour.example import Example
from ..._behaviour.layer_paths import innermost, layer_of, spelled
from ..._behaviour.running import with_values
from ..._core.errors import CheckpointError
from ..._core.tree import Lazy
from ..._matching.comparison import Advice, Doubt, OutputCheck
from ..._matching.rules import prefixes, strip
from ..._state.model_keys import shape_of
from .behaviour import paired_layers
from .copies import has_values

if TYPE_CHECKING:
    from .module_job import ModuleJob


def example_for(job: ModuleJob) -> Example | OutputCheck:
    """The checkpoint's example for a job, or why it is of no use."""
    checkpoint = job.given.loader.checkpoint
    manifest = checkpoint.contents.manifest
    if "skipped" in (record := manifest.examples[job.path]):
        return not_checked(f"none was recorded when it was saved: {record['skipped']}")
    if job.path in manifest.by_rank:
        return not_checked("the ranks saved different values for this module")
    return example.parse(record, checkpoint.context)


def check_loaded(job: ModuleJob, saved: Example, given: ModuleJob | None = None) -> OutputCheck:
    """Check a module that has the job's values. If the job follows advice, `given` is the job as the caller asked."""
    c, asked = job.comparison, (given or job).given.rules.trial()
    layers = [place.prefix[:-1] for place in job.model_keys.places if place.segment is None]
    lossy = [
        name for name, how in job.given.arranged.changed.items() if "overlap" in how or "function" in how
    ]
    unfilled = {*c.ignored, *c.missing, *c.mismatched, *lossy}
    used = {key for key, name in c.names.items() if name not in c.unexpected}.union(*c.made_from.values())
    unused = {
        key for key, node in job.given.weights.table.items() if key not in used and shape_of(node) is not None
    }
    # The caller's own choices are excused anywhere. Advice is excused only for leaving out a head.
    chosen = {name for name in unfilled if given is None or asked.ignores(name) or asked.how_to_adapt(name)}
    dropped = {key for key in unused if given is None or asked.ignores(strip(asked.renamed(key)))}

    def sides(keys: Collection[str], names: Collection[str]) -> LeftOut:
        return LeftOut({layer_of(spelled(key, saved.outputs)) for key in keys}, set(map(layer_of, names)))

    renamed = [(f".{strip(key)}", f".{name}") for key, name in c.names.items() if name in c.model]
    return comparing.check(
        job.obj,
        saved,
        paired_layers(job.saved_layers or saved.outputs, layers, c, job.given.rules),
        sides(dropped, {*chosen, *(given or job).ignored_settings}),
        heads=sides(unused - dropped, unfilled - chosen),
        loaded=set(map(layer_of, c.model)) - set(map(layer_of, unfilled)),
        is_a_part=any(old != new for old, new in renamed)
        and all(old.endswith(new) or new.endswith(old) for old, new in renamed)
        and not job.changed_settings(),
    )


def check_for_diff(job: ModuleJob, saved: Example) -> OutputCheck:
    """A module that has been given some of these weights by other means, as in a port, is checked with its own."""
    live = ((copy.target, copy.values) for copy in job.copies.plain if isinstance(copy.values, Tensor))
    if not example.obstacle(job.obj) and any(_was_copied(target, values) for target, values in live):
        found = check_loaded(job, saved)
        return replace(found, text=f"with the weights that the model has now, {found.text}")
    return _on_trial(job, saved)


def _was_copied(target: Tensor, values: Tensor) -> bool:
    """Two fresh models have equal buffers, and equal matrices of zeros or ones. They have no other equal matrix."""
    is_learned = isinstance(target, nn.Parameter) and target.dim() > 1 and has_values(target)
    return is_learned and target.equal(values.to(target)) and len(target.flatten()[:1024].unique()) > 2


def _on_trial(job: ModuleJob, saved: Example, given: ModuleJob | None = None) -> OutputCheck:
    if why := _why_no_trial(job, saved):
        return not_checked(why)
    try:
        values = _values(job)
    except torch.cuda.OutOfMemoryError:
        return not_checked("a second copy of the weights does not fit on the device")
    with with_values(values):
        return check_loaded(job, saved, given)


def _why_no_trial(job: ModuleJob, saved: Example) -> str | None:
    if why := comparing.why_not_comparable(saved, job.obj):
        return why
    tensors = job.model_keys.tensors
    has_only_copies = (
        job.model_keys.shapes.keys() == tensors.keys() and not job.untried and not job.copies.inner
    )
    if not has_only_copies or any(tensors.get(copy.key) is not copy.target for copy in job.copies.hooked):
        return "only a real load can run the model's own loading code, or fill its quantized weights"
    return None


def _values(job: ModuleJob) -> dict[Tensor, Tensor]:
    copies = [
        copy for copy in (*job.copies.plain, *job.copies.hooked) if copy.key not in job.comparison.mismatched
    ]
    values = {copy.target: torch.empty_like(copy.target.detach()) for copy in copies}
    job.given.loader.reader.fill([(values[copy.target], copy.values) for copy in copies])
    return values


def tried(job: ModuleJob, saved: Example, advice: Advice) -> Advice:
    """The advice if the example does not refute it, else what a search by outputs finds, else none."""
    if _why_no_trial(job, saved):
        return advice
    if advice.possible:
        advice = _judged(job, saved, advice)
    if advice.proof or (advice.possible and not advice.guess):
        return advice
    return searched(job, saved, advice) or advice


def _judged(job: ModuleJob, saved: Example, advice: Advice) -> Advice:
    mended = job.with_rules(advice.rules)
    found = _on_trial(mended, saved, job)
    if found.layer is not None:
        failed = f"The rules above were tried, and with them {found.text} {advice.steps}".strip()
        changed = job.changed_under(advice)
        return replace(advice, possible=False, doubt=Doubt(failed), guess="", changed=changed)
    # A layer that never ran proves nothing, and layers that share an input are told apart only by later ones.
    inner = innermost(found.has_run)
    moved = (name for name in mended.comparison.renamed.values() if name not in job.comparison.file)
    have_run = all(
        layer_of(name) in found.has_run or inner & {x[:-1] for x in prefixes(name)} for name in moved
    )
    if found.covers_output and (have_run or not advice.guess):
        return replace(advice, guess="", proof=found.text)
    return replace(advice, partial_proof=found.text if found.has_run else "")


def searched(job: ModuleJob, saved: Example, advice: Advice) -> Advice | None:
    """Advice that starts from the `rename` and `adapt` of some other, and pairs the layers by their outputs."""
    from ..._fixes.advising import with_pairs

    asked = job.given.rules.trial()
    start = replace(advice, ignore=list(asked.ignore), possible=True, doubt=None, guess="", lenient=False)
    base = job.with_rules(start.rules)
    c, made = base.comparison, {key for keys in base.comparison.made_from.values() for key in keys}
    if c.firm or _why_no_trial(base, saved):
        return None
    tensors = {
        name: x for name, x in job.model_keys.tensors.items() if name in c.model and name not in c.made_from
    }
    table: dict[str, Any] = {
        spelled(key, saved.outputs): node
        for key, node in job.given.weights.table.items()
        if key not in made
        and isinstance(node, (Tensor, Lazy))
        and not asked.ignores(strip(asked.renamed(key)))
    }
    reader, values, pairs = job.given.loader.reader, _values(base), dict(_lone_tensors(base, saved))
    for name, key in pairs.items():
        values[tensors[name]] = reader.read(table[key]).to(tensors[name], copy=True)
    try:
        with with_values(values):
            matches = search.search(job.obj, saved, tensors, table, reader)
    except (
        RuntimeError,
        TypeError,
        ValueError,
        LookupError,
    ) as error:  # the model's own, on weights that are wrong
        if isinstance(error, CheckpointError):
            raise
        return None
    if not matches:
        return None
    pairs |= {name: key for match in matches for name, key in match.keys.items()}
    transposed = {name for match in matches for name in match.transposed}
    found = with_pairs(replace(start, after=c), pairs, transposed, asked, job.compare_with, job.hints())
    if found is None or not found.possible:
        return None
    found = _judged(
        job, saved, replace(found, guess="the example does not reach the model's output with these layers")
    )
    return found if found.possible and (found.proof or found.partial_proof) else None


def _lone_tensors(job: ModuleJob, saved: Example) -> Iterator[tuple[str, str]]:
    """Tensors such as a class token, which no call of one layer can test. Each is paired if its shape is unique."""
    c, origins = job.comparison, job.comparison.origins()

    def lone(names: Collection[str], shapes: Any) -> dict[Any, str]:
        own = [
            name
            for name in names
            if shapes.get(name) and not name.endswith(("weight", "bias", "mean", "var"))
        ]
        counts = Counter(shapes[name] for name in own)
        return {shapes[name]: name for name in own if counts[shapes[name]] == 1}

    olds = lone([name for name in c.unexpected if name in origins], c.file)
    for shape, name in lone(c.missing, c.model).items():
        if shape in olds:
            yield name, spelled(origins[olds[shape]], saved.outputs)
