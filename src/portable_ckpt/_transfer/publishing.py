"""Sending a laid-out file to what a caller passes as `f`."""

from __future__ import annotations

import io
import os
from typing import IO, Any

from .._storage import atomic, remote
from .._storage.opening import PathLike, is_url, label_of, path_of
from .._storage.progress import Progress
from .layout import Layout
from .writing import write_to_file, write_to_stream

Writable = PathLike | IO[bytes]


def check_writable(f: object) -> None:
    if f is None:
        raise TypeError("The file to save to is None. Pass a path, or leave it out to get bytes.")
    if isinstance(f, io.TextIOBase):
        raise TypeError(f'{label_of(f)} is open as text. Open it in binary mode: open(path, "wb").')
    if not path_of(f) and not hasattr(f, "write"):
        raise TypeError(f"The file to save to must be a path or a binary file, not {f!r:.60}.")


def pinned(f: Any) -> Any:
    """`f` as something that a change of the working folder does not affect."""
    path = path_of(f)
    return f if path is None or is_url(path) else os.path.join(os.getcwd(), path)


def identify(f: Any) -> object:
    """Equal for two spellings of one destination."""
    path = path_of(f)
    return id(f) if path is None else path if is_url(path) else os.path.realpath(path)


def exists(path: str, storage_options: remote.StorageOptions) -> bool:
    return remote.exists(path, storage_options) if is_url(path) else os.path.lexists(path)


def publish(
    layout: Layout, f: Any, progress: Progress, storage_options: remote.StorageOptions = None
) -> None:
    path = path_of(f)
    progress.expect(layout.nbytes)
    if path is None:
        write_to_stream(layout, f, progress)
        if hasattr(f, "flush"):
            f.flush()
    elif is_url(path):
        remote.upload(path, storage_options, lambda descriptor: write_to_file(layout, descriptor, progress))
    elif atomic.is_replaceable(path):
        with atomic.replacing(path) as descriptor:
            write_to_file(layout, descriptor, progress)
    else:
        with open(path, "wb") as stream:
            write_to_stream(layout, stream, progress)
