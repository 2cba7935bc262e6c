"""Opening anything that weights can come from: a file, bytes, a loaded mapping or a module."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from .._formats.checkpoint import Checkpoint, open_checkpoint
from .._limits import Limits
from .._matching.text import source
from .._opaque import Opaque
from .._state.capture import Capture
from .._storage.opening import path_of
from .._storage.remote import StorageOptions


@contextlib.contextmanager
def open_any(
    f: Any, limits: Limits | None, *, rewind: bool = False, storage_options: StorageOptions = None
) -> Iterator[Checkpoint]:
    if isinstance(f, (Mapping, nn.Module, Opaque, list, tuple)):
        label = type(f).__name__ if isinstance(f, nn.Module) else "the checkpoint"
        yield Checkpoint.in_memory(Capture(f).root, label)
    else:
        with open_checkpoint(f, limits, rewind=rewind, storage_options=storage_options) as checkpoint:
            yield checkpoint


def as_argument(f: Any, otherwise: str) -> str:
    """How a printed call passes `f` again."""
    return otherwise if (path := path_of(f)) is None else source(path)
