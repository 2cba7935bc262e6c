"""An open checkpoint: its tree, and the ways to look into it."""

from __future__ import annotations

import contextlib
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from .._core.errors import (
    CheckpointError,
    FormatError,
    changed_while_read,
    damaged,
    dotted,
    facts_of,
    listing,
    quoted,
)
from .._core.limits import Limits
from .._core.opaque import Opaque
from .._core.tree import SCALARS, Blob, Global, Instance, KeyPath, Ref, blobs_in
from .._storage.opening import Files, can_seek, label_of
from .._storage.remote import StorageOptions
from .._transfer import background
from .._transfer.reading import ChecksumError, Reader
from . import detect
from .opened import Contents, Kind, ReadState, check_structure
from .pickling import pickled_modules, plain_data

Table = Mapping[Any, Any]

_DEFAULT_LIMITS = Limits()


class Checkpoint:
    """An open file, or a nest of live objects, seen as a tree whose entries have paths.

    Attributes:
        label: How messages refer to it.
        reader: The way to the values of its tensors.
        unrecoverable: Why `descend` skipped each pickled module that it did.
        parts: The parts of state dicts that a `key` has named, such as `encoder` for the keys `encoder.*`, by path.
    """

    def __init__(self, label: str, contents: Contents, context: ReadState, *, verify: bool = True) -> None:
        self.label, self.contents, self.context = label, contents, context
        self.root = contents.root
        self.reader = Reader(context.budget, verify=verify)
        self.unrecoverable: list[FormatError] = []
        self.parts: dict[KeyPath, Table] = {}
        self._flattened: dict[int, OrderedDict[str, Any]] = {}
        self._numbered: dict[int, tuple[Any, Table]] = {}  # by id, each list and its entries

    @classmethod
    def in_memory(cls, root: Any, label: str = "the checkpoint") -> Checkpoint:
        """Real objects can be looked into like a tree, with real tensors for leaves."""
        return cls(label, Contents(Kind.MEMORY, root), ReadState(Files(), _DEFAULT_LIMITS))

    @property
    def keeps_order(self) -> bool:
        """Whether its format has keys in the order that they were saved in."""
        return self.contents.kind not in (
            Kind.SAFETENSORS,
            Kind.INDEX,
            Kind.SHARDED,
            Kind.PIPELINE,
            Kind.EXPORTED,
        )

    def with_entries(self, paths: Iterable[KeyPath]) -> Checkpoint:
        """This checkpoint, or if it has none of the entries asked for, another view of its file that may have them.

        The other view of an archive that holds one checkpoint is that checkpoint. The other view of a trainer's
        folder has the optimizer and the rest of the run beside the weights.
        """
        outer, names = self.contents, {path[0] for path in paths if path}
        has_other_view = outer.sole_member or outer.beside or outer.facts
        if not names or not has_other_view or any(self.has((name,)) for name in names):
            return self
        if (inner := outer.sole_member) is None:
            contents = outer.whole({str(name).partition(".")[0] for name in names} | names)
        elif any(str(name).startswith(f"{member}.") for name in names for member in outer.root):
            return self
        else:
            contents = replace(
                inner, caveats=outer.caveats, remarks=outer.remarks, checksummed=outer.checksummed
            )
        return Checkpoint(self.label, contents, self.context, verify=self.reader.verifies)

    def state_dict(self, module: Instance) -> OrderedDict[str, Any]:
        if id(module) not in self._flattened:
            self._flattened[id(module)] = pickled_modules.state_dict_of(
                module, self.context, self.contents.caveats
            )
        return self._flattened[id(module)]

    def entries(self, node: Any) -> Table | None:
        """A node's parts by name or position, if it has any."""
        if isinstance(node, Mapping):
            return node
        if isinstance(node, (list, tuple)):
            return self._by_position(node)
        if isinstance(node, Instance):
            if pickled_modules.is_module(node):
                return self.state_dict(node)
            if node.items or node.elements:
                return node.items or self._by_position(node.elements)
            if type(node.state) is tuple and len(node.state) == 2 and isinstance(node.state[1], dict):
                return node.state[1]  # a class with slots
        if isinstance(node, Opaque) and isinstance(node.contents, dict):
            return node.contents
        if not isinstance(node, (Instance, Opaque)):
            return None
        if isinstance(node.state, dict) and node.state:
            return node.state
        if (
            node.args
            and isinstance(node.args[-1], dict)
            and all(isinstance(a, Global) for a in node.args[:-1])
        ):
            return node.args[-1]  # a subclass of dict that is made from its items
        return dict(enumerate(node.args)) or None  # a named tuple

    def _by_position(self, items: Sequence[Any]) -> Table:
        if id(items) not in self._numbered:
            self._numbered[id(items)] = items, dict(enumerate(items))
        return self._numbered[id(items)][1]

    def has(self, path: KeyPath) -> bool:
        if not path or path in self.parts:
            return True
        return self.has(path[:-1]) and path[-1] in (self.entries(self.select(path[:-1])) or ())

    def select(self, path: KeyPath) -> Any:
        node = self.root
        for depth, key in enumerate(path):
            if key in (entries := self.entries(node) or {}):
                node = entries[key]
            elif (node := self.parts.get(path[: depth + 1])) is None:
                where = f" in {quoted(dotted(path[:depth]))}" if depth else ""
                present = listing([repr(name) for name in entries], 12) or "none"
                raise CheckpointError(
                    f"There is no entry {key!r}{where} in {self.label}. Choose a key from its entries: {present}."
                )
        return node

    def descend(self, start: KeyPath = ()) -> Iterator[tuple[KeyPath, Any, Table]]:
        """Each node that has entries, once, shallowest first."""
        queue = deque([(start, self.select(start))])
        seen = {id(queue[0][1])}
        while queue:
            path, node = queue.popleft()
            try:
                entries = self.entries(node)
            except pickled_modules.Unrecoverable as error:
                self.unrecoverable.append(error)
                continue
            if entries is None:
                continue
            yield path, node, entries
            for key, child in entries.items():
                leaf = type(child) in SCALARS or isinstance(child, (Ref, torch.Tensor))
                if not leaf and id(child) not in seen and (type(key) in SCALARS or type(key) is tuple):
                    seen.add(id(child))
                    queue.append(((*path, key), child))

    def tensors(self, start: KeyPath = ()) -> dict[KeyPath, Ref | torch.Tensor]:
        """Every tensor that has a path."""
        if (root := as_tensor(self.select(start))) is not None:
            return {start: root}
        return {
            (*path, key): tensor
            for path, _, entries in self.descend(start)
            for key, child in entries.items()
            if type(child) not in SCALARS
            and (type(key) in SCALARS or type(key) is tuple)
            and (tensor := as_tensor(child)) is not None
        }

    def naming_errors(self) -> contextlib.AbstractContextManager[None]:
        """Add the file's name to a `FormatError` from the block, and the tensor's if a checksum has failed."""
        return _naming_errors(self.label, self.context.files, self.name_of)

    def name_of(self, blob: Blob) -> str | None:
        return next((dotted(path) for path, ref in self.tensors().items() if blob in blobs_in(ref)), None)


