"""`Run` in one process."""

import errno
import json
import math
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import portable_ckpt as pc
from portable_ckpt._formats import manifest
from portable_ckpt._steps import run_folder
from portable_ckpt.cli import main

from support import flip_bit, posix_only, python
from support.routes import new_name
from support.runs import at, filled, kinds, resumed, steps_in


@kinds
def test_a_run_goes_on_from_its_newest_checkpoint(sharded):
    with pc.Run("deep/run", sharded=sharded) as run:
        assert (run.resume(at(0)), run.report, run.latest, run.best) == (0, None, None, None)
        assert run.save(at(5) | {"epoch": 2}, torch.tensor(5)).result() is None
    assert (run.resume(at(0)), run.report.extra["epoch"], pc.load(run.latest)["epoch"]) == (5, 2, 2)
    assert sharded or torch.load(run.latest, weights_only=True)["epoch"] == 2
    filled(100_000_000, folder="deep/run", sharded=sharded)
    assert resumed("deep/run") == 100_000_000


values = st.one_of(st.none(), st.sampled_from([math.nan, math.inf, -math.inf]), st.integers(0, 3))


@pytest.mark.filterwarnings("ignore:No checkpoint in .* has the metric")
@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.integers(1, 3), values, st.booleans()), max_size=9),
    st.integers(1, 3),
    st.sampled_from(["min", "max"]),
)
def test_the_folder_holds_what_the_policy_says_across_restarts(saves, keep, direction):
    folder, scores, step = new_name(), {}, 0
    run = pc.Run(folder, keep=keep, keep_every=4, best=("score", direction))
    for gap, score, restarts in saves:
        if restarts:
            run = pc.Run(folder, keep=keep, keep_every=4, best=("score", direction))
            assert run.resume(at(0)) == step
        scores[step := step + gap] = score
        run.save(at(step), step, metrics={} if score is None else {"score": torch.tensor(score)}).result()
        ranked = [each for each, x in scores.items() if x is not None and not math.isnan(x)]
        best = [{"min": min, "max": max}[direction](ranked, key=scores.get)] if ranked else []
        assert steps_in(folder) == sorted(
            {*list(scores)[-keep:], *best, *(each for each in scores if each % 4 == 0)}
        )
        assert [run.best and pc.load(run.best)["weight"][0]] == (best or [None])


@kinds
def test_pruning_touches_only_what_a_run_wrote(sharded):
    run = filled(1, 2, sharded=sharded)
    (shutil.copytree if sharded else shutil.copy)(run.latest, "run/step-00000900.pt")
    pc.save(at(0), "run/step-00000000.pt")
    Path("run/notes.txt").touch()
    if sharded:
        (run.latest / "scores.json").touch()
    with pc.Run("run", keep=1, sharded=sharded) as run:
        with pytest.warns(pc.CheckpointWarning, match="no Run wrote.*step-00000900.pt"):
            assert run.resume(at(0)) == 2
        run.save(at(3), 3)
        if not sharded:
            with pytest.raises(pc.CheckpointError, match="Move it away"):
                run.save(at(900), 900)
    assert steps_in() == ["notes.txt", 0, *[2] * sharded, 3, 900]
    assert not sharded or os.listdir("run/step-00000002") == ["scores.json"]
    assert pc.load(run.latest)["weight"][0] == 3


def test_nothing_is_pruned_before_the_new_one_has_landed_and_a_failure_is_raised_by_the_next_call():
    def fail(*_):
        go.wait()
        raise OSError(errno.ENOSPC, "No space left on device")

    filled(1)
    for call in ("save", "due", "resume", "exit"):
        go = threading.Event()
        with pytest.raises(OSError, match="No space"), pc.Run("run", keep=1, progress=fail) as run:
            run.resume(at(0))
            future = run.save(at(2), 2)
            assert "step-00000001.pt" in os.listdir("run")
            go.set()
            future.exception()
            if call != "exit":
                getattr(run, call)(*{"save": (at(3), 3), "due": (), "resume": (at(0),)}[call])
                pytest.fail("it was not raised")
        assert steps_in() == [1]


def test_the_blocks_own_error_is_not_hidden_and_its_save_still_lands(caplog):
    with pytest.raises(ZeroDivisionError), pc.Run("run") as run:
        run.save(at(1), 1)
        raise ZeroDivisionError
    assert resumed() == 1
    with pytest.raises(KeyError), pc.Run("run", progress=lambda *_: 1 / 0) as run:
        run.resume(at(0))
        run.save(at(2), 2)
        raise KeyError
    assert "Saving step 2" in caplog.text


def test_a_step_before_the_latest_is_refused_at_the_call():
    filled(5)
    with pc.Run("run") as run:
        run.resume(at(0))
        with pytest.raises(pc.CheckpointError, match=r"has step 5 already.*step="):
            run.save(at(4), 4)
        run.save(at(7), 7)
        with pytest.raises(pc.CheckpointError, match="has step 7 already"):
            run.save(at(6), 6)


