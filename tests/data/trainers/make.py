"""Writes a tiny checkpoint with each library, and beside it, in NAME.expected.pt, what the library itself held.

Usage: python make.py [FOLDER [NAME ...]]     `nox -s other_trainers` installs the libraries, and tests what they write.
"""

import os
import pickle
import random
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, parallel

sys.path.insert(0, str(Path(__file__).parents[2]))

from support.tiny_run import Net, draws, optimize, train  # noqa: E402

WRITERS = {}  # by name, each function and its number of ranks


def on(ranks):
    def register(write):
        WRITERS[write.__name__] = write, ranks

    return register


def whole(value):
    """Collective. A copy of a nest, with nothing sharded."""
    if isinstance(value, dict):
        return {key: whole(each) for key, each in value.items()}
    if isinstance(value, DTensor):
        value = value.full_tensor()
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def sharded(mesh=None):
    model = Net()
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    return fully_shard(model, mesh=mesh)


def and_then(model, optimizer, scheduler):
    """What was saved, and how the run went on."""
    saved = {"model": whole(model.state_dict()), "moments": whole(optimizer.state_dict()["state"])}
    saved["draws"] = draws()
    if dist.is_initialized():
        return saved
    train(model, optimizer, scheduler)
    return saved | {"later": whole(model.state_dict())}


@on(1)
def trainer(path):
    import transformers

    class Watcher(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, optimizer, lr_scheduler, **_):
            self.expected = and_then(model, optimizer, lr_scheduler)
            control.should_training_stop = True

    model, watcher, data = Net(), Watcher(), [{"x": torch.randn(5)} for _ in range(8)]
    options = {"per_device_train_batch_size": 2, "max_steps": 10, "save_steps": 2, "report_to": "none"}
    arguments = transformers.TrainingArguments("output", learning_rate=0.01, use_cpu=True, **options)
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[watcher]).train()
    os.rename("output/checkpoint-2", path)
    shutil.rmtree("output")
    return watcher.expected


@on(1)
def accelerate(path):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Net()
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=512)
    run = model, *optimize(model)
    accelerator.prepare(*run)
    train(*run)
    accelerator.save_state(path)
    return and_then(*run)


@on(2)
def lightning(path):
    import lightning as L
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Module(Net, L.LightningModule):
        def configure_model(self):
            for layer in (self.first, self.second):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self):
            return optimize(self)[0]

        def training_step(self, batch):
            return self(batch)["loss"]

    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    fit = L.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_steps=3, barebones=True)
    fit.fit(model := Module(), torch.utils.data.DataLoader(torch.randn(16, 5), 2))
    fit.save_checkpoint(path)
    return {"model": whole(model.state_dict())}


def by_verl(path, model):
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager
    from transformers import PretrainedConfig

    model.config, model.can_generate = PretrainedConfig(), lambda: False
    run = model, *optimize(model)
    train(*run)
    FSDPCheckpointManager(*run).save_checkpoint(str(path))
    return and_then(*run)


@on(3)
def verl(path):
    return by_verl(path, sharded())


@on(4)
def verl_replicated(path):
    return by_verl(path, sharded(init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))))


def by_hand(path, state):
    os.makedirs(path, exist_ok=True)
    torch.save(state, path / f"model_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")


@on(4)
def ranks_tensor_parallel(path):
    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor")), Net()
    plan = {"first": parallel.ColwiseParallel(), "second": parallel.RowwiseParallel()}
    fully_shard(parallel.parallelize_module(model, mesh["tensor"], plan), mesh=mesh["data"])
    by_hand(path, model.state_dict())
    return {"model": whole(model.state_dict())}


@on(2)
def ranks_sharded_tensors(path):
    """As FSDP1 has its state without a mesh."""
    from torch.distributed._shard import _shard_tensor
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec

    state, spec = Net().state_dict(), ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
    by_hand(path, {key: _shard_tensor(tensor, spec) for key, tensor in state.items()})
    return {"model": state}


def by_torch(writer, extra=True, **options):
    state = sharded().state_dict()
    dcp.save({"model": state, "step": 7} if extra else state, storage_writer=writer, **options)
    return {"model": whole(state)}


@on(2)
def dcp_without_collectives(path):
    return by_torch(dcp.FileSystemWriter(path), use_collectives=False)


@on(2)
def dcp_file_for_each_chunk(path):
    return by_torch(dcp.FileSystemWriter(path, single_file_per_rank=False, thread_count=2))


@on(2)
def dcp_safetensors(path):
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    return by_torch(dcp.FileSystemWriter(path, serialization_format=SerializationFormat.SAFETENSORS))


@on(2)
def dcp_zstd(path):
    from torch.distributed.checkpoint._extension import ZStandard

    return by_torch(dcp.FileSystemWriter(path, _extensions=[ZStandard()]))


@on(2)
def dcp_hub_shards(path):
    return by_torch(dcp.HuggingFaceStorageWriter(str(path), save_distributed=True), extra=False)


@on(2)
def dcp_hub_consolidated(path):
    writer = dcp.HuggingFaceStorageWriter(str(path), save_distributed=True, enable_consolidation=True)
    return by_torch(writer, extra=False)


@on(1)  # several ranks would write over each other's file
def dcp_hub_whole(path):
    state = Net().state_dict()
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(path)))
    return {"model": state}


@on(1)
def diffusers(path):
    import diffusers as d

    unet = d.UNet2DModel(
        4,
        in_channels=1,
        out_channels=1,
        down_block_types=["DownBlock2D"],
        mid_block_type=None,
        up_block_types=["UpBlock2D"],
        block_out_channels=[2],
        layers_per_block=1,
        norm_num_groups=1,
    )
    vqvae = d.VQModel(1, 1, block_out_channels=[1], latent_channels=1, num_vq_embeddings=2, norm_num_groups=1)
    d.LDMPipeline(vqvae, unet, d.DDIMScheduler()).save_pretrained(path)
    return {"unet": unet.state_dict(), "vqvae": vqvae.state_dict()}


@on(1)
def exported(path):
    program = torch.export.export(model := Net().eval(), (torch.ones(2, 5),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names this machine's files
    with open(path, "wb") as file:
        torch.export.save(program, file)
    return {"model": model.state_dict()}


@on(1)
def skorch(path):
    from skorch import NeuralNetRegressor

    net = NeuralNetRegressor(nn.Linear(5, 1), max_epochs=1, train_split=None, verbose=0)
    path.write_bytes(pickle.dumps(net.fit(torch.randn(4, 5), torch.randn(4, 1))))
    return {"model": net.module_.state_dict()}


def run(rank, name, folder, store):
    write, size = WRITERS[name]
    if size > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    expected = write(folder / name)
    if rank == 0:
        torch.save(expected, folder / f"{name}.expected.pt")
    if size > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
    folder.mkdir(exist_ok=True)
    os.chdir(folder)  # so that no file records where it was written
    for name in sys.argv[2:] or WRITERS:
        shutil.rmtree(name, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            torch.multiprocessing.spawn(run, (name, Path(), f"{scratch}/store"), WRITERS[name][1])
