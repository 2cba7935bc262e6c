"""A real S3 server on loopback, with one bucket."""

import asyncio
import contextlib

import pytest


@contextlib.contextmanager
def serving_s3():
    """Yield the storage options that lead to it."""
    import fsspec.asyn
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    options = {
        "key": "test",
        "secret": "test",
        "endpoint_url": endpoint,
        "client_kwargs": {"region_name": "eu-west-1"},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        from moto.core.base_backend import BackendDict

        BackendDict.reset()  # all servers of one process share their buckets
        s3fs.S3FileSystem(**options).mkdir("bucket")
        yield options
    # The other parts of an upload that failed are still being sent. They would go on retrying, during later tests.
    fsspec.asyn.sync(fsspec.asyn.get_loop(), _cancel_other_tasks)
    server.stop()


async def _cancel_other_tasks():
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
