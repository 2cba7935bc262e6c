"""`trainable_only`, `dtype` and `metadata`, and the checksums of safetensors."""

import copy
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import portable_ckpt as pc

from support import Holder, Net, assert_same, paste_fix, refused, scrambled, tree
from support.awkward import TARGETS, made, tied_layers
from support.routes import convert

formats = pytest.mark.parametrize("path", ["x.pt", "x.safetensors", "folder"])


def save(obj, path, **options):
    pc.save(obj, path, sharded=path == "folder", **options)


def tuned(seed=0):
    torch.manual_seed(seed)
    model = Net().requires_grad_(False)
    scrambled(model.head.requires_grad_(True))
    return model


def on_the_same_base():
    model = tuned()
    torch.manual_seed(1)
    scrambled(model.head)
    model.bn.running_mean.add_(1)
    return model


# --- trainable_only


@formats
def test_frozen_parameters_are_left_out_and_exactly_those_are_excused(path):
    save(nn.DataParallel(source := tuned()), path, trainable_only=True)
    assert set(pc.load(path)) == {"head.weight", "head.bias", *dict(source.named_buffers())}
    assert "leaves out 6 frozen parameters" in str(pc.inspect(path))
    model = on_the_same_base()
    assert pc.diff(model, path).ok
    assert "the same in the model" in pc.load_into(nn.DataParallel(model), path).notes[0]
    assert_same(model, source)
    model.extra = nn.Parameter(torch.ones(1), requires_grad=False)
    del model.attn_module.bias
    report = refused(model, path).report
    assert (report.missing_keys, report.unexpected_keys) == (["extra"], ["attn_module.bias"])


