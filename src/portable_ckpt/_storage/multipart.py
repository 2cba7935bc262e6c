"""Uploading to S3 from memory, in parts that go up together. The object appears only once it is whole."""

from __future__ import annotations

import asyncio
import contextlib
import io
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from .remote import StorageOptions, as_os_errors, for_transfers, forget, is_s3, locate

_LEAST_PART, _MOST_PARTS = 5 << 20, 9_900  # S3's limits, with room for a zip's directory
_MEMORY = 90 << 20  # for the parts that are on their way. The client makes a copy of each.


def suits(url: str, options: StorageOptions) -> bool:
    return is_s3(locate(url, options)[0])


@contextlib.contextmanager
def uploading(url: str, options: StorageOptions, nbytes: int) -> Iterator[Upload]:
    """Yield an upload of about so many bytes. If the block fails, the old object stays, and no part does."""
    upload = Upload(url, options, nbytes)
    try:
        yield upload
        upload.complete()
    except BaseException:
        upload.abort()
        raise


class Upload:
    """An object that is written roughly in order, each byte once. A part sets off as soon as it is full."""

    def __init__(self, url: str, options: StorageOptions, nbytes: int) -> None:
        self._url, self._options = url, options
        self._filesystem, path = for_transfers(url, options)
        bucket, key, _ = self._filesystem.split_path(path)
        self._object: dict[str, str] = {"Bucket": bucket, "Key": key}
        self._size = max(_LEAST_PART, -(-nbytes // _MOST_PARTS))
        self._filling: dict[int, tuple[io.BytesIO, int]] = {}  # by number, each with the bytes that it has
        self._sent: dict[int, Future[Any]] = {}
        self._on_their_way: set[Future[Any]] = set()

    def write(self, data: bytes | bytearray | memoryview, position: int) -> None:
        data = memoryview(data)
        while data:
            number, at = divmod(position, self._size)
            part, filled = self._filling.pop(number, (io.BytesIO(), 0))
            part.seek(at)
            count = part.write(data[: self._size - at])
            if filled + count == self._size:
                self._send(number, part)
            else:
                self._filling[number] = part, filled + count
            data, position = data[count:], position + count

    def complete(self) -> None:
        if not self._sent:
            self._call("put_object", Body=self._filling.pop(0)[0].getvalue())
        else:
            for number in list(self._filling):
                self._send(number, self._filling.pop(number)[0])
            self._wait_until(0)
            tags = [{"PartNumber": n + 1, "ETag": self._sent[n].result()["ETag"]} for n in sorted(self._sent)]
            self._call("complete_multipart_upload", MultipartUpload={"Parts": tags})
        forget(self._url, self._options)

    def abort(self) -> None:
        """A part that arrived afterwards might be kept, so they are all waited for."""
        self._filling.clear()
        try:
            wait(self._sent.values())
        finally:
            if "UploadId" in self._object:
                with contextlib.suppress(OSError):  # the first error is the one to raise
                    self._call("abort_multipart_upload")

    def _send(self, number: int, part: io.BytesIO) -> None:
        if "UploadId" not in self._object:
            self._object["UploadId"] = self._call("create_multipart_upload")["UploadId"]
        self._wait_until(max(1, _MEMORY // self._size - 1))
        # Not as a stream: s3fs would retry from its end, and S3 accepts a last part that is empty.
        request = self._filesystem._call_s3(
            "upload_part", PartNumber=number + 1, Body=part.getvalue(), **self._object
        )
        self._sent[number] = asyncio.run_coroutine_threadsafe(request, self._filesystem.loop)
        self._on_their_way.add(self._sent[number])

    def _wait_until(self, most: int) -> None:
        """Until at most so many parts are on their way. Raises the failure of any that has ended."""
        while len(self._on_their_way) > most:
            ended, self._on_their_way = wait(self._on_their_way, return_when=FIRST_COMPLETED)
            with as_os_errors(self._url):
                for part in ended:
                    part.result()

    def _call(self, method: str, **arguments: Any) -> Any:
        with as_os_errors(self._url):
            return self._filesystem.call_s3(method, **self._object, **arguments)
