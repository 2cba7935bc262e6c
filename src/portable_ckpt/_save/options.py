"""What a save is asked to do, and the checks on that request."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from .._core import torch_settings
from .._core.errors import CheckpointError
from .._core.tree import KeyPath
from .._formats.manifest import StepRecord
from .._formats.opened import Kind
from .._formats.writers import format_for
from .._ranks import Ranks
from .._storage.opening import label_of, path_of
from .._storage.progress import ProgressOption
from .._storage.remote import StorageOptions
from .._transfer.publishing import check_writable

if TYPE_CHECKING:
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
    example: Any = None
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
        if self.pickle_modules and (self.trainable_only or self.dtype or self.example is not None):
            raise ValueError(
                "pickle_modules=True stores modules whole, so it cannot go with trainable_only, dtype or example."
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


@dataclass(frozen=True)
class Request:
    """One save: where it goes, in which format, with which options, and which ranks take part.

    Attributes:
        stray_rank: A rank that was given another path than the first rank, which is the one that counts.
    """

    f: Any
    ranks: Ranks
    options: Options
    format: Kind
    protocol: int = 2
    run: RunOptions | None = None
    stray_rank: int | None = None

    @property
    def writes(self) -> bool:
        """Whether this rank writes any bytes."""
        return self.ranks.is_first or self.format is Kind.SHARDED


def request_for(
    f: Any, ranks: Ranks, options: Options, protocol: int = 2, run: RunOptions | None = None
) -> Request:
    """Collective. Refuses a destination or a setting of torch's that no save can go with."""
    with refusals(f):
        with ranks.together():
            check_writable(f)
            if torch_settings.skips_data():
                raise CheckpointError("skip_data is honoured only by a plain save, without other options.")
            if not 0 < torch_settings.alignment() <= 1 << 15:
                raise CheckpointError(
                    "torch's storage_alignment must be at most 32,768, to fit a zip's header."
                )
            format = format_for(f, sharded=options.sharded)
        return Request(f, ranks, options, format, protocol, run, _compare_requests(ranks, format, options, f))


def _compare_requests(ranks: Ranks, format: Kind, options: Options, f: Any) -> int | None:
    """Refuse ranks that were asked for different things. Returns a rank that was given another path."""
    if ranks.size == 1:
        return None
    asked = format.value + str(options)
    requests = dict(zip(ranks.members, ranks.gather((asked, path_of(f)))))
    first_asked, first_path = requests[first := ranks.members[0]]
    for rank, (other, _) in requests.items():
        if other != first_asked:
            raise CheckpointError(
                f"Rank {rank} was asked for {other}, and rank {first} for {first_asked}. Pass every rank the "
                "same path and options."
            )
    return next((rank for rank, (_, path) in requests.items() if path and path != first_path), None)


@contextlib.contextmanager
def refusals(f: Any) -> Iterator[None]:
    """Add the file's name to what the block refuses."""
    try:
        yield
    except CheckpointError as error:
        if type(error) is not CheckpointError:  # such as damage in the file that is being converted
            raise
        raise CheckpointError(f"Cannot save {label_of(f)}: {error} Nothing was written.") from error.__cause__
