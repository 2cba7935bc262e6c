"""What a save is asked to do."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._core.tree import KeyPath
from .._formats.manifest import StepRecord
from .._storage.progress import ProgressOption
from .._storage.remote import StorageOptions
from .frozen import Bases


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options that `save`, `save_async` and `Run` share. They are checked when this is made."""

    pickle_modules: bool = False
    classes: Collection[type] = ()
    sharded: bool = False
    sync: bool = True
    trainable_only: bool = False
    dtype: torch.dtype | None = None
    metadata: Mapping[str, str] | None = None
    progress: ProgressOption = None
    storage_options: StorageOptions = None

    def __post_init__(self) -> None:
        if not isinstance(self.classes, Collection) or not all(
            isinstance(each, type) for each in self.classes
        ):
            raise TypeError(f"classes is a list of classes, not {self.classes!r:.60}.")
        if not isinstance(self.sync, bool):  # an unset option must not switch it off
            raise TypeError(f"sync is True or False, not {self.sync!r:.60}.")
        if self.dtype is not None and not (
            isinstance(self.dtype, torch.dtype) and self.dtype.is_floating_point
        ):
            raise TypeError(f"dtype is a floating-point dtype, such as torch.bfloat16, not {self.dtype!r}.")
        if self.pickle_modules and (self.trainable_only or self.dtype):
            raise ValueError(
                "pickle_modules=True stores modules whole, so it cannot go with trainable_only or dtype."
            )
        if self.metadata is not None and not isinstance(self.metadata, Mapping):
            raise TypeError(f"metadata is a dict of text by name, not a {type(self.metadata).__name__}.")
        for name, text in (self.metadata or {}).items():
            if not (isinstance(name, str) and isinstance(text, str)):
                raise TypeError(
                    f"metadata holds text under text, not {name!r}: {text!r:.60}. Use str() or json.dumps()."
                )

    @property
    def whole(self) -> tuple[type, ...]:
        """The classes whose objects are pickled, though they have a state dict."""
        return (*self.classes, *([torch.nn.Module] if self.pickle_modules else []))

    def __str__(self) -> str:
        """Those that all ranks must agree on, beside the format."""
        named = {
            "pickle_modules": self.pickle_modules,
            "trainable_only": self.trainable_only,
            self.dtype: self.dtype,
        }
        return "".join(f" with {name}" for name, is_set in named.items() if is_set)


@dataclass(frozen=True)
class RunOptions:
    """What a `Run` adds to one save.

    Attributes:
        trusted: The names of the classes that its `resume` restores, and so need no warning.
        watch: Given the captured nest and its objects by path, labels the tensors whose copies the run will examine.
    """

    milestone: StepRecord
    bases: Bases
    trusted: Collection[str]
    watch: Callable[[Any, Mapping[KeyPath, Any]], Mapping[int, Any]]
