"""`convert`: a file's contents enter the save pipeline as a draft, and what is lost on the way is listed."""

from __future__ import annotations

import glob
import os
from dataclasses import dataclass, field, replace

import torch

from ..._core import compat
from ..._core.errors import CheckpointError, counted, dotted, listing, quoted
from ..._core.nests import walk_nest
from ..._core.tree import KeyPath, Lazy
from ..._formats.checkpoint import as_tensor, open_checkpoint
from ..._formats.draft import Draft
from ..._formats.opened import Kind
from ..._formats.writers import format_for, lay_out
from ..._matching.fix import shell_flag
from ..._matching.rules import Rules
from ..._save.options import Options, Request, refusals
from ..._save.pipeline import publish
from ..._storage.opening import label_of, path_of
from ..._storage.progress import ProgressOption
from ..._storage.remote import StorageOptions
from ..._transfer.views import view_key
from ..inspect import inspect
from .extraction import Extraction
from .rewrite import Rewrite


@dataclass
class Converted:
    """What a conversion wrote, and what it did not."""

    tensors: int = 0
    left_out: dict[str, str] = field(default_factory=dict)  # each with why
    notes: list[str] = field(default_factory=list)


def convert(
    source: str,
    destination: str,
    *,
    key: KeyPath,
    rules: Rules,
    dtype: torch.dtype | None,
    progress: ProgressOption,
    storage_options: StorageOptions,
) -> Converted:
    format = format_for(destination)
    flat = format is Kind.SAFETENSORS  # it holds one dict of dense tensors, and nothing else
    with open_checkpoint(source, entries=[key], embedded=True, storage_options=storage_options) as checkpoint:
        start = checkpoint.spelled(key)
        found = Extraction(checkpoint, start, rules, only_weights=flat)
        done = Converted(0, found.left_out, found.notes)
        with refusals(destination):
            rewrite = Rewrite(found.draft, found.weights, rules, dtype)
            if rewrite.notes:
                _refuse_optimizers(rewrite.draft)
            _refuse_subclasses(found, rewrite.draft, rules, flat=flat)
            draft = _flat(rewrite.draft, next(iter(found.weights)), done) if flat else rewrite.draft
            _refuse_empty(draft, source, done.left_out)
            output = lay_out(draft, format)
        options = Options(progress=progress, storage_options=storage_options)
        publish(output.layout, Request(destination, draft.ranks, options, format), label="converting")

    def named(path: KeyPath, otherwise: str = "") -> str:
        return dotted((*start, *path)) or otherwise

    written = (value for _, value in walk_nest(draft.root) if isinstance(value, (Lazy, torch.Tensor)))
    done.tensors = len(set(map(view_key, written)))
    done.left_out |= dict.fromkeys(map(named, rewrite.ignored), "ignored")
    for path, what in rewrite.outdated:
        done.left_out[f"the {what} of {named(path, 'the model')}"] = "no longer true of the changed weights"
    done.notes += [
        f"removed wrappers from the keys of {named(at, 'the weights')}" for at in rewrite.unwrapped
    ]
    if frozen := [named(path) for path in found.draft.manifest.frozen]:
        done.notes.append(
            f"the frozen weights are absent, as the source was saved with trainable_only: {listing(frozen, 3)}. For a "
            "whole model, load the base, then load_into the source, and save that"
        )
    if output.separated:
        done.notes.append(f"no longer sharing memory with another tensor: {listing(output.separated)}")
    if dtype is not None:
        where = listing([named(path, "the top level") for path in found.weights]) or "the file"
        done.notes.append(f"cast {counted(rewrite.caster.count, 'dense tensor')} of {where}")
    if (
        not flat
        and os.path.isfile(path_of(destination) or "")
        and (why := inspect(destination).torch_refusal)
    ):
        done.notes.append(f"plain torch.load will refuse it: {why}")
    done.notes += rewrite.notes + rules.unused() + checkpoint.contents.notes
    return done


def _refuse_empty(draft: Draft, source: str, left_out: dict[str, str]) -> None:
    """A script that converts a file, and then deletes it, must not take this for success."""
    if left_out and all(as_tensor(value) is None for _, value in walk_nest(draft.root)):
        reasons = listing([f"{name} ({why})" for name, why in left_out.items()], 3)
        raise CheckpointError(
            f"no tensor of {label_of(source)} would be in it. Left out: {reasons}. "
            "Run `portable-ckpt inspect` on that file to see what it holds."
        )


def _refuse_subclasses(found: Extraction, draft: Draft, rules: Rules, *, flat: bool) -> None:
    """Without its quantized weights, what is left of a model is of no use. Side data is only listed as left out."""
    paths = [path for path in found.unbuilt if not any(rules.ignores(dotted(x)) for x in _ways_to_name(path))]
    if flat:
        tensors = ((path, value) for path, value in walk_nest(draft.root) if isinstance(value, torch.Tensor))
        paths += (path for path, tensor in tensors if compat.has_dispatch(tensor))
    if lost := [dotted(path) for path in paths if path and "." in str(path[-1])]:
        raise CheckpointError(
            f"{listing(lost, 3)} would be lost, being of a tensor subclass. Load the file with load_into and save the "
            f"model, or leave out each one, as with {shell_flag('--ignore', glob.escape(lost[0]))}."
        )


def _ways_to_name(path: KeyPath) -> list[KeyPath]:
    return [path[-1:], *(path[:depth] for depth in range(1, len(path) + 1))]


def _refuse_optimizers(draft: Draft) -> None:
    """Their state would no longer suit weights that were joined or transposed."""
    for path, _ in walk_nest(draft.root, scalars=True):
        if "param_groups" in path:
            entry = dotted(path[: path.index("param_groups")])
            raise CheckpointError(
                f"The optimizer's state in {quoted(entry)} would not suit the changed weights. Leave it "
                f"out with {shell_flag('--ignore', glob.escape(entry))}, or give these rules to load_into instead."
            )


def _flat(draft: Draft, path: KeyPath, done: Converted) -> Draft:
    """The only set of weights, as the whole checkpoint."""
    table = draft.root
    for key in path:
        table = table[key]
    for name in [
        name for name, value in table.items() if type(name) is not str or not isinstance(value, Lazy)
    ]:
        done.left_out[str(name)] = "safetensors holds only dense tensors under names"
        del table[name]
    if len(set(map(view_key, table.values()))) < len(table):
        done.notes.append("tied tensors are stored under their first name, as safetensors expects")
    return replace(draft, root=table, manifest=draft.manifest.within(path))
