"""Objects behind a URL, through fsspec: each byte is fetched at most once, into a temporary file."""

from __future__ import annotations

import bisect
import contextlib
import errno
import os
import re
import tempfile
import textwrap
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from .._errors import FormatError, import_extra, printable, summarised, truncated
from .sources import CHANGED, read_bytes
from .threads import run_all

StorageOptions = Mapping[str, Any] | None

_REQUEST = 8 << 20
_LEAST = 4 << 10  # a request costs more than this many bytes
_CONNECTIONS = 8
_ATTEMPTS = 4
_IDENTITY = (
    "size",
    "ETag",
    "etag",
    "generation",
    "VersionId",
    "blob_id",
    "mtime",
    "Last-Modified",
    "created",
    "modificationTime",
)
# On these an upload replaces the object only once it is complete.
_ATOMIC = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss", "hf", "http", "https", "memory"}


def locate(url: str, options: StorageOptions) -> tuple[Any, str]:
    core = import_extra("fsspec.core", "remote", "A URL")
    try:
        filesystem, path = core.url_to_fs(url, **(options or {}))
    except TypeError as error:
        raise ValueError(f"The storage options do not suit {redacted(url)}: {error}") from error
    return filesystem, path


def _forget(filesystem: Any, path: str) -> None:
    """Backends answer from the listings that they remember, and not all forget the parent's when asked to."""
    filesystem.invalidate_cache(path)
    filesystem.dircache.pop(path.rstrip("/").rpartition("/")[0], None)


def _fresh_info(filesystem: Any, path: str) -> dict[str, Any]:
    _forget(filesystem, path)
    return dict(filesystem.info(path))


def exists(url: str, options: StorageOptions) -> bool:
    filesystem, path = locate(url, options)
    with contextlib.suppress(FileNotFoundError), _as_os_errors(url):
        return bool(_fresh_info(filesystem, path))
    return False


def names_in(url: str, options: StorageOptions) -> list[str] | None:
    """What a folder holds, or None if the URL is no folder."""
    filesystem, path = locate(url, options)
    with _as_os_errors(url):
        if url.startswith("http") or _fresh_info(filesystem, path)["type"] != "directory":
            return None
        return [name.rstrip("/").rpartition("/")[2] for name in filesystem.ls(path, detail=False)]


def listing(url: str, options: StorageOptions) -> dict[str, dict[str, Any]]:
    """By name, the size of each entry of a folder, and whatever tells one version of it from another."""
    filesystem, path = locate(url, options)
    with _as_os_errors(url):
        _forget(filesystem, path)
        return {
            each["name"].rstrip("/").rpartition("/")[2]: _identity(each)
            for each in filesystem.ls(path, detail=True)
        }


def _identity(info: Mapping[str, Any]) -> dict[str, Any]:
    return {name: info[name] for name in _IDENTITY if name in info}


def remove(url: str, options: StorageOptions) -> None:
    filesystem, path = locate(url, options)
    with _as_os_errors(url):
        filesystem.rm(path)


def rename(url: str, name: str, options: StorageOptions) -> None:
    """Within its folder."""
    filesystem, path = locate(url, options)
    if why := _rename(filesystem, path, f"{path.rpartition('/')[0]}/{name}"):
        raise OSError(f"{redacted(url)} could not be renamed ({redacted(why)}).")


