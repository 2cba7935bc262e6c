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

from . import forks, sequential_mounts, system

if sys.platform != "win32":
    import fcntl

SUFFIX = ".portable-ckpt-tmp"
_FOLDER_LOCK = "lock"
_ABANDONED = 24 * 3600  # seconds
# On Windows, a reader or a virus scanner may hold the target for a while, and the new file waits, closed and unlocked.
_PAUSES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
_MAY_BE_WAITING = 60


def is_replaceable(path: str) -> bool:
    """False for a device or a pipe, which must be written in place."""
    if path.startswith(("/dev/std", "/dev/fd/", "/proc/")):  # another's open file, even if a regular one
        return False
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return not path.endswith((os.sep, "/"))


@contextlib.contextmanager
def replacing(path: str, *, sync: bool = True) -> Iterator[int]:
    """Yield the descriptor of a sibling file that becomes `path` if the block succeeds: with `sync`, durably."""
    target = prepare_target(path, sync=sync)
    folder = os.path.dirname(target)
    old = status_to_replace(target, path)
    remove_leftovers(folder)
    temporary, descriptor = "", -1
    try:
        while descriptor < 0:
            temporary = temporary_name(folder)
            descriptor = _create_locked(temporary, 0o666 if old is None else 0o600)
        if sequential_mounts.is_on_such_a_mount(descriptor):
            descriptor, closing = -1, descriptor
            _discard(closing, temporary)
            with sequential_mounts.replacing(target) as local:
                yield local
            return
        yield descriptor
        if old is not None:
            inherit_permissions(temporary, old)
        system.settle(descriptor, durably=sync)
        if sys.platform == "win32":  # an open file cannot be renamed there
            os.utime(temporary)
            descriptor, closing = -1, descriptor
            os.close(closing)
        try:
            replace(temporary, target)
        except OSError as error:
            if not os.path.exists(temporary):
                raise
            finished, temporary = temporary, ""  # so that it is not removed
            raise keep(finished, target, error, path) from error
    except BaseException as error:
        descriptor, closing = -1, descriptor
        _discard(closing, temporary)
        if isinstance(error, OSError) and error.errno and error.filename in (None, temporary):
            error.filename = path
        raise
    finally:
        if descriptor >= 0:
            os.close(descriptor)
    if sync:
        sync_folder(folder)


def prepare_target(path: str, *, sync: bool) -> str:
    """Make the folders that lead to `path`, and return its real path: a save writes through a link, not over it."""
    if os.pardir in path:  # "missing/../x.pt" opens only if "missing" exists
        os.makedirs(os.path.dirname(path.rstrip(os.sep)) or os.curdir, exist_ok=True)
    target = os.path.realpath(path)
    make_folders(os.path.dirname(target), sync=sync)
    return target


def _discard(descriptor: int, temporary: str) -> None:
    with contextlib.suppress(OSError):
        os.close(descriptor)
    with contextlib.suppress(OSError):
        os.unlink(temporary)


def takes_only_whole_files(folder: str) -> bool:
    descriptor = _create_locked(probe := temporary_name(folder), 0o600)
    try:
        return sequential_mounts.is_on_such_a_mount(descriptor)
    finally:
        _discard(descriptor, probe)


def replace(temporary: str, target: str) -> None:
    if sys.platform == "win32":
        for pause in _PAUSES:
            with contextlib.suppress(PermissionError):
                return os.replace(temporary, target)
            time.sleep(pause)
    return os.replace(temporary, target)


def keep(finished: str, beside: str, error: OSError, path: str) -> OSError:
    """Give a checkpoint that cannot take its place a name that is no leftover's. Returns the error to raise."""
    try:
        os.rename(finished, kept := sequential_mounts.unplaced_name(beside))
        sync_folder(os.path.dirname(beside))
        where = f'"{kept}"'
    except OSError:
        kept, where = finished, f'"{finished}". Copy it before the next save removes it'
    return unplaced(kept, f"The new checkpoint is whole, in {where}", error, path)


def unplaced(kept: str, advice: str, error: OSError, path: str) -> OSError:
    """An error after which `kept` stays, even in a scratch folder."""
    told = OSError(error.errno, f"{error.strerror}. {advice}", path)
    vars(told)["_kept"] = kept
    return told


@contextlib.contextmanager
def scratch_folder(parent: str, tag: str, mode: int) -> Iterator[str]:
    """A hidden folder with `tag` in its name. It is removed afterwards, or by a later save if we are killed."""
    folder, descriptor, kept = "", -1, ""
    try:
        while descriptor < 0:
            os.mkdir(folder := temporary_name(parent, tag), mode)
            with contextlib.suppress(FileExistsError, FileNotFoundError):  # it was taken for a leftover
                descriptor = _create_locked(os.path.join(folder, _FOLDER_LOCK), 0o666)
        yield folder
    except OSError as error:
        kept = vars(error).get("_kept", "")
        raise
    finally:
        if descriptor >= 0:
            os.close(descriptor)
        if not kept.startswith(folder):
            shutil.rmtree(folder, ignore_errors=True)


def status_to_replace(target: str, path: str) -> os.stat_result | None:
    """The status of the file that a rename would replace, unless it is write-protected."""
    old = os.stat(target) if os.path.exists(target) else None
    if old is not None and not os.access(target, os.W_OK):  # a rename would ignore the protection
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    return old


def temporary_name(folder: str, tag: str = "") -> str:
    """A hidden name, which is short however long the target's is."""
    return os.path.join(folder, f"{_host()}{tag}{os.urandom(6).hex()}{SUFFIX}")


def _host() -> str:
    return f".{zlib.crc32(os.fsencode(platform.node())):08x}-"


def make_folders(folder: str, *, sync: bool = True) -> None:
    if not os.path.isdir(folder):
        parent = os.path.dirname(folder)
        if parent != folder:
            make_folders(parent, sync=sync)
        os.makedirs(folder, exist_ok=True)
        if sync:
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
    descriptor = forks.opener(
        temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), mode
    )
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # where there are no locks, nobody removes leftovers either
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), os.stat(temporary)):
                return descriptor
        os.close(descriptor)
        return -1
    return descriptor


def remove_leftovers(folder: str) -> None:
    """Remove the files of killed saves. A live save holds a lock, which dies with its process."""
    try:
        names = [name for name in os.listdir(folder) if name.endswith(SUFFIX)]
    except OSError:
        return
    for name in names:
        leftover = os.path.join(folder, name)
        with contextlib.suppress(OSError):
            # On some cluster file systems a lock is visible only on its own host.
            age = time.time() - os.path.getmtime(leftover)
            if not name.startswith(_host()) and age < _ABANDONED:
                continue
            if sys.platform == "win32" and age < _MAY_BE_WAITING:
                continue
            is_folder = os.path.isdir(leftover)
            lock = os.path.join(leftover, _FOLDER_LOCK) if is_folder else leftover
            with open(lock, "a+b" if is_folder else "r+b") as file:  # a kill may leave a folder with no lock
                if sys.platform == "win32":  # there, removing a file that a live save has open fails
                    file.close()
                else:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(lock)
                if is_folder:
                    shutil.rmtree(leftover)


def inherit_permissions(temporary: str, old: os.stat_result) -> None:
    if hasattr(os, "chown"):
        for owner in (old.st_uid, -1):  # only root may give a file away, but a member may keep its group
            with contextlib.suppress(OSError):
                os.chown(temporary, owner, old.st_gid)
                break
    with contextlib.suppress(OSError):  # not every file system has modes
        os.chmod(temporary, stat.S_IMODE(old.st_mode))
