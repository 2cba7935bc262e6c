"""URLs, against a real S3 server and a real HTTP server, both on loopback."""

import contextlib
import functools
import gzip
import hashlib
import re
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import portable_ckpt as pc
from portable_ckpt.cli import main

from support import Net, assert_same, python, refused, scrambled, servers, specimens, tree
from support.processes import on_ranks
from support.runs import at
from support.s3 import serving_s3

pytest.importorskip("s3fs")
# The servers and fsspec keep connections open between calls.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::DeprecationWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


class Handler(servers.Handler):
    def do_HEAD(self):
        self.respond(send=False)

    def do_POST(self):
        self.answer(200)

    def do_GET(self):
        self.server.before_get()
        self.respond(send=True)

    def respond(self, send):
        server, data = self.server, self.server.files.get(self.path.partition("?")[0])
        if data is None:
            return self.send_error(403 if "private" in self.path else 404)
        asked = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, end = (int(asked[1]), int(asked[2]) + 1) if asked else (0, len(data))
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", str(len(data[start:end])))
        self.send_header("ETag", hashlib.sha1(data[:4096]).hexdigest())
        self.end_headers()
        if send and end - start > 100_000 and server.drops > 0:
            server.drops -= 1
            end = start + 1000
        if send:
            server.sent.append((start, end))
            with contextlib.suppress(OSError):
                self.wfile.write(data[start:end])
        return None


@pytest.fixture
def web():
    with servers.serving(Handler, files={}, sent=[], ranges=True, drops=0, before_get=lambda: None) as server:
        yield server


def large():
    return nn.Linear(2500, 2000)


def test_only_what_is_needed_is_fetched_and_only_once(web):
    source, model = large(), large()
    web.files["/x.pt"] = pc.save({"ema": large(), "model": source})
    assert pc.inspect(f"{web.url}/x.pt").nbytes > 40_000_000
    assert sum(end - start for start, end in web.sent) < 20_000
    web.sent.clear()
    pc.load_into(model, f"{web.url}/x.pt", key="model")
    assert_same(model, source)
    ranges = sorted(web.sent)
    assert all(first[1] <= second[0] for first, second in zip(ranges, ranges[1:]))  # noqa: RUF007
    assert 20_000_000 < sum(end - start for start, end in ranges) < 20_050_000


def test_ranges_are_fetched_in_parallel(web):
    web.files["/x.pt"] = pc.save(large())
    meeting = threading.Barrier(2)

    def meet_another():
        with contextlib.suppress(threading.BrokenBarrierError):
            met.append(meeting.wait(0.3))
        meeting.reset()

    met, web.before_get = [], meet_another
    pc.load(f"{web.url}/x.pt")
    assert met


def test_a_server_without_ranges_is_asked_once(web):
    web.files["/x.pt"], web.ranges = pc.save(source := large()), False
    assert_same(pc.load(f"{web.url}/x.pt"), source)
    assert len(web.sent) == 1


@pytest.mark.parametrize("ranges", [True, False])
def test_dropped_connections_are_retried_and_then_reported(web, ranges, monkeypatch):
    source, model = large(), large()
    web.files["/x.pt"], web.ranges, web.drops = pc.save(source), ranges, 2
    before = model.bias.clone()
    assert_same(pc.load(f"{web.url}/x.pt"), source)
    web.drops = 1000
    monkeypatch.setattr(time, "monotonic", lambda real=time.monotonic: 30 * real())  # it gives up sooner
    with pytest.raises(OSError, match=r"x\.pt") as caught:
        pc.load_into(model, f"{web.url}/x.pt?signature=secret", verify=False)
    assert_same(model.bias, before)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("write", [pc.save, lambda model: specimens.stream(model.state_dict())])
def test_an_object_replaced_during_a_read_is_an_error(web, write):
    web.files["/x.pt"], other = write(large()), write(large())
    web.before_get = lambda: web.sent and web.files.update({"/x.pt": other})
    assert "changed while" in str(refused(large(), f"{web.url}/x.pt", pc.FormatError))


def test_a_server_that_stores_nothing_is_no_success(web):
    web.files["/old.pt"] = pc.save("an older one")
    for name in ("old", "new"):
        with pytest.raises(OSError, match=name):
            pc.save(torch.ones(99), f"{web.url}/{name}.pt")


def test_an_absent_object(web):
    with pytest.raises(FileNotFoundError):
        pc.load(f"{web.url}/x.pt")
    with pytest.raises(PermissionError, match="403") as caught:
        pc.load(f"{web.url}/private.pt?signature=secret")
    assert "secret" not in str(caught.value)


@pytest.fixture(scope="module")
def s3():
    with serving_s3() as options:
        yield options


