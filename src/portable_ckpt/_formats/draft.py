"""What a format is given to lay out, and what it gives back."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._ranks import Ranks
from .._transfer.layout import FolderLayout, Layout
from .._transfer.reading import Reader
from .manifest import Manifest
from .pickling.pickler import Labels, Substitute


@dataclass
class Draft:
    """A checkpoint that is yet to be written: a nest whose tensors may be live or lazy, and its manifest."""

    root: Any
    manifest: Manifest
    protocol: int = 2
    substitute: Substitute = None  # for modules that are pickled whole
    ranks: Ranks = field(default_factory=lambda: Ranks(None))  # those that hold a draft of it
    # By rank, a zip of what differs from `root`.
    own_states: Mapping[int, bytes] = field(default_factory=dict)
    own_copy: Layout | None = None  # on a rank other than the first: that zip of its own
    # By a tensor's id, its digest, if the ranks have compared it.
    digests: Mapping[int, Any] = field(default_factory=dict)
    watched: Labels = field(default_factory=dict)  # the tensors that the layout should say the places of
    reader: Reader = field(default_factory=Reader)  # for its lazy tensors
    checksums: bool = True  # these two are for torch's zip
    alignment: int = 64


@dataclass
class Output:
    """A draft with every byte in its place, and what the format could not keep of it."""

    layout: Layout | FolderLayout
    # The classes that a default load leaves opaque, each with those of the objects that it was first met in.
    foreign: Mapping[str, Collection[type]] = field(default_factory=dict)
    separated: Collection[str] = ()  # keys that no longer share memory with another
