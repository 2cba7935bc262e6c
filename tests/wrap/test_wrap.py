import copy
import functools
import pickle
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import portable_ckpt as pc
from portable_ckpt._wrap import data_parallel

from support import Holder, Net, assert_same, quietly, tree
from support.processes import on_ranks
from support.replication import on_cpu_replicas


def test_one_device_gives_the_model_itself_without_earlier_wrappers():
    net = Net()
    model = Holder(nn.DataParallel(net))
    assert pc.wrap(nn.DataParallel(model), "cpu") is pc.unwrap(model) is model
    assert model.model is net


def test_a_compiled_model_stays_compiled_unless_it_holds_a_parallel_wrapper():
    net = Net()
    compiled = torch.compile(net, backend="eager")
    assert pc.wrap(nn.DataParallel(compiled), "cpu") is compiled
    with pytest.warns(pc.CheckpointWarning, match="compile"):
        assert pc.wrap(torch.compile(nn.DataParallel(net), backend="eager"), "cpu") is net


def test_mistakes_are_refused_before_the_model_changes(monkeypatch):
    model = Holder(nn.DataParallel(Net()))
    with pytest.raises(TypeError, match="find_unused"):
        pc.wrap(model, "cpu", find_unused=True)
    with pytest.raises(pc.DeviceError, match="cuda:99"):
        pc.wrap(model, "cuda:99")
    with pytest.raises(pc.DeviceError, match="init_process_group"):
        pc.wrap(model, "cpu", distributed=True)
    with pytest.raises(pc.DeviceError, match="load_into"):
        pc.wrap(nn.Linear(1, 1, device="meta"), "cpu")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(pc.DeviceError, match="WORLD_SIZE=2"):
        pc.wrap(model, "cpu")
    assert isinstance(model.model, nn.DataParallel)
    assert pc.wrap(model, "cpu", distributed=False) is model


def check_forwarding(wrapper, model):
    assert (wrapper.head, wrapper.dim, pc.unwrap(wrapper)) == (model.head, 64, model)
    wrapper.temperature = 2.0
    wrapper.register_buffer("steps", torch.zeros(1))
    assert (model.temperature, "steps" in model.state_dict()) == (2.0, True)
    del wrapper.temperature, wrapper.steps
    assert not hasattr(wrapper, "temperature")


def test_data_parallel_forwards_attributes_and_can_be_copied():
    model = Net().eval()
    model.dim = 64
    wrapper = data_parallel.DataParallel(model, [torch.device("cpu", 0)])
    check_forwarding(wrapper, model)
    wrapper.head = nn.Linear(4, 5)
    assert (model.head.out_features, wrapper.training) == (5, False)
    for clone in (copy.deepcopy(wrapper), quietly(pickle.loads, pickle.dumps(wrapper))):
        assert_same(clone.head, model.head)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.rnn = nn.GRU(2, 2)
        self.alias = self.weight_of
        self.partial = functools.partial(Awkward.weight_of, self)
        self.table = {"steps": [self.layer, functools.partial(self.weight_of)]}
        self.layer.register_forward_hook(self.remember)

    def weight_of(self):
        return self.layer.weight

    def remember(self, module, inputs, output):
        self.seen = output

    def forward(self, x):
        return self.rnn(self.layer(x.to(next(self.parameters()).device)))[0]


def test_replicas_use_their_own_weights(monkeypatch):
    model, x = Awkward(), torch.ones(1, 2)
    with pytest.raises(StopIteration):
        on_cpu_replicas(monkeypatch, model, repaired=False)[0](x)
    assert data_parallel.hazards(model) == []

    for replica in on_cpu_replicas(monkeypatch, model, repaired=True):
        own = replica.layer.weight
        assert own is not model.layer.weight
        assert replica.alias() is replica.partial() is replica.table["steps"][1]() is own
        assert replica.table["steps"][0] is replica.layer
        replica(x).sum().backward()
        assert "seen" in vars(replica)

    assert "seen" not in vars(model)
    assert model.alias() is model.table["steps"][0].weight is model.layer.weight
    gradient = model.layer.weight.grad.clone()
    model.zero_grad()
    model(x).sum().backward()
    torch.testing.assert_close(gradient, 2 * model.layer.weight.grad)