def test_every_verb_on_s3(s3, tmp_path):
    import json

    import s3fs

    source, model, url = scrambled(Net()), Net(), "s3://bucket/runs/x.pt"
    pc.save(Net(), url, storage_options=s3)
    pc.save_async(source, url, storage_options=s3).result()
    pc.load_into(model, url, storage_options=s3)
    assert_same([model, pc.load(url, storage_options=s3)], [source, source])
    assert pc.diff(model, url, storage_options=s3).ok
    assert len(pc.inspect(url, storage_options=s3).tensors) == 11
    convert = ["convert", url, "s3://bucket/x.safetensors", "--storage-options", json.dumps(s3)]
    assert (main(convert), main(convert)) == (0, 2)

    specimens.SPECIMENS["Hugging Face folder of safetensors shards"]("hub")
    pc.save(specimens.state(), "sharded", sharded=True)
    for folder in ("hub", "sharded"):
        s3fs.S3FileSystem(**s3).put(str(tmp_path / folder), f"bucket/{folder}", recursive=True)
        assert_same(pc.load(f"s3://bucket/{folder}", storage_options=s3), specimens.state())


def test_lightning_prunes_checkpoints_in_the_store_that_it_saved_them_to(s3):
    pytest.importorskip("lightning")
    from portable_ckpt.lightning import PortableCheckpointIO

    plugin, url = PortableCheckpointIO(storage_options=s3), "s3://bucket/pruned.ckpt"
    plugin.save_checkpoint({"epoch": 1}, url)
    assert plugin.load_checkpoint(url) == {"epoch": 1}
    plugin.remove_checkpoint(url)
    with pytest.raises(FileNotFoundError):
        plugin.load_checkpoint(url)


def test_a_failed_upload_leaves_the_old_object(s3, monkeypatch):
    from moto.s3.exceptions import AccessForbidden
    from moto.s3.models import S3Backend

    url, real = "s3://bucket/old.pt", S3Backend.upload_part
    pc.save("old", url, storage_options=s3)

    def refuse_the_second(self, bucket, upload, number, value):
        if int(number) > 1:
            raise AccessForbidden("no")
        return real(self, bucket, upload, number, value)

    monkeypatch.setattr(S3Backend, "upload_part", refuse_the_second)
    with pytest.raises(OSError):
        pc.save(torch.zeros(30_000_000), url, storage_options=s3)
    assert pc.load(url, storage_options=s3) == "old"
    assert not unfinished_uploads(s3)


def test_a_backend_whose_uploads_are_not_atomic_goes_through_a_temporary_name(tmp_path):
    for value in (1, 2):
        pc.save(value, f"local://{tmp_path}/new/x.pt")
    assert ([path.name for path in (tmp_path / "new").iterdir()], pc.load(f"file://{tmp_path}/new/x.pt")) == (
        ["x.pt"],
        2,
    )


def unfinished_uploads(s3):
    import s3fs

    return s3fs.S3FileSystem(**s3).list_multipart_uploads("bucket")


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors"])
@pytest.mark.parametrize("dtype", [None, torch.half], ids=str)
def test_parts_go_up_together_from_memory(s3, name, dtype, monkeypatch):
    import s3fs
    from moto.s3.models import S3Backend

    def after_meeting_another(*arguments, real=S3Backend.upload_part):
        with contextlib.suppress(threading.BrokenBarrierError):
            met.append(meeting.wait(2))
        meeting.abort()
        return real(*arguments)

    def only_for_the_server(make, *arguments, **options):
        assert not sys._getframe(1).f_globals["__name__"].startswith("portable_ckpt")
        return make(*arguments, **options)

    met, meeting, filesystem = [], threading.Barrier(2), s3fs.S3FileSystem(**s3)
    model = tree(
        a=large(), gaps=torch.randn(900, 1400)[:, ::2], b=Net(), shared=nn.Linear(900, 900).share_memory()
    )
    pc.save(model, name, dtype=dtype)
    filesystem.ls("bucket")
    monkeypatch.setattr(S3Backend, "upload_part", after_meeting_another)
    for maker in ("TemporaryFile", "NamedTemporaryFile", "TemporaryDirectory", "mkstemp"):
        monkeypatch.setattr(tempfile, maker, functools.partial(only_for_the_server, getattr(tempfile, maker)))
    pc.save(model, f"s3://bucket/{dtype}{name}", dtype=dtype, storage_options=s3)
    assert met
    assert f"bucket/{dtype}{name}" in filesystem.ls("bucket")
    assert filesystem.cat_file(f"bucket/{dtype}{name}") == Path(name).read_bytes()


