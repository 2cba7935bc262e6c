"""Calls that only some operating systems have. Elsewhere each does nothing, or the portable thing."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import sys
import threading
from typing import Any

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14
_SYNC_FILE_RANGE_WRITE = 2
_FALLOC_FL_KEEP_SIZE = 1
_seeking = threading.Lock()  # Windows has no calls that take a position


@functools.cache
def _linux(name: str, *types: Any) -> Any:
    function = getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
    if function is not None:
        function.argtypes = types
    return function


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Touching fresh memory costs a fault for each page, which takes longer than filling it."""
    start, end = -(-address // _HUGE_PAGE) * _HUGE_PAGE, (address + nbytes) // _HUGE_PAGE * _HUGE_PAGE
    if start < end and (madvise := _linux("madvise", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)):
        madvise(start, end - start, _MADV_HUGEPAGE)


def is_open_for_writing(path: str) -> bool:
    """Whether this process has the file open to write to it."""
    if sys.platform == "win32" or not os.path.isfile(path) or not os.path.isdir("/dev/fd"):
        return False
    import fcntl

    status = os.stat(path)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # it has been closed since
            is_same = os.path.samestat(os.fstat(descriptor), status)
            if is_same and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
                return True
    return False


def write_at(descriptor: int, data: bytes | bytearray | memoryview, position: int) -> None:
    """From any thread."""
    data = memoryview(data)
    while data:
        if hasattr(os, "pwrite"):
            count = os.pwrite(descriptor, data, position)
        else:
            with _seeking:
                os.lseek(descriptor, position, os.SEEK_SET)
                count = os.write(descriptor, data)
        data, position = data[count:], position + count


def read_at(descriptor: int, buffer: memoryview, position: int) -> None:
    """From any thread, of bytes that `write_at` has written."""
    while buffer:
        if hasattr(os, "preadv"):
            count = os.preadv(descriptor, [buffer[: 1 << 30]], position)
        else:
            with _seeking, open(descriptor, "rb", buffering=0, closefd=False) as file:
                file.seek(position)
                count = file.readinto(buffer)
        if not count:
            raise OSError(errno.EIO, "A temporary file was cut short")
        buffer, position = buffer[count:], position + count


def reserve(descriptor: int, nbytes: int) -> None:
    """Allocate a file's blocks at once. Unlike `os.posix_fallocate`, this never falls back to writing zeros."""
    if fallocate := _linux("fallocate64", ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64):
        fallocate(descriptor, _FALLOC_FL_KEEP_SIZE, 0, nbytes)


def start_writeback(descriptor: int, offset: int, nbytes: int) -> None:
    """Let the disk work while we do, so that the final sync has little left."""
    if start := _linux("sync_file_range", ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint):
        start(descriptor, offset, nbytes, _SYNC_FILE_RANGE_WRITE)


def expect_sequential_reads(descriptor: int) -> None:
    """Read further ahead."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)


def expect_read(descriptor: int, offset: int, nbytes: int) -> None:
    """Start to fetch some bytes into the system's cache, without waiting for them."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, offset, nbytes, os.POSIX_FADV_WILLNEED)


def most_open_files() -> int:
    if sys.platform == "win32":
        return 8192  # the C runtime's limit
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def settle(descriptor: int, *, durably: bool) -> None:
    """End the writing of a file. Even without a sync, a network's file system gets to report a failed write."""
    if durably:
        sync(descriptor)
    else:
        os.close(os.dup(descriptor))


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # there, fsync leaves the data in the drive's cache
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)
