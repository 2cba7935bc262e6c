"""`convert`: a file's contents enter the save pipeline as a draft, and what is lost on the way is listed."""

from __future__ import annotations

import glob
import os
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..._building.naming import find_entry
from ..._core import compat
from ..._core.errors import CheckpointError, counted, dotted, listing, printable, quoted, shortened
from ..._core.limits import Limits
from ..._core.nests import walk_nest
from ..._core.tree import SCALARS, Global, KeyPath, Lazy, walk
from ..._formats.checkpoint import Checkpoint, as_path, as_tensor, open_checkpoint
from ..._formats.draft import Draft
from ..._formats.opened import Kind
from ..._formats.writers import format_for, lay_out
from ..._matching.fix import option
from ..._matching.rules import Adapt, Ignore, Rename, Rules
from ..._save.options import Options, Request, refusals
from ..._save.pipeline import publish
from ..._steps.latest import latest_if_run
from ..._storage.opening import PathLike, Readable, identify, is_url, label_of, name_of, path_of
from ..._storage.progress import ProgressOption
from ..._storage.remote import StorageOptions
from ..._transfer.publishing import exists
from ..._transfer.views import view_key
from ..inspect import why_torch_refuses
from .extraction import Extraction
from .rewrite import Rewrite

_DEEPEST_NAMED = 3
_ONLY_DATA = (Kind.TORCH_ZIP, Kind.TORCH_STREAM, Kind.TORCH_TAR, Kind.PICKLE, Kind.SAFETENSORS)


@dataclass(repr=False)
class Conversion:
    """What `convert` wrote, and what it did not. Print it to read it.

    Attributes:
        file: The new file's path.
        tensors: How many tensors it holds, counting tied ones once.
        left_out: What the source has and the new file lacks, by name, each with why.
        notes: What was changed on the way.
    """

    file: str
    tensors: int = 0
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        lines = [
            f"Wrote {counted(self.tensors, 'tensor')} to {self.file}.",
            *shortened([f"  left out {name}: {why}" for name, why in self.left_out.items()]),
            *(f"  note: {note}" for note in self.notes),
        ]
        return "\n".join(printable(line, 2000) for line in lines)


def convert(
    source: Readable,
    destination: PathLike,
    *,
    key: Any = None,
    rename: Rename = None,
    ignore: Ignore = (),
    adapt: Adapt = None,
    dtype: torch.dtype | None = None,
    force: bool = False,
    progress: ProgressOption = None,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
) -> Conversion:
    """Rewrite any checkpoint as a portable file, without wrappers, and without the objects that need their own code.

    It runs no code from the source, and reads a piece of a tensor at a time.

    Args:
        source: Whatever `load` takes.
        destination: A path or a URL. One that ends in `.safetensors` gets that format, and only the weights.
        key: Take only this entry, as in `load`.
        rename: As in `load_into`, but it cannot split a tensor.
        ignore: Glob patterns of the keys and the entries to leave out.
        adapt: `{glob: "transpose"}`.
        dtype: Cast floating-point weights. An overflow is refused.
        force: Replace `destination` if it exists. The source itself is replaced only if nothing of it would be lost.
        progress: `True` for a bar, or a function of the bytes `(done, total)`.
        limits: What the source may make this call spend.
        storage_options: For fsspec, if a file is a URL.

    Raises:
        CheckpointError: `destination` exists, or the conversion cannot be made. Nothing was written.
        FormatError: The source is damaged, over a limit, or no checkpoint.

    Example:
        >>> save({"model": nn.Linear(2, 1), "epoch": 3}, "last.pt")
        >>> convert("last.pt", "model.safetensors", dtype=torch.bfloat16).left_out
        {'epoch': 'outside "model"'}
    """
    rules, format = Rules(rename, ignore, adapt), format_for(destination)
    options = Options(dtype=dtype, progress=progress, storage_options=storage_options)
    _check_destination(destination, storage_options, force=force)
    path = latest_if_run(source, storage_options, limits)
    with open_checkpoint(
        path, limits, entries=[as_path(key)], embedded=True, storage_options=storage_options
    ) as checkpoint:
        start = find_entry(checkpoint, as_path(key))
        found = Extraction(checkpoint, start, rules, only_weights=format is Kind.SAFETENSORS)
        done = Conversion(name_of(destination), 0, found.left_out, list(found.notes))
        with refusals(destination):
            rewrite = Rewrite(found.draft, found.weights, rules, dtype)
            draft = _checked_draft(found, rewrite, rules, format, done)
            _refuse_empty(draft, path, done.left_out)
            output = lay_out(draft, format)
            _add_changes(done, found, rewrite, start, dtype)
            if _overwrites_source(destination, path, checkpoint):
                cast = [f"a cast to {compat.dtype_name(dtype)}"] if dtype and rewrite.caster.count else []
                _refuse_losses(
                    [*done.left_out, *found.notes, *cast, *_beyond_the_tree(checkpoint, destination)]
                )
        publish(output.layout, Request(destination, draft.ranks, options, format), label="converting")

    written = (value for _, value in walk_nest(draft.root) if isinstance(value, (Lazy, torch.Tensor)))
    done.tensors = len(set(map(view_key, written)))
    if path is not source:
        done.notes.insert(0, f"the run's latest sound checkpoint is {name_of(path)}")
    if output.separated:
        done.notes.append(f"no longer sharing memory with another tensor: {listing(output.separated)}")
    if format is Kind.TORCH_ZIP:
        done.notes += _about_plain_torch(destination, limits, storage_options)
    done.notes += rewrite.notes + rules.unused() + checkpoint.contents.notes
    return done


