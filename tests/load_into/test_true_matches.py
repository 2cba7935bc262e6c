"""A load that reports a match has left nothing out, and has taken nothing else in its place."""

import io
import os
import re
import signal

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import portable_ckpt as pc

from support import Net, assert_same, paste_fix, posix_only, refused, resnet, scrambled, state_of, tree
from support.routes import convert

# --- Side entries

FILES = {  # given the real weights and a side entry's
    "a prefix": lambda real, side: {"state_dict": tree(model=real), "fisher": side},
    "a callback": lambda real, side: {"state_dict": tree(model=real), "callbacks": {"EMA": side}},
    "no usual name": lambda real, side: {"student": tree(backbone=real), "teacher": side},
}


@pytest.mark.parametrize("in_a_dict", [False, True])
@pytest.mark.parametrize("file", FILES)
def test_a_side_entry_is_not_taken_and_each_call_that_is_listed_works(file, in_a_dict):
    weights = scrambled(Net()), scrambled(Net())
    f = pc.save({"net": FILES[file](*weights)} if in_a_dict else FILES[file](*weights))
    model = Net()
    state = {"net": model}
    calls = re.findall(r"^  (load_into.*)$", str(refused(state if in_a_dict else model, f)), re.MULTILINE)
    for call, expected in zip(calls, weights, strict=True):
        eval(call, {"load_into": pc.load_into, "model": model, "state": state, "f": f})
        assert_same(model, expected)


def test_nor_is_it_if_the_real_weights_have_another_head_or_other_names():
    renamed = {f"part{number}": value for number, value in enumerate(resnet().state_dict().values())}
    for real in (resnet(classes=3), renamed):
        assert 'key="model"' in str(refused(resnet(), pc.save({"model": real, "ema": resnet()})))


def test_an_entry_that_fits_is_taken_under_a_usual_name_or_without_a_rival():
    for file in (
        {"model": (real := resnet()), "ema": resnet(classes=3)},
        {"generator": real, "critic": Net()},
    ):
        pc.load_into(model := resnet(), pc.save(file))
        assert_same(model, real)


# --- Non-persistent buffers


def rope(theta=10_000, size=64):
    return 1 / theta ** (torch.arange(0, size, 2) / size)


@pytest.mark.parametrize(
    ("saved", "own", "passes"),
    [
        (rope(), rope(), True),
        (rope().half(), rope(), True),
        (rope(), rope().bfloat16(), True),
        (rope().half().float(), rope(), True),
        (rope(), (1 / 10_000 ** (torch.arange(0, 64, 2).double() / 64)).float(), True),
        (torch.ones(4, 4).tril(), torch.ones(4, 4).tril().bool(), True),
        (torch.ones(4, 4).tril(), torch.ones(8, 8), True),
        (torch.tensor([0, -torch.inf]), torch.tensor([0, -torch.inf]), True),
        (rope(500_000), rope(), False),
        (rope(10_100), rope(), False),
        (rope(500_000).bfloat16(), rope(), False),
        (torch.full((3,), 0.5), torch.tensor([0.5, 0.5, 0.501]), False),
        (torch.arange(100_000), torch.arange(100_000).clamp(max=99_998), False),
    ],
)
def test_a_non_persistent_buffer_passes_only_if_it_agrees_or_is_stale(saved, own, passes):
    source, model = tree(layer=nn.Linear(2, 2), table=saved), tree(layer=nn.Linear(2, 2))
    model.register_buffer("table", own.clone(), persistent=False)
    if passes:
        assert "non-persistent" in pc.load_into(model, pc.save(source)).notes[0]
    else:
        report = refused(model, pc.save(source), strict=False).report
        assert (list(report.mismatched), report.fix) == (["table"], None)
        assert pc.load_into(model, pc.save(source), ignore="table").ok
    assert_same(model.table, own)


# --- Within the entries of a dict target


@pytest.mark.parametrize(
    ("make", "surplus"),
    [
        (lambda n: [nn.Linear(2, 2) for _ in range(n)], "x.2"),
        (lambda n: {name: torch.rand(2) for name in "abc"[:n]}, "x.c"),
        (lambda n: {"deep": ({"a": nn.Linear(2, 2)},) * 2 + (torch.ones(1),) * (n - 2)}, "x.deep.2"),
    ],
)
def test_a_container_that_is_shorter_than_the_files_is_refused(make, surplus):
    f, state = pc.save({"x": make(3), "other": nn.Linear(1, 1)}), {"x": make(2)}
    with pytest.raises(pc.MismatchError) as caught:
        pc.load_into(state, f)
    assert caught.value.report.unexpected_keys == [surplus]
    with pytest.warns(pc.CheckpointWarning, match=surplus):
        paste_fix(caught.value, state=state, f=f)
    assert pc.load_into(state, f, ignore=surplus).ok


def test_plain_values_and_entries_that_key_passes_over_are_no_such_members():
    f = pc.save({"nets": {"a": (a := nn.Linear(2, 2)), "decay": 0.9}, "more": [nn.Linear(2, 2), a]})
    assert pc.load_into({"nets": {"a": nn.Linear(2, 2)}}, f).extra["nets"] == {"decay": 0.9}
    pc.load_into({"x": (model := nn.Linear(2, 2))}, f, key={"x": ("more", 1)})
    assert_same(model, a)


