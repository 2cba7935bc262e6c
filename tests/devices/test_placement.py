"""Which device each tensor ends up on, and which devices a call touches."""

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import SAMPLES, Net, assert_reproduces, assert_same, python, quietly, refused, scrambled, tree
from support.accelerator import COUNT, FIRST, KIND, LAST, holds, like_cuda, two_devices

NEWEST = SAMPLES / "py311-torch2.13.0"
KINDS = {
    "float64": lambda: torch.randn(3, dtype=torch.double),
    "complex128": lambda: torch.randn(3, dtype=torch.cdouble),
    "sparse": lambda: torch.eye(3).to_sparse(),
    "sparse rows": lambda: torch.eye(3).to_sparse_csr(),
    "quantized": lambda: torch.quantize_per_tensor(torch.randn(3), 0.1, 3, torch.quint8),
    "quantized per channel": lambda: torch.quantize_per_channel(
        torch.randn(2, 3), torch.ones(2).double(), torch.arange(2), 0, torch.qint8
    ),
    "nested": lambda: torch.nested.nested_tensor([torch.randn(2), torch.randn(3)]),
}


def test_tensors_return_to_their_device_while_torch_sees_the_cpu():
    model, seen = scrambled(Net()).to(LAST), set()
    pc.save(model, "x.pt")
    assert pc.load("x.pt")["conv.weight"].device == LAST
    assert (
        pc.load("x.pt", "auto")["conv.weight"].device
        == pc.load("x.pt", {LAST: KIND})["conv.bias"].device
        == FIRST
    )
    assert torch.load("x.pt", weights_only=True)["conv.weight"].is_cpu
    assert_same(pc.load("x.pt", lambda storage, saved: seen.add(saved) or storage), model)
    assert seen == {str(LAST)}
    with pytest.raises(pc.DeviceError, match=str(LAST)):
        pc.load("x.pt", f"{KIND}:{COUNT}")


@pytest.mark.parametrize("start", ["cpu", "meta", FIRST], ids=str)
def test_load_into_moves_the_model_and_keeps_its_parameters(start):
    with torch.device(start):
        model = Net()
    weight = model.conv.weight
    pc.load_into(model, NEWEST / "state_dict.pt", device=LAST)
    assert weight is model.conv.weight
    assert {tensor.device for tensor in model.state_dict().values()} == {LAST}
    assert_reproduces(model.cpu(), NEWEST)


class Refusing:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        raise ValueError("no")


@pytest.mark.parametrize("move", ["wrap", "load_into", "a load that fails"])
def test_a_move_keeps_gradients_and_their_hooks(move):
    model, calls = nn.Linear(2, 2), []
    model.weight.register_hook(lambda _: calls.append("gradient"))
    model.weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    model(torch.ones(2)).sum().backward()
    state = {"model": model, "other": Refusing()}
    if move == "a load that fails":
        refused(state, pc.save(state), device=LAST)
    else:
        if move == "wrap":
            pc.wrap(model, LAST)
        else:
            pc.load_into(model, pc.save(model), device=LAST)
    assert (
        model.weight.grad.device == model.weight.device == (torch.device("cpu") if "fails" in move else LAST)
    )
    model(torch.ones(2, device=model.weight.device)).sum().backward()
    assert model.weight.grad.tolist() == [[2, 2]] * 2
    assert calls == ["gradient", "accumulated"] * 2


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:.*quantize.*deprecated")
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_of_tensor_that_the_device_lacks_stays_on_the_cpu(kind, sharded):
    state = {"odd": quietly(KINDS[kind]), "plain": torch.ones(2)}
    pc.save(state, "x", sharded=sharded)
    if holds(state["odd"]):
        loaded = pc.load("x", "auto")
        assert loaded["odd"].device == FIRST
    else:
        with pytest.raises(pc.DeviceError, match=f'has no {kind.split()[0]} tensors, such as "odd".*"auto"'):
            pc.load("x", FIRST)
        with pytest.warns(pc.CheckpointWarning, match='"odd".*stay on the CPU'):
            loaded = pc.load("x", "auto")
        assert loaded["odd"].is_cpu
    assert loaded["plain"].device == FIRST
    assert_same(loaded, state)


@pytest.mark.parametrize("verb", ["load_into", "wrap"])
@pytest.mark.parametrize("kind", ["float64", "sparse"])
def test_so_does_one_in_a_model(kind, verb):
    if holds(KINDS[kind]()):
        pytest.skip("the accelerator has such tensors")
    model = tree(layer=nn.Linear(2, 2), odd=KINDS[kind]())
    saved = pc.save(model)

    def move(device):
        if verb == "wrap":
            pc.wrap(model, device)
        else:
            pc.load_into(model, saved, device=device)

    with pytest.raises(pc.DeviceError, match=f'has no {kind} tensors, such as odd.*"auto"'):
        move(FIRST)
    assert model.layer.weight.is_cpu
    with pytest.warns(pc.CheckpointWarning, match="odd. They stay on the CPU"):
        move("auto")
    assert (model.layer.weight.device, model.odd.is_cpu) == (FIRST, True)
    assert_same(model, pc.load(saved))


@like_cuda
@two_devices
def test_no_call_starts_a_context_on_a_device_that_it_does_not_use():
    python("""
        import os, torch, portable_ckpt as pc
        from support.accelerator import BACKEND, LAST, has_context

        os.sched_getaffinity, torch.get_num_threads = lambda _: range(4), lambda: 4
        model = torch.nn.Linear(3000, 2000)
        pc.save({"model": model, "rng": pc.RandomState()}, "x.pt")
        pc.load_into(pc.wrap(model, "cpu"), "x.pt", device="cpu"), pc.load("x.pt"), pc.inspect("x.pt")
        assert not BACKEND.is_initialized()

        state = {"model": pc.wrap(model, LAST), "rng": pc.RandomState()}
        pc.save(state, "x.pt"), pc.save_async(state, "y.pt").result(), pc.save(state, "z", sharded=True)
        model.half()
        pc.load_into(state, "x.pt"), pc.load_into(state, "z"), pc.load("y.pt")
        assert has_context(LAST.index) and not has_context(0)
    """)