def test_an_interrupted_upload_leaves_no_parts(s3):
    def interrupt(done, total):
        if done > total * 0.8:
            assert unfinished_uploads(s3)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pc.save(large(), "s3://bucket/interrupted.pt", storage_options=s3, progress=interrupt)
    assert not unfinished_uploads(s3)
    with pytest.raises(FileNotFoundError):
        pc.load("s3://bucket/interrupted.pt", storage_options=s3)


@pytest.mark.parametrize("earlier_save", [True, False])
def test_an_upload_that_is_pending_at_exit_lands(s3, earlier_save):
    s3 = s3 | {
        "endpoint_url": s3["endpoint_url"].replace("127.0.0.1", "localhost")
    }  # a look-up needs a thread
    code = f"""
        import torch, portable_ckpt as pc
        if {earlier_save}:
            pc.save(1, "s3://bucket/late.pt", storage_options={s3})
        pc.save_async(torch.ones(9_000_000 + {earlier_save}), "s3://bucket/late.pt", storage_options={s3})
    """
    python(
        code
        + f"    import atexit; atexit.register(pc.save_async, 7, 's3://bucket/later.pt', storage_options={s3})"
    )
    assert pc.load("s3://bucket/later.pt", storage_options=s3) == 7
    assert pc.load("s3://bucket/late.pt", storage_options=s3).sum() == 9_000_000 + earlier_save


def seeded():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(700, 701) for _ in range(6)))


def load_together(url, sharded):
    model = scrambled(seeded())
    if sharded:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    pc.load_into(model, url, group=dist.group.WORLD)
    assert_same(
        {key: x.full_tensor() if sharded else x for key, x in model.state_dict().items()},
        seeded().state_dict(),
    )


@pytest.mark.parametrize("kind", ["zip", "shards", "gzip", "no ranges"])
def test_a_group_is_served_the_file_once(web, kind):
    data, web.ranges = pc.save(seeded()), kind != "no ranges"
    web.files["/x.pt"] = data = gzip.compress(data, 0) if kind == "gzip" else data
    on_ranks(4, load_together, f"{web.url}/x.pt", kind == "shards")
    assert 1 <= sum(end - start for start, end in web.sent) / len(data) < 1.02


