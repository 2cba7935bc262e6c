"""An example in a checkpoint: the load proves that the model computes the same, or names the layer that does not."""

import copy
import json
import random
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import portable_ckpt as pc
from portable_ckpt.cli import main

from support import assert_same, needs_fsdp2, quietly
from support.changes import CHANGES, Block, Image, pair
from support.processes import on_ranks

PROVEN = "the example gives the saved output"


def mlp(eps=1e-5, outputs=3):
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8, eps), nn.GELU(), nn.Linear(8, outputs))


X = torch.linspace(-1, 1, 20).view(5, 4)


@pytest.mark.parametrize("name", CHANGES)
def test_an_example_catches_every_real_change(name):
    old, new, x = pair(name)
    with pytest.raises(pc.MismatchError, match=r"computes something else[\s\S]*output differs") as caught:
        pc.load_into(new, pc.save(old, example=x))
    assert caught.value.target_changed and not caught.value.report.ok
    assert_same(new, old)


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors", "folder"])
def test_the_first_layer_that_differs_is_named_with_its_setting(name):
    pc.save(nn.DataParallel(mlp()), name, example=X, sharded=name == "folder")
    assert "holds an example input" in str(pc.inspect(name))
    report = pc.load_into(mlp(), name)
    assert report.notes == [f"{PROVEN}, and that of 4 layers, within 1e-05"]
    with pytest.raises(
        pc.MismatchError, match=r'"1" is the first layer[\s\S]*1\.eps  file 1e-05  model 0.001'
    ) as caught:
        pc.load_into(mlp(1e-3), name)
    assert list(caught.value.report.mismatched) == ["1"]
    with pytest.warns(pc.CheckpointWarning, match="first layer") as warned:
        assert not pc.load_into(mlp(1e-3), name, strict=False).ok
    assert len(warned) == 1
    with pytest.warns(pc.CheckpointWarning, match="other settings"):
        assert pc.load_into(mlp(1e-3), name, check=False).notes == []
    assert "in 1 layer, within" in str(pc.load_into(mlp(1e-3), name, ignore="1.eps"))


class Several(nn.Linear):
    def forward(self, x, scale=1.0, *, options=None):
        return {"y": super().forward(x) * scale, "options": options}


@pytest.mark.parametrize(
    "example",
    [X, (X, 2.0), {"x": X, "options": {"a": [1, None, "text", (float("inf"), X.half())]}}],
    ids=type,
)
def test_a_tensor_a_tuple_or_keywords(example):
    assert PROVEN in str(pc.load_into(Several(4, 2), pc.save(Several(4, 2), example=example)))


def test_a_dict_has_an_example_for_each_module_by_name():
    def state(eps=1e-5):
        return {"model": mlp(eps), "nets": {"ema": mlp()}, "other": mlp()}

    example = {"model": X, ("nets", "ema"): (X,)}
    pc.save_async(state(), "x.pt", example=example).result()
    assert [note.partition(":")[0] for note in pc.load_into(state(), "x.pt").notes] == ["model", "nets.ema"]
    assert PROVEN in str(pc.load_into(mlp(), "x.pt", key=("nets", "ema")))
    with pc.Run("run", example=example) as run:
        run.save(state(), 1)
    with pytest.raises(pc.MismatchError) as caught, pc.Run("run") as run:
        run.resume(state(1e-3))
    assert list(caught.value.report.mismatched) == ["model.1"]


@pytest.mark.parametrize(
    ("state", "example", "cause"),
    [
        (lambda: {"model": mlp()}, X, "name each module"),
        (lambda: {"model": mlp()}, {"net": X}, "The modules here are: model"),
        (lambda: mlp().state_dict(), X, "not its state dict"),
        (mlp, X.t(), "failed on the example"),
        (mlp, (X, object()), "may hold only dense tensors"),
        (mlp, torch.zeros(1, 4).expand(2_000_000, 4), "may have 16"),
    ],
)
def test_a_wrong_example_is_refused_before_anything_is_written(state, example, cause):
    with pytest.raises(pc.CheckpointError, match=f"{cause}.* Nothing was written"):
        pc.save(state(), "x.pt", example=example)


