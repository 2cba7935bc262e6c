"""`sync=False` leaves out the wait for the disk, and nothing else."""

import errno
import functools
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import assert_same

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems sync by other calls")


@pytest.fixture
def events(monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda fd: seen.append(("sync", os.fstat(fd).st_ino)))
    # `os` has no such call, so it is watched where it enters the C library.
    monkeypatch.setattr(
        "portable_ckpt._storage.system.start_writeback", lambda *_: seen.append(("start", ""))
    )
    return seen


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("x.pt", {}),
        ("x.safetensors", {}),
        ("x", {"sharded": True}),
        ("x", {"_disable_byteorder_record": True}),
    ],
)
def test_nothing_waits_for_the_disk_and_the_checkpoint_is_the_same(name, options, events):
    for model in (nn.Linear(999, 999), nn.Linear(999, 999)):
        pc.save(model, f"new/{name}", sync=False, **options)
    assert (events, os.listdir("new"), pc.inspect(f"new/{name}").checksummed) == ([], [name], True)
    assert_same(pc.load(f"new/{name}"), model)
    pc.save_async(model, "later.pt", sync=False).result()
    assert not events
    pc.save(model, f"new/{name}", **options)
    assert "sync" in dict(events)


def test_a_failure_that_shows_only_on_closing_leaves_the_old_file(monkeypatch):
    def close(descriptor, real=os.close):
        real(descriptor)
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    pc.save("old", "x.pt")
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"quota.*x\.pt"):
        patch.setattr(os, "close", close)
        pc.save(torch.ones(9), "x.pt", sync=False)
    assert (pc.load("x.pt"), os.listdir()) == ("old", ["x.pt"])


def test_an_unset_option_does_not_switch_it_off():
    with pytest.raises(TypeError, match="True or False"):
        pc.save(1, "x.pt", sync=None)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_run_syncs_what_it_keeps_before_it_prunes(sharded, events, monkeypatch):
    state, options = {"model": nn.Linear(2, 2)}, {"sync": False, "sharded": sharded}
    with pc.Run("run", **options) as run:  # an earlier job, which has left the best one unsynced
        for step in (1, 2):
            run.save(state, step, metrics={"loss": step})
    events.clear()

    def noted(call, path, *rest, **options):
        if re.fullmatch(r"step-0*2(\.pt)?", os.path.basename(path)):
            events.append(("remove", path))
        return call(path, *rest, **options)

    for name in ("remove", "unlink", "rename", "replace"):
        monkeypatch.setattr(os, name, functools.partial(noted, getattr(os, name)))
    with pc.Run("run", keep=1, best=("loss", "min"), **options) as run:
        run.resume(state)
        run.save(state, 3, metrics={"loss": 3})
    before = {inode for _, inode in events[: [kind for kind, _ in events].index("remove")]}
    kept = [path for step in "13" for path in Path("run").glob(f"step-*{step}*")]
    assert {file.stat().st_ino for path in kept for file in (path, path.parent, *path.glob("*"))} <= before