def load_unlike(url):
    rank, group = dist.get_rank(), dist.group.WORLD
    pc.load_into(model := nn.Linear(999, 999), f"{url}/{rank // 2}.pt", group=group)
    assert model.weight.unique().tolist() == [rank // 2]
    pc.load_into(model, "local.pt" if rank == 0 else f"{url}/1.pt", group=group)
    assert model.weight.unique().tolist() == [1]
    for name, error in (("absent", "absent.pt"), ("damaged", "checksum")):
        assert error in str(refused(model, f"{url}/{name}.pt", pc.CheckpointError, group=group))
    assert "rank 1" in str(refused(nn.Linear(2, 2) if rank == 1 else model, f"{url}/0.pt", group=group))


def test_ranks_with_other_files_and_failures_keep_in_step(web):
    for value in (0, 1):
        pc.save({"weight": torch.full((999, 999), float(value)), "bias": torch.ones(999)}, "local.pt")
        web.files[f"/{value}.pt"] = data = Path("local.pt").read_bytes()
    web.files["/damaged.pt"] = data[:99_999] + b"x" + data[100_000:]
    on_ranks(3, load_unlike, web.url)


def load_own_copy(url):
    rank, model = dist.get_rank(), nn.Linear(99, 99)
    for f, options in (("memory://x.pt", None), (url, {"params": {"rank": rank}})):
        pc.save({"weight": torch.full((99, 99), float(rank)), "bias": torch.ones(99)}, "memory://x.pt")
        pc.load_into(model, f, group=dist.group.WORLD, storage_options=options)
        assert model.weight.unique().tolist() == [rank]


def test_one_url_may_mean_another_file_to_each_rank():
    class ByRank(servers.Handler):
        def do_GET(self):
            self.answer(200, files[int(self.path[-1])])

        do_HEAD = do_GET

    files = [pc.save({"weight": torch.full((99, 99), rank), "bias": torch.ones(99)}) for rank in (0.0, 1.0)]
    with servers.serving(ByRank) as server:
        on_ranks(2, load_own_copy, f"{server.url}/x.pt")


def test_a_part_that_is_sent_again_is_sent_whole(s3, monkeypatch):
    from moto.s3.exceptions import S3ClientError
    from moto.s3.models import S3Backend

    class Mismatch(S3ClientError):
        code = 400

    def refuse_each_once(self, bucket, upload, number, value, real=S3Backend.upload_part):
        if number not in seen:
            seen.add(number)
            raise Mismatch("XAmzContentSHA256Mismatch", "it was damaged on its way")
        return real(self, bucket, upload, number, value)

    seen = set()
    monkeypatch.setattr(S3Backend, "upload_part", refuse_each_once)
    pc.save(model := large(), "s3://bucket/again.pt", storage_options=s3)
    assert len(seen) == 4
    assert_same(pc.load("s3://bucket/again.pt", storage_options=s3), model)


def test_a_client_that_is_not_to_be_reused_is_not(s3):
    from portable_ckpt._storage.remote import for_transfers

    first, second = (for_transfers("s3://bucket", s3 | {"skip_instance_cache": True})[0] for _ in range(2))
    assert first is not second


@pytest.mark.parametrize("how", ["drop", 503, 429])
@pytest.mark.parametrize("first_refused", [0, 2, 4])
def test_a_read_outlasts_a_short_outage_at_any_request(how, first_refused):
    class Unsteady(Handler):
        def respond(self, send):
            times.append(time.monotonic())
            if len(times) <= first_refused or times[-1] > times[first_refused] + 0.3:
                return super().respond(send)
            return None if how == "drop" else self.send_error(how)

    times, files = [], {"/x.pt": pc.save(model := nn.Linear(500, 500))}
    with servers.serving(Unsteady, files=files, sent=[], ranges=True, drops=0, before_get=list) as server:
        assert_same(pc.load(f"{server.url}/x.pt"), model)
    assert len(times) > first_refused + 1


SIGNED = "/x.pt?name=inline%3B%20filename%2A%3DUTF-8%27%27x.pt&scope=a::b'c&Signature=secret"


class Signed(servers.Handler):
    """Like a bucket, it serves a URL only as it was signed, and only for GET. It is a proxy too."""

    data = pc.save(nn.Linear(2, 2))

    def do_GET(self):
        if self.path == "/go":
            return self.answer(302, headers={"Location": SIGNED})
        if self.path == "/sloppy":
            return self.answer(302, headers={"Location": "/a b.pt", "Set-Cookie": "a=" + "b" * 9000})
        is_allowed = self.path in (SIGNED, "/a%20b.pt") or self.path.startswith("http://")
        return self.answer(200, self.data) if is_allowed else self.answer(403)

    def do_HEAD(self):
        self.answer(403)


def test_what_urllib_fetches_loads(monkeypatch):
    with servers.serving(Signed) as server, socket.socket() as deaf:
        for path in (SIGNED, "/go", "/sloppy", "/a b.pt"):
            assert list(pc.load(server.url + path)) == ["weight", "bias"]
        deaf.bind(("127.0.0.1", 0))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", server.url)
        assert "bias" in pc.load(f"http://127.0.0.1:{deaf.getsockname()[1]}/x.pt")


def test_no_message_repeats_a_signature(capsys):
    pc.save(tree(net=nn.Linear(2, 2)), "local.pt")
    with servers.serving(Signed) as server:
        url = server.url + SIGNED
        said = [str(refused(tree(net=nn.Linear(2, 2)), url)), str(pc.diff("local.pt", url))]
        assert "load_into(model, f, " in said[0]
        with pytest.raises(PermissionError) as caught:
            pc.load(url + "2")
        for command in (["diff", "local.pt", url], ["verify", url, url + "2"], ["verify", url, "--json"]):
            main(command)
    assert "secret" not in "".join([*said, str(caught.value), *capsys.readouterr()])


@pytest.mark.parametrize("root", ["memory://literal", "s3://bucket/literal"])
def test_a_runs_paths_are_literal(s3, root):
    import fsspec

    options = s3 if root.startswith("s3") else {}
    for name, keep in (("seed1", None), ("seed[1]", 2), ("seed*", 2)):
        with pc.Run(f"{root}/{name}", keep=keep, storage_options=options) as run:
            for step in (1, 2, 3):
                run.save(at(step), step)
            if keep:
                run.resume(at(0), step=2)
                run.save(at(2), 2)
    filesystem, path = fsspec.core.url_to_fs(root, **options)
    filesystem.invalidate_cache()
    left = {
        name: sorted(each.rpartition("-0000000")[2] for each in filesystem.ls(f"{path}/{name}", detail=False))
        for name in ("seed1", "seed[1]", "seed*")
    }
    assert left["seed1"] == ["1.pt", "2.pt", "3.pt"]
    assert left["seed[1]"] == left["seed*"] == ["2.pt", "3.pt.rolled-back"]


def test_a_refusal_to_remove_is_logged(s3, monkeypatch, caplog):
    from moto.s3.exceptions import AccessForbidden
    from moto.s3.models import S3Backend

    def refuse(*_, **__):
        raise AccessForbidden("no")

    monkeypatch.setattr(S3Backend, "delete_object", refuse)
    with pc.Run("s3://bucket/append-only", keep=1, storage_options=s3) as run:
        for step in (1, 2, 3):
            run.save(at(step), step)
    assert caplog.text.count("could not be removed") == 3