def upload(url: str, options: StorageOptions, write: Callable[[int], object]) -> None:
    """`write` fills a temporary file, given its descriptor. A failure leaves the old object."""
    filesystem, path = locate(url, options)
    with tempfile.TemporaryDirectory() as folder:
        local = os.path.join(folder, "checkpoint")
        with open(local, "wb") as file:
            write(file.fileno())
        with _as_os_errors(url):
            if url.partition(":")[0] in _ATOMIC:
                filesystem.put_file(local, path)
                # A web server may answer any POST with success.
                if url.startswith("http") and _fresh_info(filesystem, path)["size"] != os.path.getsize(local):
                    raise ConnectionError("the server has not stored it")
                return
            filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
            temporary = f"{path}.{os.urandom(6).hex()}.tmp"
            try:
                filesystem.put_file(local, temporary)
            except BaseException:
                with contextlib.suppress(Exception):
                    filesystem.rm_file(temporary)
                raise
            why = _replace(filesystem, temporary, path)
    if why:
        kept = redacted(url) + temporary.removeprefix(path)
        raise OSError(
            f"{redacted(url)} could not be replaced ({redacted(why)}). The new checkpoint is whole, in {kept}."
        )


def _replace(filesystem: Any, temporary: str, path: str) -> str | None:
    """Returns why not, if it fails. HDFS, DBFS and SMB rename nothing over a file, so there the old one steps aside."""
    if filesystem.isdir(path):  # a rename would put the file inside it
        return "it is a folder"
    if (why := _rename(filesystem, temporary, path)) is None or not filesystem.exists(path):
        return why
    if _rename(filesystem, path, aside := temporary.removesuffix("tmp") + "old"):
        return why
    try:
        why = _rename(filesystem, temporary, path)
    finally:
        is_lost = not filesystem.exists(path) and _rename(filesystem, aside, path)
    if why is None:
        with contextlib.suppress(Exception):
            filesystem.rm_file(aside)
    return f"{why}, and the old one is now {aside}" if is_lost else why


def _rename(filesystem: Any, old: str, new: str) -> str | None:
    """Returns why not, if it fails. The outcome is looked up, as WebHDFS refuses in silence."""
    why = "the rename was refused"
    try:
        filesystem.mv(old, new)
    except Exception as error:  # it may be only the answer that has failed
        why = summarised(error)
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(Exception):
            return None if _has_moved(filesystem, old, new) else why
    return "its rename could not be confirmed"


def _has_moved(filesystem: Any, old: str, new: str) -> bool:
    try:  # `exists` would take any failure for absence
        _fresh_info(filesystem, old)
    except FileNotFoundError:
        return bool(_fresh_info(filesystem, new))
    return False


@contextlib.contextmanager
def _as_os_errors(url: str) -> Iterator[None]:
    """Each backend has errors of its own, which no caller could be expected to catch."""
    try:
        yield
    except FormatError:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        status = _status_of(cause)  # fsspec takes any failure of HTTP for an absent file
        if _is_absence(error, cause):  # the service's words may be a hint to log in
            raise FileNotFoundError(errno.ENOENT, _in_a_line(error), redacted(url)) from None
        if isinstance(cause, FileNotFoundError) or status in (404, 410):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), redacted(url)) from None
        refused = isinstance(cause, PermissionError) or status in (401, 403)
        message = f"{redacted(url)} could not be transferred ({type(cause).__name__}: {_in_a_line(cause)})."
        raise (PermissionError if refused else ConnectionError)(message) from None


def _status_of(error: BaseException) -> object:
    """The HTTP status behind an error, wherever its backend keeps that."""
    if str(error).startswith("Forbidden"):  # gcsfs
        return 403
    holders = (error, getattr(error, "response", None))
    found = (getattr(holder, name, None) for holder in holders for name in ("status", "status_code"))
    return next(filter(None, found), None) or getattr(error, "code", None)


def _in_a_line(error: BaseException) -> str:
    return printable(textwrap.shorten(redacted(str(error)), 500))


def _is_absence(error: Exception, cause: BaseException) -> bool:
    """Object stores give their own error as the cause of an honest `FileNotFoundError`."""
    return isinstance(error, FileNotFoundError) and type(cause).__module__.startswith(
        ("botocore", "gcsfs", "huggingface")
    )


def redacted(text: str) -> str:
    """Without the passwords and signatures of its URLs."""
    return re.sub(r"(?<=://)[^/@\s]*@|\?[^\s'\"]+", "", text)


