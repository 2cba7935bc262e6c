"""Race this checkout against another commit, in one process: python benchmarks/against.py COMMIT."""

import argparse
import contextlib
import importlib
import io
import itertools
import os
import subprocess
import sys
import tempfile
import warnings
import zipfile
from functools import partial
from pathlib import Path

from torch import nn

import portable_ckpt

from harness import Row, check, clear, gpt2, race, stepped, touch_free_memory
from races import remove
from run import layers


def import_commit(commit, folder):
    """The package as it was at a commit, under another name. Its imports are all relative."""
    command = ["git", "archive", "--format=zip", f"{commit}:src/portable_ckpt"]
    archive = subprocess.check_output(command, cwd=Path(__file__).parents[1])
    zipfile.ZipFile(io.BytesIO(archive)).extractall(Path(folder, "earlier"))
    sys.path.insert(0, folder)
    return importlib.import_module("earlier")


def with_hooks(count):
    return nn.Sequential(*(nn.utils.parametrizations.weight_norm(nn.Linear(256, 256)) for _ in range(count)))


def rows(packages, label, make, rounds):
    source, target = make(), make()
    weights, model = (each["model"] if isinstance(each, dict) else each for each in (source, target))

    def row(work, call, before=lambda name: None, after=lambda name, result: None):
        contenders = {name: partial(call, package, name) for name, package in packages.items()}
        figures = race(
            contenders,
            rounds=rounds,
            before=lambda name: (before(name), touch_free_memory(weights)),
            after=after,
        )
        return Row(f"{label}, {work}", figures, dict.fromkeys(list(packages)[1:], 1))

    loaded = {"before": lambda _: clear(model), "after": lambda *_: check(model, weights)}
    yield row("`save(sharded=True)`", lambda pc, name: pc.save(source, name, sharded=True), remove)
    yield row("`load_into` from a folder", lambda pc, name: pc.load_into(target, name), **loaded)
    yield row(
        "`save_async`, until it returns",
        lambda pc, name: pc.save_async(source, name),
        remove,
        lambda _, f: f.result(),
    )
    if all(hasattr(pc, "Run") for pc in packages.values()):  # the first release has none
        with contextlib.ExitStack() as stack:
            runs = {
                name: stack.enter_context(pc.Run(f"{name}-{label}", keep=1)) for name, pc in packages.items()
            }
            steps = itertools.count()
            yield row(
                "`Run.save`, until it returns",
                lambda pc, name: runs[name].save(source, next(steps)),
                after=lambda _, future: future.result(),
            )
    yield row("`save`", lambda pc, name: pc.save(source, name), remove)
    if len({Path(name).read_bytes() for name in packages}) > 1:
        print(f"The two wrote different bytes for {label}.")
    yield row("`load_into`", lambda pc, name: pc.load_into(target, name), **loaded)
    yield row(
        "`load_into(verify=False)`", lambda pc, name: pc.load_into(target, name, verify=False), **loaded
    )
    yield row("`load`", lambda pc, name: pc.load("ours"))
    yield row("`inspect`", lambda pc, name: pc.inspect("ours"))


MODELS = {
    "500 MB": (gpt2, 9),
    "100 kB": (partial(layers, 6, 64), 41),
    "4,000 small tensors": (partial(layers, 2_000, 8), 7),
    "200 layers and AdamW": (lambda: stepped(layers(200, 64)), 9),
    "255 MB with AdamW": (lambda: stepped(gpt2(2, words=8_000)), 9),
    "100 layers with hooks": (partial(with_hooks, 100), 9),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument(
        "models", nargs="*", help=f"the start of any of: {'; '.join(MODELS)}. By default all."
    )
    parser.add_argument(
        "--folder", help="where to write. In memory, a disk's noise does not hide a difference."
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, contextlib.ExitStack() as stack:
        packages = {"ours": portable_ckpt, options.commit: import_commit(options.commit, folder)}
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        print("| work | ours | the other commit | our speed |\n|---|---|---|---|")
        for label, (make, rounds) in MODELS.items():
            for result in (
                rows(packages, label, make, rounds) if label.startswith(tuple(options.models or [""])) else ()
            ):
                print(result, flush=True)
