"""Compare us with the real peers, on this machine: python benchmarks/run.py [CASE ...] [--plot FILE]."""

import argparse
import contextlib
import itertools
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import portable_ckpt as pc

import behaviour
import far
import gpu_rows
import local
import training
from harness import (
    HEADER,
    Row,
    check,
    clear,
    gpt2,
    in_new_process,
    in_ranks,
    peak_memory,
    race,
    touch_free_memory,
)
from peers import LOADERS
from races import copier, file_of, loading, remove, saving, write_afresh

CASES = {
    "main": local.main,
    "cold": local.cold,
    "with_optimizer": local.with_optimizer,
    "one_thread": local.one_thread,
    "plain": local.plain,
    "behaviour": behaviour.rows,
    "bucket": far.on_a_bucket,
    "traffic": far.from_memory_and_in_a_group,
    "mount": far.on_a_mount,
    "training": training.rows,
    "idle": training.idle,
}
PLOTTED = (
    "`save`",
    "`save(sync=False)`",
    "`load_into`, cached",
    "`load_into` from `meta`, cold",
    "2.5 Gbit/s",
)


def case(function):
    return CASES.setdefault(function.__name__, function)


@case
def background():
    model, target = gpt2(), gpt2()
    contenders = {
        "ours": partial(pc.save_async, model, "ours"),
        "ours, a first save": partial(pc.save_async, model, "ours"),
        "DCP": lambda: dcp.async_save(model.state_dict(), checkpoint_id="DCP"),
        "memory copy": copier(model, target),
    }
    if torch.cuda.is_available():  # DCP keeps its copy between saves only in pinned memory
        writer = dcp.FileSystemWriter("DCP", cache_staged_state_dict=True, overwrite=True)
        contenders["DCP, cached"] = lambda: dcp.async_save(model.state_dict(), storage_writer=writer)

    def before(name):
        remove(name.partition(",")[0])
        if name == "ours, a first save":  # this frees the memory that the last save left for the next
            pc.save_async(0, "nothing").result()
        touch_free_memory(model)

    def after(name, future):
        if (owner := name.partition(",")[0]) in LOADERS:
            future.result()
            clear(target)
            LOADERS[owner][1](target, file_of(owner))
        check(target, model)

    yield Row(
        "`save_async`, until it returns",
        race(contenders, rounds=7, before=before, after=after),
        {"DCP": 1, "DCP, cached": 1, "memory copy": 1 / 1.5},
    )


def layers(count, width):
    """In groups, as torch's `load_state_dict` is quadratic in the number of siblings."""
    groups = (
        nn.Sequential(*(nn.Linear(width, width) for _ in range(min(count, 100))))
        for _ in range(0, count, 100)
    )
    return nn.Sequential(*groups)


@case
def small():
    both = ["ours", "torch"]
    model, target = layers(10_000, 8), layers(10_000, 8)
    yield Row("20,000 small tensors, `save`", saving(model, both, 5), {"torch": 1})
    write_afresh(model, both)
    yield Row("20,000 small tensors, `load_into`", loading(model, target, both, 5), {"torch": 1})
    model, target = layers(2_000, 8), layers(2_000, 8)
    write_afresh(model, both)
    loaders = {
        "ours": partial(pc.load_into, target, "ours"),
        "torch.load alone": partial(torch.load, "torch", weights_only=True),
    }
    figures = race(
        loaders,
        rounds=11,
        before=lambda _: clear(target),
        after=lambda _, got: check(target if isinstance(got, pc.Report) else got, model),
    )
    yield Row("4,000 tiny tensors, `load_into`", figures, {"torch.load alone": 2})
    model, target = layers(6, 64), layers(6, 64)
    with mock.patch("os.fsync"):
        yield Row("100 kB, `save`, the sync aside", saving(model, both, 41), {"torch": 1})
    write_afresh(model, both)
    yield Row("100 kB, `load_into`", loading(model, target, both, 41), {"torch": 1})
    state = {f"t{number}": torch.full((4,), float(number)) for number in range(100_000)}
    torch.save(state, "many")
    loaders = {"ours": partial(pc.load, "many"), "torch": partial(torch.load, "many", weights_only=True)}
    yield Row(
        "100,000 tensors, `load`",
        race(loaders, rounds=3, after=lambda _, got: check(got, state)),
        {"torch": 1},
    )


