"""Options under which fsspec's web client fetches whatever urllib, and so `torch.hub`, does."""

from __future__ import annotations

import functools
import string
import urllib.parse
from collections.abc import Mapping
from typing import Any

from .._core.errors import import_extra


def options_for(url: str, given: Mapping[str, Any]) -> dict[str, Any]:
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
