"""Replacing a file so that a crash at any moment leaves the old content or the new, whole."""

from __future__ import annotations

import contextlib
import errno
import os
import platform
import shutil
import stat
import sys
import time
import zlib
from collections.abc import Iterator

from . import system

if sys.platform != "win32":
    import fcntl

_SUFFIX = ".portable-ckpt-tmp"
_FOLDER_LOCK = "lock"
_ABANDONED = 24 * 3600  # seconds


def is_replaceable(path: str) -> bool:
    """False for a device or a pipe, which must be written in place."""
    if path.startswith(("/dev/std", "/dev/fd/", "/proc/")):  # another's open file, even if a regular one
        return False
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return not path.endswith((os.sep, "/"))


@contextlib.contextmanager
def replacing(path: str) -> Iterator[int]:
    """Yield the descriptor of a sibling file that becomes `path`, durably, if the block succeeds."""
    target = os.path.realpath(path)  # write through a symbolic link, not over it
    folder = os.path.dirname(target)
    make_folders(folder)
    old = os.stat(target) if os.path.exists(target) else None
    if old is not None and not os.access(target, os.W_OK):  # a rename would ignore the protection
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    remove_leftovers(folder)
    temporary, descriptor = "", -1
    try:
        while descriptor < 0:
            temporary = temporary_name(target)
            descriptor = _create_locked(temporary, 0o666 if old is None else 0o600)
        yield descriptor
        if old is not None:
            _inherit_permissions(temporary, old)
        system.sync(descriptor)
        if sys.platform == "win32":  # an open file cannot be renamed there
            descriptor, closing = -1, descriptor
            os.close(closing)
        os.replace(temporary, target)
    except BaseException as error:
        if descriptor >= 0:
            descriptor, closing = -1, descriptor
            os.close(closing)
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.errno and error.filename in (None, temporary):
            error.filename = path
        raise
    finally:
        if descriptor >= 0:
            os.close(descriptor)
    sync_folder(folder)


@contextlib.contextmanager
def scratch_folder(target: str) -> Iterator[str]:
    """A sibling folder, removed afterwards unless it has been renamed, and by a later save if we are killed."""
    make_folders(os.path.dirname(target))
    remove_leftovers(os.path.dirname(target))
    folder = temporary_name(target)
    os.mkdir(folder)
    descriptor = _create_locked(os.path.join(folder, _FOLDER_LOCK), 0o666)
    try:
        yield folder
    finally:
        os.close(descriptor)
        shutil.rmtree(folder, ignore_errors=True)


def merge_folder(folder: str, target: str, *, last: str, stale: tuple[str, ...]) -> None:
    """Publish a folder whose file `last` names the others, under names that the target does not use.

    No portable call replaces a folder, so the files move in beside the old ones, and `last` is the switch.
    """
    names = [name for name in os.listdir(folder) if name not in (last, _FOLDER_LOCK)]
    sync_folder(folder)
    if not os.path.exists(target):
        whole = os.path.join(folder, "whole")
        os.mkdir(whole)
        merge_folder(folder, whole, last=last, stale=())
        os.rename(whole, target)
        sync_folder(os.path.dirname(target))
        return
    old = [name for name in os.listdir(target) if name.endswith(stale)]
    for batch in ([name for name in names if name != "whole"], [last]):
        for name in batch:
            os.replace(os.path.join(folder, name), os.path.join(target, name))
        sync_folder(target)
    for name in old:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(target, name))


def temporary_name(target: str) -> str:
    """A hidden sibling, whose name is short however long the target's is."""
    return os.path.join(os.path.dirname(target), f"{_host()}{os.urandom(6).hex()}{_SUFFIX}")


def _host() -> str:
    return f".{zlib.crc32(os.fsencode(platform.node())):08x}-"


def make_folders(folder: str) -> None:
    if not os.path.isdir(folder):
        parent = os.path.dirname(folder)
        if parent != folder:
            make_folders(parent)
        os.makedirs(folder, exist_ok=True)
        sync_folder(parent)


def sync_folder(folder: str) -> None:
    """Make a rename durable. Windows and some network file systems cannot sync a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _create_locked(temporary: str, mode: int) -> int:
    """Create the file and mark it as live. Returns -1 if it was taken for a leftover in between."""
    descriptor = os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), mode)
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # where there are no locks, nobody removes leftovers either
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if not os.path.exists(temporary):
            os.close(descriptor)
            return -1
    return descriptor


def remove_leftovers(folder: str) -> None:
    """Remove the files of killed saves. A live save holds a lock, which dies with its process."""
    try:
        names = [name for name in os.listdir(folder) if name.endswith(_SUFFIX)]
    except OSError:
        return
    for name in names:
        leftover = os.path.join(folder, name)
        with contextlib.suppress(OSError):
            # On some cluster file systems a lock is visible only on its own host.
            if not name.startswith(_host()) and time.time() - os.path.getmtime(leftover) < _ABANDONED:
                continue
            lock = os.path.join(leftover, _FOLDER_LOCK) if os.path.isdir(leftover) else leftover
            if sys.platform == "win32":  # there, removing a file that is open fails
                os.unlink(lock)
            else:
                with open(lock, "r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.unlink(lock)
            if lock != leftover:
                shutil.rmtree(leftover)


def _inherit_permissions(temporary: str, old: os.stat_result) -> None:
    if hasattr(os, "chown"):
        for owner in (old.st_uid, -1):  # only root may give a file away, but a member may keep its group
            with contextlib.suppress(OSError):
                os.chown(temporary, owner, old.st_gid)
                break
    with contextlib.suppress(OSError):  # not every file system has modes
        os.chmod(temporary, stat.S_IMODE(old.st_mode))
