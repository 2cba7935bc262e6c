"""Sending a laid-out file or folder to what a caller passes as `f`."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

from .._core.errors import CheckpointError
from .._ranks import Ranks
from .._storage import atomic, atomic_folder, multipart, remote
from .._storage.opening import PathLike, is_url, label_of, path_of
from .._storage.progress import Progress
from .layout import FolderLayout, Layout
from .writing import write_in_order, write_to_file, write_to_stream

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


def exists(f: str, storage_options: remote.StorageOptions) -> bool:
    path = path_of(f) or ""
    return remote.exists(path, storage_options) if is_url(path) else os.path.lexists(path)


def publish_file(
    layout: Layout, f: Any, progress: Progress, storage_options: remote.StorageOptions, *, sync: bool
) -> None:
    progress.expect(layout.nbytes)
    if is_url(path := path_of(f) or "") and multipart.suits(path, storage_options):
        with multipart.uploading(path, storage_options, layout.nbytes) as upload:
            write_in_order(layout, upload.write, progress)
        return
    to_file = partial(write_to_file, [layout], progress=progress, will_sync=sync and not is_url(path))
    _publish(f, to_file, partial(write_to_stream, layout, progress=progress), storage_options, sync)


def publish_stream(
    write: Callable[[IO[bytes]], None], f: Any, storage_options: remote.StorageOptions, *, sync: bool
) -> None:
    """For a file that is written in order, by code that is not ours."""

    def to_file(descriptor: int) -> None:
        with open(descriptor, "wb", closefd=False) as stream:
            write(stream)

    _publish(f, to_file, write, storage_options, sync)


def _publish(
    f: Any,
    to_file: Callable[[int], None],
    to_stream: Callable[[IO[bytes]], None],
    storage_options: remote.StorageOptions,
    sync: bool,
) -> None:
    if (path := path_of(f)) is None:
        to_stream(f)
        if hasattr(f, "flush"):
            f.flush()
    elif is_url(path):
        remote.upload(path, storage_options, to_file)
    elif atomic.is_replaceable(path):
        with atomic.replacing(path, sync=sync) as descriptor:
            to_file(descriptor)
    else:
        with open(path, "wb") as stream:
            to_stream(stream)


def publish_folder(layout: FolderLayout, path: str, progress: Progress, ranks: Ranks, *, sync: bool) -> None:
    """Collective. Each rank writes its files into one scratch folder, which the first then puts in place."""
    with contextlib.ExitStack() as replacement:
        with ranks.together(slow=True), _naming_errors(path):
            place = (
                replacement.enter_context(atomic_folder.replacing(path, layout.naming, sync=sync))
                if ranks.is_first
                else None
            )
        place = ranks.from_first(place)
        with ranks.together(slow=True), _naming_errors(path):
            if not os.path.isdir(folder := place.folder):
                raise CheckpointError(
                    f"This rank cannot see {folder}. sharded=True needs a shared file system."
                )
            progress.expect(sum(each.nbytes for layouts in layout.files.values() for each in layouts))
            for name, layouts in layout.files.items():
                file = place.index if name == layout.naming.index else os.path.join(folder, name)
                with place.creating(file, sync=sync) as descriptor:
                    write_to_file(layouts, descriptor, progress, will_sync=sync)
        with ranks.together(slow=True), _naming_errors(path):
            replacement.close()


@contextlib.contextmanager
def _naming_errors(path: str) -> Iterator[None]:
    """Make the system's errors name the caller's path, and not a scratch file or nothing."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or atomic.SUFFIX in str(error.filename)):
            error.filename = path
        raise
