"""One small model's weights, in every format and with every kind of side data that `load` opens.

Each specimen is a function that writes to a path. The tests, the fuzzer's seeds and the table in
docs/formats.md all come from here.
"""

import argparse
import bz2
import collections
import contextlib
import gzip
import io
import json
import lzma
import pickle
import struct
import tarfile
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import portable_ckpt as pc

from . import quietly

SPECIMENS = {}


def model():
    return nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))


def trained():
    net = model().eval()
    for index, tensor in enumerate(net.state_dict().values()):
        tensor.copy_(torch.arange(tensor.numel()).view(tensor.shape) + index + 1)
    return net


def state():
    return trained().state_dict()


def specimen(name):
    return lambda write: SPECIMENS.setdefault(name, write)


def of_bytes(name):
    def register(make):
        SPECIMENS[name] = lambda path: Path(path).write_bytes(make())
        return make

    return register


def saved(obj, **options):
    stream = io.BytesIO()
    quietly(torch.save, obj, stream, **options)
    return stream.getvalue()


def zipped(members, method=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def tarred(members):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return stream.getvalue()


def without_checksums(data):
    """What `torch.serialization.set_crc32_options(False)` writes, on any release."""
    data, at = bytearray(data), -1
    while (at := data.find(b"PK\x01\x02", at + 1)) >= 0:
        data[at + 16 : at + 20] = bytes(4)
    return bytes(data)


of_bytes("ours")(lambda: pc.save(trained()))
of_bytes("torch zip")(lambda: saved(state()))
of_bytes("torch zip, without checksums")(lambda: without_checksums(saved(state())))
for _protocol in (3, 4, 5):
    of_bytes(f"torch zip, pickle protocol {_protocol}")(lambda p=_protocol: saved(state(), pickle_protocol=p))
for _name, _method in (("deflate", 8), ("bzip2", 12), ("LZMA", 14)):
    of_bytes(f"torch zip, zipped again with {_name}")(lambda m=_method: zipped(unzipped(saved(state())), m))


@of_bytes("torch zip, zipped again in another order")
def reordered():
    members = {"__MACOSX/._archive": b"junk", "archive/": b"", **unzipped(saved(state()))}
    return zipped(dict(reversed(members.items())))


@of_bytes("torch zip, big-endian")
def big_endian():
    members = unzipped(saved(state()))
    for key, tensor in enumerate(state().values()):
        members[f"archive/data/{key}"] = tensor.numpy().byteswap().tobytes()
    return zipped(members | {"archive/byteorder": b"big"})


@specimen("torch zip, unzipped into a folder")
def folder(path):
    zipfile.ZipFile(io.BytesIO(saved(state()))).extractall(path)


def stream(obj, **options):
    return saved(obj, _use_new_zipfile_serialization=False, **options)


of_bytes("torch stream")(lambda: stream(state()))
of_bytes("torch stream, pickle protocol 4")(lambda: stream(state(), pickle_protocol=4))


@of_bytes("torch tar")
def torch_tar():
    """As torch 0.1 wrote it. Today's `torch.load` still reads this, if the file may run code."""
    tensors, storages, views = state(), io.BytesIO(), io.BytesIO()
    for file in (storages, views):
        pickle.dump(len(tensors), file, 2)
    for key, tensor in enumerate(tensors.values()):
        kind, tensor = "Float" if tensor.is_floating_point() else "Long", torch.atleast_1d(tensor)
        pickle.dump((key, "cpu", getattr(torch, f"{kind}Storage")), storages, 2)
        storages.write(struct.pack("<q", tensor.numel()) + tensor.numpy().tobytes())
        pickle.dump((100 + key, key, getattr(torch, f"{kind}Tensor")), views, 2)
        numbers = (tensor.dim(), *tensor.shape, *tensor.stride(), 0)
        views.write(struct.pack(f"<{len(numbers)}q", *numbers))
    pickle.dump([], storages, 2)
    keys, root = {id(tensor): str(100 + key) for key, tensor in enumerate(tensors.values())}, io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj):
            return keys.get(id(obj))

    Pickler(root, 2).dump(collections.OrderedDict(tensors))
    members = {"pickle": root, "tensors": views, "storages": storages}
    return tarred(
        {"sys_info": pickle.dumps({}, 2)} | {name: file.getvalue() for name, file in members.items()}
    )


