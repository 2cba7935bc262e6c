"""The five situations that people get stuck in, end to end, and the sample files."""

import types

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import SAMPLES, Holder, Net, assert_reproduces, assert_same, scrambled, tree
from support.processes import on_ranks
from support.replication import on_cpu_replicas

FILES = sorted(path for path in SAMPLES.glob("py*/*") if path.suffix != ".json")
PYTHON2 = SAMPLES / "py27-torch1.0.0"


def test_there_are_fifteen_samples():
    assert len(FILES) == 15


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_sample_loads_bare_and_reproduces_its_output(path):
    model = Holder(Net()) if path.name.startswith("nested") else Net()
    assert pc.load_into(model, path).ok
    assert_reproduces(model, path.parent)


@pytest.mark.parametrize(
    "path", sorted(SAMPLES.glob("*/training.pth.tar")), ids=lambda path: path.parent.name
)
def test_side_data_comes_back_real(path):
    for entries in (pc.load(path, "cpu"), pc.load_into(Net(), path).extra):
        assert (entries["epoch"], entries["note"], entries["args"].arch) == (3, "café 模型", "net")
        assert entries["best_acc"] == 0.75
        assert entries["history"].tolist() == [0.25, 0.5, 0.75]
        assert len(entries["optimizer"]["state"]) == 8


def test_wrapped_child_into_the_unwrapped_model():
    trained, model = Holder(nn.DataParallel(scrambled(Net()))), Holder(Net())
    torch.save(trained.state_dict(), "net.pt")
    assert (
        len(model.load_state_dict(trained.state_dict(), strict=False).missing_keys) >= 10
    )  # torch loads nothing

    report = pc.load_into(model, "net.pt")

    assert report.renamed["model.module.conv.weight"] == "model.conv.weight"
    assert_same(model.model, trained.model.module)


def test_whole_data_parallel_from_python_2_serves_inference():
    model = Net()
    pc.load_into(model, PYTHON2 / "dp_whole_model.pkl", device="auto")
    assert_reproduces(pc.wrap(model, "cpu"), PYTHON2)


def test_method_bound_on_an_instance_uses_the_replicas_weights(monkeypatch):
    def forward_flex(self, x):
        return self.layer(x), self.layer.weight

    model = tree(backbone=tree(layer=nn.Linear(2, 2)))
    model.backbone.forward_flex = types.MethodType(forward_flex, model.backbone)
    stock = on_cpu_replicas(monkeypatch, model, repaired=False)[1]
    assert stock.backbone.forward_flex(torch.ones(2))[1] is model.backbone.layer.weight  # the fault

    for replica in on_cpu_replicas(monkeypatch, model, repaired=True):
        output, weight = replica.backbone.forward_flex(torch.ones(2))
        assert weight is replica.backbone.layer.weight
        assert weight is not model.backbone.layer.weight
        output.sum().backward()
    assert model.backbone.layer.bias.grad.tolist() == [2, 2]


@pytest.mark.parametrize(
    "path", sorted(SAMPLES.glob("*/dp_whole_model.pkl")), ids=lambda path: path.parent.name
)
@pytest.mark.parametrize("options", [{"weights_only": False}, {}])
def test_whole_model_from_four_gpus_whose_class_has_moved(path, options):
    model = pc.load(path, "cpu", classes=[Net], **options)  # the file says __main__.Net
    assert type(model.module) is Net
    assert model.device_ids == []
    assert_reproduces(model, path.parent)


def bert(persistent):
    embeddings = tree(words=nn.Embedding(10, 4), LayerNorm=nn.LayerNorm(4))
    embeddings.register_buffer("position_ids", torch.arange(8)[None], persistent=persistent)
    return tree(bert=tree(embeddings=embeddings, pooler=nn.Linear(4, 4)))


def bert_under_ddp():
    trained = nn.parallel.DistributedDataParallel(bert(persistent=True))
    if torch.distributed.get_rank() == 0:
        torch.save(trained.state_dict(), "bert.pt")
    torch.distributed.barrier()
    for wrap in (nn.parallel.DistributedDataParallel, lambda model: pc.wrap(model, "cpu")):
        resumed = wrap(bert(persistent=False))
        assert pc.load_into(resumed, "bert.pt").ok
        assert_same(list(resumed.parameters()), list(trained.parameters()))


def test_bert_from_ddp_into_a_bare_model_and_back():
    on_ranks(2, bert_under_ddp)
    model = bert(persistent=False)

    report = pc.load_into(model, "bert.pt")

    saved = torch.load("bert.pt", weights_only=True)
    assert_same(model.bert.pooler.weight, saved["module.bert.pooler.weight"])
    assert "position_ids" in report.notes[0]
