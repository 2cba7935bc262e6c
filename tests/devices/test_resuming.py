"""Training on the accelerator goes on bit for bit."""

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import assert_same, state_of
from support.accelerator import FIRST, KIND, LIKE_CUDA, like_cuda

pytestmark = pytest.mark.filterwarnings("ignore:.*capturable=True")  # that no graph is being captured
OPTIONS = {"plain": {"foreach": False}, "fused": {"fused": True}}
if LIKE_CUDA:
    OPTIONS |= {"foreach": {"foreach": True}, "capturable": {"capturable": True}}


def run(seed, options, *, amp=False, device=FIRST):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(), nn.Linear(16, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    scaler = torch.amp.GradScaler(KIND, init_scale=2.0**8, growth_interval=2, enabled=amp)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return {
        "model": model,
        "optimizer": optimizer,
        "scaler": scaler,
        "scheduler": scheduler,
        "rng": pc.RandomState(),
    }


def train(state, steps):
    model, optimizer, scaler = state["model"], state["optimizer"], state["scaler"]
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(KIND, torch.float16, enabled=scaler.is_enabled()):
            loss = model(torch.randn(4, 8, device=FIRST)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        state["scheduler"].step()
    return state_of(state)


@pytest.mark.parametrize("start", ["new", "trained", "on the cpu"])
@pytest.mark.parametrize("amp", [False, pytest.param(True, marks=like_cuda)], ids=["float32", "amp"])
@pytest.mark.parametrize("optimizer", OPTIONS)
def test_a_run_resumes_exactly(optimizer, amp, start):
    train(first := run(0, OPTIONS[optimizer], amp=amp), 3)
    pending = pc.save_async(first, "x.pt")
    expected = train(first, 3)
    pending.result()
    second = run(1, OPTIONS[optimizer], amp=amp, device="cpu" if start == "on the cpu" else FIRST)
    train(second, 2 if start == "trained" else 0)
    pc.load_into(second, "x.pt", device=FIRST)
    assert_same(train(second, 3), expected)
    assert {float(state["step"]) for state in second["optimizer"].state.values()} == {6}


@like_cuda
def test_the_tensors_that_a_graph_has_captured_are_the_ones_filled():
    def addresses():
        return [tensor.data_ptr() for each in state["optimizer"].state.values() for tensor in each.values()]

    expected = train(state := run(0, OPTIONS["capturable"]), 2)
    saved = pc.save(state)
    train(state, 1)
    held, before = state["optimizer"].state_dict(), addresses()
    pc.load_into(state, saved)
    assert addresses() == before
    assert_same(held["state"], expected["optimizer"]["state"])


@pytest.mark.skipif(KIND != "cuda", reason="needs CUDA's graphs")
def test_a_captured_step_goes_on_from_what_was_loaded():
    train(state := run(0, OPTIONS["capturable"]), 2)
    saved, graph, results = pc.save(state), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        state["optimizer"].step()
    for _ in range(2):
        pc.load_into(state, saved)
        graph.replay()
        graph.replay()
        results.append(state_of(state))
    assert_same(*results)


def test_a_run_finds_divergence_in_its_copy_of_the_accelerators_tensors():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(1700, 1700)).to(FIRST)  # larger than a pinned buffer
    with (
        pytest.warns(pc.CheckpointWarning, match=r'"1\.weight" is not finite'),
        pc.Run("run", keep=1) as kept,
    ):
        kept.save(model, 1)
        model[1].weight.data[-1].fill_(torch.nan)
        kept.save(model, 2)
    with pytest.warns(pc.CheckpointWarning, match="from step 1"):
        assert pc.Run("run").resume(model) == 1


def test_a_frozen_base_is_the_same_on_the_accelerator_and_on_the_host():
    model = nn.Sequential(nn.Linear(9, 9).requires_grad_(False), nn.Linear(3, 3))
    on_host = pc.save(model, trainable_only=True)
    on_device = pc.save(model.to(FIRST), trainable_only=True)
    assert "the same in the model" in str(pc.load_into(model, on_host))
    assert "but for rounding" in str(pc.load_into(model.cpu().half(), on_device))
