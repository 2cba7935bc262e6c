"""Timing contenders fairly: interleaved, by the median, and only if they get the right values."""

import gc
import mmap
import os
import random
import statistics
import time
from dataclasses import dataclass, field

import torch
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


def race(contenders, *, rounds, before=lambda name: None, after=lambda name, result: None):
    """Each contender's median time in milliseconds. A first round warms up, and is not counted."""
    times = {name: [] for name in contenders}
    order = random.Random(0)  # so that nobody always inherits the same rival's leftovers
    for _ in range(rounds + 1):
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
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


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
        ours = self.figures["ours"]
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
