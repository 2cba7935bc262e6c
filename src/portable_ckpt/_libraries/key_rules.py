"""What a model's own library says about a file's keys. Like a module's load hook, that is no guess."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from .._transfer.lazy import Values


@dataclass
class LibraryKeyRules:
    """What one library declares, for one model and one set of weights. All names are the model's, in full."""

    library: str
    moved: dict[str, str] = field(default_factory=dict)  # the new name of each entry that has another
    # New entries, and their sources.
    made: dict[str, tuple[Sequence[str], Values]] = field(default_factory=dict)
    surplus: set[str] = field(default_factory=set)  # entries to disregard
    optional: set[str] = field(default_factory=set)  # keys of the model that the file need not have
    other_heads: set[str] = field(default_factory=set)  # entries of heads that its other classes have
