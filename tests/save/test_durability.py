"""Nothing is lost: crashes, full disks, races and interruptions, with real processes."""

import errno
import itertools
import os
import re
import signal
import stat
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn

import portable_ckpt as pc
from portable_ckpt._storage import atomic

from support import assert_same, environment, linux_only, posix_only, python
from support.versions import read_version, version


@posix_only
def test_a_save_killed_at_any_moment_leaves_one_whole_checkpoint():
    output = python("""
        import os, random, signal, time, torch, portable_ckpt as pc
        from support.versions import read_version, version
        torch.set_num_threads(1)
        versions, rng, seen, interrupted = [version(0), version(1)], random.Random(0), set(), 0
        start = time.perf_counter()
        for state in versions * 3:
            pc.save(state, "x.pt")
        duration = (time.perf_counter() - start) / 6
        for _ in range(200):
            ready, started = os.pipe()
            if (child := os.fork()) == 0:
                os.write(started, b"!")
                while True:
                    for state in versions:
                        pc.save(state, "x.pt")
            os.read(ready, 1)
            time.sleep(rng.uniform(0, 3 * duration))
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0), os.close(ready), os.close(started)
            seen.add(read_version())
            interrupted += len(os.listdir()) > 1
            assert len(os.listdir()) <= 2
        pc.save(1, "x.pt")
        print(len(seen), interrupted > 20, *os.listdir())
    """)
    assert output.split() == ["2", "True", "x.pt"]


def test_a_live_saves_file_is_never_taken_for_a_leftover():
    others = []

    def save_from_elsewhere(done, total):
        if not others:
            others.append(python("import portable_ckpt as pc; pc.save(1, 'x.pt')"))
            pc.save(2, "x.pt")
            assert len(os.listdir()) == 2

    pc.save(version(3), "x.pt", progress=save_from_elsewhere)
    assert (read_version(), os.listdir()) == (3, ["x.pt"])


def test_two_writers_and_a_reader():
    pc.save(version(0), "x.pt")
    code = "import sys, test_durability as t; [t.pc.save(t.version(int(sys.argv[1])), 'x.pt') for _ in range(40)]"
    writers = [subprocess.Popen([sys.executable, "-c", code, str(n)], env=environment()) for n in (1, 2)]
    seen = {read_version()}
    while any(writer.poll() is None for writer in writers):
        seen.add(read_version())
    assert [writer.returncode for writer in writers] == [0, 0]
    assert len(seen) > 1
    assert os.listdir() == ["x.pt"]


@linux_only
@pytest.mark.parametrize("name", ["x.pt", "folder", "."], ids=["file", "folder", "mount point"])
def test_a_full_disk(tmp_path, name):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        pc.save(version(1), disk / name, sharded=name != "x.pt")
        before = sorted(disk.rglob("*"))
        with pytest.raises(OSError, match=re.escape(str(disk / name))) as caught:
            pc.save(version(2), disk / name, sharded=name != "x.pt")
        assert (caught.value.errno, read_version(disk / name)) == (errno.ENOSPC, 1)
        assert (sorted(disk.rglob("*")), name == "." or os.listdir(disk) == [name]) == (before, True)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@posix_only
def test_a_quota_a_read_only_folder_and_a_read_only_file():
    python("""
        import os, resource, shutil, tempfile, pytest, portable_ckpt as pc
        from support.versions import read_version, version
        pc.load(pc.save(version(0)))  # import everything while it can still be read
        pc.save(version(0), "ck", sharded=True), pc.load("ck")
        if os.getuid() == 0:
            os.setuid(65534)
        os.chdir(folder := tempfile.mkdtemp(dir="/tmp"))
        pc.save(version(1), "x.pt")
        for protected in (".", "x.pt"):
            os.chmod(protected, 0o555)
            with pytest.raises(PermissionError, match="x.pt"):
                pc.save(version(2), "x.pt")
            os.chmod(protected, 0o755)
        pc.save(version(1), "ck", sharded=True)
        for protected in ("ck", "ck/.metadata"):
            os.chmod(protected, 0o555)
            with pytest.raises(PermissionError, match="'ck'"):
                pc.save(version(2), "ck", sharded=True)
            os.chmod(protected, 0o755)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with pytest.raises(OSError):
            pc.save(version(2), "ck", sharded=True)
        assert (read_version("ck"), len(os.listdir("ck"))) == (1, 3)
        shutil.rmtree("ck")
        with pytest.raises(OSError):
            pc.save(version(2), "x.pt")
        assert (read_version(), os.listdir()) == (1, ["x.pt"])
        shutil.rmtree(folder)
    """)


def interrupt_after(fraction):
    sent = []

    def progress(done, total):
        if done > fraction * total and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGINT))

    return progress