def as_tensor(node: Any) -> Ref | torch.Tensor | None:
    """A node as a tensor or its description, if it is one. A numpy array of numbers counts."""
    if isinstance(node, (Ref, torch.Tensor)):
        return node
    if isinstance(node, Instance):
        return plain_data.as_tensor(node)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(node, numpy.ndarray) and node.dtype.kind in "biufc":
        native = node.dtype.newbyteorder("=")
        return torch.from_numpy(numpy.require(node, native, requirements=["C", "W"]))
    return None


def as_path(key: Any) -> KeyPath:
    return () if key is None else tuple(key) if isinstance(key, (tuple, list)) else (key,)


def as_key(path: KeyPath) -> Any:
    """The `key=` that names a path."""
    return path[0] if len(path) == 1 and not isinstance(path[0], tuple) else path


@contextlib.contextmanager
def open_checkpoint(
    f: Any,
    limits: Limits | None = None,
    *,
    entries: Iterable[KeyPath] = (),
    whole: bool = False,
    embedded: bool = False,
    text: tuple[str, str] | None = None,
    partial: bool = False,
    rewind: bool = False,
    verify: bool = True,
    every_header: bool = False,
    storage_options: StorageOptions = None,
    files: Files | None = None,
) -> Iterator[Checkpoint]:
    """Open a file as a tree. A `FormatError` from within the block gets the file's name.

    This process's pending saves to the file land first.

    Args:
        entries: The paths that the caller will ask for. See `Checkpoint.with_entries`.
        whole: Open all the files of a trainer's folder, and not only its weights.
        embedded: If the file has no tensors, open the checkpoints that it holds as bytes.
        text: The encoding and the error handler for Python 2's text.
        partial: Open a sound file even if its weights cannot be recovered.
        rewind: Leave a stream where it was, as a failure does. Otherwise it is left after the checkpoint.
        every_header: Check each header of a zip, as torch needs them, though a checksum vouches for the bytes.
        files: The open files, if the caller has opened some already.
    """
    background.wait_for(f)
    label = label_of(f)
    position = f.tell() if hasattr(f, "read") and can_seek(f) else None
    with files or Files(storage_options) as files:
        if position is not None:
            files.callback(lambda: f.seek(position))
        with _naming_errors(label, files, lambda _: None):
            context = ReadState(files, limits or _DEFAULT_LIMITS, text)
            context.skips_headers = verify and not every_header
            contents = detect.open_file(f, context)
            if contents.refusal is not None and not partial:
                raise contents.refusal
            check_structure(contents.root, context.limits)
            files.check_unchanged()
            end = contents.end
            if whole and (contents.beside or contents.facts):
                contents = contents.whole(contents.beside)
            if embedded:
                detect.open_embedded(contents, context)
            checkpoint = Checkpoint(label, contents, context, verify=verify).with_entries(entries)
        with checkpoint.naming_errors():
            yield checkpoint
        if position is not None and not rewind:
            position += end


@contextlib.contextmanager
def _naming_errors(label: str, files: Files, name_of: Callable[[Blob], str | None]) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        if error._file:
            raise
        cause: FormatError = error
        if not error.target_changed and files.changed():  # which explains whatever seemed wrong
            cause = changed_while_read()
        elif isinstance(error, ChecksumError):
            tensor = f"tensor {quoted(name)}" if (name := name_of(error.blob)) else "a tensor"
            cause = damaged(f"the checksum of {tensor} is wrong")
        named = FormatError(BaseException.__str__(cause))
        vars(named).update(facts_of(error), _file=label, _fault=cause._fault)
        raise named.with_traceback(error.__traceback__) from error.__cause__
