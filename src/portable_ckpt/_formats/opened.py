"""What a format is given to open a file, what it gives back, and the limits on both."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._core.errors import FormatError, listing, quoted
from .._core.limits import Budget, Limits, exceeded
from .._core.tree import SCALARS, Blob, Global, Instance, KeyPath, Source, TensorRef, children, walk
from .._storage.opening import Files
from .manifest import Manifest

_STEPS_PER_OBJECT = 6  # a tensor takes about 30 opcodes and 6 objects
_COLLISIONS = 64


Members = Mapping[str, Blob]  # the files of a zip, a tar or a folder, by name


class Kind(enum.Enum):
    """A kind of checkpoint. The value is what `inspect` calls it."""

    TORCH_ZIP = "torch zip"
    TORCH_STREAM = "torch stream"
    TORCH_TAR = "torch tar"
    TORCHSCRIPT = "TorchScript"
    PICKLE = "pickle"
    SAFETENSORS = "safetensors"
    SHARDED = "sharded folder"
    ZERO = "DeepSpeed ZeRO folder"
    PER_RANK = "one file for each rank"
    PIPELINE = "diffusers pipeline"
    EXPORTED = "torch.export archive"
    INDEX = "index of shards"
    ARCHIVE = "archive of checkpoints"
    MEMORY = "memory"  # no file, but live objects


@dataclass
class Contents:
    """What a file turned out to hold: its tree, and what is known about it."""

    kind: Kind
    root: Any
    end: int = 0  # where the checkpoint stops: a stream may hold another after it
    checksummed: bool = False
    manifest: Manifest = field(default_factory=Manifest)
    description: str = ""  # its kind, and how it differs from that kind's usual file: "torch zip, in gzip"
    source: Source | None = None  # its bytes, out of any compression
    members: Collection[Blob] = ()  # to verify, beside the tree's own: TorchScript's code, other ranks' state
    scripts: list[KeyPath] = field(default_factory=list)  # the entries that were TorchScript modules
    labels: Collection[str] = ()  # the names of its members' metadata, which has no place in the whole
    caveats: list[str] = field(default_factory=list)  # what the tree leaves out
    remarks: list[str] = field(default_factory=list)  # the same, where no caller expects it in the tree
    unread: Callable[[], Collection[str]] = tuple  # the files that nothing has been taken from
    # Of a trainer's folder, whose tree is only the weights: how to open each other entry, and the step.
    beside: dict[str, Callable[[], Contents]] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    refusal: FormatError | None = None  # why the tree is empty, though the file is sound
    index_crc: int | None = None  # of a sharded folder's metadata, which tells one folder from another
    sole_member: Contents | None = None  # of an archive that holds just one checkpoint

    def __post_init__(self) -> None:
        self.description = self.description or self.kind.value

    @property
    def notes(self) -> list[str]:
        """All that it leaves out."""
        notes = [*self.caveats, *self.remarks]
        if self.beside:
            notes.append(f"beside the weights, key= or a dict target can take: {listing(self.beside, 12)}")
        return notes + [f"not read: {listing(unread, 12)}" for unread in [self.unread()] if unread]

    def whole(self, needed: Collection[Any]) -> Contents:
        """A trainer's folder as a dict of all its entries. Only a `needed` one raises if it cannot be read."""
        whole = Contents(self.kind, {}, checksummed=True, description=self.description, unread=self.unread)
        for name, open_entry in {"model": lambda: self, **self.beside}.items():
            try:
                entry = open_entry()
            except FormatError as error:
                if name in needed:
                    raise
                whole.caveats.append(f"its entry {quoted(name)} is left out ({error})")
                continue
            whole.root[name] = entry.root
            whole.checksummed &= entry.checksummed
            whole.adopt(entry, (name,))
        whole.root |= self.facts
        whole.index_crc = self.index_crc
        return whole

    def adopt(self, inner: Contents, at: KeyPath) -> None:
        """Take in all that is known about a checkpoint that has become the entry `at` of this one."""
        self.manifest.adopt(inner.manifest, at)
        self.members = [*self.members, *inner.members] if inner.members else self.members
        self.scripts += [(*at, *path) for path in inner.scripts]
        self.labels = list(
            dict.fromkeys([*self.labels, *inner.labels, *(inner.manifest.metadata if at else ())])
        )
        self.caveats += inner.caveats
        self.remarks += inner.remarks