CHANGES = {
    "one value": lambda weight: weight.view(-1)[777].add_(1e-3),
    "transposed": lambda weight: weight.copy_(weight.t().clone()),
    "two rows swapped": lambda weight: weight[:2].copy_(weight[:2].flip(0)),
    "two columns swapped": lambda weight: weight[:, :2].copy_(weight[:, :2].flip(1)),
    "a row negated": lambda weight: weight[0].neg_(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", CHANGES)
def test_another_base_is_refused_with_no_fix_that_would_hide_it(change, dtype):
    model = tree(base=nn.Linear(100, 100).requires_grad_(False), head=nn.Linear(2, 2)).to(dtype)
    saved = pc.save(model, trainable_only=True)
    model.base.weight.data = model.base.weight.t().contiguous().t()  # strides do not count
    assert pc.load_into(model, saved).ok
    model.base.weight.data = model.base.weight.contiguous()
    CHANGES[change](model.base.weight)
    error = refused(model, saved, strict=False)
    assert (list(error.report.mismatched), error.report.fix) == (["base.weight"], None)
    assert "Load the base that it was trained on" in str(error)
    assert pc.load_into(model, saved, ignore="base.*").ok


FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("loaded_as", FLOATS, ids=str)
@pytest.mark.parametrize("saved_as", FLOATS, ids=str)
def test_a_base_in_any_floating_type_is_compared_within_its_rounding(saved_as, loaded_as):
    def model(seed, dtype):
        torch.manual_seed(seed)
        return tree(base=nn.Linear(64, 64).requires_grad_(False), head=nn.Linear(2, 2)).to(dtype)

    saved = pc.save(model(0, saved_as), trainable_only=True)
    assert "and the same in the model" in str(pc.load_into(model(0, loaded_as), saved))
    assert "another base" in str(refused(model(1, loaded_as), saved))
    if {saved_as, loaded_as} != {torch.float16, torch.bfloat16}:
        other = model(0, loaded_as)
        other.base.weight[3, 5] += 0.01
        assert "another base" in str(refused(other, saved))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_bases_with_equal_sums_of_rows_and_columns_are_told_apart(dtype):
    model = tree(base=nn.Linear(64, 64, bias=False).requires_grad_(False), head=nn.Linear(2, 2))
    nn.init.eye_(model.base.weight)
    saved = pc.save(model, trainable_only=True)
    model.base.weight[[10, 11]] = model.base.weight[[11, 10]]
    assert not pc.diff(saved, pc.save(model, trainable_only=True), values=True).ok
    assert "another base" in str(refused(model.to(dtype), saved))


def averaged(name, *, nested):
    """A model with a frozen base, and a frozen copy of it whose head lags behind."""
    model = tuned()
    average = copy.deepcopy(model).requires_grad_(False)
    average.head.weight.mul_(0.5)
    return {"both": tree(online=model, **{name: average})} if nested else {"model": model, name: average}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", ["ema", "slow"])
def test_a_moving_average_is_kept_but_for_its_copy_of_the_base(name, nested):
    source, target = averaged(name, nested=nested), averaged(name, nested=nested)
    for module in source.values():
        for key, parameter in module.named_parameters():
            parameter.data += "head" in key
    saved = pc.save(source, trainable_only=True)
    assert not [key for key in pc.inspect(saved).tensors if "conv" in key]
    pc.load_into(target, saved)
    assert_same(target, source)


def test_one_of_many_blocks_that_are_alike_is_no_average():
    model = nn.Sequential(*(tree(q=nn.Linear(4, 4), k=nn.Linear(4, 4)) for _ in range(3))).requires_grad_(
        False
    )
    model[2].q.requires_grad_(True)
    assert list(pc.load(pc.save(model, trainable_only=True))) == ["2.q.weight", "2.q.bias"]


@pytest.mark.parametrize(
    "trace", ["a gradient", "plain SGD", "an earlier save", "a load", "nothing is trained"]
)
def test_a_frozen_parameter_that_may_have_been_trained_is_kept(trace):
    state = {"model": (model := tuned())}
    if trace == "a gradient":
        model.conv.bias.grad = torch.ones(4)
    elif trace == "plain SGD":
        state["optimizer"] = torch.optim.SGD(model.conv.parameters())
    elif trace == "nothing is trained":
        model.requires_grad_(False)
    else:
        earlier = model if trace == "an earlier save" else tuned()
        earlier.conv.requires_grad_(True)
        saved = pc.save(earlier, trainable_only=True)
        model.conv.requires_grad_(False)
        if trace == "a load":
            pc.load_into(model, saved)
    assert "conv.bias" in pc.load(pc.save(state, trainable_only=True))["model"]


def test_an_entry_that_is_wholly_frozen_is_left_out_only_by_a_run_that_has_seen_its_start():
    state = {"generator": tuned(), "critic": nn.Linear(7, 1).requires_grad_(False)}
    assert list(pc.load(pc.save(state, trainable_only=True))["critic"]) == ["weight", "bias"]
    with pc.Run("run", trainable_only=True) as run:
        run.save(state, run.resume(state))
    assert not pc.load(run.latest)["critic"]


def test_convert_says_that_the_frozen_weights_are_absent():
    pc.save(tuned(), "x.pt", trainable_only=True)
    assert "frozen weights are absent" in (said := convert("x.pt", "y.safetensors"))
    assert "conv.weight" in said


def test_a_base_on_meta_is_refused():
    saved = pc.save(tuned(), trainable_only=True)
    with torch.device("meta"):
        model = Net()
    with pytest.raises(pc.MismatchError, match="has no values in the model"):
        pc.load_into(model, saved, strict=False)


def test_frozen_parameters_follow_a_fix_a_conversion_and_the_models_own_code():
    pc.save({"net": Holder(source := tuned()), "epoch": 1}, "x.pt", trainable_only=True)
    model = on_the_same_base()
    model.register_load_state_dict_post_hook(lambda module, keys: None)
    assert paste_fix(refused(model, "x.pt"), model=model).ok
    assert_same(model, source)
    convert("x.pt", "y.safetensors", "--key=net", "--rename=model.=")
    assert pc.load_into(on_the_same_base(), "y.safetensors").ok
    assert "another base" in str(refused(tuned(1), "y.safetensors"))


def test_neither_the_models_own_code_nor_a_tie_can_change_the_base():
    class Scaled(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *arguments):
            assert state.setdefault(prefix + "bias", torch.ones(2))[0] == 3
            super()._load_from_state_dict(state, prefix, *arguments)

    source, model = (tree(layer=Scaled(2, 2)) for _ in range(2))
    for each in (source, model):
        each.layer.bias.requires_grad_(False).fill_(3)
    pc.load_into(model, pc.save(source, trainable_only=True))
    assert_same(model, source)

    source = copy.deepcopy(model := tied_layers())
    source.b.weight = nn.Parameter(source.a.weight.requires_grad_(False) + 1)
    assert "is tied to" in str(refused(model, pc.save(source, trainable_only=True)))


def test_diff_tells_two_bases_apart():
    source, other = tuned(), tuned()
    other.conv.bias += 1
    report = pc.diff(*(pc.save(each, trainable_only=True) for each in (source, other)), values=True)
    assert list(report.mismatched) == ["conv.bias"]
    assert "leaves out 6 frozen parameters" in str(report)


def test_a_parameter_that_was_trained_before_it_was_frozen_is_kept():
    def state(model):
        return {"model": model, "optimizer": torch.optim.Adagrad(model.parameters())}

    source = state(tuned())
    source["model"](torch.ones(2, 3, 4, 4)).sum().backward()
    source["optimizer"].step()
    source["model"].requires_grad_(False)
    saved = pc.save(source, trainable_only=True)
    assert {"head.bias", "conv.bias"} & pc.load(saved)["model"].keys() == {"head.bias"}
    pc.load_into(target := state(on_the_same_base()), saved)
    assert_same(target["model"], source["model"])


def test_a_lora_model_needs_no_strict_false():
    peft = pytest.importorskip("peft")

    def adapted():
        torch.manual_seed(0)
        return peft.get_peft_model(
            nn.Sequential(nn.Linear(500, 500)), peft.LoraConfig(r=2, target_modules=["0"])
        )

    source = adapted()
    scrambled(source.base_model.model[0].lora_B)
    saved = pc.save(source, trainable_only=True)
    assert len(saved) < 20_000
    pc.load_into(model := adapted(), saved)
    assert_same(model, source)


def test_what_cannot_say_what_is_frozen_is_refused():
    with pytest.raises(pc.CheckpointError, match="needs the module itself"):
        pc.save(tuned().state_dict(), trainable_only=True)
    with pytest.raises(ValueError, match="pickle_modules"):
        pc.save(tuned(), trainable_only=True, pickle_modules=True)


# --- dtype


@pytest.mark.filterwarnings("ignore::portable_ckpt.CheckpointWarning")
@pytest.mark.parametrize("how", ["file", "bytes", "background", "folder"])
@pytest.mark.parametrize("name", [name for name in TARGETS if name != "sparse"])
def test_a_cast_gives_what_convert_gives(name, how):
    model = made(TARGETS[name])
    before = copy.deepcopy(model.state_dict())
    pc.save(model, "whole.pt")
    convert("whole.pt", "expected.pt", "--dtype=bf16")
    if how == "bytes":
        Path("x").write_bytes(pc.save(model, dtype=torch.bfloat16))
    else:
        if how == "background":
            pc.save_async(model, "x", dtype=torch.bfloat16).result()
        if how != "background":
            pc.save(model, "x", dtype=torch.bfloat16, sharded=how == "folder")
    assert_same(pc.load("x"), pc.load("expected.pt"))
    assert_same(model, before)


@formats
def test_ties_are_kept_and_an_overflow_is_refused(path):
    save(model := tied_layers(), path, dtype=torch.half)
    loaded = pc.load(path)
    assert (loaded["a.weight"].dtype, loaded["a.weight"].data_ptr()) == (
        torch.half,
        loaded["b.weight"].data_ptr(),
    )
    model.b.bias.data[1] = 1e6
    with pytest.raises(
        pc.CheckpointError, match=r'"b\.bias" holds 1e\+06, which would overflow.*Nothing was written'
    ):
        save(model, path, dtype=torch.half)
    assert_same(pc.load(path), loaded)


def test_only_weights_are_cast():
    model = scrambled(Net())
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 3, 4, 4)).sum().backward()
    optimizer.step()
    for state in ({"a": model, "b": optimizer}, {"a": model.state_dict(), "b": optimizer.state_dict()}):
        loaded = pc.load(
            pc.save(state | {"score": torch.tensor(0.1), "stats": {"mean": torch.ones(3)}}, dtype=torch.half)
        )
        assert loaded.pop("stats")["mean"].dtype is torch.float32
        assert_same(
            loaded,
            {
                "a": copy.deepcopy(model).half().state_dict(),
                "b": optimizer.state_dict(),
                "score": torch.tensor(0.1),
            },
        )


