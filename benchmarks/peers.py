"""Each library's way to save a model, and to load into one."""

import importlib.util

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import portable_ckpt as pc

from harness import sync


def save_safetensors(model, path):
    safetensors.torch.save_file(model.state_dict(), path)


def save_tensorizer(model, path):
    from tensorizer import TensorSerializer

    serializer = TensorSerializer(path)
    serializer.write_state_dict(model.state_dict())
    serializer.close()


def load_tensorizer(model, path, **options):
    from tensorizer import TensorDeserializer

    with TensorDeserializer(path, device=next(model.parameters()).device, **options) as tensors:
        model.load_state_dict(tensors)


def load_runai(model, path):
    from runai_model_streamer import SafetensorsStreamer

    state = model.state_dict()
    with SafetensorsStreamer() as streamer:
        streamer.stream_file(str(path))
        for name, tensor in streamer.get_tensors():
            state[name].copy_(tensor)


def load_fastsafetensors(model, path):
    from fastsafetensors import fastsafe_open

    with fastsafe_open(str(path), device=str(next(model.parameters()).device), nogds=True) as file:
        model.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118


def load_safetensors(model, path):
    safetensors.torch.load_model(model, path, device="cuda" if next(model.parameters()).is_cuda else "cpu")


SAVERS = {
    "ours": pc.save,
    "torch": lambda model, path: torch.save(model.state_dict(), path),
    "safetensors": save_safetensors,
    "safetensors, synced": lambda model, path: (save_safetensors(model, path), sync(path)),
    "DCP": lambda model, path: dcp.save(model.state_dict(), checkpoint_id=path),
}
# By name: whose file it reads, and how.
LOADERS = {
    "ours": ("ours", pc.load_into),
    "torch": ("torch", lambda model, path: model.load_state_dict(torch.load(path, weights_only=True))),
    "torch, mmap": (
        "torch",
        lambda model, path: model.load_state_dict(torch.load(path, weights_only=True, mmap=True)),
    ),
    "safetensors": ("safetensors", load_safetensors),
    "DCP": ("DCP", lambda model, path: dcp.load(model.state_dict(), checkpoint_id=path)),
}
if importlib.util.find_spec("tensorizer"):
    SAVERS["tensorizer"], LOADERS["tensorizer"] = save_tensorizer, ("tensorizer", load_tensorizer)
if importlib.util.find_spec("fastsafetensors"):
    LOADERS["fastsafetensors"] = "safetensors", load_fastsafetensors
if importlib.util.find_spec("runai_model_streamer"):
    LOADERS["Run:ai"] = "safetensors", load_runai