class ReadState:
    """The state that all the pickles and members of one file share, so that limits hold over all."""

    def __init__(self, files: Files, limits: Limits, text: tuple[str, str] | None = None) -> None:
        self.files = files
        self.limits = limits
        self.budget = Budget(limits)
        self.text = text  # the encoding and error handler for Python 2's text, if the caller chose
        self.names: dict[Global, None] = {}  # every class and function that the file names
        self.skips_headers = False  # those of a zip's storages, if their checksums will be checked
        self.protocol = 2  # the highest pickle protocol seen
        self.rare_opcodes = False  # whether any was seen that torch's restricted unpickler lacks
        self.objects_left = limits.objects
        self.steps_left = limits.objects * _STEPS_PER_OBJECT
        self._by_hash: dict[int, set[Any]] = {}

    def open_beside(self, f: Any) -> Source:
        """Open one more file of this checkpoint."""
        source = self.files.open(f)
        self.budget.grow(source.size)
        return source

    @contextlib.contextmanager
    def only_names_of(self, kept: Callable[[], Any]) -> Iterator[None]:
        """Forget the classes that the block comes across, which are the format's own, but for those in a tree."""
        known = set(self.names)
        yield
        known.update(x for node in walk(kept()) if isinstance(x := getattr(node, "subclass", node), Global))
        for name in self.names.keys() - known:
            del self.names[name]

    def count(self, objects: int) -> None:
        self.objects_left -= objects
        if self.objects_left < 0:
            raise exceeded(self.limits, "objects", "it describes too many objects")

    def checked_keys(self, keys: Iterable[Any]) -> None:
        """Refuse keys whose hashing would overflow the C stack, or take exponential or quadratic time."""
        for key in keys:
            if type(key) is str or (type(key) is int and abs(key) < 1 << 60):
                continue
            level, depth = [key], 0
            while level:
                depth += 1
                if depth > self.limits.depth:
                    raise exceeded(self.limits, "depth", "a key is nested too deeply")
                nested = [part for part in level if isinstance(part, (tuple, frozenset))]
                size = sum(map(len, nested)) + sum(n.bit_length() >> 9 for n in level if type(n) is int)
                self.budget.spend(64 * size, "a key")
                level = [item for part in nested for item in part]
            alike = self._by_hash.setdefault(hash(key), set())
            alike.add(key)
            if len(alike) > _COLLISIONS:
                self.count(len(alike) * _COLLISIONS)


def check_structure(root: Any, limits: Limits) -> None:
    """Refuse a tree that is too deep, or that repeats its parts so often that printing it would hang."""
    sizes = {id(root): 1}  # how many nodes each would be, written out; a cycle counts once
    stack = [(root, iter(children(root)))]
    totals = [1]
    while stack:
        node, rest = stack[-1]
        for child in rest:
            if type(child) in SCALARS or (type(child) is TensorRef and child.attributes is None):
                totals[-1] += 1
            elif id(child) in sizes:
                totals[-1] += sizes[id(child)]
            else:
                if len(stack) >= limits.depth:
                    raise exceeded(limits, "depth", "it is nested too deeply")
                sizes[id(child)] = 1
                stack.append((child, iter(children(child))))
                totals.append(1)
                break
        else:
            stack.pop()
            total = totals.pop()
            if total > limits.objects * limits.expansion:
                raise exceeded(limits, "expansion", "its shared references expand to too many objects")
            # Objects often form dense graphs, which nobody writes out, so only containers add up.
            sizes[id(node)] = 1 if isinstance(node, Instance) else total
            if totals:
                totals[-1] += sizes[id(node)]