def test_a_large_tensor_is_cast_a_piece_at_a_time(monkeypatch):
    sizes, real = [], torch.Tensor.to
    monkeypatch.setattr(
        torch.Tensor,
        "to",
        lambda self, *args, **kwargs: sizes.append(self.nbytes) or real(self, *args, **kwargs),
    )
    pc.save(state := {"weight": torch.randn(3000, 3000).t()}, "x.pt", dtype=torch.half)
    assert max(sizes) < 10e6
    assert_same(pc.load("x.pt")["weight"], state["weight"].half())


# --- metadata


@formats
@pytest.mark.parametrize("metadata", [{}, {"note": "café\n模型", "": ""}, {"format": "mine"}])
def test_metadata_comes_back(path, metadata):
    save(Net(), path, metadata=metadata)
    convert(path, "converted.pt")
    assert pc.inspect(path).metadata == pc.inspect("converted.pt").metadata == metadata
    assert ("metadata    note: café\\n模型" in str(pc.inspect(path))) == ("note" in metadata)
    if path == "x.safetensors":
        with safetensors.safe_open(path, "pt") as file:
            assert metadata.items() <= file.metadata().items()


def test_another_tools_metadata_is_shown_and_wrong_metadata_is_refused():
    safetensors.torch.save_file({"w": torch.ones(1)}, "x", metadata := {"format": "pt", "alpha": "8"})
    assert pc.inspect("x").metadata == metadata
    with pytest.raises(TypeError, match="'epoch': 3"):
        pc.save(1, metadata={"epoch": 3})
    with pytest.raises(pc.CheckpointError, match="our own"):
        pc.save(Net(), "x.safetensors", metadata={"portable_ckpt": ""})