@case
def matching():
    def failing(keys):
        model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(keys // 2)))
        return partial(
            pc.diff, model, {f"backbone.{key}": value for key, value in model.state_dict().items()}
        )

    figures = race({"ours": failing(100_000), "10,000 keys": failing(10_000)}, rounds=3)
    yield Row("100,000 flat keys: a failure and its fix", figures, {"10,000 keys": 1 / 13})


@case
def inference():
    """Every key has another name, three layers of each block are fused, and the file's keys are sorted."""

    def failing(keys):
        layer = nn.TransformerEncoderLayer(4, 1, 8)
        model = nn.TransformerEncoder(layer, keys // 16, enable_nested_tensor=False)
        shapes = {f"attention.self.{name}": (4, 4) for name in ("query", "key", "value")}
        shapes |= {"attention.output.dense": (4, 4), "intermediate.dense": (8, 4), "output.dense": (4, 8)}
        shapes |= {"attention.output.LayerNorm": (4,), "output.LayerNorm": (4,)}
        file = {
            f"bert.layer.{index}.{name}.{leaf}": torch.zeros(size)
            for index in range(keys // 16)
            for name, shape in shapes.items()
            for leaf, size in (("weight", shape), ("bias", shape[:1]))
        }
        call = partial(pc.diff, model, dict(sorted(file.items())))
        assert call().fix
        return call

    figures = race({"ours": failing(2_000)}, rounds=5)
    yield Row("2,000 renamed keys: a failure and its fix", figures, below=1000)
    figures = race({"ours": failing(20_000), "2,000 keys": failing(2_000)}, rounds=3)
    yield Row("20,000 renamed keys: a failure and its fix", figures, {"2,000 keys": 1 / 13})


@case
def importing():
    code = "import time, torch; t = time.perf_counter(); {}; print(1000 * (time.perf_counter() - t))"
    ways = {"ours": "import portable_ckpt", "with first use of every verb": "from portable_ckpt import *"}
    figures = {
        name: statistics.median(in_new_process(code.format(way)) for _ in range(3))
        for name, way in ways.items()
    }
    yield Row("import, after torch", figures, below=30)
    pc.save(nn.Linear(4, 4), "ours")
    first = "import portable_ckpt as pc; pc.load_into(torch.nn.Linear(4, 4), 'ours')"
    # Importing torch leaves a full garbage collection nearly due, and our imports set it off.
    ways = {
        "ours": code,
        "ours, after a garbage collection": code.replace("; t =", ", gc; gc.collect(); t ="),
    }
    figures = {
        name: statistics.median(in_new_process(way.format(first)) for _ in range(7))
        for name, way in ways.items()
    }
    yield Row("the first `load_into` of a process, with its imports", figures, below=25)


@case
def memory():
    if sys.platform != "linux":
        return
    statements = {
        "`save`": ("pc.save(model, 'ours')", "torch.save(model.state_dict(), 'torch')"),
        "`load_into` with a cast": (
            "pc.load_into(half, 'ours')",
            "half.load_state_dict(torch.load('torch', weights_only=True))",
        ),
        "`load_into`": (
            "pc.load_into(model, 'ours')",
            "model.load_state_dict(torch.load('torch', weights_only=True))",
        ),
    }
    for size, count in (("500 MB", 12), ("5 GB", 171)):
        for work, pair in statements.items():
            peaks = (
                peak_memory(statement, count, "half = model.half()" if "half" in statement else "")
                for statement in pair
            )
            yield Row(
                f"extra peak memory, {work}, {size}", dict(zip(("ours", "torch"), peaks)), below=64, unit="MB"
            )
    peak = peak_memory("pc.inspect('ours')", 0)
    command = "from portable_ckpt.cli import main; sys.stdout, out = io.StringIO(), sys.stdout; "
    command += "assert main(['convert', 'torch', 'x.safetensors', '--dtype=bf16']) == 0; sys.stdout = out"
    figures = {"ours": peak_memory(command, 0)}
    yield Row("extra peak memory, `convert`, 5 GB", figures, below=300, unit="MB")
    yield Row("extra peak memory, `inspect`, 5 GB", {"ours": peak}, below=20, unit="MB")
    yield Row("`inspect`, 5 GB", race({"ours": partial(pc.inspect, "ours")}, rounds=31), below=50)


@case
def large():
    models = {"ours": gpt2(171), "500 MB": gpt2()}
    targets = {"ours": gpt2(171), "500 MB": gpt2()}
    savers = {name: partial(pc.save, model, name) for name, model in models.items()}
    figures = race(savers, rounds=5, before=lambda name: (remove(name), touch_free_memory(models[name])))
    yield Row("`save`, 5 GB", figures, {"500 MB": 1 / 13})
    figures = race(
        {name: partial(pc.load_into, target, name) for name, target in targets.items()},
        rounds=5,
        before=lambda name: clear(targets[name]),
        after=lambda name, _: check(targets[name], models[name]),
    )
    yield Row("`load_into`, 5 GB", figures, {"500 MB": 1 / 13})


@case
def sharded():
    in_ranks(2, sharded_rank)
    for work, figures in pc.load("figures").items():
        yield Row(f"FSDP2 on 2 ranks, {work}", figures, {"DCP": 1 / 1.1})


def sharded_rank():
    from torch.distributed.fsdp import fully_shard

    mesh, group, rank = dist.init_device_mesh("cpu", (2,)), dist.group.WORLD, dist.get_rank()
    model, target = (fully_shard(nn.Sequential(gpt2()), mesh=mesh) for _ in range(2))

    def local(module):
        return {key: tensor.to_local() for key, tensor in module.state_dict().items()}

    savers = {
        "ours": partial(pc.save, model, "ours", group=group, sharded=True),
        "DCP": lambda: dcp.save(model.state_dict(), checkpoint_id="DCP"),
    }
    loaders = {
        "ours": partial(pc.load_into, target, "ours", group=group, verify=False),
        "DCP": lambda: dcp.load(target.state_dict(), checkpoint_id="DCP"),
    }
    saves = race(savers, rounds=5, before=lambda name: (rank or remove(name), dist.barrier()))
    loads = race(
        loaders,
        rounds=5,
        before=lambda _: (clear(target), dist.barrier()),
        after=lambda *_: check(local(target), local(model)),
    )
    pc.save({"`save(sharded=True)`": saves, "`load_into(verify=False)`": loads}, "figures", group=group)


@case
def long_run():
    """A folder of 10,000 checkpoints, all of which the policy keeps."""
    state, policy = {"model": nn.Linear(8, 8)}, {"keep": 3, "keep_every": 1, "best": ("loss", "min")}
    with mock.patch("os.fsync"), mock.patch("os.listdir", lambda _: []), pc.Run("run") as run:  # quickly
        for step in range(10_000):
            run.save(state, step, metrics={"loss": -step})

    def resume():
        with pc.Run("run", **policy) as run:
            assert run.resume(state) == 9_999

    yield Row("10,000 checkpoints, `Run.resume`", race({"ours": resume}, rounds=5), below=1000)
    steps = itertools.count(10_000)
    with pc.Run("run", **policy | {"keep_every": 2**30, "keep": 9_999}) as run:
        run.resume(state)
        contenders = {
            "ours": lambda: run.save(state, next(steps), metrics={"loss": 0}).result(),
            "opening them all": lambda: pc.Run("run", **policy).best,
        }
        yield Row(
            "10,000 checkpoints, `Run.save` with pruning", race(contenders, rounds=3), {"opening them all": 5}
        )


@case
def gpu():
    if torch.cuda.is_available():
        yield from gpu_rows.rows("cuda")


@case
def overhead():
    """In a new process, as the simulated device cannot be taken away again."""
    output = subprocess.check_output([sys.executable, Path(__file__).with_name("overhead.py")], text=True)
    for model, rates in json.loads(output).items():
        for work, rate in rates.items():
            yield Row(
                f"simulated device, free copies, {model}, {work}", {"ours": rate}, above=50, unit="GB/s"
            )


def plot(rows, path):
    from matplotlib import pyplot

    rows = [row for row in rows if row.work in PLOTTED or PLOTTED[-1] in row.work]
    lines = -(-len(rows) // 2)
    figure, axes = pyplot.subplots(lines, 2, figsize=(11, 2.4 * lines), layout="constrained")
    for panel, row in zip(axes.flat, rows):
        names = sorted(row.figures, key=row.figures.get, reverse=True)
        colours = ["#ee4c2c" if name == "ours" else "#9aa0a6" for name in names]
        panel.bar_label(panel.barh(names, [row.figures[name] for name in names], color=colours), fmt=" %.0f")
        panel.set(title=row.work.replace("`", ""), xlabel="ms (less is better)")
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"quick, or any of: {', '.join(CASES)}; by default all")
    parser.add_argument("--folder", help="where to write: choose the disk that you care about")
    parser.add_argument("--plot", type=os.path.abspath)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(
        f"torch {torch.__version__}, Python {platform.python_version()}, {torch.get_num_threads()} threads, {card}\n"
    )
    print(HEADER)
    rows, start = [], os.getcwd()
    for name in options.cases or CASES:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder, contextlib.ExitStack() as stack:
            os.chdir(folder)
            stack.callback(os.chdir, start)
            for row in (CASES | {"quick": local.quick})[name]():
                rows.append(row)
                print(row, flush=True)
    if options.plot:
        plot(rows, options.plot)
