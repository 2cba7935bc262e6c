"""Fuzz one format's parser with atheris: python tools/fuzz.py FORMAT [libFuzzer's options].

Any outcome but a result or a `CheckpointError` is a finding. It is written to `.fuzz/`; once it is fixed,
make it a test in `tests/formats/test_safety.py`.
"""

import collections
import contextlib
import datetime
import gzip
import os
import pickle
import shutil
import sys
import tempfile
import warnings
import zlib
from pathlib import Path

import atheris
import numpy as np
import torch

with atheris.instrument_imports(include=["portable_ckpt"]):
    import portable_ckpt as pc

    VERBS = pc.load, pc.inspect, pc.load_into  # each is imported on first use

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support import DATA, SAMPLES, specimens, tiny_run  # noqa: E402

LIMITS = pc.Limits(objects=20_000, expansion=10)


def named(*words):
    with tempfile.TemporaryDirectory() as folder:
        for name, write in specimens.SPECIMENS.items():
            if "folder" not in name and any(word in name for word in words):
                write(Path(folder, "seed"))
                yield Path(folder, "seed").read_bytes()


def unguarded(seeds):
    """Zips without checksums or compression, or nearly every mutation would stop at a checksum."""
    for seed in seeds:
        with contextlib.suppress(Exception):
            seed = specimens.without_checksums(specimens.zipped(specimens.unzipped(seed)))
        yield seed


def rich():
    quantized = torch.quantize_per_channel(
        torch.ones(2, 2), torch.ones(2), torch.zeros(2).long(), 0, torch.qint8
    )
    tensors = [
        torch.eye(2).to_sparse(),
        torch.eye(2).to_sparse_csr(),
        quantized,
        torch.ones(2).to(torch.float8_e5m2),
    ]
    tensors += [torch.nested.nested_tensor([torch.ones(2), torch.ones(1)]), torch.empty(2, device="meta")]
    values = [{1, (2, 3)}, collections.deque([b"a"], 2), datetime.datetime(2020, 1, 2), Path("a"), range(3)]
    return [*tensors, *values, np.array([None]), np.zeros(1, [("a", "i2")]), np.datetime64("2020")]


def files(pattern):
    return [path.read_bytes() for path in sorted(DATA.glob(pattern))]


SEEDS = {
    "zip": lambda: [
        *named("again"),
        *unguarded([*named("zip", "ours", "beside", "whole"), specimens.saved(rich())]),
    ],
    "stream": lambda: [*named("stream"), *files(f"{SAMPLES.name}/py27*/*.p*"), specimens.stream(rich()[:3])],
    "tar": lambda: named("torch tar"),
    "safetensors": lambda: [*named("safetensors"), ours_as_safetensors()],
    "index": lambda: [path.read_bytes() for path in Path("shards").glob("*.json")],
    "torchscript": lambda: unguarded([*named("TorchScript"), *files("torchscript/*.pt")]),
    "archive": lambda: [*unguarded(named("Baselines")), *map(gzip.decompress, named("SageMaker"))],
    "compressed": lambda: named("gzip", "bzip2", "xz"),
    "pickle": lambda: [*named("pickle.dump"), *(pickle.dumps(rich()[6:], p) for p in (0, 2, 5))],
    "exported": lambda: map(specimens.without_checksums, files("trainers/exported")),
}
# For a folder, the first byte of an input chooses the file, and the rest is that file.
FOLDERS = {
    "sharded": ["trainers/dcp_[fswz]*", "golden/*"],
    "hub_shards": ["trainers/dcp_hub_shards"],
    "zero": ["zero/stage?/global_step2"],
    "trainer": ["trainers/trainer", "trainers/accelerate"],
    "per_rank": ["trainers/verl", "trainers/ranks_*"],
    "lightning": ["trainers/lightning"],
    "diffusers": ["trainers/diffusers"],
}


def copied_folders():
    """Each file of the format's folders, with its folder and its sound bytes. Zips lose their checksums."""
    found = [path for pattern in FOLDERS[FORMAT] for path in sorted(DATA.glob(pattern)) if path.is_dir()]
    for folder in (Path(shutil.copytree(path, str(number))) for number, path in enumerate(found)):
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            file.write_bytes(sound := specimens.without_checksums(file.read_bytes()))
            yield folder, file, sound


def ours_as_safetensors():
    state = specimens.state()
    state["tied"] = state["0.weight"]
    pc.save(state, "seed.safetensors")
    return Path("seed.safetensors").read_bytes()


def attempt(data):
    f = data
    if FORMAT == "index":
        f = Path("shards/index")
        f.write_bytes(data)
    if PARTS and data:
        f, file, sound = PARTS[data[0] % len(PARTS)]
        file.write_bytes(data[1:])
    verb = VERBS[zlib.crc32(data) % len(VERBS)]
    with contextlib.suppress(pc.CheckpointError):
        result = verb(*[target()] * (verb is pc.load_into), f, limits=LIMITS)
        if isinstance(result, pc.Summary):
            str(result)
    if PARTS and data:
        file.write_bytes(sound)


def target():
    if FORMAT in SEEDS and FORMAT != "exported":
        return MODEL
    model = tiny_run.Net()
    if FORMAT not in ("trainer", "per_rank"):
        return model
    optimizer, scheduler = tiny_run.optimize(model)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": pc.RandomState()}


if __name__ == "__main__":
    FORMAT, MODEL = sys.argv[1], specimens.model()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    corpus = ROOT / ".fuzz" / FORMAT
    corpus.mkdir(parents=True, exist_ok=True)
    os.chdir(tempfile.mkdtemp())
    specimens.SPECIMENS["Hugging Face folder of safetensors shards"]("shards")
    PARTS = list(copied_folders()) if FORMAT in FOLDERS else []
    seeds = [bytes([number]) + sound for number, (_, _, sound) in enumerate(PARTS)] or SEEDS[FORMAT]()
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    atheris.Setup(
        [sys.argv[0], str(corpus), f"-artifact_prefix={corpus}-", "-timeout=60", *sys.argv[2:]], attempt
    )
    atheris.Fuzz()