# --- The checksums of safetensors


def test_no_changed_bit_of_our_safetensors_gives_other_values():
    pc.save(state := {"a": torch.randn(3), "none": torch.ones(0), "b": torch.arange(2)}, "x.safetensors")
    data = Path("x.safetensors").read_bytes()
    assert pc.inspect(data).checksummed
    assert_same(safetensors.torch.load(data), state)
    for at in range(len(data)):
        with pytest.raises(pc.FormatError):
            pc.load(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])


@pytest.mark.parametrize("tool", ["safetensors", "json"])
def test_a_file_that_another_tool_has_rewritten_loads_as_unverified(tool):
    pc.save(model := tied_layers(), "x.safetensors")
    if tool == "safetensors":
        changed = {key: value + 1 for key, value in model.state_dict().items()}
        with safetensors.safe_open("x.safetensors", "pt") as file:
            data = safetensors.torch.save(changed, file.metadata())
    else:
        data = Path("x.safetensors").read_bytes()
        end, changed = (
            8 + int.from_bytes(data[:8], "little"),
            {key: x * 0 + 0 for key, x in model.state_dict().items()},
        )
        header = json.dumps(json.loads(data[8:end]), separators=(",", ":")).encode()
        data = len(header).to_bytes(8, "little") + header + bytes(len(data) - end)
    assert not pc.inspect(data).checksummed
    assert_same(pc.load(data), changed)
