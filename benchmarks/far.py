"""The cases on far storage, which is simulated: a bucket, and a network mount."""

import contextlib
import http.client
import importlib.util
import math
import os
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist

import portable_ckpt as pc
from portable_ckpt._transfer.memory import allocate, as_buffer

import bucket
import mount
from harness import Row, check, clear, gpt2, in_ranks, peak_memory, race, touch_free_memory
from peers import LOADERS, SAVERS, load_runai, load_tensorizer

CLOSE = 1 / 1.15
WIDTHS = (16, 32, 64)  # the numbers of connections that a bare transfer tries
OBSTORE = "obstore, bytes alone"
LINKS = {"a link of 2.5 Gbit/s": 312e6, "no limit in all": math.inf}


def in_parallel(work, memory, width):
    """Call `work(number, start, part)` on equal parts, one for each connection."""
    size = -(-len(memory) // width)
    with ThreadPoolExecutor(width) as pool:
        list(pool.map(lambda n: work(n, n * size, memory[n * size : (n + 1) * size]), range(width)))


def request(address, method, path, into=None, **arguments):
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request(method, path, **arguments)
        answer = connection.getresponse()
        return answer.read() if into is None else answer.readinto(into)


def bare_get(address, memory, width):
    def get(_, start, part):
        request(
            address, "GET", "/bucket/ours", part, headers={"Range": f"bytes={start}-{start + len(part) - 1}"}
        )

    in_parallel(get, memory, width)


def bare_put(address, memory, width):
    path = (
        "/bucket/bare?uploadId="
        + re.search(r"\d+", request(address, "POST", "/bucket/bare?uploads").decode())[0]
    )
    in_parallel(
        lambda n, _, part: request(address, "PUT", f"{path}&partNumber={n}", body=part), memory, width
    )
    request(address, "POST", path)


def bare_read(path, memory, width):
    with open(path, "rb") as file:
        in_parallel(lambda _, start, part: os.preadv(file.fileno(), [part], start), memory, width)


def with_best_bare(figures):
    widths = {width: figures.pop(width) for width in WIDTHS}
    return figures | {"bare transfer": min(widths.values())}


def room_for(model):
    nbytes = sum(tensor.nbytes for tensor in model.parameters())
    return as_buffer(allocate(nbytes).fill_(1), nbytes)


def racing_loads(loaders, model, target):
    figures = race(
        loaders,
        rounds=5,
        seconds=120,
        before=lambda _: (clear(target), touch_free_memory(model)),
        after=lambda name, _: name in (*WIDTHS, OBSTORE) or check(target, model),
    )
    return with_best_bare(figures)


def credentials(address):
    """For every client: this endpoint, dummy keys, and no look-up of metadata."""
    return mock.patch.dict(os.environ, {
        "AWS_ENDPOINT_URL": f"http://{address}", "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_REGION": "eu-west-1", "AWS_EC2_METADATA_DISABLED": "true", "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
        "RUNAI_STREAMER_S3_ENDPOINT": f"http://{address}",
    })  # fmt: skip


def on_a_bucket():
    model, target = gpt2(), gpt2()
    for label, link in LINKS.items():
        with bucket.serving(link) as (address, _), credentials(address):
            yield from _bucket_rows(
                f"simulated bucket, {label}", address, model, target, CLOSE if link < math.inf else 1 / 1.5
            )


def by_connector(address, model, target):
    """A save and a load through s3torchconnector, which has AWS's native client."""
    from s3torchconnector import S3Checkpoint, S3ClientConfig

    config = S3ClientConfig(force_path_style=True)
    bucket = S3Checkpoint("eu-west-1", endpoint=f"http://{address}", s3client_config=config)

    def save():
        with bucket.writer("s3://bucket/connector") as file:
            torch.save(model.state_dict(), file)

    def load():
        with bucket.reader("s3://bucket/connector") as file:
            target.load_state_dict(torch.load(file, weights_only=True))

    return save, load


def by_obstore(address, memory):
    """The bytes alone, up and down, through another native client."""
    import obstore

    store = obstore.store.S3Store("bucket", endpoint=f"http://{address}", client_options={"allow_http": True})

    def put():
        with obstore.open_writer(store, "obstore", buffer_size=5 << 20, max_concurrency=32) as file:
            for at in range(0, len(memory), 4 << 20):
                file.write(memory[at : at + (4 << 20)])

    def get(_, start, part):
        part[:] = obstore.get_range(store, "obstore", start=start, length=len(part))

    return put, partial(in_parallel, get, memory, 64)


def _bucket_rows(label, address, model, target, closeness):
    import s3fs

    options, memory = {"endpoint_url": f"http://{address}"}, room_for(model)
    s3 = s3fs.S3FileSystem(**options)

    def torch_save():
        with s3.open("bucket/torch", "wb") as file:
            torch.save(model.state_dict(), file)

    def torch_load():
        with s3.open("bucket/torch") as file:
            target.load_state_dict(torch.load(file, weights_only=True))

    savers = {
        "ours": partial(pc.save, model, "s3://bucket/ours", storage_options=options),
        "torch": torch_save,
    }
    natives = {}
    if importlib.util.find_spec("s3torchconnector"):
        natives["s3torchconnector"] = by_connector(address, model, target)
    if importlib.util.find_spec("obstore"):
        natives[OBSTORE] = by_obstore(address, memory)
    targets = {"bare transfer": closeness, "torch": 1, "s3torchconnector": 1, "Run:ai": 1, "tensorizer": 1}
    savers |= {name: save for name, (save, _) in natives.items()}
    savers |= {width: partial(bare_put, address, memory, width) for width in WIDTHS}
    figures = race(savers, rounds=5, seconds=120, before=lambda _: touch_free_memory(model))
    yield Row(f"{label}, `save`", with_best_bare(figures), targets)

    loaders = {
        "ours": partial(pc.load_into, target, "s3://bucket/ours", storage_options=options),
        "torch": torch_load,
    }
    loaders |= {name: load for name, (_, load) in natives.items()}
    loaders |= {width: partial(bare_get, address, memory, width) for width in WIDTHS}
    if importlib.util.find_spec("runai_model_streamer_s3"):
        SAVERS["safetensors"](model, "safetensors")
        s3.put_file("safetensors", "bucket/x.safetensors")
        loaders["Run:ai"] = partial(load_runai, target, "s3://bucket/x.safetensors")
    if "tensorizer" in SAVERS:
        SAVERS["tensorizer"](model, "tensorizer")
        s3.put_file("tensorizer", "bucket/tensorizer")
        loaders["tensorizer"] = partial(
            load_tensorizer, target, f"http://{address}/bucket/tensorizer", num_readers=32
        )
    yield Row(f"{label}, `load_into`", racing_loads(loaders, model, target), targets)


def from_memory_and_in_a_group():
    with bucket.serving() as (address, served), credentials(address):
        save = "pc.save({}, 's3://bucket/ours', storage_options={{'endpoint_url': 'http://" + address + "'}})"
        peak = peak_memory(save.format("model"), setup=save.format(0))
        yield Row("extra peak memory, `save` to S3", {"ours": peak}, below=256, unit="MB")
        with urllib.request.urlopen(
            urllib.request.Request(f"http://{address}/bucket/ours", method="HEAD")
        ) as head:
            size, served.value = int(head.headers["Content-Length"]), 0
        in_ranks(4, _load_in_group, f"http://{address}/bucket/ours")
        yield Row(
            "a URL loaded by 4 ranks, served", {"ours": served.value / size}, below=1.1, unit="times the file"
        )


def _load_in_group(url):
    pc.load_into(gpt2(), url, group=dist.group.WORLD)


def on_a_mount():
    model, target = gpt2(), gpt2()
    names = [name for name in ("ours", "torch", "safetensors", "Run:ai") if name in LOADERS]
    memory = room_for(model)
    os.mkdir("near")
    for file in {LOADERS[name][0] for name in names}:
        SAVERS[file](model, f"near/{file}")
    with mount.mounted("near", "far") as works:
        if works:
            loaders = {name: partial(LOADERS[name][1], target, f"far/{LOADERS[name][0]}") for name in names}
            loaders |= {width: partial(bare_read, "far/ours", memory, width) for width in WIDTHS}
            targets = {"bare transfer": CLOSE, "torch": 1, "Run:ai": 1}
            yield Row("simulated network mount, `load_into`", racing_loads(loaders, model, target), targets)
