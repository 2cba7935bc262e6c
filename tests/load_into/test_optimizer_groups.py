"""An optimizer whose parameter groups are not as they were saved."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import portable_ckpt as pc

from support import assert_same, paste_fix, quietly, refused, tree


def build(*groups, lr=0.01):
    """Each group is a string of its layers' names. Each has half the learning rate of the one before."""
    model = tree(a=nn.Linear(2, 2), b=nn.Linear(2, 2), c=nn.Linear(2, 2))
    parameters = ([p for name in group for p in getattr(model, name).parameters()] for group in groups)
    optimizer = torch.optim.Adam([{"params": each, "lr": lr / 2**i} for i, each in enumerate(parameters)])
    return {"model": model, "optimizer": optimizer}


def stepped(state):
    sum((p * torch.randn(p.shape)).sum() for p in state["model"].parameters()).backward()
    state["optimizer"].step()
    return state


def moments(state, layer):
    return [state["optimizer"].state.get(p) for p in getattr(state["model"], layer).parameters()]


@pytest.mark.parametrize(
    ("saved", "live", "differing", "rates"),
    [
        (("a", "b"), ("a",), "b", [0.01]),
        (("a", "b"), ("b",), "a", [0.005]),
        (("a",), ("a", "b"), "b", [0.01, 0.25]),
        (("a", "b"), ("a", "c", "b"), "c", [0.01, 0.25, 0.005]),
        (("a", "b"), ("ab",), "", [0.5]),
        (("a", "b"), ("a", "c"), "bc", [0.01, 0.25]),
        (("a", "b", ""), ("a", "c", ""), "bc", [0.01, 0.25, 0.0025]),
        (("a", "b"), ("b", "a"), "", [0.005, 0.01]),
        (("ab",), ("a", "b"), "", [0.5, 0.25]),
    ],
)
def test_the_parameters_that_differ_are_named_and_the_fix_keeps_the_rest(saved, live, differing, rates):
    source, state = stepped(build(*saved)), build(*live, lr=0.5)
    pc.save(source, "x.pt")
    error = refused(state, "x.pt")
    assert all(f"{layer}.weight" in str(error) or f"{layer}.*" in str(error) for layer in differing or "a")
    with pytest.warns(pc.CheckpointWarning) as caught:
        paste_fix(error, state=state)
    assert "load_into(" not in str(caught[0].message)  # no call loads more
    for layer in set("".join(saved)) & set("".join(live)):
        assert_same(moments(state, layer), moments(source, layer))
    assert [group["lr"] for group in state["optimizer"].param_groups] == rates
    stepped(state)


def test_without_names_the_error_says_when_to_add_the_group():
    source = stepped(build("a"))
    torch.save({name: each.state_dict() for name, each in source.items()}, "x.pt")
    error = refused(build("a", "b"), "x.pt", strict=False)
    assert "add_param_group" in str(error) and "b.weight" in str(error)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_state_is_refilled_beside_a_tensor_that_shows_no_memory():
    source, target = stepped(build("a")), stepped(build("a"))
    target["model"].register_buffer("packed", torch.ones(2, 2).to_mkldnn(), persistent=False)
    pc.load_into(target, pc.save(source))
    assert_same(moments(target, "a"), moments(source, "a"))


def save_flattened(state):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    model, optimizer = get_state_dict(state["model"], state["optimizer"], options=options)
    assert "state.a.weight.exp_avg" in optimizer
    quietly(dcp.save, {"model": model, "optimizer": optimizer}, checkpoint_id="flat")


def test_a_flattened_optimizer_resumes():
    source, target = stepped(build("ac", "b")), build("ca", "b", lr=0.5)
    save_flattened(source)
    pc.load_into(target, "flat")
    for state in (source, target):
        torch.manual_seed(1)
        state["optimizer"].zero_grad()
        stepped(state)
    assert_same(target["model"], source["model"])


def test_a_flattened_optimizer_that_does_not_fit_says_why():
    save_flattened(stepped(build("a", "b")))
    assert "other options for a.weight and b.weight" in str(refused(build("ab"), "flat"))
    assert "b.weight" in refused(build("a"), "flat").report.unexpected_keys[0]
    assert "in one call" in str(refused(build("a", "b")["optimizer"], "flat", key="optimizer"))


def test_flattened_rates_that_are_tensors_are_compared_exactly():
    source = stepped(build("a", "b"))
    for group, rate in zip(source["optimizer"].param_groups, (0.00096, 0.00104)):  # both print as 0.0010
        group["lr"] = torch.tensor(rate)
    save_flattened(source)
    assert "other options for a.weight and b.weight" in str(refused(build("ab"), "flat"))
