"""Timing contenders fairly: interleaved, by the median, and only if they get the right values."""

import gc
import mmap
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn

HEADER = "| work | ours | peers | our speed, against the target |\n|---|---|---|---|"


def gpt2(layers=12, device="cpu", words=50257):
    """A model with the shapes of GPT-2: 498 MB with 12 layers, and 5 GB with 171."""
    with torch.device("meta"):
        blocks = [
            nn.ModuleDict({
                "ln_1": nn.LayerNorm(768), "attn": nn.Linear(768, 2304), "proj": nn.Linear(768, 768),
                "ln_2": nn.LayerNorm(768), "up": nn.Linear(768, 3072), "down": nn.Linear(3072, 768),
            })
            for _ in range(layers)
        ]  # fmt: skip
        parts = {"wte": nn.Embedding(words, 768), "wpe": nn.Embedding(1024, 768), "h": nn.ModuleList(blocks)}
        model = nn.ModuleDict(parts | {"ln_f": nn.LayerNorm(768)})
    model.to_empty(device=device)
    for tensor in model.state_dict().values():  # random, but quickly
        tensor.copy_(torch.rand(tensor.shape[-1], device=device).expand_as(tensor))
    return model


def stepped(model):
    """The model with an AdamW that has taken a step."""
    optimizer = torch.optim.AdamW(model.parameters())
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def clear(model):
    for tensor in model.state_dict().values():
        tensor.zero_()


def check(actual, expected):
    actual, expected = (x.state_dict() if isinstance(x, nn.Module) else x for x in (actual, expected))
    wrong = actual.keys() != expected.keys() or any(
        not torch.equal(actual[k].to(v.device), v) for k, v in expected.items()
    )
    if wrong:
        raise AssertionError("a contender did not get the right values")


def sync(path, *, evict=False):
    """Flush a file or a folder's files to disk, and perhaps drop them from the page cache."""
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        with open(file, "r+b") as stream:
            os.fsync(stream.fileno())
            if evict:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def touch_free_memory(model):
    """A virtual machine hands free memory back to its host, and getting it again can take longer than the work."""
    wanted = 2 * sum(tensor.nbytes for tensor in model.parameters())
    if hasattr(mmap, "MADV_HUGEPAGE") and wanted > 100e6:
        nbytes = min(wanted, os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE // 2)
        with mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)
            memory[:: mmap.PAGESIZE] = bytes(len(range(0, nbytes, mmap.PAGESIZE)))


def settle():
    for backend in (torch.cuda, getattr(torch, "sim", None)):
        if backend and backend.is_available():
            backend.synchronize()


def race(
    contenders, *, rounds, seconds=60, warm_up=True, before=lambda name: None, after=lambda name, result: None
):
    """Each contender's median time in milliseconds. After `seconds`, no round is begun but the first counted."""
    times = {name: [] for name in contenders}
    order = random.Random(0)  # so that nobody always inherits the same rival's leftovers
    gc.collect()
    gc.freeze()  # or collecting before each turn takes longer than the turn
    deadline = time.monotonic() + seconds
    for number in range(-warm_up, rounds):
        if number >= 1 and time.monotonic() > deadline and not dist.is_initialized():  # ranks keep in step
            break
        for name in order.sample(list(contenders), len(contenders)):
            before(name)
            gc.collect()
            settle()
            start = time.perf_counter()
            result = contenders[name]()
            settle()
            times[name].append(1000 * (time.perf_counter() - start))
            after(name, result)
            del result
    gc.unfreeze()
    return {name: statistics.median(samples[warm_up:]) for name, samples in times.items()}


def in_new_process(code):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return float(
        subprocess.check_output([sys.executable, "-W", "ignore", "-c", code], env=environment, text=True)
    )


PEAK = """
import io, re, sys, torch, portable_ckpt as pc
from harness import gpt2
def status(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
model = gpt2({layers})
{setup}
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
{statement}
print(status("VmHWM") - before)
"""


def peak_memory(statement, layers=12, setup=""):
    """In MB, the growth of a new process's peak resident size."""
    return in_new_process(PEAK.format(layers=layers, setup=setup, statement=statement))


def in_ranks(count, function, *arguments):
    """Call a function on each rank of a new group, with the threads that torchrun would give it."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_as_rank, (count, f"{folder}/store", function, arguments), count)


def _as_rank(rank, count, store, function, arguments):
    warnings.simplefilter("ignore")
    os.environ.update(LOCAL_WORLD_SIZE=str(count), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, count), rank=rank, world_size=count)
    function(*arguments)
    dist.destroy_process_group()


@dataclass
class Row:
    work: str
    figures: dict  # by contender; ours is called "ours"
    speedups: dict = field(default_factory=dict)  # the target: at least this many times a peer's speed
    below: float | None = None  # or: under this figure
    above: float | None = None  # or: over this one
    unit: str = "ms"

    def number(self, name):
        value = self.figures[name]
        return f"{value:,.{0 if value >= 20 else 1 if value >= 2 else 2}f} {self.unit}"

    def __str__(self):
        ours = max(self.figures["ours"], 1e-9)
        peers = "; ".join(f"{name} {self.number(name)}" for name in self.figures if name != "ours")
        verdicts = []
        for name, wanted in self.speedups.items():
            if name in self.figures:
                ratio = self.figures[name] / ours
                verdicts.append(
                    f"{ratio:.2f}x {name} (target {wanted:.2f}x){'' if ratio >= wanted else ': **missed**'}"
                )
        if self.below is not None:
            verdicts.append(
                f"target under {self.below:g} {self.unit}{'' if ours < self.below else ': **missed**'}"
            )
        if self.above is not None:
            verdicts.append(
                f"target over {self.above:g} {self.unit}{'' if ours > self.above else ': **missed**'}"
            )
        return f"| {self.work} | {self.number('ours')} | {peers} | {'; '.join(verdicts)} |"