class RemoteSource:
    """An object behind a URL, with a local copy of the parts that have been fetched."""

    def __init__(self, url: str, options: StorageOptions) -> None:
        self._url = url
        self._filesystem, self._path = locate(url, options)
        # The hub's backend would read 5 MB ahead of each range.
        self._exactly = {"cache_type": "none"} if url.startswith("hf:") else {}
        self._identity = self._current_identity()
        self.stamp = redacted(url), repr(self._identity)
        self._cache = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._cache_lock, self._fetch_lock = threading.Lock(), threading.Lock()
        self._edges: list[int] = []  # the starts and ends of what has been fetched, in order
        self._unchecked = False
        self.size: int = self._identity.get("size") or 0
        if not self.size:  # a server that does not say
            with _as_os_errors(url), self._filesystem.open(self._path, "rb") as stream:
                while chunk := stream.read(_REQUEST):
                    self._store(self.size, chunk)
                    self.size += len(chunk)

    def close(self) -> None:
        self._cache.close()

    def _current_identity(self) -> dict[str, Any]:
        with _as_os_errors(self._url):
            return _identity(_fresh_info(self._filesystem, self._path))

    def changed(self) -> bool:
        """Whether what was fetched may be a mixture of two objects."""
        try:
            self._unchecked = self._unchecked and self._current_identity() != self._identity
        except FileNotFoundError:
            return True
        return self._unchecked

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        merged: list[list[int]] = []
        for start, end in sorted((start, min(end, self.size)) for start, end in ranges):
            if merged and start <= merged[-1][1] + _LEAST:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        with self._fetch_lock:
            gaps = [gap for start, end in merged for gap in self._gaps(start, end)]
            requests = [
                (at, min(at + _REQUEST, end)) for start, end in gaps for at in range(start, end, _REQUEST)
            ]
            run_all(self._fetch, requests, _CONNECTIONS)

    def _gaps(self, start: int, end: int) -> list[tuple[int, int]]:
        with self._cache_lock:
            first, last = bisect.bisect_right(self._edges, start), bisect.bisect_left(self._edges, end)
            points = self._edges[first:last]
        # An even position among the edges is outside all that has been fetched.
        if first % 2 == 0:
            points.insert(0, start)
        if last % 2 == 0:
            points.append(end)
        return list(zip(points[::2], points[1::2])) if start < end else []

    def _fetch(self, request: tuple[int, int]) -> None:
        start, end = request
        self._unchecked = True
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                with _as_os_errors(self._url):
                    data = self._filesystem.cat_file(self._path, start=start, end=end, **self._exactly)
                if len(data) not in (end - start, self.size):  # a server without ranges sends it all
                    raise ConnectionError(f"{redacted(self._url)} sent a part of what was asked for.")
                return self._store(start if len(data) == end - start else 0, data)
            except OSError as error:
                if self.changed():
                    raise FormatError(CHANGED) from error
                self._unchecked = True
                if attempt == _ATTEMPTS or isinstance(error, (FileNotFoundError, PermissionError)):
                    raise
                time.sleep(0.05 * 2**attempt)
        return None

    def _store(self, start: int, data: bytes) -> None:
        end = start + len(data)
        with self._cache_lock:
            self._cache.seek(start)
            self._cache.write(data)
            first, last = bisect.bisect_left(self._edges, start), bisect.bisect_right(self._edges, end)
            self._edges[first:last] = [edge for edge, at in ((start, first), (end, last)) if at % 2 == 0]

    def read_into(self, buffer: memoryview, offset: int) -> None:
        end = offset + len(buffer)
        if end > self.size:
            raise truncated(end - self.size, at_least=True)
        if self._gaps(offset, end):
            self.prefetch([(offset, max(end, offset + _LEAST))])
        with self._cache_lock:
            self._cache.seek(offset)
            self._cache.readinto(buffer)

    def read(self, offset: int, nbytes: int) -> bytes:
        return read_bytes(self, offset, nbytes)
