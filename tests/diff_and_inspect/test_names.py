"""Any name that is printed works as a key, and optimizer state goes by its parameters' names."""

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import Net, assert_same, flip_bit, scrambled, tree


def trained():
    model = tree(encoder=scrambled(Net()), layers=nn.ModuleList(nn.Linear(2, 2) for _ in range(4)))
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "history": [torch.ones(1), {"a.b": torch.zeros(2)}]}


@pytest.mark.parametrize("save", [pc.save, torch.save])
def test_every_name_that_inspect_prints_is_a_key(save):
    state = trained()
    if save is torch.save:
        state |= {
            "model": nn.DataParallel(state["model"]).state_dict(),
            "optimizer": state["optimizer"].state_dict(),
        }
    save(state, "x.pt")
    tensors = pc.inspect("x.pt").tensors
    assert len(tensors) > 50
    for name, info in tensors.items():
        assert tuple(pc.load("x.pt", key=name).shape) == tuple(info.shape), name


def test_a_name_gives_its_own_tensor():
    pc.save(state := trained(), "x.pt")
    weight = state["model"].layers[3].weight
    assert_same(pc.load("x.pt", key="model.layers.3.weight"), weight)
    moment = pc.load("x.pt", key="optimizer.state.layers.3.weight.exp_avg")
    assert_same(moment, state["optimizer"].state[weight]["exp_avg"])


def test_a_part_of_a_state_dict_is_read_alone_by_every_verb():
    pc.save(state := trained(), "x.pt")
    flip_bit("x.pt", "data/12")  # one of the layers
    encoder, target = state["model"].encoder, Net()
    assert_same(pc.load("x.pt", key="model.encoder"), encoder)
    assert pc.diff(target, "x.pt", key="model.encoder").ok
    pc.load_into({"net": target}, pc.save(state), key={"net": "model.encoder"})
    assert_same(target, encoder)
    pc.convert("x.pt", "encoder.safetensors", key="model.encoder")
    assert_same(pc.load("encoder.safetensors"), dict(encoder.state_dict()))
    with pytest.raises(pc.FormatError, match="layers"):
        pc.load("x.pt", key="model.layers")


def test_an_exact_key_wins_and_an_ambiguous_one_is_refused():
    one, two = torch.ones(1), torch.ones(2)
    assert_same(pc.load(pc.save({"a.b": one, "a": {"b": two}}), key="a.b"), one)
    with pytest.raises(pc.CheckpointError, match=r'could mean 2 entries.*key=\("a", "b\.c"\)'):
        pc.load(pc.save({"a": {"b.c": one}, "a.b": {"c": two}}), key="a.b.c")
    with pytest.raises(pc.CheckpointError, match="could mean 2 entries"):
        pc.load(pc.save({"model": Net(), "ema": Net()}), key="head.weight")


def test_a_diff_finds_the_same_part_in_the_other_file_or_says_that_it_has_none():
    pc.save(state := trained(), "last.pt")
    pc.save(state["model"], "weights.pt")
    torch.save(pc.load("last.pt"), "plain.pt")
    del state["model"].encoder.head
    pc.save({"model": state["model"]}, "smaller.pt")
    for files in (("last.pt", "weights.pt"), ("weights.pt", "last.pt")):
        assert pc.diff(*files, key="model.encoder", values=True).ok
    assert pc.diff("last.pt", "plain.pt", key="optimizer.state.encoder.head.bias", values=True).ok
    for key in ("model.encoder.head", "model.encoder.head.weight"):
        with pytest.raises(pc.CheckpointError, match=r"no entry.*smaller\.pt"):
            pc.diff("last.pt", "smaller.pt", key=key)


def test_a_part_ends_at_a_dot():
    data = pc.save(tree(layer1=nn.Linear(1, 1), layer10=nn.Linear(2, 2)))
    assert pc.load(data, key="layer1")["weight"].shape == (1, 1)
    with pytest.raises(pc.CheckpointError, match="no entry"):
        pc.load(data, key="layer")


def test_optimizer_state_is_shown_by_parameter_name():
    state = trained()
    pc.save(state, "a.pt")
    state["optimizer"].state[state["model"].encoder.head.bias]["exp_avg"][0] = torch.nan
    pc.save(state, "b.pt")
    name = "optimizer.state.encoder.head.bias.exp_avg"
    assert name in pc.inspect("b.pt").tensors
    assert pc.verify("b.pt", finite=True).not_finite == {name: 1}
    assert name in str(pc.diff("a.pt", "b.pt", values=True))