def test_what_cannot_be_repaired_is_named():
    layer, activations = nn.Linear(2, 2), {}
    model = tree(body=tree(layer=layer))
    model.body.project = lambda x: layer(x)
    model.body.harmless = lambda x: x + 1

    def record(module, inputs, output):
        activations["last"] = output

    layer.register_forward_hook(record)
    layer.register_forward_hook(lambda module, inputs, output: output * 2)
    closure, hook = data_parallel.hazards(model)
    assert closure.startswith("body.project holds on")
    assert hook.startswith("the hook record on body.layer writes")


def test_hazards_inside_containers_and_helpers():
    class Extractor(nn.Linear):
        def keep(self, module, inputs, output):
            self.features["last"] = output

    layer = nn.Linear(2, 2)
    model = Extractor(2, 2)
    model.layer, model.features = layer, {}
    model.steps, model.helper = [lambda x: layer(x)], types.SimpleNamespace(run=layer.forward)
    model.cached = functools.lru_cache(layer.forward)
    layer.register_forward_hook(model.keep)
    assert [hazard.split()[0] for hazard in data_parallel.hazards(model)] == [
        "steps",
        "helper",
        "cached",
        "the",
    ]


def train_under_ddp():
    torch.manual_seed(dist.get_rank())
    model = Net()
    model.dim = 64
    old = nn.parallel.DistributedDataParallel(model)
    old(torch.randn(2, 3, 4, 4))  # a forward with no backward leaves its hooks armed
    wrapper = pc.wrap(old, "cpu", find_unused_parameters=True)
    assert isinstance(wrapper, nn.parallel.DistributedDataParallel)
    assert wrapper.find_unused_parameters
    check_forwarding(wrapper, model)
    with pytest.raises(pc.CheckpointError, match="unwrap"):
        wrapper.head = nn.Linear(4, 2)
    with pytest.raises(pc.DeviceError):
        pc.load_into(wrapper, pc.save(model), device="meta")
    assert isinstance(pc.wrap(Net(), "cpu", distributed=False), Net)

    optimizer = torch.optim.SGD(wrapper.parameters(), 0.1)
    for _ in range(2):
        with wrapper.no_sync():
            wrapper(torch.randn(2, 3, 4, 4)).sum().backward()
        wrapper(torch.randn(2, 3, 4, 4)).sum().backward()
        optimizer.step()
    pc.save(dict(model.named_parameters()), f"rank{dist.get_rank()}.pt")
    if dist.get_rank() == 0:  # not collective, so this cannot hang
        pc.save(wrapper, "net.pt")
        pc.load_into(wrapper, "net.pt", device="cpu")


def test_two_processes_train_together():
    on_ranks(2, train_under_ddp)
    assert_same(pc.load("rank0.pt"), pc.load("rank1.pt"))
    assert list(torch.load("net.pt", weights_only=True)) == list(Net().state_dict())


def copy_under_ddp():
    wrapper = pc.wrap(nn.Linear(2, 2), "cpu")
    names = set(vars(wrapper.module))
    copies = [copy.deepcopy(wrapper), copy.copy(wrapper), pickle.loads(pickle.dumps(wrapper))]
    for twin in copies[::2]:
        assert (type(twin), twin.in_features, set(vars(twin.module))) == (type(wrapper), 2, names)
        twin(torch.full((1, 2), float(dist.get_rank()))).sum().backward()
        assert twin.weight.grad.tolist() == [[0.5, 0.5]] * 2
        twin.note = 1
        assert twin.module.note == 1
    assert wrapper.weight.grad is None
    average = torch.optim.swa_utils.AveragedModel(wrapper)
    average.update_parameters(wrapper)
    pc.load_into(bare := nn.Linear(2, 2), pc.save(average))
    assert_same(bare, wrapper.module)

    wrapper = pc.wrap(nn.Linear(2, 2), "cpu")
    wrapper.register_comm_hook(None, default_hooks.allreduce_hook)
    with wrapper.join():
        for _ in range(1 + dist.get_rank()):
            wrapper(torch.ones(1, 2)).sum().backward()
    assert set(vars(wrapper.module)) == names


def test_the_ddp_wrapper_can_be_copied_and_used_as_torchs_can():
    on_ranks(2, copy_under_ddp)
