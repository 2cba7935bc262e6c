"""Tensors whose values lie in other tensors: torchao's quantized weights, and their like."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import portable_ckpt as pc
from portable_ckpt.cli import main

from support import TORCH, assert_same, flip_bit, quietly, tree
from support.awkward import Wrapper
from support.processes import on_ranks

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning"
)


def wrapped(seed, block=4):
    torch.manual_seed(seed)
    weight = Wrapper(Wrapper(torch.randn(3)))
    weight.scheme = range(block)
    model = tree(layer=nn.Linear(2, 2))
    model.register_buffer("weight", weight)
    model.state_dict = lambda: {**nn.Module.state_dict(model, keep_vars=True)}
    return model


@pytest.mark.parametrize("sharded", [False, True])
def test_the_inner_tensors_are_filled_in_place_with_no_trust(sharded):
    source, model = wrapped(0), wrapped(1)
    inner = model.weight.inner.inner
    pc.save(source, "x", sharded=sharded)
    assert pc.load_into(model, "x").ok
    assert model.weight.inner.inner is inner
    assert_same(inner, source.weight.inner.inner)
    assert [row.split()[:3] for row in str(pc.inspect("x")).splitlines() if " weight " in row] == [
        ["weight", "(3,)", "Wrapper"]
    ]


def test_anything_else_that_differs_is_a_mismatch_that_no_fix_ignores():
    pc.save(wrapped(0), "x.pt")
    plain = tree(layer=nn.Linear(2, 2), weight=torch.ones(3))
    for model, cause in ((wrapped(1, 8), "has the scheme range"), (plain, "is a Wrapper in the file")):
        with pytest.raises(pc.MismatchError, match=cause) as caught:
            pc.load_into(model, "x.pt")
        assert caught.value.report.fix is None
    flip_bit("x.pt")
    with pytest.raises(pc.FormatError):
        pc.load_into(model := wrapped(1), "x.pt")
    assert_same(model.weight.inner.inner, wrapped(1).weight.inner.inner)


def test_load_builds_it_only_if_its_class_is_trusted():
    saved = pc.save({"x": Wrapper(torch.ones(2))})
    assert type(pc.load(saved)["x"]) is pc.Opaque
    loaded = pc.load(saved, classes=[Wrapper])["x"]
    assert (type(loaded), loaded.shape, loaded.inner.tolist()) == (Wrapper, (2,), [1, 1])


class Shell(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


def test_a_shell_on_meta_with_its_data_in_an_attribute():
    shell = torch.empty(2, device="meta").as_subclass(Shell)
    shell.held = torch.ones(2)
    assert pc.load(pc.save(shell), classes=[Shell]).held.tolist() == [1, 1]
    shell.held = shell.held.to("meta")
    with pytest.raises(pc.CheckpointError, match="no data"):
        pc.save(shell)


@pytest.mark.skipif(TORCH < (2, 6), reason="torch could not pickle them")
def test_a_jagged_tensor():
    import torch._dynamo  # with which torch lists what they need as safe

    rows = [torch.randn(2, 3), torch.randn(4, 3)]
    loaded = pc.load(pc.save(torch.nested.nested_tensor(rows, layout=torch.jagged)))
    assert_same(list(loaded.unbind()), rows)


def quantized(scheme, seed, size=32):
    ao = quietly(pytest.importorskip, "torchao.quantization")
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(256, 128, dtype=torch.bfloat16))
    if scheme == "nf4":
        model[0].weight = nn.Parameter(ao.to_nf4(model[0].weight.data, size, 16), requires_grad=False)
    else:
        configs = {
            "int8": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(size)),
            "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(size)),
            "float8": ao.Float8WeightOnlyConfig,
        }
        ao.quantize_(model, configs[scheme]())
    return model


def values_of(model):
    weight = model[0].weight
    return weight.get_original_weight() if hasattr(weight, "get_original_weight") else weight.dequantize()


@pytest.mark.parametrize("how", ["torch", "file", "folder", "mapping"])
@pytest.mark.parametrize("scheme", ["int8", "int4", "float8", "nf4"])
def test_torchaos_weights(scheme, how):
    source, model = quantized(scheme, 0), quantized(scheme, 1)
    if how == "torch":
        torch.save(source.state_dict(), "x")
    else:
        pc.save(source, "x", sharded=how == "folder")
    saved = pc.load("x") if how == "mapping" else "x"
    assert pc.load_into(model, saved).ok
    assert_same(values_of(model), values_of(source))
    assert type(pc.load("x")["0.weight"]) is type(source[0].weight)
    if scheme != "float8":
        with pytest.raises(pc.MismatchError, match="in the file, and"):
            pc.load_into(quantized(scheme, 1, 64), saved)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit"])
def test_torchaos_low_bit_optimizers(name):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Linear(64, 64)
        return {
            "model": model,
            "optimizer": getattr(pytest.importorskip("torchao.optim"), name)(model.parameters()),
        }

    def step(state):
        state["optimizer"].zero_grad()
        state["model"](torch.ones(64)).square().sum().backward()
        with torch.compiler.set_stance("force_eager"):
            state["optimizer"].step()

    step(source := make(0))
    pc.load_into(target := make(1), pc.save(source))
    step(source)
    step(target)
    assert_same(target["model"], source["model"])


def test_plain_weights_fill_a_subclass_only_if_it_quantizes_them():
    pc.save(plain := nn.Sequential(nn.Linear(256, 128, dtype=torch.bfloat16)), "x.pt")
    with pytest.raises(pc.MismatchError, match="and a Int8Tensor in the model"):
        pc.load_into(model := quantized("int8", 0), "x.pt")
    assert_same(model[0].bias, quantized("int8", 0)[0].bias)
    pc.load_into(model := quantized("nf4", 0), "x.pt")
    torch.testing.assert_close(values_of(model), plain[0].weight.data, atol=0.02, rtol=0)


def test_a_quantized_model_on_meta():
    with torch.device("meta"):
        model = quantized("int8", 1)
    pc.load_into(model, pc.save(source := quantized("int8", 0)))
    assert_same(values_of(model), values_of(source))


def test_two_files_differ_by_their_schemes():
    plain = nn.Sequential(nn.Linear(256, 128, dtype=torch.bfloat16))
    with warnings.catch_warnings():
        first = quantized("int8", 0)
        warnings.simplefilter("error", pc.CheckpointWarning)  # torchao has had its classes trusted
        pc.save(first, "a.pt")
    assert not pc.diff("a.pt", pc.save(quantized("int8", 1))).mismatched
    for other in (quantized("int8", 0, 64), quantized("float8", 0), plain):
        assert list(pc.diff("a.pt", pc.save(other)).mismatched) == ["0.weight"]


def test_no_conversion_loses_such_a_weight_unasked(capsys):
    pc.save(quantized("int8", 0), "trusted.pt")
    pc.save({"a.w": wrapped(0).weight, "a.b": torch.ones(1)}, "untrusted.pt")
    for source, out, key in (("trusted.pt", "a.safetensors", "0.weight"), ("untrusted.pt", "b.pt", "a.w")):
        assert main(["convert", source, out]) == 2
        assert f"--ignore={key}" in capsys.readouterr().err.replace("--ignore ", "--ignore=")
        assert main(["convert", source, out, "--ignore", key]) == 0


@pytest.mark.parametrize("by", [pc.save, torch.save])
def test_another_low_bit_scheme_is_a_mismatch(by):
    ao = quietly(pytest.importorskip, "torchao.optim")

    def stepped(kind, **options):
        model = nn.Linear(256, 64)
        low_bit_step(run := {"model": model, "optimizer": kind(model.parameters(), **options)})
        return run

    by({k: v if by is pc.save else v.state_dict() for k, v in stepped(ao.AdamW8bit).items()}, "x.pt")
    for run in (stepped(ao.AdamW4bit), stepped(ao.AdamW8bit, block_size=128), stepped(torch.optim.AdamW)):
        with pytest.raises(pc.MismatchError, match=r"another kind of optimizer|block_size 256"):
            pc.load_into(run, "x.pt")


def low_bit_run(seed, name, size):
    """NF4 weights beside trained ones, as in QLoRA, sharded if there is a group."""
    import torchao.optim
    from torchao.quantization import to_nf4

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(256, 128, bias=False), nn.Linear(128, 128))
    model[0].weight = nn.Parameter(to_nf4(model[0].weight.data, 32, 16), requires_grad=False)
    if size:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    return {"model": model, "optimizer": getattr(torchao.optim, name)(model[1].parameters())}


def low_bit_step(run):
    run["optimizer"].zero_grad()
    (output := run["model"](torch.ones(2, 256))).square().sum().backward()
    with torch.compiler.set_stance("force_eager"):
        run["optimizer"].step()
    return output.detach()


def save_low_bit(name):
    warnings.simplefilter("ignore")
    low_bit_step(run := low_bit_run(0, name, 2))
    for sharded in (False, True):
        pc.save(run, f"x{sharded}", group=dist.group.WORLD, sharded=sharded)
    quietly(dcp.save, {"model": run["model"].state_dict()}, checkpoint_id="torchs")
    torch.save([low_bit_step(run) for _ in range(3)], f"later{dist.get_rank()}")


def resume_low_bit(name, size):
    warnings.simplefilter("ignore")
    later = torch.load("later0")
    for sharded in (False, True):
        pc.load_into(run := low_bit_run(1, name, size), f"x{sharded}")
        torch.testing.assert_close([low_bit_step(run) for _ in range(3)], later)
    pc.load_into((run := low_bit_run(1, name, size))["model"], "torchs")
    torch.testing.assert_close(low_bit_step(run), later[0])


@pytest.mark.parametrize(("name", "size"), [("AdamW8bit", 4), ("AdamW4bit", 2)])
def test_subclasses_under_fsdp2_resume_on_any_number_of_ranks(name, size):
    quietly(pytest.importorskip, "torchao.optim")
    on_ranks(2, save_low_bit, name)
    resume_low_bit(name, 0)
    on_ranks(size, resume_low_bit, name, size)


def quantized_layer():
    ao = pytest.importorskip("torchao.quantization")
    ao.quantize_(layer := nn.Linear(32, 8, bias=False), ao.Int8WeightOnlyConfig())
    return layer


def test_bare_quantized_tensors_are_swapped_compared_and_checked_for_ties():
    a, b, x = quantized_layer(), quantized_layer(), torch.randn(2, 32)
    expected = [b(x), a(x)]
    assert not pc.diff({"a": a, "w": a.weight}, {"a": b, "w": b.weight}, values=True).ok
    with pytest.raises(pc.MismatchError, match="tied"):
        pc.load_into({"a": a, "w": a.weight}, pc.save({"a": b, "w": quantized_layer().weight}))
    pc.load_into({"a": a.weight, "b": b.weight}, {"a": b.weight, "b": a.weight})
    assert_same([a(x), b(x)], expected)
