"""A signal to all of a job's processes ends in a checkpoint."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import portable_ckpt as pc

from support import ROOT, assert_same, environment, linux_only, python

pytestmark = linux_only

SCRIPT = """
import os, signal, sys, time, torch, portable_ckpt as pc

def train(case):
    from torchdata.stateful_dataloader import StatefulDataLoader
    kind = StatefulDataLoader if case == "stateful" else torch.utils.data.DataLoader
    context = case if case in ("spawn", "forkserver") else "fork"
    loader = kind(torch.ones(40, 2), num_workers=1, multiprocessing_context=context, persistent_workers=True)
    if case == "started earlier":
        next(iter(loader))
    number = signal.SIGUSR1 if case == "SIGUSR1" else signal.SIGTERM
    with pc.Run(case, signals=[number]) as run:
        batches = iter(loader)
        if case != "forkserver":
            os.killpg(0, number)  # the worker may still be starting
        for step, batch in enumerate(batches):
            if step == 3:
                os.killpg(0, number)  # as torchrun does
                time.sleep(0.3)
            if step == 20 and run.due():
                run.save(batch, step)
                break
    return loader  # its worker is still there at exit, and must let itself be terminated

if __name__ == "__main__":
    loader = train(sys.argv[1])
"""


@pytest.mark.parametrize("case", ["fork", "spawn", "forkserver", "stateful", "started earlier", "SIGUSR1"])
def test_a_loaders_workers_outlive_the_signal(case):
    pytest.importorskip("torchdata")
    Path("train.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "train.py", case],
        start_new_session=True,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, os.listdir(case)) == (0, ["step-00000020.pt"]), done.stderr


def test_other_children_end_on_terminate_and_a_block_that_is_never_left_hangs_no_exit():
    python("""
        import faulthandler, multiprocessing, signal, time, torch, portable_ckpt as pc
        faulthandler.dump_traceback_later(100, exit=True)
        run = pc.Run("run", signals=[signal.SIGTERM]).__enter__()
        context = multiprocessing.get_context("fork")
        for pause in [0] * 20 + [0.2]:
            (child := context.Process(target=time.sleep, args=(60,))).start()
            time.sleep(pause)
            child.terminate()
            child.join(20)
            assert child.exitcode == -signal.SIGTERM
        with context.Pool(2) as pool:
            assert pool.map(abs, [-1]) == [1]
        assert not run.due()
        next(batches := iter(torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context="fork")))
    """)


def test_joblib_works_beside_a_run_and_a_stuck_worker_hangs_no_exit():
    pytest.importorskip("joblib")
    python("""
        import faulthandler, joblib, signal, time, torch, portable_ckpt as pc
        faulthandler.dump_traceback_later(100, exit=True)
        def stuck(batch):
            open("stuck", "w").close()
            sum(range(10**13))  # it runs no signal handler
        with pc.Run("run", signals=[signal.SIGTERM]):
            assert joblib.Parallel(2)(joblib.delayed(abs)(-n) for n in range(3)) == [0, 1, 2]
            options = {"collate_fn": stuck, "multiprocessing_context": "fork"}
            batches = iter(torch.utils.data.DataLoader([1], num_workers=1, **options))
            time.sleep(1)
    """)
    assert os.path.exists("stuck")


def test_the_example_under_torchrun_ends_like_an_unbroken_run():
    def start(folder):
        launcher = [
            "--nproc-per-node=2",
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
        ]
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *launcher,
            ROOT / "examples" / "resume.py",
            folder,
        ]
        return subprocess.Popen([*command, "--epochs=30"], env=environment(CUDA_VISIBLE_DEVICES=""))

    job = start("stopped")
    while pc.Run("stopped").latest is None and job.poll() is None:
        time.sleep(0.01)
    time.sleep(0.03)
    job.send_signal(signal.SIGTERM)
    job.wait(60)
    assert "step-00000008.pt" <= pc.Run("stopped").latest.name < "step-00000240.pt"
    assert [start(folder).wait(300) for folder in ("stopped", "unbroken")] == [0, 0]
    ends = [pc.load(f"{folder}/step-00000240.pt") for folder in ("stopped", "unbroken")]
    for (
        end
    ) in ends:  # Python and numpy seed themselves anew in each process, and the example draws from neither
        end["rng"] = {rank: state["torch"] for rank, state in end["rng"]["ranks"].items()}
    assert_same(*ends)
