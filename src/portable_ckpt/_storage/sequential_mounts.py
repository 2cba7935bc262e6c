"""Mounts such as Mountpoint for S3, where a file is written from start to end, and may never be renamed."""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from typing import IO

from .._core.errors import quoted, warn
from . import forks, system

_NOT_SUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ESPIPE)
_BLOCK = 8 << 20


def is_on_such_a_mount(descriptor: int) -> bool:
    """Try it on a new file, of which nothing is then kept. Anywhere else, its first two bytes must be overwritten."""
    try:
        if hasattr(os, "pwrite"):
            for position in (1, 0):
                os.pwrite(descriptor, b"\0", position)
    except OSError as error:
        if error.errno not in _NOT_SUPPORTED:
            raise
        return True
    return False


@contextlib.contextmanager
def replacing(path: str) -> Iterator[int]:
    """Yield the descriptor of a local file that is copied to `path`, if the block succeeds."""
    with tempfile.TemporaryFile() as file:
        yield file.fileno()
        put(file, path)


def put(file: IO[bytes], path: str) -> None:
    """A kill leaves a file cut short. So before one is overwritten, the new one is whole beside it."""
    if not os.path.exists(path):
        return _copy(file, path)
    _copy(file, beside := unplaced_name(path))
    try:
        try:
            return os.replace(beside, path)
        except OSError as error:
            if error.errno not in _NOT_SUPPORTED:
                raise
        _copy(file, path)
    except OSError as error:
        advice = f'The mount may need --allow-overwrite. The new one is whole, in "{beside}"'
        raise OSError(error.errno, f"{error.strerror}. {advice}", path) from error
    try:
        return os.unlink(beside)
    except PermissionError:
        return warn(
            f"{quoted(path)} is saved, but so is a copy, {quoted(beside)}. The mount may need --allow-delete."
        )


def unplaced_name(path: str) -> str:
    """A name for a finished checkpoint that is not in its place. No later save removes it."""
    stem, suffix = os.path.splitext(path)
    return f"{stem}.unplaced-{os.urandom(3).hex()}{suffix}"


def _copy(file: IO[bytes], path: str) -> None:
    file.seek(0)
    with open(path, "wb", buffering=0, opener=forks.opener) as target:
        try:
            while block := memoryview(file.read(_BLOCK)):
                while block:
                    block = block[os.write(target.fileno(), block) :]
        except BaseException:
            # A write out of order cancels the upload, which closing would finish.
            with contextlib.suppress(OSError):
                os.pwrite(target.fileno(), b"\0", target.tell() + 1)
            raise
        system.sync(target.fileno())
