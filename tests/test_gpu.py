"""What only a real accelerator can show. Run with `nox -s gpu`."""

import types

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import SAMPLES, Net, assert_reproduces, assert_same, scrambled

pytestmark = pytest.mark.gpu
NEWEST = SAMPLES / "py311-torch2.13.0"


def test_tensors_return_to_their_device_while_torch_sees_the_cpu():
    model = scrambled(Net()).cuda()
    pc.save(model, "x.pt")
    assert pc.load("x.pt")["conv.weight"].device == torch.device("cuda:0")
    assert torch.load("x.pt", weights_only=True)["conv.weight"].is_cpu
    assert_same(pc.load("x.pt"), model)


def test_an_absent_index_wraps_around():
    assert (
        pc.load(NEWEST / "dp_state_dict.pth")["module.conv.bias"].device.index
        == 3 % torch.cuda.device_count()
    )


@pytest.mark.parametrize("start", ["cpu", "meta", "cuda"])
def test_load_into_moves_the_model_and_keeps_its_parameters(start):
    with torch.device(start):
        model = Net()
    weight = model.conv.weight
    pc.load_into(model, NEWEST / "state_dict.pt", device="cuda")
    assert weight is model.conv.weight
    assert weight.is_cuda
    assert_reproduces(model.cpu(), NEWEST)


def test_a_whole_data_parallel_runs_on_the_gpus_here():
    model = pc.load(NEWEST / "dp_whole_model.pkl", weights_only=False, classes=[Net])
    assert model.device_ids == list(range(min(4, torch.cuda.device_count())))
    assert model(torch.ones(8, 3, 4, 4)).shape == (8, 2)


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_replicas_with_a_bound_method():
    class Flexible(nn.Linear):
        def forward(self, x):
            return self.flex(x) + next(self.parameters()).sum()

    model, x = Flexible(2, 2), torch.randn(4, 2)
    model.flex = types.MethodType(nn.Linear.forward, model)
    expected = model(x)
    wrapped = pc.wrap(model, [0, 1 % torch.cuda.device_count()])
    torch.testing.assert_close(wrapped(x).cpu(), expected)


def test_transfers_wait_for_the_callers_work_and_are_finished_on_return():
    source, model = (nn.Linear(4096, 4096, device="cuda") for _ in range(2))
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
        torch.cuda._sleep(10**9)
        source.weight.fill_(1)
        pc.save(source, "x.pt")
        torch.cuda._sleep(10**9)
        source.weight.fill_(2)
        pending = pc.save_async(source, "y.pt")
        source.weight.fill_(3)
        torch.cuda._sleep(10**9)
        model.weight.fill_(4)
        pc.load_into(model, "x.pt")
    assert (model.weight == 1).all()
    pending.result()
    assert (pc.load("y.pt")["weight"] == 2).all()
