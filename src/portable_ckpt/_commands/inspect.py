"""`inspect`: describing a file from its index, and predicting whether `torch.load` opens it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from .._building import plain
from .._building.naming import named_tensors
from .._building.values import ValueLoader
from .._core import compat
from .._core.errors import as_size, counted, dotted, listing, printable, public
from .._core.limits import Limits
from .._core.tree import (
    SCALARS,
    Instance,
    Lazy,
    Ref,
    Shape,
    StorageRef,
    TensorRef,
    blobs_in,
    stored_bytes,
    walk,
)
from .._formats.checkpoint import Checkpoint, as_tensor, open_checkpoint
from .._formats.manifest import Manifest
from .._formats.opened import Kind
from .._formats.pickling import pickled_modules
from .._formats.pickling.allowed import is_allowed
from .._matching.patterns import fold
from .._steps.latest import latest_if_run
from .._storage.opening import Readable, name_of, path_of
from .._storage.remote import StorageOptions

_ROWS = 20
_WIDEST = (52, 22, 24)  # the columns of keys, shapes and dtypes
_LONGEST = 60  # a key that is shown whole


class TensorInfo(NamedTuple):
    """One tensor of a checkpoint, as it was saved."""

    shape: Shape
    dtype: torch.dtype
    device: str
    nbytes: int


@public
@dataclass(frozen=True, repr=False)
class Summary:
    """What a checkpoint holds. Print it for an overview.

    Attributes:
        format: The kind of file, such as `"torch zip"` or `"safetensors, in gzip"`.
        entries: A few words on each top-level entry.
        tensors: The `shape`, `dtype`, `device` and `nbytes` of each tensor, by its dotted path, which `key=` takes. An
            optimizer's state has its parameter's name in that path if the file has names.
        dtypes: How many tensors have each dtype.
        devices: How many tensors were saved from each device.
        wrappers: The wrappers that its keys or modules show, or that `save` removed.
        classes: The classes and functions that it names and that a default `load` does not build.
        nbytes: The size of the tensor data, counting shared memory once.
        checksummed: Whether a changed value would be detected.
        torch_refusal: Why plain `torch.load` would fail on a machine with no GPU, or `None`.
        notes: What wrote it, if that is known, and anything in it that cannot be read.
        metadata: What was passed to `save` as `metadata`, or another tool's labels in a safetensors header.
    """

    format: str
    entries: Mapping[Any, str]
    tensors: Mapping[str, TensorInfo]
    dtypes: Mapping[torch.dtype, int]
    devices: Mapping[str, int]
    wrappers: tuple[str, ...]
    classes: tuple[str, ...]
    nbytes: int
    checksummed: bool
    torch_refusal: str | None
    notes: tuple[str, ...]
    metadata: Mapping[str, str] = field(default_factory=dict)
    _subclasses: Mapping[str, str] = field(default_factory=dict)  # the class of each tensor that has one

    def __repr__(self) -> str:
        def counts(table: Mapping[Any, int]) -> str:
            return listing([f"{name} ({count:,})".removeprefix("torch.") for name, count in table.items()])

        entries = [f"{key}: {text}" for key, text in self.entries.items() if str(key) not in self.tensors]
        labels = [f"{name}: {text}" for name, text in self.metadata.items()]
        for texts in (entries, labels):
            if len(texts) > _ROWS:
                texts[_ROWS:] = [f"and {len(texts) - _ROWS:,} more"]
        rows = {
            "format": [self.format],
            "checksums": ["yes" if self.checksummed else "none: a changed value cannot be detected"],
            "torch.load": [
                f"fails on a CPU: {self.torch_refusal}" if self.torch_refusal else "opens it on a CPU"
            ],
            "entries": entries,
            "tensors": [f"{len(self.tensors):,}, {as_size(self.nbytes)}", *self._tensor_rows()],
            "dtypes": [counts(self.dtypes)],
            "devices": [counts(self.devices)],
            "wrappers": [listing(self.wrappers)],
            "classes": [listing(self.classes, 12)],
            "metadata": labels,
            "notes": list(self.notes),
        }
        lines = (
            ("" if i else label, row) for label, texts in rows.items() for i, row in enumerate(texts) if row
        )
        return "\n".join(f"{label:<12}{printable(row, 400)}" for label, row in lines)

    def _tensor_rows(self) -> list[str]:
        """Tensors that differ only in their numbers, and have one shape, share a row."""
        groups: dict[Any, list[str]] = defaultdict(list)
        digits = str.maketrans("", "", "0123456789")
        for key, info in self.tensors.items():
            groups[key.translate(digits), info.shape, self._subclasses.get(key, info.dtype)].append(key)
        rows = [
            (
                fold(keys, 1)[0],
                str(shape),
                str(dtype).removeprefix("torch."),
                sum(self.tensors[k].nbytes for k in keys),
            )
            for (_, shape, dtype), keys in list(groups.items())[: 2 * _ROWS]
        ]
        # A cell that is far longer than the others pushes only its own row out.
        cells = ([len(str(row[i])) for row in rows] for i in range(3))
        widths = [max((n for n in column if n <= most), default=0) for column, most in zip(cells, _WIDEST)]
        lines = [
            f"  {printable(a, _LONGEST):<{widths[0]}}  {b:<{widths[1]}}  {c:<{widths[2]}}  {as_size(n):>9}"
            for a, b, c, n in rows
        ]
        rest = [key for keys in list(groups.values())[2 * _ROWS :] for key in keys]
        if rest:
            lines.append(f"  and {len(rest):,} more: {', '.join(fold(rest, 4))}")
        return lines


def inspect(f: Readable, *, limits: Limits | None = None, storage_options: StorageOptions = None) -> Summary:
    """Describe a checkpoint from its index, without reading its tensors or running its code.

    Args:
        f: Whatever `load` takes. For the folder of a `Run`, tensors are read to find the latest sound checkpoint.
        limits: What the file may make this call spend.
        storage_options: For fsspec, if a file is a URL.

    Example:
        >>> summary = inspect(save({"model": nn.Linear(2, 1), "epoch": 3}))
        >>> dict(summary.entries), summary.tensors["model.weight"].shape
        ({'model': 'Linear, 2 tensors', 'epoch': '3'}, (1, 2))
    """
    path = latest_if_run(f, storage_options, limits)
    with open_checkpoint(
        path, limits, embedded=True, storage_options=storage_options, partial=True, rewind=True
    ) as checkpoint:
        contents, tensors = checkpoint.contents, checkpoint.tensors()
        named = named_tensors(checkpoint)
        infos = {name: _info(ref) for name, ref in named.items()}
        entries = (
            {} if checkpoint.unrecoverable and not tensors else checkpoint.entries(checkpoint.root) or {}
        )
        per_entry = Counter(at[0] for at in tensors if at)
        notes = [
            *([] if path is f else [f"the run's latest sound checkpoint is {name_of(path)}"]),
            *_notes_on(contents.manifest),
            *contents.notes,
            *map(str, filter(None, [contents.refusal, *checkpoint.unrecoverable[:1]])),
        ]
        return Summary(
            contents.description,
            MappingProxyType({
                key if type(key) in SCALARS else type(key).__name__: _describe(checkpoint, key, node, per_entry[key])
                for key, node in entries.items()
            }),
            MappingProxyType(infos),
            MappingProxyType(dict(Counter(info.dtype for info in infos.values()))),
            MappingProxyType(dict(Counter(info.device for info in infos.values()))),
            _wrappers(checkpoint, infos),
            tuple(name.dotted for name in checkpoint.context.names if not _is_plumbing(name.dotted)),
            stored_bytes(list(tensors.values())),
            contents.checksummed,
            why_torch_refuses(checkpoint, path),
            tuple(notes),
            MappingProxyType(contents.manifest.metadata),
            {name: cls.name for name, ref in named.items() if (cls := getattr(ref, "subclass", None))},
        )  # fmt: skip


def _notes_on(manifest: Manifest) -> Iterator[str]:
    if manifest.version is not None:
        yield f"written by {manifest.written_by}"
    if manifest.milestone:
        metrics = (f", {name} {value:g}" for name, value in manifest.milestone.metrics.items())
        yield f"step {manifest.milestone.step:,} of a run{''.join(metrics)}"
        if manifest.milestone.diverged is not None:
            yield f"training had diverged: {manifest.milestone.diverged} is not finite"
    if held := [
        dotted(path) or "the model" for path, record in manifest.examples.items() if "inputs" in record
    ]:
        yield f"holds an example input for {listing(held)}, on which load_into checks the outputs"
    if manifest.frozen:
        yield f"leaves out {counted(len(manifest.frozen), 'frozen parameter')}, which the model must have already"


def _info(ref: Any) -> TensorInfo:
    if isinstance(ref, Lazy):
        return TensorInfo(ref.shape, ref.dtype, ref.device, ref.nbytes)
    blob = next(iter(blobs_in(ref)), None)
    return TensorInfo(ref.shape, ref.dtype, blob.device if blob else "meta", ref.nbytes)


def _describe(checkpoint: Checkpoint, key: Any, node: Any, tensors: int) -> str:
    if type(node) in SCALARS:
        return plain.shown(node)
    if isinstance(ref := as_tensor(node), Ref):
        return f"{'tensor' if ref is node else 'array'} {ref.shape}"
    if (
        isinstance(node, Instance)
        and not tensors
        and not (node.items or node.elements)
        and is_allowed(node.class_name)
    ):
        return plain.shown(plain.value(ValueLoader(checkpoint), node))
    manifest = checkpoint.contents.manifest
    name = manifest.modules.get((key,)) or manifest.objects.get((key,), plain.name_of(node))
    return f"{name}, {counted(tensors, 'tensor')}" if tensors else name


def _wrappers(checkpoint: Checkpoint, keys: Mapping[str, Any]) -> tuple[str, ...]:
    found = [name for removed in checkpoint.contents.manifest.wrappers.values() for _, name in removed]
    pickled = any(not _is_plumbing(name.dotted) for name in checkpoint.context.names)
    modules = (node for node in walk(checkpoint.root if pickled else ()) if pickled_modules.is_module(node))
    found += [node.class_name.rpartition(".")[2] for node in modules if pickled_modules.wrapper_segment(node)]
    found += sorted(
        {s for key in keys if "mod" in key for s in key.split(".")[:-1]} & compat.WRAPPER_SEGMENTS
    )
    return tuple(dict.fromkeys(found))


def _is_plumbing(name: str) -> bool:
    return is_allowed(name) or name.startswith(("copyreg.", "builtins.object", "torch.jit._pickle."))


def why_torch_refuses(checkpoint: Checkpoint, f: Any) -> str | None:
    contents, context = checkpoint.contents, checkpoint.context
    kind = contents.kind if contents.description == contents.kind.value else None
    if (path_of(f) or "").endswith(".safetensors") and compat.loads_safetensors_by_name():
        return None if kind is Kind.SAFETENSORS else "its name says safetensors"
    if kind in (Kind.TORCH_TAR, Kind.TORCHSCRIPT):
        return None if compat.runs_code_regardless() else "it reads this format only if the file may run code"
    if kind not in (Kind.TORCH_ZIP, Kind.TORCH_STREAM):
        return f"it does not read this format ({contents.description})"
    if context.protocol > 3 or context.rare_opcodes:
        return "its restricted unpickler does not know all of the pickle's opcodes"
    allowed = compat.weights_only_names()
    if refused := [name.dotted for name in context.names if name.dotted not in allowed]:
        return f"it does not trust {listing(refused, 3)}"
    if contents.manifest.version is not None:
        return None
    nodes = list(walk(checkpoint.root))
    if any(isinstance(node, Instance) and (node.elements or node.items) for node in nodes):
        return "its restricted unpickler fills only plain lists and dicts"
    devices = {node.blob.device for node in nodes if isinstance(node, (TensorRef, StorageRef))} - {"cpu"}
    if devices:
        return f"it needs map_location for {listing(sorted(devices), 3)}"
    return None