of_bytes("safetensors")(lambda: safetensors.torch.save(state()))


def sharded(path, suffix, encode):
    Path(path).mkdir()
    items, homes = list(state().items()), {}
    for number, part in enumerate((items[:3], items[3:])):
        name = f"model-0000{number + 1}-of-00002.{suffix}"
        Path(path, name).write_bytes(encode(dict(part)))
        homes |= {key: name for key, _ in part}
    stem = "pytorch_model" if suffix == "bin" else "model"
    Path(path, f"{stem}.{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


specimen("Hugging Face folder of .bin shards")(lambda path: sharded(path, "bin", saved))
specimen("Hugging Face folder of safetensors shards")(
    lambda p: sharded(p, "safetensors", safetensors.torch.save)
)


specimen("sharded folder, ours")(lambda path: pc.save(state(), path, sharded=True))
specimen("sharded folder, torch's")(lambda path: quietly(dcp.save, state(), checkpoint_id=path))


def scripted(module):
    file = io.BytesIO()
    quietly(torch.jit.save, module, file)
    return file.getvalue()


of_bytes("TorchScript")(lambda: scripted(quietly(torch.jit.script, trained())))
of_bytes("TorchScript, traced")(lambda: scripted(quietly(torch.jit.trace, trained(), torch.ones(2, 3))))
of_bytes("TorchScript, for mobile")(
    lambda: quietly(lambda: torch.jit.script(trained())._save_to_buffer_for_lite_interpreter())
)


@of_bytes("zip of files (Stable Baselines 3)")
def baselines():
    optimizer = {"state": {}, "param_groups": [{"lr": 0.1}]}
    members = {
        "data": b'{"gamma": 0.99}',
        "policy.pth": saved(state()),
        "policy.optimizer.pth": saved(optimizer),
    }
    return zipped(members | {"_stable_baselines3_version": b"2.3.0"})


of_bytes("tar.gz of files (SageMaker)")(
    lambda: gzip.compress(tarred({"./code/serve.py": b"import torch\n", "./model.pth": saved(state())}))
)
of_bytes("gzip")(lambda: gzip.compress(saved(state())))
of_bytes("bzip2")(lambda: bz2.compress(stream(state())))
of_bytes("xz")(lambda: lzma.compress(safetensors.torch.save(state())))
of_bytes("pickle.dump of tensors")(lambda: quietly(pickle.dumps, state()))
of_bytes("pickle.dump of numpy arrays (Detectron2)")(
    lambda: pickle.dumps(
        {"model": {key: value.numpy() for key, value in state().items()}, "__author__": "?"}, 2
    )
)


@contextlib.contextmanager
def tagged(device):
    with mock.patch("torch.serialization.location_tag", lambda storage: device):
        yield


@of_bytes("saved on cuda:3")
def from_a_gpu():
    with tagged("cuda:3"):
        return saved(state())


class Config(dict):
    """A subclass of dict, as many config libraries have."""


of_bytes("a whole pickled model")(lambda: saved(nn.DataParallel(trained())))
of_bytes("beside numpy values and a Namespace")(
    lambda: saved({"state_dict": state(), "best": np.float64(0.5), "args": argparse.Namespace(lr=0.1)})
)
of_bytes("beside a class and a config object")(
    lambda: saved({"state_dict": state(), "optimizer": torch.optim.Adam, "config": Config(lr=0.1)})
)
of_bytes("in a defaultdict")(lambda: saved(collections.defaultdict(dict, model=state())))
of_bytes("in a subclass of dict")(lambda: saved(Config(model=state())))
