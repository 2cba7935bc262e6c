"""Rules that hold for any module tree under any wrappers."""

import copy
import io
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import portable_ckpt as pc

from support import assert_same, paste_fix, refused, scrambled, tree

LEAVES = {
    "linear": lambda: nn.Linear(2, 3),
    "norm": lambda: nn.BatchNorm1d(3),
    "hooked": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
    "buffer": lambda: tree(weight=torch.zeros(3, 2)),
}
WRAPPERS = [nn.DataParallel, checkpoint_wrapper, lambda module: torch.compile(module, backend="eager")]
names = st.sampled_from(["a", "0", "module", "se_module", "model"])
shapes = st.recursive(
    st.sampled_from(sorted(LEAVES)),
    lambda inner: st.dictionaries(names, inner, min_size=1, max_size=3),
    max_leaves=6,
)


def build(shape, rng=None):
    """A module tree, wrapped at random if `rng` is given."""
    module = (
        LEAVES[shape]() if isinstance(shape, str) else tree(**{k: build(v, rng) for k, v in shape.items()})
    )
    while rng and rng.random() < 0.3:
        compiled = hasattr(module, "get_compiler_config")  # torch cannot compile a module twice
        module = rng.choice(WRAPPERS[: 2 if compiled else 3])(module)
    return module


def tensors(model):
    return [*model.parameters(), *model.buffers()]


def has_real_module_child(shape):
    return isinstance(shape, dict) and any(
        name == "module" or has_real_module_child(v) for name, v in shape.items()
    )


@settings(max_examples=150)
@given(shapes, st.integers(0, 10**6), st.booleans())
def test_any_wrappers_on_either_side_load_equal_tensors(shape, seed, by_torch):
    rng = random.Random(seed)
    source, target = scrambled(build(shape, rng)), build(shape, rng)
    stream = io.BytesIO()
    torch.save(source.state_dict(), stream) if by_torch else pc.save(source, stream)
    before = copy.deepcopy(tensors(target))
    try:
        pc.load_into(target, stream.getvalue())
    except pc.MismatchError:
        # torch's keys cannot always tell a wrapper from a child called `module`. Ours can.
        assert by_torch
        assert has_real_module_child(shape)
        assert_same(tensors(target), before)
    else:
        assert_same(tensors(target), tensors(source))


@settings(max_examples=150)
@given(shapes, st.integers(0, 10**6), st.sampled_from(["missing", "unexpected", "shape", "cast", "text"]))
def test_a_refusal_changes_nothing_and_its_fix_works(shape, seed, fault):
    rng = random.Random(seed)
    shape = {"first": "linear", "rest": shape}
    state, target = pc.load(pc.save(scrambled(build(shape)))), build(shape, rng)
    key = rng.choice([key for key in state if not key.endswith("num_batches_tracked")])
    if fault == "missing":
        del state[key]
    elif fault == "unexpected":
        state[key + "_too"] = torch.ones(7)
    else:
        state[key] = {"shape": torch.ones(7), "cast": state[key].double() * 1e300, "text": "?"}[fault]
    data = pc.save(state)
    assert paste_fix(refused(target, data), model=target, f=data).ok


@pytest.mark.parametrize("save", [pc.save, torch.save])
def test_no_damaged_byte_gives_wrong_weights(save):
    source = nn.Linear(3, 2)
    stream = io.BytesIO()
    save(source.state_dict(), stream)
    caught = 0
    for position in range(len(stream.getvalue())):
        data, model = bytearray(stream.getvalue()), nn.Linear(3, 2)
        data[position] ^= 1 << position % 8
        expected = copy.deepcopy(model)
        try:
            pc.load_into(model, bytes(data))
            expected = source  # padding, or a field that nothing depends on
        except pc.FormatError:
            caught += 1
        assert_same(model, expected)
    assert caught > 500
