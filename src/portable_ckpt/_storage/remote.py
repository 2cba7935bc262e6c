"""Finding, listing and replacing objects behind a URL, through fsspec, with the system's kinds of error."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import string
import tempfile
import textwrap
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from .._core.errors import FormatError, import_extra, printable, summarised
from . import forks

StorageOptions = Mapping[str, Any] | None

T = TypeVar("T")

MOST_REQUESTS = 64  # at once. A service limits the rate of each connection.

_PASSWORD = r"(?<=://)[^/@\s]*@"
_OUTAGE = 6  # seconds for which a request that fails is tried again
_ATTEMPTS = 4  # to confirm a rename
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
    """The file system of a URL, and the path within it."""
    core = import_extra("fsspec.core", "remote", "A URL")
    try:
        if url.startswith(("http://", "https://")):  # `url_to_fs` would take a "::" for a chain of URLs
            filesystem, path = core.get_filesystem_class("http")(**_web_options(url, options or {})), url
        else:
            filesystem, path = core.url_to_fs(url, **(options or {}))
    except TypeError as error:
        raise ValueError(f"The storage options do not suit {shown(url)}: {error}") from error
    if filesystem.async_impl and not threading.main_thread().is_alive():
        from .inline_executor import InlineExecutor

        filesystem.loop.set_default_executor(InlineExecutor())
    return filesystem, path


def is_s3(filesystem: Any) -> bool:
    """Whether it is s3fs itself, and neither a cache around that nor another backend for its URLs."""
    return hasattr(type(filesystem), "call_s3")


def for_transfers(url: str, options: StorageOptions) -> tuple[Any, str]:
    """As `locate`, but with room for our requests: by default, S3's client keeps ten connections."""
    filesystem, path = locate(url, options)
    if is_s3(filesystem):
        config = {"max_pool_connections": MOST_REQUESTS, **filesystem.config_kwargs}
        filesystem = type(filesystem)(
            **{**(options or {}), **filesystem.storage_options, "config_kwargs": config}
        )
    return filesystem, path


def forget(url: str, options: StorageOptions) -> None:
    """After a change. fsspec shares a file system, and so its listings, with callers who have the same options."""
    filesystem, path = locate(url, options)
    filesystem.invalidate_cache(path)


def _forget(filesystem: Any, path: str) -> None:
    """Backends answer from the listings that they remember, and not all forget the parent's when asked to."""
    filesystem.invalidate_cache(path)
    filesystem.dircache.pop(path.rstrip("/").rpartition("/")[0], None)


def _fresh_info(filesystem: Any, path: str) -> dict[str, Any]:
    _forget(filesystem, path)
    return dict(filesystem.info(path))


def retried(url: str, request: Callable[[], T]) -> T:
    """Make a request that changes nothing, and make it again for as long as a short outage lasts."""
    pause, deadline = 0.1, None
    while True:
        try:
            with as_os_errors(url):
                return request()
        except ConnectionError:
            deadline = deadline or time.monotonic() + _OUTAGE
            if time.monotonic() >= deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 1)


def identity_at(url: str, filesystem: Any, path: str) -> dict[str, Any]:
    return _identity(retried(url, lambda: _fresh_info(filesystem, path)))


def exists(url: str, options: StorageOptions) -> bool:
    try:
        identity_at(url, *locate(url, options))
    except FileNotFoundError:
        return False
    return True


def look_up(url: str, options: StorageOptions) -> list[str] | dict[str, Any]:
    """The names in a folder, or the identity of a file."""
    filesystem, path = locate(url, options)
    info = retried(url, lambda: _fresh_info(filesystem, path))
    return list(listing(url, options)) if info["type"] == "directory" else _identity(info)


def listing(url: str, options: StorageOptions) -> dict[str, dict[str, Any]]:
    """By name, the size of each entry of a folder, and whatever tells one version of it from another."""
    filesystem, path = locate(url, options)
    _forget(filesystem, path)
    entries = retried(url, lambda: filesystem.ls(path, detail=True))
    return {each["name"].rstrip("/").rpartition("/")[2]: _identity(each) for each in entries}


def _identity(info: Mapping[str, Any]) -> dict[str, Any]:
    return {name: info[name] for name in _IDENTITY if name in info}


def remove(url: str, options: StorageOptions) -> None:
    filesystem, path = locate(url, options)
    with as_os_errors(url):
        _remove_file(filesystem, path)


def _remove_file(filesystem: Any, path: str) -> None:
    """`rm` would take the path for a glob pattern, and s3fs's would hide a refusal."""
    try:
        filesystem.rm_file(path)
    except NotImplementedError:  # DBFS has only `rm`, which takes its path literally
        filesystem.rm(path)


