"""Real process groups."""

import datetime
import faulthandler
import multiprocessing
import os
import sys
import tempfile
import time
import warnings

import torch
import torch.distributed as dist


def _start(rank, size, store, folder, backend, function, args):
    # The group's own timeout covers only a hang within a collective.
    faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)
    os.chdir(folder)
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", module="torch")
    # torch 2.4 says this when a tensor is unpickled, and `pytest.warns` repeats it under another module.
    warnings.filterwarnings("ignore", "You are using `torch.load` with `weights_only=False`")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(
        backend, store=dist.FileStore(store, size), rank=rank, world_size=size, timeout=timeout
    )
    function(*args)
    dist.barrier()
    # torch 2.4 deadlocks if the group is destroyed while gloo's thread still waits for the interpreter lock.
    time.sleep(0.1)
    dist.destroy_process_group()


def start_method():
    """The quickest way to a new process: a fork of one that has imported all that is slow, and done nothing."""
    slow = ["torch._dynamo", "torchdata.stateful_dataloader", "pytest", "portable_ckpt._run.api"]
    multiprocessing.set_forkserver_preload(slow)
    return "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"


def on_ranks(size, function, *args, backend="gloo"):
    """Call a module-level function on every rank. A failure or a hang on any rank fails the test."""
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (size, os.path.join(scratch, "store"), os.getcwd(), backend, function, args)
        torch.multiprocessing.start_processes(_start, arguments, size, start_method=start_method())
