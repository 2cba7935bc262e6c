"""A sharded folder has every guarantee that a single file has."""

import os
import stat
import subprocess
import sys

import pytest

import portable_ckpt as pc

from support import environment, posix_only, python
from support.versions import read_version, version


def save(number, path="ck", **options):
    pc.save(version(number, 99), path, sharded=True, **options)


@posix_only
@pytest.mark.parametrize("start", ["absent", "empty", "saved"])
def test_a_kill_at_every_step_leaves_the_old_or_the_new_and_the_next_save_tidies_up(start):
    python(
        """
        import itertools, os, shutil, signal, sys, pytest, portable_ckpt as pc
        from test_folder_durability import read_version, save
        save(0, "warm-up")
        shutil.rmtree("warm-up")
        for step in itertools.count():
            shutil.rmtree("ck", ignore_errors=True)
            {"absent": list, "empty": lambda: os.mkdir("ck"), "saved": lambda: save(1)}[sys.argv[1]]()
            if (child := os.fork()) == 0:
                calls = itertools.count()
                def kill(event, _):
                    if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir") and next(calls) == step:
                        os.kill(os.getpid(), signal.SIGKILL)
                sys.addaudithook(kill)
                save(2)
                os._exit(0)
            killed = os.waitpid(child, 0)[1]
            if sys.argv[1] == "empty" and not os.path.exists("ck/.metadata"):
                pytest.raises(pc.FormatError, pc.load, "ck")
            elif sys.argv[1] == "saved" or os.path.exists("ck"):
                assert read_version("ck") in (1, 2)
            save(3)
            assert (read_version("ck"), len(os.listdir("ck")), os.listdir()) == (3, 3, ["ck"])
            if not killed:
                break
        assert step > 10
        """,
        start,
    )


@posix_only
def test_a_rival_that_saves_at_any_step_of_a_save_does_no_harm():
    python("""
        import itertools, os, shutil, sys
        from test_folder_durability import read_version, save
        countdown = [-1]
        def rival(event, _):
            if event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.listdir"):
                countdown[0] -= 1
                if countdown[0] == 0:
                    save(2)
        save(0)
        sys.addaudithook(rival)
        winners = set()
        for exists in (True, False):
            for step in itertools.count(1):
                save(0) if exists else shutil.rmtree("ck")
                countdown[0] = step
                save(1)
                left, countdown[0] = countdown[0], -1
                winners.add(read_version("ck"))
                assert (len(os.listdir("ck")), os.listdir()) == (3, ["ck"])
                if left > 0:
                    break
        assert winners == {1, 2}
    """)


def test_two_writers_and_a_reader_of_a_folder():
    save(0)
    code = "import sys, test_folder_durability as t; [t.save(int(sys.argv[1])) for _ in range(150)]"
    writers = [subprocess.Popen([sys.executable, "-c", code, str(n)], env=environment()) for n in (1, 2)]
    seen = {read_version("ck")}
    while any(writer.poll() is None for writer in writers):
        seen.add(read_version("ck"))
    assert [writer.returncode for writer in writers] == [0, 0]
    assert (len(seen) > 1, os.listdir(), len(os.listdir("ck"))) == (True, ["ck"], 3)


@posix_only
def test_replacing_a_folder_does_not_disturb_its_reader():
    save(1)
    replaced = []
    assert pc.load("ck", progress=lambda *_: replaced or replaced.append(save(2)))["a"].max() == 1
    assert read_version("ck") == 2


@posix_only
def test_permissions_links_and_other_files_are_kept():
    save(1)
    for name in os.listdir("ck"):
        os.chmod(f"ck/{name}", 0o640)
    pc.save(1, "ck/notes.pt")
    os.symlink("ck", "link")
    save(2, "link/")
    assert (read_version("ck"), os.readlink("link"), pc.load("ck/notes.pt")) == (2, "ck", 1)
    assert [stat.S_IMODE(e.stat().st_mode) for e in os.scandir("ck") if e.name != "notes.pt"] == [0o640] * 3


def test_an_empty_checkpoint_replaces_another():
    for number in range(4):
        pc.save({str(number): {}}, "ck", sharded=True)
        assert pc.load("ck") == {str(number): {}}
