"""Save real pretrained models from two DDP processes, and get identical outputs in another process.

Usage: python examples/pretrained.py [MODEL ...]     Needs `transformers`, and downloads about 1 GB.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch import nn

import portable_ckpt as pc

MODELS = {
    "microsoft/resnet-50": transformers.AutoModelForImageClassification,
    "distilbert/distilgpt2": transformers.AutoModelForCausalLM,  # its embeddings are tied
    "google-bert/bert-base-uncased": transformers.AutoModelForMaskedLM,
}


def logits(model, name):
    torch.set_num_threads(1)  # the order of a sum depends on the number of threads
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(1, 3, 224, 224, generator=generator)
    tokens = torch.randint(1000, 2000, (1, 16), generator=generator)
    with torch.no_grad():
        return model.eval()(images if "resnet" in name else tokens).logits


@contextlib.contextmanager
def parameters_on_meta():
    """Build a model with no memory for its parameters. Its buffers stay real: files do not hold them all."""

    def to_meta(module, name, parameter):
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def save_from_ddp(rank, name, folder):
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    model = MODELS[name].from_pretrained(name)
    for tensor in (*model.parameters(), *model.buffers()):
        # These are mapped from the hub's file at odd addresses, where CPU kernels round differently.
        tensor.data = tensor.data.clone()
    model = pc.wrap(model, "cpu")
    expected = logits(model, name)
    if rank == 0:
        pc.save({"model": model, "expected": expected}, folder / "model.pt")
    dist.barrier()
    dist.destroy_process_group()


def load_and_compare(_, name, folder):
    config = transformers.AutoConfig.from_pretrained(name)
    for label, building in (("bare", contextlib.nullcontext), ("on meta", parameters_on_meta)):
        with building():
            model = MODELS[name].from_config(config)
        report = pc.load_into(model, folder / "model.pt")
        torch.testing.assert_close(logits(model, name), report.extra["expected"], rtol=0, atol=0)
        print(f"{name}, {label}: {len(model.state_dict())} tensors, identical outputs", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(save_from_ddp, (name, Path(folder)), nprocs=2)
            torch.multiprocessing.spawn(load_and_compare, (name, Path(folder)), nprocs=1)
