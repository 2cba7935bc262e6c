"""Rules that hold for any module tree under any wrappers."""

import collections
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

from support import assert_same, awkward, paste_fix, refused, scrambled, tree
from support.awkward import describe
from support.routes import READERS, WRITERS, new_name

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
    if by_torch:
        torch.save(source.state_dict(), stream)
    else:
        pc.save(source, stream)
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
    error = refused(target, data)
    if fault == "cast":  # to ignore the key would lose weights that the file has
        assert error.report.fix is None and "dtype" in str(error).splitlines()[-1]
    else:
        assert paste_fix(error, model=target, f=data).ok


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


@st.composite
def states(draw):
    """A dict of nests whose tensors are views of a few storages, with some objects and containers shared."""
    bases = [(torch.randn(4, 4) * 9).to(dtype) for dtype in (torch.float, torch.cfloat, torch.int16)]
    views = [
        lambda x: x,
        torch.detach,
        torch.t,
        torch.conj,
        torch.clone,
        lambda x: x[1],
        lambda x: x[:, 1:3],
        lambda x: x[:0],
    ]
    made = []

    def value(depth):
        kind = draw(
            st.sampled_from(
                ["tensor", "parameter", "plain", "again", *(["dict", "list", "tuple"] if depth else [])]
            )
        )
        if kind == "again" and made:
            return draw(st.sampled_from(made))
        if kind in ("tensor", "parameter"):
            new = draw(st.sampled_from(views))(draw(st.sampled_from(bases)))
            new = nn.Parameter(new, new.is_floating_point()) if kind == "parameter" else new
        elif kind == "dict":
            new = {
                key: value(depth - 1)
                for key in draw(st.lists(st.sampled_from(["a", "a.b", "b", 1, "1"]), unique=True))
            }
        elif kind in ("list", "tuple"):
            new = {"list": list, "tuple": tuple}[kind](
                value(depth - 1) for _ in range(draw(st.integers(0, 3)))
            )
        else:
            return draw(st.sampled_from([None, 3, "text", b"", 0.5]))
        made.append(new)
        return new

    return {key: value(2) for key in ("a", "a.b", "b")}


@settings(max_examples=300)
@given(
    states(),
    st.sampled_from([name for name, writer in WRITERS.items() if not (writer.flat or writer.in_group)]),
    st.sampled_from([name for name in READERS if name != "torch"]),
)
def test_any_writer_and_then_any_reader_is_the_identity(state, writer, reader):
    before = describe(state)
    WRITERS[writer].write(state, path := new_name(WRITERS[writer].suffix))
    assert describe(READERS[reader](path)) == describe(state) == before


def everything(target):
    """All that can be reached from a target, as bytes."""
    optimizer, history = target["optimizer"], target["history"]
    beyond_state = [target["model"].c.count, history.loads, history.noise.get_state(), list(vars(optimizer))]
    identities = [list(map(id, group["params"])) for group in optimizer.param_groups]
    return pc.save([dict(sorted(target.items())), beyond_state, identities])


class History:
    def __init__(self):
        self.losses, self.loads, self.noise = collections.deque([1.0], 3), [], torch.Generator()

    def state_dict(self):
        return {"losses": list(self.losses)}

    def load_state_dict(self, state):
        self.loads.append(self.noise.manual_seed(5).initial_seed())
        self.losses.extend(map(float, state["losses"]))


def training(size, steps):
    model = tree(a=nn.Linear(size, size), b=nn.BatchNorm1d(2), c=awkward.Counting(), d=awkward.tied_layers())
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for _ in range(steps):
        sum(p.sum() for p in model.parameters()).backward()
        optimizer.step()
        scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "history": History()}


SPOILERS = [
    lambda state: state["model"].pop("b.bias"),
    lambda state: state["model"].update({"c.weight": torch.ones(3)}),
    lambda state: state["model"].update({"d.b.weight": torch.ones(3, 3)}),
    lambda state: state["model"].update({"b.bias": torch.full((2,), 1e300, dtype=torch.double)}),
    lambda state: state["optimizer"]["param_groups"].append({"params": []}),
    lambda state: state["optimizer"]["state"][1].update(exp_avg=torch.ones(7, 7)),
    lambda state: state["scheduler"].update(base_lrs=[1, 2]),
    lambda state: state["history"]["losses"].append("text"),
    lambda state: state.pop("history"),
]


@settings(max_examples=80)
@given(
    st.sampled_from(SPOILERS),
    st.permutations(range(4)),
    st.sampled_from([2] * 7 + [1500]),
    st.integers(0, 1),
    st.booleans(),
)
def test_after_diff_and_any_refusal_all_that_the_target_leads_to_is_as_it_was(
    spoil, order, size, steps, as_file
):
    spoil(state := pc.load(pc.save(training(size, 2))))
    entries = list(training(size, steps).items())
    target, f = dict(entries[index] for index in order), pc.save(state) if as_file else state
    before = everything(target)
    pc.diff(target, f)
    assert everything(target) == before
    with pytest.raises(pc.MismatchError) as caught:
        pc.load_into(target, f)
    assert (everything(target) == before, caught.value.target_changed) == (True, False)
