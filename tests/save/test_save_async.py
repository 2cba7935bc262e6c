"""`save_async`: order, bounded memory, failures, forks and signals."""

import logging
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import linux_only, posix_only, python, scrambled
from support.versions import read_version, version


def test_training_may_go_on_at_once_and_saves_land_in_order(tmp_path):
    gate, state = threading.Event(), version(1)
    first = pc.save_async(state, "x.pt", progress=lambda *_: gate.wait())
    state["a"].zero_()
    first.add_done_callback(lambda _: os.link(tmp_path / "x.pt", tmp_path / "first.pt"))
    second = pc.save_async(version(2), tmp_path / "x.pt")
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    assert not first.done()
    threading.Timer(0.2, gate.set).start()
    pc.save(version(3), "../x.pt")  # waits for its turn
    assert second.result() is None
    assert (read_version("../first.pt"), read_version("../x.pt")) == (1, 3)


def test_an_asynchronous_save_writes_the_same_bytes():
    state = {
        "model": scrambled(nn.Linear(900, 900)),
        "gaps": torch.randn(900, 900)[:, ::2],
        "none": torch.ones(0),
    }
    for _ in range(2):  # the second reuses the first's memory
        pc.save_async(state, "x.pt").result()
        assert Path("x.pt").read_bytes() == pc.save(state)


def test_a_third_save_waits_for_room():
    gate = threading.Event()
    futures = [pc.save_async(version(n), "x.pt", progress=lambda *_: gate.wait()) for n in range(2)]
    third = threading.Thread(target=lambda: futures.append(pc.save_async(version(2), "x.pt")))
    third.start()
    third.join(0.3)
    waited = third.is_alive()
    gate.set()
    third.join()
    assert (waited, [future.result() for future in futures], read_version()) == (True, [None] * 3, 2)


def test_a_failure_reaches_the_caller_through_the_future(caplog):
    Path("file").touch()
    with caplog.at_level(logging.ERROR, "portable_ckpt"), pytest.raises(OSError, match="file"):
        pc.save_async(1, "file/x.pt").result()
    assert not caplog.records


def test_at_exit_saves_finish_and_unnoticed_failures_are_logged():
    output = python("""
        import atexit, logging, sys, time, portable_ckpt as pc
        logging.basicConfig(stream=sys.stdout)
        open("file", "w").close()
        atexit.register(pc.save_async, 2, "late.pt")
        kept = pc.save_async(0, "file/kept.pt")
        pc.save_async(0, "file/dropped.pt")
        pc.save_async(1, "x.pt", progress=lambda *_: time.sleep(0.3))
    """)
    assert (pc.load("x.pt"), pc.load("late.pt")) == (1, 2)
    assert output.count("failed, unnoticed") == 2


@posix_only
def test_a_forked_child_saves_while_its_parent_does():
    python("""
        import multiprocessing, threading, portable_ckpt as pc
        from support.versions import version
        gate, state = threading.Event(), version(2)
        pending = [pc.save_async(version(1), "x.pt", progress=lambda *_: gate.wait()) for _ in range(2)]
        child = multiprocessing.get_context("fork").Process(target=pc.save_async, args=(state, "child.pt"))
        child.start()
        child.join(60)
        gate.set()
        assert child.exitcode == 0
    """)
    assert (read_version("x.pt"), read_version("child.pt")) == (1, 2)


def test_a_callback_may_save_again():
    gate, later = threading.Event(), []
    first = pc.save_async(0, "x.pt", progress=lambda *_: gate.wait())
    second = pc.save_async(1, "x.pt")
    first.add_done_callback(lambda _: later.extend(pc.save_async(n, "x.pt") for n in (2, 3)))
    gate.set()
    second.result(60)
    later[-1].result(60)
    assert pc.load("x.pt") == 3


@posix_only
def test_weights_in_shared_memory_may_be_trained_by_another_process_during_a_save():
    python("""
        import multiprocessing, torch, portable_ckpt as pc
        torch.set_num_threads(1)
        weights = {"large": torch.zeros(3_000_000).share_memory_(), "small": torch.zeros(60_000).share_memory_()}
        def train():
            while True:
                for tensor in weights.values():
                    tensor.add_(1)
        multiprocessing.get_context("fork").Process(target=train, daemon=True).start()
        seen = set()
        while len(seen) < 20:
            pc.save(weights, "x.pt")
            pc.save_async(weights, "y.pt").result()
            seen.add(max(float(pc.load(f)["large"][0]) for f in ("x.pt", "y.pt", pc.save(weights))))
    """)


@posix_only
def test_a_forked_child_saves_without_openmp_and_logs_a_failure_that_it_never_asks_for():
    output = python("""
        import logging, multiprocessing, sys, torch, portable_ckpt as pc
        logging.basicConfig(stream=sys.stdout)
        torch.set_num_threads(2)
        # These start OpenMP's threads, which a child would wait for in vain.
        state = {"shared": torch.ones(2000, 2000).share_memory_(), "gaps": torch.ones(2000, 2000)[:, ::2]}
        open("file", "w").close()
        kept = []
        def work():
            pc.save(state, "x.pt"), pc.save(state), pc.save_async(state, "y.pt")
            kept.extend(pc.save_async(0, f"file/{name}.pt") for name in ("asked", "unasked"))
            kept[0].exception()
        child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 1
    """)
    assert output.count("failed, unnoticed") == output.count('unasked.pt" failed') == 1
    for name in ("x.pt", "y.pt"):
        assert all(tensor.eq(1).all() for tensor in pc.load(name).values())


