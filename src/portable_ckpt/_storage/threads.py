"""Running tasks on threads that live for one call, so that a fork or an exit finds none."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

T = TypeVar("T")

_MOST_THREADS = 8  # more only contend for the memory bus
_BYTES_PER_THREAD = 2 << 20  # less is done before a thread has started


def thread_count(nbytes: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, torch.get_num_threads(), _MOST_THREADS, nbytes // _BYTES_PER_THREAD))


def run_all(
    work: Callable[[T], object], tasks: Sequence[T], threads: int, *, aside: Sequence[T] = ()
) -> None:
    """Do every task, or raise the first failure. Either way no thread is running afterwards.

    The calling thread starts with `tasks`, and the others with those `aside`.
    """
    main, side = list(reversed(tasks)), list(reversed(aside))
    failures: list[BaseException] = []

    def drain(*queues: list[T]) -> None:
        try:
            for queue in queues:
                while not failures:
                    try:
                        task = queue.pop()
                    except IndexError:
                        break
                    work(task)
        except BaseException as error:
            failures.append(error)

    def help_out(done: threading.Event) -> None:
        drain(side, main)
        done.set()

    helpers: list[threading.Event] = []
    try:
        for _ in range(min(threads, len(tasks) + len(aside)) - 1):
            done = threading.Event()
            threading.Thread(target=help_out, args=(done,), name="portable_ckpt").start()
            helpers.append(done)
    except RuntimeError:  # no thread can be started, as at interpreter exit
        pass
    except BaseException as error:
        failures.append(error)
    drain(main, side)
    for done in helpers:
        while not done.is_set():
            try:
                done.wait()
            except BaseException as error:  # Ctrl-C: helpers still use the caller's memory and file
                failures.append(error)
    if failures:
        raise failures[0]