DAMAGE = {
    "a flipped bit": flip_bit,
    "its record": lambda path: flip_bit(path, "portable_ckpt.json"),
    "cut short": lambda path: os.truncate(path, 900),
    "empty": lambda path: os.truncate(path, 0),
    "zeros": lambda path: path.write_bytes(bytes(3000)),
}
FOLDER_DAMAGE = {
    "no index": lambda path: (path / ".metadata").unlink(),
    "no chunks": lambda path: next(path.glob("*.distcp")).unlink(),
    "a chunk": lambda path: flip_bit(next(path.glob("*.distcp"))),
    "nothing left": lambda path: [file.unlink() for file in path.iterdir()],
}


@pytest.mark.parametrize("damage", DAMAGE | FOLDER_DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_taken(damage):
    sharded = damage in FOLDER_DAMAGE
    filled(1, sharded=sharded)
    for suffix in ("damaged", "damaged-2"):
        (DAMAGE | FOLDER_DAMAGE)[damage](path := filled(2, sharded=sharded).latest)
        with pytest.warns(pc.CheckpointWarning, match=f"from step 1, as .*{path.name}.{suffix}"):
            assert resumed(keep=1) == 1
    assert steps_in() == [1, f"{path.name}.damaged", f"{path.name}.damaged-2"]


def test_with_no_sound_checkpoint_every_restart_raises():
    os.truncate(filled(1, 2).latest, 0)
    flip_bit("run/step-00000001.pt")
    for _ in range(2):
        with pc.Run("run", keep=1) as run:
            with pytest.raises(pc.FormatError, match="2 checkpoints, and none is sound"):
                run.resume(at(0))
            with pytest.raises(pc.CheckpointError, match="already"):
                run.save(at(1), 1)
    assert steps_in() == [1, 2]


def test_only_damage_is_a_reason_to_fall_back(monkeypatch):
    def unreadable(*_):
        raise OSError(errno.EIO, "Input/output error")

    filled(1).save({"weight": torch.ones(2), "list": [[], [], []]}, 2).result()
    with pc.Run("run") as run:
        with pytest.raises(pc.MismatchError):
            run.resume(at(0))
        with pytest.raises(pc.FormatError, match="over the limit"):
            run.resume(at(0), limits=pc.Limits(objects=3))
        with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
            patch.setattr("portable_ckpt._storage.sources.FileSource.read", unreadable)
            run.resume(at(0))
    monkeypatch.setattr(manifest, "VERSION", 0)
    with pytest.raises(pc.FormatError, match=r"^Cannot read.*Upgrade"):
        resumed()
    assert steps_in() == [1, 2]


def test_only_a_save_prunes_and_makes_up_for_a_pruning_that_a_kill_cut_off():
    filled(1, 2, 3)
    assert resumed(keep=1) == 3
    assert steps_in() == [1, 2, 3]
    filled(4, keep=2)
    assert steps_in() == [3, 4]


def test_a_checkpoint_is_opened_once_for_its_metrics(monkeypatch):
    filled(*range(1, 9))
    opened, real = [], run_folder.own_manifest
    monkeypatch.setattr(
        run_folder, "own_manifest", lambda path, options: opened.append(path) or real(path, options)
    )
    with pc.Run("run", keep=7, best=("loss", "max")) as run:
        assert (run.resume(at(0)), len(opened)) == (8, 1)
        for step in (9, 10, 11):
            run.save(at(step), step).result()
    assert len(opened) == len(set(opened)) == 11


@kinds
def test_a_reader_may_ask_at_any_time(sharded):
    def read():
        while not over.is_set():
            seen.append((reader.latest, reader.best))

    filled(0, sharded=sharded)
    reader, over, seen = pc.Run("run", best=("loss", "min")), threading.Event(), []
    (thread := threading.Thread(target=read)).start()
    try:
        filled(*range(1, 40), keep=1, sharded=sharded)
    finally:
        over.set()
        thread.join()
    assert all(all(pair) for pair in seen)
    assert seen == sorted(seen)


@posix_only
def test_two_live_jobs_are_told_apart_from_a_job_and_its_orphans():
    with pc.Run("run") as first:
        first.save(at(1), 1).result()
        with pytest.raises(pc.CheckpointError, match="Another live job"):
            resumed()
        python("""
            import os, time, pytest, torch, portable_ckpt as pc
            with pc.Run("run") as run:
                assert run.latest.name == "step-00000001.pt"
                with pytest.raises(pc.CheckpointError, match="Another live job"):
                    run.save({}, 2)
            pc.Run("other").save({"weight": torch.full((300,), 7.0)}, 7).result()
            (run := pc.Run("other")).resume({"weight": torch.ones(300)})
            if not os.fork():
                os.closerange(0, 3), time.sleep(5)
            time.sleep(0.2), os._exit(0)
        """)
    assert (resumed(), resumed("other")) == (1, 7)


def test_a_save_is_due_by_the_clock(monkeypatch):
    now = 100
    monkeypatch.setattr("portable_ckpt._run.signals.time.monotonic", lambda: now)
    run = pc.Run("run", interval=60)
    now += 59
    assert not run.due()
    now += 1
    assert run.due() and run.due() and not run.stopping
    run.save(at(1), 1).result()
    assert not run.due() and not pc.Run("run").due()


def test_or_on_a_signal_which_is_handled_only_if_asked_for_and_only_within_the_block():
    before = signal.getsignal(signal.SIGTERM)
    with pc.Run("run"):
        assert signal.getsignal(signal.SIGTERM) is before
    with pc.Run("run", signals=[signal.SIGTERM]) as run:
        assert not run.due()
        signal.raise_signal(signal.SIGTERM)
        assert not run.stopping  # or a loop could stop before it has saved
        assert run.due() and run.due() and run.stopping
        run.save(at(1), 1)
        assert not run.due() and run.stopping
    assert signal.getsignal(signal.SIGTERM) is before
    with pytest.raises(pc.CheckpointError, match="`with` block"):
        run.due()


@pytest.mark.parametrize(
    "options",
    [
        {"keep": 0},
        {"keep": 1.5},
        {"keep_every": True},
        {"best": "loss"},
        {"best": ("loss", "low")},
        {"interval": -1},
        {"shard": True},
        {"dtype": "bf16"},
    ],
    ids=str,
)
def test_wrong_options_are_refused_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        pc.Run("run", **options)


@pytest.mark.parametrize(
    "arguments",
    [{"step": -1}, {"step": 1.0}, {"metrics": {"loss": torch.ones(2)}}, {"metrics": {"loss": "1"}}],
    ids=str,
)
def test_so_are_wrong_steps_and_metrics(arguments):
    with pytest.raises((TypeError, ValueError), match=r"step|metric"):
        pc.Run("run").save(at(0), **{"step": 1} | arguments)
    assert not os.path.exists("run")


def test_inspect_lists_a_runs_folder(capsys):
    filled(1, 2)
    with pc.Run("run", sharded=True) as run:
        run.resume(at(0))
        run.save(at(3), 3000, metrics={"loss": math.nan, "accuracy": 0.25})
    os.truncate("run/step-00000002.pt", 10)
    assert main(["inspect", "run"]) == 0
    table, _, latest = capsys.readouterr().out.partition("\n\n")
    assert "step-00003000" in latest
    rows = [line.split() for line in table.splitlines()]
    assert [row[:3] for row in rows] == [
        ["step", "loss", "accuracy"],
        ["1", "0.5", rows[1][2]],
        ["2", "10", "B"],
        ["3,000", "nan", "0.25"],
    ]
    main(["inspect", "run", "--json"])
    first, second, _ = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["checkpoints"]
    assert (first["nbytes"], first["metrics"], bool(second["error"])) == (
        os.path.getsize("run/step-00000001.pt"),
        {"loss": 0.5},
        True,
    )
    assert "step 1 of a run, loss 0.5" in pc.inspect("run/step-00000001.pt").notes


@posix_only
def test_links_are_checkpoints_that_are_never_removed():
    filled(1, 2, folder="archive")
    os.mkdir("run")
    os.symlink("nowhere", "run/step-00000000.pt")
    for name in os.listdir("archive"):
        os.symlink(os.path.abspath(f"archive/{name}"), f"run/{name}")
    assert resumed() == 2
    filled(3, 4, keep=1)
    assert (steps_in(), steps_in("archive")) == ([0, 1, 2, 4], [1, 2])


def test_it_does_not_start_afresh_over_checkpoints_that_have_lost_their_record():
    path = filled(1).latest
    torch.save(pc.load(path), path)
    os.makedirs("run/step-00000005/notes")
    with pytest.raises(pc.CheckpointError, match=r"step-00000005, step-00000001\.pt, which no Run wrote"):
        resumed()
    assert steps_in() == [1, 5]


def test_a_damaged_best_does_not_cost_the_next_best(caplog):
    filled(1, 2, 3)
    flip_bit("run/step-00000001.pt")
    run = filled(4, keep=1, best=("loss", "max"))
    assert (steps_in(), run.best.name) == ([1, 2, 4], "step-00000002.pt")
    assert "best checkpoint is damaged" in caplog.text


def test_a_loop_that_never_asks_what_is_due_still_learns_of_a_signal():
    with pc.Run("run", signals=[signal.SIGTERM]) as run:
        signal.raise_signal(signal.SIGTERM)
        run.save(at(1), 1)
        assert run.stopping and not run.due()