class Restless(nn.Module):
    """It samples, counts, and changes its input."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.seen, self.modes = (
            nn.Embedding(9, 4, max_norm=0.5),
            nn.BatchNorm1d(4),
            [],
            [],
        )
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        assert not (self.training or torch.is_grad_enabled() or torch.backends.cudnn.allow_tf32)
        assert torch.get_float32_matmul_precision() == "highest" and not torch.is_autocast_enabled("cpu")
        self.calls += 1
        self.seen.append(x)
        self.last = x
        return self.norm(self.embed(x.add_(1))) + torch.randn(4) + random.random() + np.random.rand()


def test_a_run_leaves_no_trace(request):
    def traces():
        modules = [(m.training, dict(m._forward_hooks), list(vars(m))) for m in model.modules()]
        streams = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        switches = torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
        return modules, streams, switches, list(model.seen), x.tolist(), pc.save(model.state_dict())

    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("medium")
    model, x = Restless(), torch.arange(5)
    model.norm.eval()
    before = traces()
    with torch.autocast("cpu"):
        data = pc.save(model, example=x)
    assert traces() == before
    assert PROVEN in str(pc.load_into(model, data)) and PROVEN in str(pc.diff(model, data))
    assert traces() == before
    assert "draws random numbers" in str(pc.load_into(Restless().double(), data))


def test_a_save_between_forward_and_backward_does_not_disturb_it():
    model, x = Image(), torch.randn(2, 3, 12, 12)
    loss = model(x).sum()
    pc.save(model, example=x, dtype=torch.bfloat16)
    loss.backward()
    assert model.conv.weight.grad is not None


@pytest.mark.parametrize("make", [Image, Block])
@pytest.mark.parametrize("saved", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("loaded", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_another_dtype_raises_no_alarm(make, saved, loaded):
    torch.manual_seed(0)
    x = torch.randn(2, 3, 12, 12) if make is Image else torch.randint(20, (2, 7))
    report = pc.load_into(make().to(loaded), pc.save(make(), example=x, dtype=saved))
    assert report.notes[-1].startswith(PROVEN)
    assert report.notes[-1].endswith("0.1" if loaded is torch.bfloat16 else "1e-05")


def test_weights_that_are_saved_in_16_bits_still_show_a_small_change():
    old, new, x = pair("the GELU variant")
    with pytest.raises(pc.MismatchError, match=r'"mlp\.1" is the first'):
        pc.load_into(new, pc.save(old, example=x, dtype=torch.bfloat16))


def test_a_model_that_magnifies_rounding_raises_no_alarm():
    def chaotic():
        torch.manual_seed(0)
        model = nn.Sequential(*(layer for _ in range(60) for layer in (nn.Linear(64, 64), nn.Tanh())))
        for layer in model[::2]:
            nn.init.normal_(layer.weight, std=0.4)
        return model

    data = pc.save(chaotic(), example=torch.randn(4, 64))
    assert not pc.load_into(chaotic().double(), data).notes[-1].endswith("1e-05")


def test_what_is_left_out_and_all_after_it_is_not_held_against_the_load():
    data = pc.save(mlp(), example=X)
    for options in ({"ignore": "3.*"}, {"adapt": {"3.*": "overlap"}}):
        assert "in 3 layers, within 1e-05; what was left out" in str(
            pc.load_into(mlp(outputs=5), data, **options)
        )
        with pytest.raises(pc.MismatchError, match='"1" is the first'):
            pc.load_into(mlp(1e-3, outputs=5), data, **options)
    with pytest.warns(UserWarning, match="1.eps"):
        assert "not checked" in str(pc.load_into(mlp(1e-3), data, ignore="0.bias"))
    assert pc.load_into(mlp()[:3], data, ignore="3.*").ok


class Outer(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.backbone, self.head, self._shift = mlp(), nn.Linear(3, 2), shift

    def forward(self, x):
        return self.head(self.backbone(x + self._shift))


@pytest.mark.parametrize(
    ("shift", "said"), [(0, f'{PROVEN} at "backbone"'), (1, "may have given that layer other inputs")]
)
def test_a_part_of_the_saved_model(shift, said):
    data = pc.save(Outer(shift), example=X)
    assert said in str(pc.load_into(mlp(), data, rename={"backbone.": ""}, ignore="head.*"))


class Residual(nn.Module):
    def __init__(self, inside):
        super().__init__()
        self.block, self._inside = Inner(inside), inside

    def forward(self, x):
        return self.block(x) if self._inside else x + self.block(x)


class Inner(nn.Module):
    def __init__(self, adds):
        super().__init__()
        self.fc, self._adds = nn.Linear(4, 4), adds

    def forward(self, x):
        return self.fc(x) + x * self._adds


def test_a_step_that_has_moved_between_layers_raises_no_alarm():
    assert PROVEN in str(pc.load_into(Residual(False), pc.save(Residual(True), example=X)))


def test_where_it_cannot_run_the_report_says_why():
    class Other(nn.Sequential):
        def forward(self, x, mask):
            raise AssertionError

    data = pc.save(mlp(), example=X)
    assert "not checked on the example, as the model cannot be called" in str(
        pc.load_into(Other(*mlp()), data)
    )
    assert "not checked on the example, as some of the model's tensors are on meta" in str(
        pc.diff(mlp().to("meta"), data)
    )
    assert PROVEN in str(pc.load_into(mlp().to("meta"), data))


def test_two_live_models():
    old, fresh = mlp(), mlp()
    before = copy.deepcopy(fresh)
    assert PROVEN in str(pc.diff(fresh, old, example=X))
    assert list(pc.diff(mlp(1e-3), old, example=X).mismatched) == ["1"]
    assert_same(fresh, before)
    assert PROVEN in str(pc.load_into(fresh, old, example=X))
    fresh[3].bias.data.neg_()  # a fault in a port by hand
    report = pc.diff(fresh, old, example=X)
    assert (list(report.mismatched), "with the weights that the model has now" in str(report)) == (
        ["3"],
        True,
    )
    for call in (pc.diff, pc.load_into):
        with pytest.raises(TypeError, match="two live models"):
            call(fresh, pc.save(old), example=X)


def test_compiled_parts_and_recurrent_layers_run_as_they_are():
    def make():
        return nn.Sequential(torch.compile(nn.Linear(4, 4), backend="eager"), nn.LSTM(4, 3))

    data = pc.save(make(), example=X)
    assert PROVEN in str(pc.diff(make(), data)) and PROVEN in str(pc.load_into(make(), data))


@pytest.mark.parametrize(
    ("flags", "kept"),
    [([], True), (["--dtype", "bf16"], False), (["--ignore", "3.*"], False), (["--rename", "3.=4."], False)],
)
@pytest.mark.parametrize("name", ["y.pt", "y.safetensors"])
def test_convert_keeps_an_example_only_while_it_is_true(flags, kept, name, capsys):
    pc.save({"model": mlp(), "epoch": 3}, "x.pt", example={"model": X})
    assert main(["convert", "x.pt", name, *flags]) == 0
    assert ("left out the example" in capsys.readouterr().out, "example" in str(pc.inspect(name))) == (
        not kept,
        kept,
    )
    assert not kept or PROVEN in str(pc.load_into(mlp(), name))


def with_example(change):
    pc.save(mlp(), "x.pt", example=X)
    with zipfile.ZipFile("x.pt") as old, zipfile.ZipFile("y.pt", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith(".json"):
                change((record := json.loads(data))["examples"][0])
                data = json.dumps(record)
            new.writestr(name, data)
    return "y.pt"


@pytest.mark.parametrize(
    "inputs",
    [
        ["tuple", ["tuple", ["tensor", "float32", [10**9, 10**9, 0], ""]], ["dict"]],
        ["tuple", ["tuple", ["tensor", "float32", [5], "AAAA"]], ["dict"]],
        ["tuple", ["tuple", ["os.system", "true"]], ["dict"]],
        json.loads('["list", ' * 50 + "1" + "]" * 50),
        None,
    ],
)
def test_an_example_from_a_file_is_only_data_within_the_limits(inputs):
    name, model = with_example(lambda record: record.update(inputs=inputs)), mlp()
    before = copy.deepcopy(model)
    with pytest.raises(pc.FormatError, match=r"y\.pt.* its example"):
        pc.load_into(model, name)
    assert_same(model, before)
    assert pc.load_into(model, name, check=False).ok


def test_an_example_counts_against_the_limit_on_objects():
    data = pc.save(Several(4, 2), example={"x": X, "options": list(range(2000))})
    with pytest.raises(pc.FormatError, match="objects"):
        pc.load_into(Several(4, 2), data, limits=pc.Limits(objects=1000))


def on_two_ranks():
    from torch.distributed.fsdp import fully_shard

    group = dist.group.WORLD
    pc.save(pc.wrap(mlp(), "cpu"), "x.pt", example=X, group=group)
    assert PROVEN in str(pc.load_into(pc.wrap(mlp(), "cpu"), "x.pt", group=group))
    with pytest.raises(pc.MismatchError, match="Failed on rank 1") as caught:
        pc.load_into(mlp(1e-3 if dist.get_rank() else 1e-5), "x.pt", group=group)
    assert caught.value.target_changed
    sharded = fully_shard(mlp(), mesh=dist.init_device_mesh("cpu", (2,)))
    assert "as the model is sharded" in str(pc.load_into(sharded, "x.pt", group=group))
    quietly(pc.save, sharded, "y.pt", example=X, group=group)
    assert "none was recorded when it was saved: the model is sharded" in str(pc.load_into(mlp(), "y.pt"))


@needs_fsdp2
def test_in_a_group():
    on_ranks(2, on_two_ranks)


def test_a_model_without_a_tensor_output_has_its_layers_checked():
    class Counting(nn.Sequential):
        def forward(self, x):
            return len(super().forward(x))

    data = pc.save(Counting(*mlp()), example=X)
    assert "the model returns no tensor" in str(pc.load_into(Counting(*mlp()), data))
    assert not pc.diff(Counting(*mlp(1e-3)), data).ok
