"""`convert`, for the command line: any format in, a portable file out, a piece of a tensor at a time."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from . import _compat
from ._building.values import CheckpointSupply
from ._errors import CheckpointError, counted, dotted, listing, quoted
from ._formats.checkpoint import Checkpoint, as_tensor, open_checkpoint
from ._formats.manifest import Manifest
from ._formats.pickling import pickled_modules
from ._load_into import find_weights
from ._load_into.copy_checks import Copy, Unusable, cast_problem
from ._matching import keys
from ._matching.rules import Rules, prefixes, strip
from ._save.encoding import lay_out, refusals
from ._state.inventory import shape_of
from ._storage.progress import ProgressOption, reporting
from ._storage.remote import StorageOptions
from ._transfer.layout import Pending
from ._transfer.pieces import STORED
from ._transfer.publishing import publish
from ._tree import SCALARS, Path, TensorRef, TiledRef, blobs_in

_PIECE = 16 << 20
_LEFT_OUT = object()


@dataclass
class Converted:
    tensors: int = 0
    left_out: dict[str, str] = field(default_factory=dict)  # each with why
    notes: list[str] = field(default_factory=list)


def convert(
    source: str,
    destination: str,
    *,
    key: Path,
    rules: Rules,
    dtype: torch.dtype | None,
    progress: ProgressOption,
    storage_options: StorageOptions,
) -> Converted:
    with open_checkpoint(source, storage_options=storage_options) as checkpoint:
        rewriter = _Rewriter(checkpoint, checkpoint.spelled(key), rules, dtype)
        root = rewriter.flat() if destination.endswith(".safetensors") else rewriter.whole()
        with refusals(destination):
            layout = lay_out(root, rewriter.manifest, destination, quiet=True)
        with reporting(progress, "converting") as counter:
            publish(layout, destination, counter, storage_options)
    rewriter.result.notes += rewriter.notes() + rules.unused() + checkpoint.contents.caveats
    return rewriter.result


def _is_container(each: find_weights.Weights, found: list[find_weights.Weights]) -> bool:
    """Whether a dict only has stray tensors beside the entries that hold the weights."""
    if any("." in key and as_tensor(value) is not None for key, value in each.table.items()):
        return False
    below = (other for other in found if other is not each and other.path[: len(each.path)] == each.path)
    return any(find_weights.elements(other) >= find_weights.elements(each) for other in below)


class _Rewriter:
    def __init__(self, checkpoint: Checkpoint, start: Path, rules: Rules, dtype: torch.dtype | None) -> None:
        self._checkpoint, self._start, self._rules, self._dtype = checkpoint, start, rules, dtype
        self._supply = CheckpointSupply(checkpoint)
        self._pending: dict[Any, Pending] = {}
        self._done: dict[int, Any] = {}
        self._renamed: dict[Path, dict[str, str]] = {}
        self.result, self.manifest = Converted(), Manifest()
        found = [each for each in find_weights.candidates(checkpoint, start) if self._may_be_weights(each)]
        if checkpoint.unrecoverable:
            raise checkpoint.unrecoverable[0]
        self._tables: dict[Path, find_weights.Weights] = {}
        for each in found:  # shallowest first
            inside = any(each.path[:depth] in self._tables for depth in range(len(each.path)))
            if not inside and not _is_container(each, found):
                self._tables[each.path] = each
        self._cast_count = 0
        for name in checkpoint.contents.labels:
            self.result.left_out[f"__metadata__.{name}"] = "a label in the safetensors header"

    def _may_be_weights(self, found: find_weights.Weights) -> bool:
        """Not an optimizer's state, nor scores and counters, such as a callback keeps."""
        parents = (self._checkpoint.select(found.path[:depth]) for depth in range(len(found.path)))
        if any("param_groups" in (self._checkpoint.entries(parent) or ()) for parent in parents):
            return False
        sized = any(shape_of(value) for value in found.table.values())
        tensors = any(as_tensor(value) is not None for value in found.table.values())
        named_so = any(str(key).lower().startswith("optim") for key in found.path[len(self._start) :])
        return tensors and not named_so and (sized or found.path == self._start)

    def whole(self) -> Any:
        root = self._rewrite(self._checkpoint.select(self._start), self._start)
        if root is _LEFT_OUT:
            raise CheckpointError(
                f"{self._checkpoint.label} holds nothing that can be converted without running its code."
            )
        self._note_outside(self._start)
        saved, depth = self._checkpoint.contents.manifest, len(self._start)

        def renamed(name: Path | None) -> Path | None:
            new = name and self._renamed.get(name[:-1], {}).get(name[-1])
            return (*name[depth:-1], new) if name and new else None

        inside = {path: path[depth:] for path in saved.objects if path[:depth] == self._start}
        self.manifest.objects = {new: saved.objects[old] for old, new in inside.items()}
        for old in inside.keys() & saved.optimizers.keys():
            self.manifest.optimizers[inside[old]] = [
                list(map(renamed, group)) for group in saved.optimizers[old]
            ]
        return root

    def flat(self) -> Any:
        tables = [path for path in self._tables if not self._rules.ignores(dotted(path[len(self._start) :]))]
        if len(tables) != 1:
            options = [" ".join(f"--key {key}" for key in path) for path in tables]
            advice = f"Choose one: {listing(options)}." if tables else "It has none."
            raise CheckpointError(
                f"safetensors holds one set of weights, and {self._checkpoint.label} has not just one. {advice}"
            )
        self._note_outside(tables[0])
        state = self._weights(self._tables[tables[0]], tensors_only=True)
        for name in [name for name, value in state.items() if not isinstance(value, Pending)]:
            self.result.left_out[name] = "safetensors holds only dense tensors"
            del state[name]
        if len(set(map(id, state.values()))) < len(state):
            self.result.notes.append("tied tensors are stored under their first name, as safetensors expects")
        return state

    def notes(self) -> list[str]:
        where = listing([dotted(path) or "the top level" for path in self._tables]) or "the file"
        return [f"cast {counted(self._cast_count, 'dense tensor')} of {where}"] * (self._dtype is not None)

    def _note_outside(self, path: Path) -> None:
        for depth, key in enumerate(path):
            for other in self._checkpoint.entries(self._checkpoint.select(path[:depth])) or ():
                if other != key:
                    self.result.left_out[dotted((*path[:depth], other))] = f"outside {quoted(dotted(path))}"

    def _rewrite(self, node: Any, path: Path) -> Any:
        if type(node) in SCALARS:
            return node
        if isinstance(node, STORED):
            # With no weights under names, the tensors themselves are what was asked for.
            bare = not self._tables and all(type(key) is int for key in path[len(self._start) :])
            return self._cast(dotted(path), node) if bare else self._tensor(node, node.dtype)
        if id(node) not in self._done:
            self._done[id(node)] = _LEFT_OUT  # as is what refers back to it
            self._done[id(node)] = self._container(node, path)
        if self._done[id(node)] is _LEFT_OUT:
            self.result.left_out.setdefault(dotted(path), "it contains itself, or is left out elsewhere")
        return self._done[id(node)]

    def _container(self, node: Any, path: Path) -> Any:
        if path in self._tables:
            return self._weights(self._tables[path], tensors_only=False)
        leads_to_weights = any(table[: len(path)] == path for table in self._tables)
        entries = self._checkpoint.entries(node)
        plain = type(node) in (dict, OrderedDict, list, tuple) and all(
            type(key) in SCALARS for key in entries or ()
        )
        if entries is None or len(path) > 100 or not (plain or leads_to_weights):
            try:
                return self._supply.realise(node)
            except Unusable as error:
                self.result.left_out[dotted(path)] = f"it {str(error).partition(':')[0]}"
                return _LEFT_OUT
        values = {}
        for key, child in entries.items():
            if type(key) is str and self._rules.ignores(dotted((*path[len(self._start) :], key))):
                self.result.left_out[dotted((*path, key))] = "ignored"
            else:
                values[key] = self._rewrite(child, (*path, key))
        if type(node) in (list, tuple):
            return type(node)(None if value is _LEFT_OUT else value for value in values.values())
        return {key: value for key, value in values.items() if value is not _LEFT_OUT}

    def _weights(self, found: find_weights.Weights, *, tensors_only: bool) -> dict[str, Any]:
        ours = found.path in self._checkpoint.contents.manifest.modules or pickled_modules.is_module(
            self._checkpoint.select(found.path)
        )
        unwraps = not ours and len({strip(key) for key in found.table}) == len(found.table)
        if unwraps and any(strip(key) != key for key in found.table):
            self.result.notes.append(
                f"removed wrappers from the keys of {dotted(found.path) or 'the weights'}"
            )
        state: dict[str, Any] = OrderedDict()
        names = self._renamed[found.path] = {}
        entries = self._checkpoint.entries(self._checkpoint.select(found.path)) or {}
        all_tensors = all(as_tensor(node) is not None for node in entries.values())
        for key, node in entries.items():
            tensor = (
                as_tensor(node)
                if tensors_only or "." in str(key) or isinstance(node, STORED) or all_tensors
                else None
            )
            name = (
                self._rules.renamed(strip(key) if unwraps else key)
                if type(key) is str and (tensor or "." in key)
                else key
            )
            if name == "":
                raise CheckpointError(f"--rename leaves nothing of {quoted(key)}.")
            if name in state:
                raise CheckpointError(f"--rename makes {quoted(name)} of two keys.")
            if type(name) is str and any(
                map(self._rules.ignores, (name, dotted((*found.path[len(self._start) :], name))))
            ):
                self.result.left_out[dotted((*found.path, name))] = "ignored"
                continue
            value = (
                self._cast(name, tensor)
                if isinstance(tensor, STORED)
                else self._rewrite(node, (*found.path, key))
            )
            if value is not _LEFT_OUT:
                state[name] = value
                names |= {key: name} if type(key) is str else {}
        if isinstance(found.metadata, dict):
            paths = {prefix[:-1] for name in names.values() for prefix in prefixes(name)}
            setattr(
                state,
                _compat.METADATA,
                keys.align_metadata(self._supply.realise(found.metadata), names, paths),
            )
        return state

    def _cast(self, name: str, ref: TensorRef | TiledRef) -> Pending:
        dtype = self._dtype if self._dtype and ref.dtype.is_floating_point else ref.dtype
        self._supply.reader.verify(blobs_in(ref))
        if dtype != ref.dtype and (problem := cast_problem(Copy(name, torch.empty(0, dtype=dtype), ref))):
            raise CheckpointError(
                f"{quoted(name)} {problem.replace('in the model', 'wanted')}. Nothing was written."
            )
        self._cast_count += dtype != ref.dtype
        return self._tensor(ref, dtype)

    def _tensor(self, ref: TensorRef | TiledRef, dtype: torch.dtype) -> Pending:
        self._checkpoint.context.budget.check(ref.nbytes, "a tensor")
        tie = (ref.blob, ref.offset, ref.strides, ref.conj, ref.neg) if isinstance(ref, TensorRef) else ref
        if (identity := (tie, ref.shape, ref.dtype, dtype)) not in self._pending:
            self.result.tensors += 1
            self._pending[identity] = Pending(
                ref.shape, dtype, torch.device("cpu"), partial(self._rows, ref, dtype)
            )
        return self._pending[identity]

    def _rows(self, ref: TensorRef | TiledRef, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        self._supply.reader.verify(blobs_in(ref))
        nbytes = math.prod(ref.shape) * dtype.itemsize
        if nbytes <= _PIECE:
            piece = torch.empty(ref.shape, dtype=dtype, device="cpu")
            self._supply.reader.fill([(piece, ref)])
            self._checkpoint.context.files.check_unchanged()
            yield piece
            return
        dim = next(dim for dim, size in enumerate(ref.shape) if size > 1)
        step = max(1, ref.shape[dim] * _PIECE // nbytes)
        for start in range(0, ref.shape[dim], step):
            yield from self._rows(ref.narrow(dim, start, min(step, ref.shape[dim] - start)), dtype)
