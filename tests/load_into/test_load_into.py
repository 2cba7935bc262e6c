"""Finding the weights, matching keys, and what is harmless or harmful."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel

import portable_ckpt as pc

from support import Holder, Net, assert_same, flip_bit, paste_fix, refused, scrambled, tree


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPINGS = {
    "bare": lambda net: Holder(net),
    "twice": lambda net: nn.DataParallel(nn.DataParallel(Holder(net))),
    "compiled": lambda net: compiled(nn.DataParallel(Holder(net))),
    "child": lambda net: Holder(nn.DataParallel(net)),
    "checkpointed": lambda net: Holder(checkpoint_wrapper(net)),
    "averaged": lambda net: Holder(AveragedModel(net)),
}


@pytest.mark.parametrize("saved", WRAPPINGS)
@pytest.mark.parametrize("loaded", WRAPPINGS)
def test_any_wrapping_loads_into_any_other(saved, loaded):
    source = WRAPPINGS[saved](scrambled(Net()))
    torch.save(source.state_dict(), "torch.pt")
    for f in ("torch.pt", pc.save(source)):
        target = WRAPPINGS[loaded](Net())
        assert pc.load_into(target, f).ok
        assert_same(list(target.parameters()), list(source.parameters()))


@pytest.mark.parametrize("wrap_source", [lambda m: m, nn.DataParallel])
@pytest.mark.parametrize("wrap_target", [lambda m: m, nn.DataParallel])
def test_children_really_called_module(wrap_source, wrap_target):
    def make():
        inner = tree(weight=torch.randn(2), module=nn.Linear(2, 2))
        return tree(weight=torch.randn(2), module=inner, se_module=nn.Linear(2, 2))

    source, target = make(), make()
    pc.load_into(wrap_target(target), wrap_source(source).state_dict())
    assert_same(target, source)


def test_keys_that_are_not_one_to_one_are_not_guessed():
    report = refused(
        tree(w=torch.ones(1)), {"module.w": torch.zeros(1), "_orig_mod.w": torch.zeros(1)}
    ).report
    assert (report.missing_keys, report.unexpected_keys) == (["w"], ["module.w", "_orig_mod.w"])


def test_exact_names_win():
    model = tree(w=torch.ones(1))
    with pytest.warns(pc.CheckpointWarning, match=r"module\.w"):
        pc.load_into(model, {"module.w": torch.tensor([2.0]), "w": torch.tensor([3.0])}, strict=False)
    assert model.w == 3


def test_averaged_models_counter_is_noted_or_restored():
    averaged = AveragedModel(Net())
    averaged.n_averaged.fill_(7)
    assert "n_averaged" in pc.load_into(Net(), averaged.state_dict()).notes[0]
    target = AveragedModel(Net())
    pc.load_into(target, pc.save(averaged))
    assert target.n_averaged == 7


# --- Finding the weights


def test_weights_are_found_at_any_depth_and_the_rest_is_extra():
    source, model = scrambled(Net()), Net()
    pc.save({"run": {"nets": [nn.Linear(1, 1), source], "step": 5}, "epoch": 2}, "x.pt")
    report = pc.load_into(model, "x.pt")
    assert_same(model, source)
    assert (report.extra["epoch"], report.extra["run"]["step"], list(report.extra["run"]["nets"])) == (
        2,
        5,
        [0],
    )


def test_side_data_among_the_weights_is_extra():
    assert pc.load_into(Net(), pc.save({**Net().state_dict(), "epoch": 4})).extra == {"epoch": 4}


def test_model_and_ema_are_both_listed_and_key_chooses():
    ema, model = scrambled(Net()), Net()
    pc.save({"model": Net(), "more": {"ema": ema}}, "x.pt")
    message = str(refused(model, "x.pt"))
    assert 'key="model"' in message
    assert 'key=("more", "ema")' in message
    pc.load_into(model, "x.pt", key=("more", "ema"))
    assert_same(model, ema)
    assert "'model', 'more'" in str(refused(model, "x.pt", pc.CheckpointError, key="ema"))


def test_the_only_complete_fit_is_taken_and_partial_ones_are_never_ranked():
    source, model = scrambled(Net()), Net()
    partial = dict(source.named_parameters())
    pc.load_into(model, {"ema": partial, "model": source.state_dict()})
    assert_same(model, source)
    assert "Choose one" in str(
        refused(model, {"a": partial, "b": {"head.bias": partial["head.bias"]}}, strict=False)
    )


def test_a_large_extra_is_not_read_and_says_how_to():
    pc.save({"model": Net(), "optimizer": {"m": torch.zeros(2_100_000)}, "small": torch.ones(3)}, "x.pt")
    flip_bit("x.pt", "data/11")  # would be noticed if it were read
    extra = pc.load_into(Net(), "x.pt").extra
    assert list(extra) == ["optimizer", "small"]
    assert extra["small"].tolist() == [1, 1, 1]
    with pytest.raises(pc.CheckpointError, match=r'load\("x.pt", key="optimizer"\)'):
        extra.get("optimizer")


def test_dict_target_is_all_or_nothing():
    source = {"g": scrambled(Net()), "d": scrambled(nn.Linear(2, 3))}
    pc.save({"generator": source["g"], "d": source["d"], "epoch": 1}, "x.pt")
    error = refused({"g": Net(), "d": nn.Linear(2, 4)}, "x.pt", key={"g": "generator"})
    assert set(error.report.mismatched) == {"d.weight", "d.bias"}
    assert refused({"g": Net(), "d": nn.Linear(2, 3)}, "x.pt").report.missing_keys == ["g"]

    target = {"g": Net(), "d": nn.Linear(2, 3)}
    assert pc.load_into(target, "x.pt", key={"g": "generator"}).extra == {"epoch": 1}
    assert_same(target, source)


@pytest.mark.parametrize("target", ["x.pt", {"model": Net(), "epoch": 3}, {}, Net().state_dict()])
def test_what_cannot_be_loaded_in_place_is_a_type_error(target):
    with pytest.raises(TypeError, match="target"):
        pc.load_into(target, {})


# --- Rules and strictness


@pytest.mark.parametrize(
    ("rename", "file_key"),
    [
        ({"old.": "net."}, "module.old.w"),
        ({"old": "net"}, "old.module.w"),
        ({"": "net."}, "w"),
        ({"a.": ""}, "a.net.w"),
        ({"a.": "x.", "a.b.": "net."}, "a.b.w"),
        ({"a.": "net.", "net.": "x."}, "a.w"),
        ({"net.v": "net.w"}, "net.v"),
        ({"module.": ""}, "module.net.w"),
        (lambda key: key.lower(), "module.NET.W"),
    ],
)
def test_rename(rename, file_key):
    model = tree(net=tree(w=torch.zeros(1)))
    assert pc.load_into(model, {file_key: torch.ones(1)}, rename=rename).renamed == {file_key: "net.w"}
    assert model.net.w == 1


def test_rename_takes_whole_segments_and_may_not_merge_keys():
    model = tree(net=tree(w=torch.zeros(1)))
    assert "matched nothing" in str(refused(model, {"older.w": torch.ones(1)}, rename={"old": "net"}))
    assert "both" in str(refused(model, {"a.w": torch.ones(1), "net.w": torch.ones(1)}, rename={"a": "net"}))


def test_ignore_leaves_keys_out_on_both_sides_and_idle_rules_are_noted():
    source, model = scrambled(Net()), Net()
    head = copy.deepcopy(model.head)
    source.head, source.aux = nn.Linear(4, 9), nn.Linear(1, 1)
    report = pc.load_into(model, nn.DataParallel(source).state_dict(), ignore=["head.*", "a?x*", "typo.*"])
    assert_same([model.head, model.conv], [head, source.conv])
    assert report.notes == ['ignore "typo.*" matched nothing']


def test_strict_false_warns_with_the_diff_but_still_refuses_shapes_and_loading_nothing():
    source, model = scrambled(Net()), Net()
    state = {key: value for key, value in source.state_dict().items() if key != "head.bias"} | {
        "x.y": torch.ones(5)
    }
    with pytest.warns(pc.CheckpointWarning) as caught:
        report = pc.load_into(model, state, strict=False)
    missing, unexpected = report
    assert (missing, unexpected, bool(report)) == (["head.bias"], ["x.y"], False)
    assert [(str(w.message), w.filename) for w in caught] == [(str(report), __file__)]
    assert_same(model.conv, source.conv)
    refused(Net(), state | {"head.bias": torch.ones(9)}, strict=False)
    refused(Net(), Holder(source).state_dict(), strict=False)
    refused(Net(), {}, strict=False)
    assert "nothing would be loaded" in str(refused(Net(), state, ignore="*"))


def test_errors_and_reports_can_cross_processes():
    error = pickle.loads(pickle.dumps(refused(nn.Linear(2, 2), nn.Linear(2, 3).state_dict())))
    assert error.report.mismatched["bias"] == ((3,), (2,), "shape")


# --- Harmless and harmful


def test_another_shape_in_the_last_layer_changes_nothing():
    source = scrambled(Net())
    source.head = nn.Linear(4, 3)
    assert list(refused(Net(), pc.save(source)).report.mismatched) == ["head.weight", "head.bias"]


def test_missing_batch_counter_is_harmless():
    state = Net().state_dict()
    del state["bn.num_batches_tracked"]
    assert "num_batches_tracked" in pc.load_into(Net(), pc.save(state)).notes[0]


@pytest.mark.parametrize(
    ("value", "old", "new"),
    [
        (1e6, torch.float32, torch.float16),
        (-1e300, torch.float64, torch.float32),
        (1e6, torch.float32, torch.float8_e4m3fn),
        (0.5, torch.float32, torch.int64),
        (float("nan"), torch.float32, torch.int32),
        (300, torch.int64, torch.uint8),
        (-1, torch.int8, torch.uint8),
        (1001, torch.int64, torch.bfloat16),
        (2, torch.int32, torch.bool),
        (1j, torch.complex64, torch.float32),
        (1e300j, torch.complex128, torch.complex64),
    ],
)
def test_harmful_casts_are_refused_by_key(value, old, new):
    data = pc.save({"a": torch.ones(1), "b": torch.tensor([0, value], dtype=old)})
    report = refused(tree(a=torch.zeros(1), b=torch.zeros(2, dtype=new)), data, strict=False).report
    assert list(report.mismatched) == ["b"]


@pytest.mark.parametrize(
    ("value", "old", "new"),
    [
        (0.1, torch.float32, torch.float16),
        (float("inf"), torch.float32, torch.float16),
        (65510.0, torch.float32, torch.float16),
        (0.5, torch.float8_e5m2, torch.float32),
        (3.0, torch.float32, torch.int64),
        (1, torch.uint8, torch.bool),
        (2.0, torch.float32, torch.complex64),
    ],
)
def test_harmless_casts_are_noted(value, old, new):
    tensor, model = torch.tensor([0, value]).to(old), tree(b=torch.zeros(2, dtype=new))
    assert "cast 1 tensor" in pc.load_into(model, pc.save({"b": tensor})).notes[0]
    assert_same(model.b, tensor.to(new))


def test_a_complex_tensor_with_no_imaginary_part_loads_into_a_real_one():
    model = tree(b=torch.zeros(2))
    pc.load_into(model, pc.save({"b": torch.tensor([1, 2], dtype=torch.cfloat)}))
    assert model.b.tolist() == [1, 2]


def tied(device="cpu"):
    model = tree(embed=nn.Embedding(4, 3, device=device), head=nn.Linear(3, 4, bias=False, device=device))
    model.head.weight = model.embed.weight
    return model


def test_ties():
    one, other, model = torch.randn(4, 3), torch.randn(4, 3), tied()
    error = refused(model, pc.save({"embed.weight": one, "head.weight": other}))
    assert "head.weight" in str(error)
    assert "embed.weight" in str(error)
    one[0, 0] = float("nan")
    assert pc.load_into(model, pc.save({"embed.weight": one, "head.weight": one.clone()})).ok
    assert "tied" in pc.load_into(model, {"head.weight": other}).notes[0]
    assert_same(model.embed.weight, other)


def test_views_of_one_storage_must_agree():
    base = torch.zeros(2, 3)
    model, values = tree(whole=base, column=base[:, 1]), torch.randn(2, 3)
    assert "shares memory" in str(refused(model, pc.save({"whole": values, "column": values[:, 0]})))
    pc.load_into(model, pc.save({"whole": values, "column": values[:, 1].clone()}))
    assert_same(base, values)


def test_an_expanded_buffer_loads_if_its_repeats_agree():
    model = tree(first=nn.Linear(1, 1), ids=torch.arange(3).expand(2, 3))
    assert pc.load_into(model, model.state_dict()).ok
    state = tree(first=nn.Linear(1, 1), ids=torch.tensor([[4, 5, 6], [4, 5, 7]])).state_dict()
    assert list(refused(model, pc.save(state)).report.mismatched) == ["ids"]
    state["ids"][1, 2] = 6
    pc.load_into(model, pc.save(state))
    assert_same(model, state)


def test_one_element_loads_into_a_scalar_and_three_do_not():
    model = tree(scale=nn.Parameter(torch.tensor(0.0)))
    assert "scalar" in pc.load_into(model, pc.save({"scale": torch.tensor([2.0])})).notes[0]
    assert model.scale == 2
    refused(model, pc.save({"scale": torch.ones(3)}))


def test_a_flipped_bit_names_the_tensor_and_changes_nothing():
    for save in (pc.save, torch.save):
        save({"model": Net().state_dict()}, "x.pt")
        flip_bit("x.pt", "data/9", at=5)
        assert '"x.pt": it is damaged: the checksum of tensor "model.head.weight"' in str(
            refused(Net(), "x.pt", pc.FormatError)
        )
        with pytest.raises(pc.FormatError, match=r"model\.head\.weight"):
            pc.load("x.pt")
        assert pc.load_into(Net(), "x.pt", verify=False).ok


# --- The target's tensors


def test_parameters_keep_their_identity_so_an_optimizer_still_works():
    model = Net()
    model.conv.weight.requires_grad_(False)
    parameters, optimizer = list(model.parameters()), torch.optim.SGD(model.parameters(), 1.0)
    source = Net()
    pc.load_into(model, pc.save(source))
    model(torch.randn(2, 3, 4, 4)).sum().backward()
    optimizer.step()
    assert all(a is b for a, b in zip(parameters, model.parameters()))
    assert_same(model.conv.weight, source.conv.weight)
    assert not torch.equal(model.head.bias, source.head.bias)


def test_a_pending_backward_fails_loudly_after_a_load():
    model = nn.Linear(2, 2)
    loss = model(torch.ones(1, 2, requires_grad=True)).sum()
    pc.load_into(model, pc.save(nn.Linear(2, 2)))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_inference_tensors_and_other_memory_formats(dtype):
    source = scrambled(nn.Conv2d(64, 128, 9))  # large enough to be read in pieces
    with torch.inference_mode():
        model = nn.Conv2d(64, 128, 9).to(dtype, memory_format=torch.channels_last)
    pc.load_into(model, pc.save(source))
    assert torch.equal(model.weight, source.weight.to(dtype))
    assert model.weight.is_contiguous(memory_format=torch.channels_last)


def test_a_mapping_is_never_changed_or_adopted_even_if_it_aliases_the_target():
    model = tree(a=torch.zeros(2), b=torch.ones(2))
    pc.load_into(model, model.state_dict(), rename={"a": "b", "b": "a"})
    assert (model.a.tolist(), model.b.tolist()) == ([1, 1], [0, 0])

    state, model = tied().state_dict(), tied("meta")
    metadata = copy.deepcopy(state._metadata)
    pc.load_into(model, state)
    assert state._metadata == metadata
    assert model.head.weight is model.embed.weight
    assert model.embed.weight.data_ptr() != state["embed.weight"].data_ptr()


def test_a_model_on_meta_is_materialised_in_place():
    def make():
        return tree(net=Net(), lstm=nn.LSTM(2, 2), words=tied(None))

    source = make()
    with torch.device("meta"):
        model = make()
    parameters = list(model.parameters())
    parameters[0].label = "kept"

    pc.load_into(model, pc.save(source))

    assert_same(model, source)
    assert all(a is b and a.requires_grad for a, b in zip(parameters, model.parameters(), strict=True))
    assert parameters[0].label == "kept"
    x = torch.randn(3, 1, 2)
    assert_same(model.lstm(x), source.lstm(x))
    model.lstm(x)[0].sum().backward()
    assert model.lstm.weight_ih_l0.grad is not None


def test_a_meta_tensor_that_the_file_cannot_fill_is_named():
    model = nn.Linear(2, 2, device="meta")
    model.register_buffer("table", torch.empty(3, device="meta"), persistent=False)
    state = nn.Linear(2, 2).state_dict()
    with pytest.raises(pc.MismatchError, match="bias"):
        pc.load_into(model, {"weight": state["weight"]}, strict=False, ignore="table")
    with pytest.raises(pc.MismatchError, match="table is on meta") as caught:
        pc.load_into(model, state)
    assert model.weight.is_meta
    assert caught.value.report.fix is None
    assert "on a real device" in str(caught.value).splitlines()[-1]
    with pytest.warns(pc.CheckpointWarning, match="left on meta with no values: table"):
        assert "still on meta" in pc.load_into(model, state, ignore="table").notes[0]
    assert model.table.is_meta
    assert_same(model, state)
    pc.load_into(model, state | {"table": torch.ones(3)})
    assert model.table.tolist() == [1, 1, 1]


def test_modules_of_a_dict_that_share_a_part_must_agree():
    encoder = nn.Linear(2, 2)
    target = {"actor": tree(encoder=encoder), "critic": tree(encoder=encoder)}
    error = refused(target, pc.save({name: tree(encoder=nn.Linear(2, 2)) for name in target}))
    assert '"actor.encoder.weight"' in str(error)
    assert pc.load_into(target, pc.save(target)).ok


def test_two_modules_can_swap_their_states():
    a, b = Net(), Net()
    expected = copy.deepcopy([b, a])
    pc.load_into({"a": a, "b": b}, {"a": b.state_dict(), "b": a.state_dict()})
    assert_same([a, b], expected)


def test_ignore_sees_keys_without_their_wrappers():
    source, model = (tree(mlp=nn.Linear(2, 2), out=nn.Linear(2, 2)) for _ in range(2))
    pc.load_into(model, nn.DataParallel(source).state_dict(), ignore="m*")
    assert_same(model.out, source.out)


def test_a_stream_is_rewound_by_a_refusal_and_by_diff():
    stream = io.BytesIO(pc.save(Holder(Net())))
    assert not pc.diff(Net(), stream)
    assert paste_fix(refused(Net(), stream), model=Net(), f=stream).ok
    assert stream.read() == b""


def test_fixes_for_nested_and_misnamed_entries():
    state = {"nets": {"a": Net(), "b": nn.Linear(1, 1)}}
    for saved in ({"nets": {"a": Net()}}, {"nets": {"a": Net()}, "state_dict": nn.Linear(1, 1)}):
        assert paste_fix(refused(state, saved), state=state, f=saved).ok
    flat = Net().state_dict()
    assert str(refused({"model": Net()}, flat)).endswith('load_into(state, f, key={"model": ()})')


@pytest.mark.parametrize(
    "alias",
    [
        torch.detach,
        torch.Tensor.numpy,
        lambda t: torch.from_numpy(t.numpy()),
        torch.from_dlpack,
        lambda t: t.t().t(),
    ],
    ids=["detached", "numpy", "through numpy", "dlpack", "view"],
)
def test_a_source_may_lie_in_the_targets_own_memory(alias):
    model = tree(a=torch.zeros(2, 2), b=torch.ones(2, 2))
    pc.load_into(model, {"a": alias(model.b), "b": alias(model.a)})
    assert (model.a.unique().item(), model.b.unique().item()) == (1, 0)


def test_sparse_buffers_can_be_swapped():
    model = tree(a=torch.eye(2).to_sparse(), b=(2 * torch.eye(2)).to_sparse())
    pc.load_into(model, {"a": model.b.detach(), "b": model.a.detach()})
    assert (model.a.to_dense().max().item(), model.b.to_dense().max().item()) == (2, 1)


def test_a_tensor_without_memory_is_refused_on_either_side():
    zeros = torch._efficientzerotensor((4, 5))
    with pytest.raises(pc.MismatchError, match="no memory"):
        pc.load_into(tree(x=zeros), pc.save({"x": torch.ones(4, 5)}))
    assert "no data" in str(refused(tree(x=torch.ones(4, 5)), {"x": zeros}))
