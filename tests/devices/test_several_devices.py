"""The five situations that people get stuck in, forward and backward on two devices, or twice on the only one."""

import copy
import types

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import SAMPLES, Holder, Net, assert_reproduces, assert_same, scrambled, tree
from support.accelerator import COUNT, FIRST, KIND, LAST, like_cuda, two_devices

pytestmark = [like_cuda, pytest.mark.filterwarnings("ignore::UserWarning:torch")]
BOTH = [0, LAST.index]


@pytest.fixture(autouse=True)
def _full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def assert_trains_like(wrapped, reference, x):
    """The same outputs and gradients as a model on the CPU."""
    outputs = [model.eval()(x) for model in (wrapped, reference)]
    for output in outputs:
        output.square().sum().backward()
    close = {"check_device": False, "rtol": 1e-3, "atol": 1e-5}
    torch.testing.assert_close(*outputs, **close)
    torch.testing.assert_close(
        *([p.grad for p in model.parameters()] for model in (wrapped, reference)), **close
    )


def test_wrapped_child_into_the_unwrapped_model():
    reference, model = Holder(Net()), Holder(scrambled(Net()))
    trained = Holder(nn.DataParallel(copy.deepcopy(reference.model).to(FIRST), BOTH))
    torch.save(trained.state_dict(), "net.pt")
    pc.load_into(model, "net.pt", device=LAST)
    assert_trains_like(pc.wrap(model, BOTH), reference, torch.randn(4, 3, 4, 4))


def test_whole_data_parallel_from_python_2():
    folder, model, reference = SAMPLES / "py27-torch1.0.0", Net(), Net()
    pc.load_into(model, folder / "dp_whole_model.pkl", device="auto")
    pc.load_into(reference, folder / "dp_whole_model.pkl")
    assert_reproduces(wrapped := pc.wrap(model, BOTH), folder)
    assert_trains_like(wrapped, reference, torch.randn(4, 3, 4, 4))


class Flexible(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(2, 2), torch.tensor([2.0, 3.0])
        self.flex = types.MethodType(lambda self, x: self.layer(x), self)

    def forward(self, x):
        return self.flex(x) * self.scale + next(self.parameters()).sum()


def test_replicas_with_a_bound_method():
    model, reference = Flexible(), Flexible()
    pc.load_into(reference, model.state_dict())
    with pytest.warns(pc.CheckpointWarning, match="compile"):
        wrapped = pc.wrap(torch.compile(model, backend="eager"), BOTH)
    assert_trains_like(wrapped, reference, torch.randn(4, 2))
    assert_same(pc.load(pc.save(wrapped)), reference)


@two_devices
def test_what_replicas_cannot_do_is_said():
    model = Flexible()
    wrapped = pc.wrap(model)
    assert wrapped.device_ids == list(range(COUNT))
    with pytest.raises(StopIteration):
        nn.DataParallel(model)(torch.randn(4, 2))  # a fault that `wrap` repairs
    with pytest.raises(pc.DeviceError, match="unwrap"):
        pc.load_into(wrapped, pc.save(model), device=LAST)
    layer = model.layer
    model.closure = lambda x: layer(x)
    with pytest.warns(pc.CheckpointWarning, match="closure holds on"):
        pc.wrap(wrapped)


def as_if_from_here(path):
    """A sample from four GPUs, with this accelerator's name in place of "cuda"."""
    loaded, saved = pc.load(path, "cpu", classes=[Net]), torch.device(KIND, 0)
    vars(loaded).update(device_ids=[0, 1, 2, 3], output_device=3, src_device_obj=saved)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: str(saved))
        torch.save(loaded, "four.pt")
    return "four.pt"


@pytest.mark.parametrize(
    "path", sorted(SAMPLES.glob("*/dp_whole_model.pkl")), ids=lambda path: path.parent.name
)
def test_whole_model_from_four_devices_whose_class_has_moved(path):
    model, reference = pc.load(path if KIND == "cuda" else as_if_from_here(path), classes=[Net]), Net()
    pc.load_into(reference, path)
    assert sorted(model.device_ids) == list(range(min(4, COUNT)))
    assert_trains_like(model, reference, torch.randn(8, 3, 4, 4))


def test_an_absent_index_wraps_around(monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: f"{KIND}:3")
    torch.save(torch.ones(2), "x.pt")
    assert pc.load("x.pt").device == torch.device(KIND, 3 % COUNT)


def test_weights_from_ddp_with_a_stale_buffer_into_replicas():
    reference = nn.Sequential(nn.Embedding(10, 4), nn.LayerNorm(4), nn.Linear(4, 4))
    target = scrambled(copy.deepcopy(reference))
    for model in (reference, target):
        model.register_buffer("position_ids", torch.arange(8), persistent=False)
    wrapped = pc.wrap(target, BOTH)
    saved = tree(module=copy.deepcopy(reference)).to(LAST).state_dict() | {
        "module.position_ids": torch.arange(8)
    }
    torch.save(saved, "bert.pt")
    assert "position_ids" in pc.load_into(wrapped, "bert.pt").notes[0]
    assert_trains_like(wrapped, reference, torch.randint(10, (4, 3)))