@posix_only
def test_ctrl_c():
    python("""
        import os, signal, pytest, torch, portable_ckpt as pc
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
        from test_durability import interrupt_after, read_version, version
        pc.save(version(1), "x.pt")
        with pytest.raises(KeyboardInterrupt):
            pc.save(version(2, 20_000_000), "x.pt", progress=interrupt_after(0.1))
        assert (read_version(), os.listdir()) == (1, ["x.pt"])
        pc.save(version(1), "ck", sharded=True)
        with pytest.raises(KeyboardInterrupt):
            pc.save(version(2, 20_000_000), "ck", sharded=True, progress=interrupt_after(0.1))
        assert (read_version("ck"), len(os.listdir("ck"))) == (1, 3)

        pc.save(torch.nn.Linear(5000, 5000), "x.pt")
        with pytest.raises(KeyboardInterrupt, match="finished first") as caught:
            pc.load_into(torch.nn.Linear(5000, 5000), "x.pt", progress=interrupt_after(0.55))
        assert caught.value.target_changed
    """)


@posix_only
@pytest.mark.parametrize("load", [pc.load, lambda path, mmap: torch.load(path, mmap=mmap, weights_only=True)])
def test_saving_over_the_file_that_the_tensors_are_mapped_from(load):
    pc.save(version(1), "x.pt")
    mapped = load("x.pt", mmap=True)
    pc.save(mapped, "x.pt")
    pc.save(version(2), "x.pt")
    assert (mapped["a"].max(), read_version()) == (1, 2)


@posix_only
@pytest.mark.parametrize("when", [0.1, 0.6], ids=["verifying", "copying"])
@pytest.mark.parametrize("change", ["replaced", "shortened", "overwritten"])
def test_a_file_that_changes_during_a_load(change, when):
    def make():
        return nn.Sequential(*(nn.Linear(800, 800) for _ in range(12)))

    source, model, other = make(), make(), pc.save(make())
    before, changes = pc.load(pc.save(model)), []
    pc.save(source, "x.pt")
    actions = {
        "replaced": lambda: pc.save(1, "x.pt"),
        "shortened": lambda: os.truncate("x.pt", 1000),
        "overwritten": lambda: Path("x.pt").write_bytes(other),
    }

    def progress(done, total):
        if done > when * total and not changes:
            changes.append(actions[change]())

    if change == "replaced":
        pc.load_into(model, "x.pt", progress=progress)
        return assert_same(model, source)
    with pytest.raises(pc.FormatError) as caught:
        pc.load_into(model, "x.pt", progress=progress)
    assert caught.value.target_changed == ("mixture" in str(caught.value)) == (when > 0.5)
    assert all(torch.equal(before[k], v) for k, v in model.state_dict().items()) == (when < 0.5)
    return None


@posix_only
@pytest.mark.parametrize("save", [pc.save, torch.save], ids=["ours", "torch"])
def test_the_destination_is_treated_as_torch_treats_it(save):
    umask = os.umask(0o027)
    try:
        save(1, "new.pt")
    finally:
        os.umask(umask)
    assert stat.S_IMODE(os.stat("new.pt").st_mode) == 0o640
    os.chmod("new.pt", 0o604)
    os.symlink("new.pt", "link.pt")
    os.symlink("absent.pt", "dangling.pt")
    for name in ("link.pt", "dangling.pt", "n" * 252 + ".pt", os.devnull):
        save(2, name)
    assert (stat.S_IMODE(os.stat("new.pt").st_mode), os.readlink("link.pt")) == (0o604, "new.pt")
    assert pc.load("new.pt") == pc.load("absent.pt") == pc.load("n" * 252 + ".pt") == 2
    assert stat.S_ISCHR(os.stat(os.devnull).st_mode)


def test_a_folder_as_the_destination_is_refused():
    os.mkdir("run")
    with pytest.raises(OSError, match="run"):
        pc.save(1, "run")


@pytest.fixture
def as_on_windows(monkeypatch):
    """Windows' branch of replacing a file, where a function says whether each try finds the target held."""

    def hold(is_held):
        def replace(source, target, real=os.replace):
            if is_held():
                raise PermissionError(errno.EACCES, "Access is denied", source)
            real(source, target)

        monkeypatch.setattr(atomic, "sys", types.SimpleNamespace(platform="win32"))
        monkeypatch.setattr(atomic, "_PAUSES", [0] * 5)
        monkeypatch.setattr(os, "replace", replace)

    return hold


def test_a_target_that_is_held_for_a_moment_is_waited_for_and_another_save_spares_the_waiting_file(
    as_on_windows,
):
    tries = itertools.count()

    def is_held():
        if (number := next(tries)) == 1:
            pc.save(2, "other.pt")
        return number < 2

    as_on_windows(is_held)
    pc.save(1, "x.pt")
    assert {name: pc.load(name) for name in os.listdir()} == {"x.pt": 1, "other.pt": 2}


def test_a_finished_file_that_cannot_take_its_place_is_kept_and_named(as_on_windows, monkeypatch):
    pc.save("old", "x.pt")
    held = [True]
    as_on_windows(lambda: held)
    with pytest.raises(PermissionError, match="The new checkpoint is whole") as caught:
        pc.save("new", "x.pt")
    held.clear()
    kept = re.search(r'in "(.*)"', caught.value.strerror)[1]
    monkeypatch.setattr(atomic, "_MAY_BE_WAITING", 0)
    pc.save("next", "y.pt")
    assert (pc.load("x.pt"), pc.load(kept), len(os.listdir())) == ("old", "new", 3)