@posix_only
@pytest.mark.parametrize("what", ["a handler saves", "Ctrl-C, and then a save"])
def test_a_signal_at_any_line_of_save_async_hangs_nothing(what):
    python(
        """
        import faulthandler, itertools, sys, time, portable_ckpt as pc
        from support.versions import read_version, version
        faulthandler.dump_traceback_later(120, exit=True)

        def signal():
            if sys.argv[1] != "a handler saves":
                raise KeyboardInterrupt
            pc.save(version(2, 9), "x.pt")
            assert read_version() == 2

        def trace(frame, event, _):
            ours = frame.f_code.co_filename.endswith(("background.py", "threads.py"))
            # Python's own `Thread.start` keeps a lock if Ctrl-C comes at the wrong moment.
            starting = frame.f_code.co_name == "start" and sys.argv[1] == "a handler saves"
            if event == "line" and (ours or starting) and next(lines) == step:
                fired.append(signal)
                signal()
            return trace

        pc.save_async(0, "x.pt").result(), pc.load("x.pt")
        for busy in (0, 2):
            for step in itertools.count():
                lines, fired = itertools.count(), []
                earlier = [pc.save_async(0, "x.pt", progress=lambda *_: time.sleep(0.004)) for _ in range(busy)]
                sys.settrace(trace)
                try:
                    pc.save_async(version(1, 9), "x.pt")
                except KeyboardInterrupt:
                    pass
                finally:
                    sys.settrace(None)
                pc.save(version(3, 9), "x.pt")
                assert read_version() == 3 and [future.result() for future in earlier] == [None] * busy
                if not fired:
                    break
            assert step > 30
        """,
        what,
    )


READERS = {
    "load": lambda: pc.load("folder/x.pt")["step"],
    "load_into": lambda: pc.load_into({"w": torch.ones(1)}, "folder/../folder/x.pt").extra["step"],
    "inspect": lambda: int(pc.inspect("folder/x.pt").metadata["step"]),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_load_waits_for_the_saves_that_are_pending_to_its_path(reader):
    gate = threading.Event()
    pc.save({"w": torch.ones(1), "step": 1}, "folder/x.pt", metadata={"step": "1"})
    pc.save(0, "other.pt")
    state = {"w": torch.ones(1), "step": 2}
    pc.save_async(state, "folder/x.pt", metadata={"step": "2"}, progress=lambda *_: gate.wait())
    assert pc.load("other.pt") == 0
    threading.Timer(0.1, gate.set).start()
    assert READERS[reader]() == 2


def test_a_script_whose_last_save_failed_unobserved_fails_after_its_other_exit_handlers():
    start = """
import atexit, multiprocessing, sys, portable_ckpt as pc
open("file", "w").close()
atexit.register(print, "earlier handler")
log = open("log", "w")
log.write("never closed")
"""
    in_a_child = """
import concurrent.futures
if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=pc.save_async, args=(0, "file/x.pt"))
    child.start(), child.join()
    sys.exit(child.exitcode)
"""
    for body, fails in (
        ("pc.save_async(0, 'file/x.pt')", True),
        ("atexit.register(pc.save_async, 0, 'file/x.pt')", True),
        (in_a_child, True),
        ("atexit.register(pc.save_async(0, 'file/x.pt').exception)", False),
    ):
        done = subprocess.run(
            [sys.executable, "-c", start + body], capture_output=True, text=True, timeout=120
        )
        assert (bool(done.returncode), "failed, unnoticed" in done.stderr) == (fails, fails), body
        assert (done.stdout, Path("log").read_text()) == ("earlier handler\n", "never closed")


@linux_only
@pytest.mark.parametrize("sharded", [False, True])
def test_a_child_that_is_forked_during_a_save_holds_none_of_its_files(sharded):
    python(f"""
        import glob, os, threading, torch, portable_ckpt as pc
        writing, gate = threading.Event(), threading.Event()
        def held():
            names = [os.path.realpath(link) for link in glob.glob("/proc/self/fd/*")]
            return [name for name in names if name.startswith(os.getcwd())]
        def pause(*_):
            writing.set()
            gate.wait()
        pending = pc.save_async({{"w": torch.ones(9)}}, "x", sharded={sharded}, progress=pause)
        writing.wait()
        with open("mine", "w") as mine:
            if not (child := os.fork()):
                os._exit(held() != [os.path.abspath("mine")])
            others = len(held()) - 1
        gate.set()
        pending.result()
        assert others and os.waitpid(child, 0)[1] == 0 and pc.load("x")["w"].sum() == 9
    """)


@pytest.mark.parametrize("saver", ["another thread", "the main thread"])
@pytest.mark.parametrize("how", ["x.pt", "x.safetensors", "folder", "bytes", "cast to bytes", "by torch"])
def test_a_save_during_training_on_another_thread_passes_its_checksums(how, saver):
    model = nn.Sequential(nn.Linear(2100, 2100), nn.Linear(200, 200)).requires_grad_(False)
    options = {
        "folder": {"sharded": True},
        "cast to bytes": {"dtype": torch.half},
        "by torch": {"_disable_byteorder_record": True},
    }.get(how, {})
    over, loaded = threading.Event(), []

    def train():
        while not over.is_set():
            for parameter in model.parameters():
                parameter.add_(0.01)

    def save():
        try:
            for _ in range(3):
                data = pc.save(model, *[how] * ("bytes" not in how), **options)
                loaded.append(pc.load(data or how))
        finally:
            over.set()

    here, there = (train, save) if saver == "another thread" else (save, train)
    (thread := threading.Thread(target=there)).start()
    here()
    thread.join()
    assert len(loaded) == 3
