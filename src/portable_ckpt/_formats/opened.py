"""What a format is given to open a file, and what it gives back."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from .._errors import FormatError
from .._limits import Budget, Limits, exceeded
from .._storage.opening import Files
from .._tree import Blob, Global, Source
from .manifest import Manifest

_STEPS_PER_OBJECT = 6  # a tensor takes about 30 opcodes and 6 objects
_COLLISIONS = 64


@dataclass
class Contents:
    format: str
    root: Any
    end: int  # where the checkpoint stops: a stream may hold another after it
    checksummed: bool = False
    manifest: Manifest = field(default_factory=Manifest)
    source: Source | None = None  # its bytes, out of any compression
    members: Collection[Blob] = ()  # of a TorchScript archive, all of them
    labels: Collection[str] = ()  # the names of free text that the tree has no place for
    caveats: list[str] = field(default_factory=list)  # what the tree leaves out
    refusal: FormatError | None = None  # why the tree is empty, though the file is sound


class Context:
    """The state that all the pickles and members of one file share, so that limits hold over all."""

    def __init__(self, files: Files, limits: Limits, text: tuple[str, str] | None = None) -> None:
        self.files = files
        self.limits = limits
        self.budget = Budget(limits)
        self.text = text  # the encoding and error handler for Python 2's text, if the caller chose
        self.names: dict[Global, None] = {}  # every class and function that the file names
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