def _check_destination(destination: Any, storage_options: StorageOptions, *, force: bool) -> None:
    if not (path := path_of(destination)):
        raise TypeError(f"convert writes to a path or a URL, not to {destination!r:.60}.")
    if path.lower().endswith(("/", ".onnx", ".gguf", ".h5", ".npz")):
        raise ValueError(
            f"convert writes a file in torch's format, or one ending in .safetensors, not {name_of(path)}."
        )
    if not force and exists(path, storage_options):
        raise CheckpointError(f"{name_of(path)} exists. Pass {option('force', True)} to replace it.")


def _checked_draft(
    found: Extraction, rewrite: Rewrite, rules: Rules, format: Kind, done: Conversion
) -> Draft:
    flat = format is Kind.SAFETENSORS  # it holds one dict of dense tensors, and nothing else
    if rewrite.notes:
        _refuse_optimizers(rewrite.draft)
    _refuse_subclasses(found, rewrite.draft, rules, flat=flat)
    return _flat(rewrite.draft, next(iter(found.weights)), done) if flat else rewrite.draft


def _add_changes(
    done: Conversion, found: Extraction, rewrite: Rewrite, start: KeyPath, dtype: torch.dtype | None
) -> None:
    """Say in the report what the rules have done."""

    def named(path: KeyPath, otherwise: str = "") -> str:
        return dotted((*start, *path)) or otherwise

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
    if dtype is not None:
        where = listing([named(path, "the top level") for path in found.weights]) or "the file"
        done.notes.append(f"cast {counted(rewrite.caster.count, 'dense tensor')} of {where}")


def _overwrites_source(destination: PathLike, source: Readable, checkpoint: Checkpoint) -> bool:
    """Whether the destination is the source, or one of the files that the source is made of."""
    return identify(destination) in {
        identify(name_of(source)),
        *map(identify, checkpoint.context.files.paths),
    }


def _beyond_the_tree(checkpoint: Checkpoint, file: PathLike) -> list[str]:
    """What the source holds beside its entries."""
    contents, path = checkpoint.contents, path_of(file) or ""
    rest = contents.notes
    if contents.kind not in _ONLY_DATA:
        rest.append(f"its form as {contents.description}")
    elif os.path.isfile(path) and os.path.getsize(path) > contents.end:
        rest.append("the bytes after its first checkpoint")
    return rest


def _refuse_losses(losses: list[str]) -> None:
    if losses:
        raise CheckpointError(
            f"it is the source, and not all of it would be kept: {listing(losses)}. Write to another path, and "
            "remove the source once you have checked the result."
        )


def _about_plain_torch(
    destination: PathLike, limits: Limits | None, storage_options: StorageOptions
) -> list[str]:
    """A note if `torch.load` would refuse the new file, with the entries to leave out for it to open."""
    if not (is_url(path := path_of(destination) or "") or os.path.isfile(path)):
        return []
    with open_checkpoint(destination, limits, storage_options=storage_options) as written:
        if (why := why_torch_refuses(written, destination)) is None:
            return []
        patterns = [glob.escape(dotted(at)) for at in _untrusted_entries(written, ()) if at]
    way = f". It opens without those entries: convert with {option('ignore', patterns)}" if patterns else ""
    return [f"plain torch.load will refuse it: {why}{way}"]


def _untrusted_entries(checkpoint: Checkpoint, path: KeyPath) -> list[KeyPath]:
    """The deepest entries that `ignore` can name, and that hold a class which `torch.load` does not trust."""
    node, trusted = checkpoint.select(path), compat.weights_only_names()
    if all(part.dotted in trusted for part in walk(node) if isinstance(part, Global)):
        return []
    if len(path) >= _DEEPEST_NAMED or not isinstance(node, dict) or not all(type(key) is str for key in node):
        return [path]
    inner = (key for key, child in node.items() if type(child) not in SCALARS and not isinstance(child, Lazy))
    return [found for key in inner for found in _untrusted_entries(checkpoint, (*path, key))] or [path]


def _refuse_empty(draft: Draft, source: Readable, left_out: dict[str, str]) -> None:
    """A script that converts a file, and then deletes it, must not take this for success."""
    if left_out and all(as_tensor(value) is None for _, value in walk_nest(draft.root)):
        reasons = listing([f"{name} ({why})" for name, why in left_out.items()], 3)
        raise CheckpointError(
            f"no tensor of {label_of(source)} would be in it. Left out: {reasons}. "
            "To see what that file holds, inspect it."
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
            f"model, or leave out each one, as with {option('ignore', [glob.escape(lost[0])])}."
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
                f"out with {option('ignore', [glob.escape(entry)])}, or give these rules to load_into instead."
            )


def _flat(draft: Draft, path: KeyPath, done: Conversion) -> Draft:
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