def rename(url: str, name: str, options: StorageOptions) -> None:
    """Within its folder."""
    filesystem, path = locate(url, options)
    if why := _rename(filesystem, path, f"{path.rpartition('/')[0]}/{name}"):
        raise OSError(f"{shown(url)} could not be renamed ({redacted(why)}).")


def upload(url: str, options: StorageOptions, write: Callable[[int], object]) -> None:
    """`write` fills a temporary file, given its descriptor. A failure leaves the old object."""
    filesystem, path = locate(url, options)
    with tempfile.TemporaryDirectory() as folder:
        local = os.path.join(folder, "checkpoint")
        with open(local, "wb", opener=forks.opener) as file:
            write(file.fileno())
        with as_os_errors(url):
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
                    _remove_file(filesystem, temporary)
                raise
            why = _replace(filesystem, temporary, path)
    if why:
        kept = shown(url) + temporary.removeprefix(path)
        raise OSError(
            f"{shown(url)} could not be replaced ({redacted(why)}). The new checkpoint is whole, in {kept}."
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
            _remove_file(filesystem, aside)
    return f"{why}, and the old one is now {aside}" if is_lost else why


def _rename(filesystem: Any, old: str, new: str) -> str | None:
    """Returns why not, if it fails. The outcome is looked up, as WebHDFS refuses in silence."""
    why = "the rename was refused"
    try:
        if _renames_by_copying(filesystem):
            filesystem.cp_file(old, new)
            _remove_file(filesystem, old)
        else:
            filesystem.mv(old, new)
    except Exception as error:  # it may be only the answer that has failed
        why = summarised(error)
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(Exception):
            return None if _has_moved(filesystem, old, new) else why
    return "its rename could not be confirmed"


def _renames_by_copying(filesystem: Any) -> bool:
    """Whether its `mv` is a copy and a removal, which take their paths for glob patterns."""
    return bool(filesystem.async_impl or type(filesystem).mv.__module__ == "fsspec.spec")


def _has_moved(filesystem: Any, old: str, new: str) -> bool:
    try:  # `exists` would take any failure for absence
        _fresh_info(filesystem, old)
    except FileNotFoundError:
        return bool(_fresh_info(filesystem, new))
    return False


@contextlib.contextmanager
def as_os_errors(url: str) -> Iterator[None]:
    """Each backend has errors of its own, which no caller could be expected to catch."""
    try:
        yield
    except FormatError:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        status = _status_of(cause)  # fsspec takes any failure of HTTP for an absent file
        if _is_absence(error, cause):  # the service's words may be a hint to log in
            raise FileNotFoundError(errno.ENOENT, _in_a_line(error), shown(url)) from None
        if isinstance(cause, FileNotFoundError) or status in (404, 410):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), shown(url)) from None
        refused = isinstance(cause, PermissionError) or status in (401, 403)
        message = f"{shown(url)} could not be transferred ({type(cause).__name__}: {_in_a_line(cause)})."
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


def shown(url: str) -> str:
    """A URL as messages show it: without its password, and without its query, which may hold a signature."""
    path, _, query = url.partition("?")
    return re.sub(_PASSWORD, "", path if "=" in query or re.search("https?://", path) else url)


def redacted(text: str) -> str:
    """A message of another library, without the passwords and queries of the URLs in it."""
    return re.sub(_PASSWORD + r"|\?\S*[^\s'\",.)]", "", text)


def _web_options(url: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The caller's storage options, over our defaults."""
    given = given.get(url.partition(":")[0], given)  # fsspec also takes options under the protocol's name
    return {
        "encoded": url.isascii(),  # a signature covers the URL exactly as it is spelled
        **given,
        "client_kwargs": _client_options() | (given.get("client_kwargs") or {}),
        "headers": {"Accept-Encoding": "identity", **(given.get("headers") or {})},
    }


@functools.cache
def _client_options() -> dict[str, Any]:
    aiohttp: Any = import_extra("aiohttp", "remote", "A web URL")

    class Request(aiohttp.ClientRequest):  # type: ignore[misc]
        """A request that quotes only what no URL may hold, such as a space in a redirect."""

        def __init__(self, method: str, url: Any, *arguments: Any, **options: Any) -> None:
            legal = urllib.parse.quote(str(url), string.punctuation, errors="surrogateescape")
            super().__init__(method, type(url)(legal, encoded=True), *arguments, **options)

    return {
        "trust_env": True,  # use $https_proxy
        "requote_redirect_url": False,
        "request_class": Request,
        "max_field_size": 1 << 16,
        "timeout": aiohttp.ClientTimeout(sock_connect=30, sock_read=300),  # no limit while bytes arrive
    }