@pytest.mark.parametrize(
    "kind", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad, torch.optim.Adadelta]
)
def test_a_cast_that_wipes_a_second_moment_is_refused(kind):
    def build(dtype):
        model = nn.Linear(2, 2, bias=False, dtype=dtype)
        return {"model": model, "optimizer": kind(model.parameters())}

    source = build(torch.float32)
    source["model"].weight.grad = torch.tensor([[1, 1], [0, 1e-5]])
    source["optimizer"].step()
    assert "would become zero" in str(refused(build(torch.float16), pc.save(source)))
    assert pc.load_into(build(torch.bfloat16), pc.save(source)).ok


class Average:
    def __init__(self, model, *, is_lazy=False):
        self.shadow = None if is_lazy else [parameter.detach().clone() for parameter in model.parameters()]

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


def with_average(classes, **options):
    model = tree(stem=nn.Linear(4, 5), body=nn.Linear(5, 6), head=nn.Linear(6, classes))
    return {"model": model, "ema": Average(model, **options)}


def test_a_fix_that_leaves_out_a_head_leaves_out_its_shadow():
    f, state = pc.save(with_average(7)), with_average(3)
    assert "shadow.4 stays as it is" in str(paste_fix(refused(state, f), state=state, f=f))
    assert_same(state["ema"].shadow, list(state["model"].parameters()))


def test_a_shadow_that_cannot_follow_the_head_is_refused():
    f, state = pc.save(with_average(7)), with_average(3, is_lazy=True)
    paste_fix(refused(state, f), state=state, f=f)
    assert state["ema"].shadow is None
    assert "that head.weight has only" in str(refused(with_average(9), f, adapt={"head.*": "overlap"}))


# --- Ctrl-C


@posix_only
@pytest.mark.parametrize("how", ["a signal", "raised by progress"])
@pytest.mark.parametrize("moment", [0.2, 0.6, 0.8])
def test_ctrl_c_leaves_all_old_or_all_new(how, moment):
    def build():
        model = nn.Sequential(*(nn.Linear(700, 700) for _ in range(6)))
        model[3].register_load_state_dict_post_hook(lambda *_: None)
        return {"model": model, "count": torch.rand(1)}

    def interrupt(done, total):
        if done > moment * total:
            if how == "a signal":
                os.kill(os.getpid(), signal.SIGINT)
            elif not raised:
                raised.append(done)
                raise KeyboardInterrupt

    source, target, raised = build(), build(), []
    old = state_of(target["model"]), target["count"].clone()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            pc.load_into(target, pc.save(source), progress=interrupt)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert getattr(caught.value, "target_changed", False) == (moment > 0.5)
    assert_same(list(target.values()), list(source.values()) if moment > 0.5 else old)


# --- AveragedModel


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_a_saved_average_suits_its_own_class_and_the_bare_model(wrap):
    average = AveragedModel(wrap(source := scrambled(Net())))
    average.n_averaged.fill_(7)
    pc.save(average, "x.pt")
    (twin := AveragedModel(Net())).load_state_dict(
        torch.load(io.BytesIO(pc.save(average)), weights_only=True)
    )
    pc.load_into(bare := Net(), "x.pt")
    assert_same([twin.module, bare, twin.n_averaged.item()], [source, source, 7])
    convert("x.pt", "x.safetensors", "--ignore=n_averaged")
    assert_same(dict(pc.load("x.safetensors")), dict(source.state_dict()))


def _cosines(frequencies):
    return torch.outer(torch.arange(2048.0), frequencies).cos()


_FREQUENCIES = 1e4 ** -(torch.arange(64) / 64)
_MEAN, _MASK = torch.tensor([0.485, 0.456, 0.406]), torch.ones(4, 4).triu(1)


@pytest.mark.parametrize(
    ("saved", "own", "agree"),
    [
        (_cosines(_FREQUENCIES.nextafter(torch.zeros(()))), _cosines(_FREQUENCIES), True),
        (_cosines(1.01e4 ** -(torch.arange(64) / 64)), _cosines(_FREQUENCIES), False),
        (_MEAN.half().float(), _MEAN, True),
        (_MEAN + 0.002, _MEAN, False),
        (torch.tensor(-1e9).half(), torch.tensor(-1e9), True),
        (_MASK * torch.finfo(torch.half).min, _MASK * torch.finfo(torch.float).min, True),
        (_MASK.t() * -1e9, _MASK * -1e9, False),
        (torch.tensor([-1e5, 3.0]), torch.tensor([-2e5, 3.0]), False),
        (torch.full((2,), -7e4), torch.full((2,), -9e9), False),
        (torch.tensor(0.0), torch.tensor(1e-8), False),
        (torch.tensor(torch.inf), torch.tensor(1e5), False),
    ],
)
def test_a_buffer_from_another_machine_or_type_agrees_within_rounding(saved, own, agree):
    (model := nn.Linear(2, 2)).register_buffer("table", own, persistent=False)
    assert pc.diff(model, pc.save(model.state_dict() | {"table": saved})).ok == agree


def test_an_errors_repr_and_args_have_the_whole_message():
    with pytest.raises(pc.FormatError, match="Cannot read") as caught:
        pc.load_into(nn.Linear(2, 2), pc.save(nn.Linear(2, 2))[:-100])
    error = caught.value
    assert (error.args, repr(error)) == ((str(error),), f"FormatError({str(error)!r})")
    error.args = (rewritten := f"In epoch 3: {error.args[0]}",)
    assert str(error) == rewritten
