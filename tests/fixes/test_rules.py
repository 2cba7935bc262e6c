"""`rename` with stars and tuples, and `adapt`."""

import copy
import pickle
import re
import weakref

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import assert_same, flip_bit, needs_fsdp2, quietly, refused, scrambled, tree
from support.processes import on_ranks
from support.renamings import module_of

JOIN = {("*.q.", "*.k.", "*.v."): "*.qkv."}
SPLIT = {"*.qkv.": ("*.q.", "*.k.", "*.v.")}


def apart():
    return nn.Sequential(*(tree(q=nn.Linear(4, 4), k=nn.Linear(4, 2), v=nn.Linear(4, 2)) for _ in range(2)))


def fused(source=None):
    model = nn.Sequential(*(tree(qkv=nn.Linear(4, 8)) for _ in range(2)))
    for block, parts in zip(model, source or ()):
        for name in ("weight", "bias"):
            getattr(block.qkv, name).data = torch.cat([getattr(part, name).data for part in parts.children()])
    return model


@pytest.fixture(params=["mapping", "x.pt", "x.safetensors", "folder"])
def saved(request):
    """Puts a checkpoint in each of the forms that give their tensors in another way."""

    def save(model):
        if request.param == "mapping":
            return model if isinstance(model, dict) else model.state_dict()
        quietly(pc.save, model, request.param, sharded=request.param == "folder")
        return request.param

    return save


@pytest.mark.parametrize(
    ("rename", "key", "name"),
    [
        ({"*.gamma": "*.weight"}, "a.b.gamma", "a.b.weight"),
        ({"*.gamma": "*.weight"}, "a.gamma_1", "a.gamma_1"),
        ({"e.*.query.": "layers.*.q."}, "e.11.query.bias", "layers.11.q.bias"),
        ({"*.x.*.y.": "*.*."}, "a.x.b.c.y.w", "a.b.c.w"),
        ({"a.*": "*.z"}, "a.b.c", "b.c.z"),
        ({"a.": "x.", "a.*.c.": "y.*."}, "a.b.c.w", "y.b.w"),
        ({"a.b.c.": "x.", "a.*.c.": "y.*."}, "a.b.c.w", "x.w"),
        ({"a.": "b.", "b.": "c."}, "a.w", "b.w"),
        ({"*.b.": "*.c."}, "module.a._orig_mod.b.w", "a.c.w"),
        ({"a.module": "b", "a.": "c."}, "module.a.module", "b"),
        ({"[*].": "a."}, "*.w", "a.w"),
    ],
)
def test_one_rule_applies_to_a_key_the_most_specific(rename, key, name):
    model = module_of({name: torch.ones(1)})
    pc.load_into(model, {key: torch.ones(1)}, rename=rename)
    assert model.state_dict()[name] == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rename": {"a*.": "b."}}, ValueError, "part of a segment"),
        ({"rename": {"*.a.": "b."}}, ValueError, "same number"),
        ({"rename": {("a.", "b."): ("c.", "d.")}}, ValueError, "both sides"),
        ({"rename": {("a.", "a."): "c."}}, ValueError, "twice"),
        ({"rename": {"a.": ()}}, ValueError, "empty"),
        ({"rename": {"a.": 3}}, TypeError, "rename is"),
        ({"adapt": {"a": "pad"}}, ValueError, '"overlap", "transpose", "reshape"'),
        ({"adapt": "overlap"}, TypeError, "adapt is a dict"),
    ],
)
def test_a_bad_rule_is_refused_before_the_file_is_opened(options, error, message):
    with pytest.raises(error, match=message):
        pc.load_into(fused(), "absent.pt", **options)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tuples_join_and_split(saved, device):
    source = scrambled(apart())
    with torch.device(device):
        joined, split = fused().double(), apart()
    report = pc.load_into(joined, saved(source), rename=JOIN)
    assert_same(joined, fused(source).double())
    assert "4 of 4 tensors" in str(report)
    assert report.notes[0] == "concatenated: {0-1}.qkv.weight (2), {0-1}.qkv.bias (2)"
    pc.load_into(split, saved(fused(source)), rename=SPLIT)
    assert_same(split, source)


def test_the_models_shape_says_along_which_dimension(saved):
    a, b = torch.rand(2, 2), torch.rand(2, 2)
    model = tree(ab=torch.zeros(2, 4))
    pc.load_into(model, saved({"a": a, "b": b}), rename={("b", "a"): "ab"})
    assert_same(model.ab, torch.cat([b, a], 1))
    parts = tree(a=torch.zeros(2, 1), b=torch.zeros(2, 3))
    pc.load_into(parts, saved(model), rename={"ab": ("a", "b")})
    assert_same(torch.cat([parts.a, parts.b], 1), model.ab)


@pytest.mark.parametrize(
    ("file", "rename", "message"),
    [
        ({"a": (2,)}, {("a", "b"): "x"}, "the file lacks b"),
        ({"a": (2, 3), "b": (4, 5)}, {("a", "b"): "x"}, "cannot be concatenated from tensors of the shapes"),
        ({"a": (2,), "b": (2,), "x": (4,)}, {("a", "b"): "x"}, "what rename makes of both"),
        ({"a": (5,)}, {"a": ("x", "y")}, r"\(5,\) in the file is not made up of"),
        ({"a": (6,)}, {"a": ("x", "v", "z")}, "sizes for v, z. The model has no such keys"),
    ],
)
def test_a_rule_that_cannot_be_carried_out_says_why(file, rename, message):
    model = tree(x=torch.zeros(4), y=torch.zeros(2))
    error = refused(
        model, {key: torch.ones(shape) for key, shape in file.items()}, rename=rename, strict=False
    )
    assert any(re.search(message, why.cause) for why in error.report.mismatched.values())


@pytest.mark.parametrize(
    ("shape", "how", "expected"),
    [
        ((3, 2), "transpose", lambda x: x.t()),
        ((6,), "reshape", lambda x: x.flatten()),
        ((1, 2), "overlap", lambda x: x[:1, :2]),
        ((3, 2), "overlap", lambda x: torch.cat([x[:, :2], torch.full((1, 2), 9.0)])),
        ((2, 1), lambda tensor, shape: tensor.sum(1).view(shape), lambda x: x.sum(1, keepdim=True)),
        ((2, 3), lambda tensor, shape: tensor.mul_(2), lambda x: x * 2),
    ],
)
def test_adapt(saved, shape, how, expected):
    values, model = torch.rand(2, 3), tree(w=torch.full(shape, 9.0), other=torch.zeros(1))
    source = {"old": values.clone(), "other": torch.ones(1)}
    report = pc.load_into(model, saved(source), rename={"old": "w"}, adapt={"w*": how})
    assert_same(model.w, expected(values))
    assert_same(source["old"], values)
    assert [note.rpartition(": ")[2] for note in report.notes] == ["w"]


def test_a_square_matrix_is_transposed_too_and_its_bias_is_left():
    source, model = scrambled(nn.Linear(3, 3)), nn.Linear(3, 3)
    pc.load_into(model, pc.save(source), adapt={"*": "transpose"})
    assert_same([model.weight.data, model.bias.data], [source.weight.data.t(), source.bias.data])


def test_overlap_serves_every_name_of_a_tie_and_on_meta_leaves_zeros():
    def make(rows):
        model = tree(embed=nn.Embedding(rows, 2), head=nn.Linear(2, rows, bias=False))
        model.head.weight = model.embed.weight
        return model

    source = make(3)
    with torch.device("meta"):
        model = make(5)
    report = pc.load_into(model, pc.save(source), adapt={"embed.*": "overlap"})
    assert model.head.weight is model.embed.weight
    assert_same(model.head.weight.data, torch.cat([source.embed.weight.data, torch.zeros(2, 2)]))
    assert "starts at zero" in report.notes[0]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("reshape", "the sizes differ"),
        ("overlap", "number of dimensions"),
        (lambda tensor, shape: 1 / 0, "ZeroDivisionError"),
        (lambda tensor, shape: None, "NoneType"),
        (lambda tensor, shape: tensor, "after adapt's function"),
        (lambda tensor, shape: torch.full(shape, 1e9), "float16"),
    ],
)
def test_a_failure_to_adapt_changes_nothing(how, message):
    model = tree(first=torch.zeros(1), w=torch.zeros(5, dtype=torch.float16))
    assert message in str(
        refused(model, pc.save({"first": torch.ones(1), "w": torch.ones(2, 3)}), adapt={"w": how})
    )


@pytest.mark.parametrize(
    "options", [{"rename": JOIN}, {"rename": JOIN, "adapt": {"*": lambda tensor, _: tensor}}]
)
def test_a_damaged_part_changes_nothing(options):
    pc.save(apart(), "x.pt")
    flip_bit("x.pt", "data/11")
    refused(fused(), "x.pt", pc.FormatError, **options)


def test_one_adapted_tensor_is_held_at_a_time():
    alive, most = weakref.WeakValueDictionary(), []

    def double(tensor, shape):
        result = tensor * 2
        alive[len(most)] = result.untyped_storage()
        most.append(len(alive))
        return result

    pc.load_into(apart(), pc.save(apart()), adapt={"*": double})
    assert len(most) >= 12 and max(most) <= 2


def test_a_load_hook_sees_the_adapted_values():
    source, model, seen = scrambled(apart()), fused(), []
    model[0]._register_load_state_dict_pre_hook(lambda state, *_: seen.append(state["0.qkv.bias"].clone()))
    pc.load_into(model, pc.save(source), rename=JOIN, adapt={"*.bias": lambda tensor, _: -tensor})
    assert_same([seen[-1], model[0].qkv.bias.data], [-fused(source)[0].qkv.bias.data] * 2)


def trained(model):
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("with_names", [True, False])
def test_the_optimizer_state_of_an_adapted_key_starts_afresh(with_names):
    source, target = (trained(tree(embed=nn.Embedding(rows, 2), fc=nn.Linear(2, 2))) for rows in (3, 5))
    source["optimizer"].step()
    file = pc.save(source if with_names else {name: each.state_dict() for name, each in source.items()})
    fix = refused(target, file).report.fix
    assert fix == {"adapt": {"embed.*": "overlap"}}
    assert "optimizer: starts afresh for embed.weight" in pc.load_into(target, file, **fix).notes
    target["optimizer"].step()
    assert [target["optimizer"].state[p]["step"] for p in target["model"].parameters()] == [1, 3, 3]


def test_so_does_that_of_joined_keys():
    source, target = (trained(tree(blocks=make(), fc=nn.Linear(2, 2))) for make in (apart, fused))
    pc.load_into(target, pc.save(source), rename=JOIN)
    assert set(target["optimizer"].state) == set(target["model"].fc.parameters())


def test_diff_takes_the_same_rules():
    source = scrambled(apart())
    assert pc.diff(fused(), pc.save(source), rename=JOIN).ok
    assert pc.diff(pc.save(fused(source)), pc.save(source), rename=JOIN, values=True).ok
    assert pc.diff(pc.save(source), pc.save(fused(source)), rename=SPLIT, values=True).ok
    assert pc.diff({"w": torch.eye(2, 3)}, {"w": torch.eye(3, 2)}, adapt={"w": "transpose"}, values=True).ok
    assert pc.diff(fused(), fused(), adapt={"x": "reshape"}).notes == ['adapt "x" matched nothing']


def test_a_report_whose_fix_cannot_be_pickled_still_can():
    error = refused(
        tree(a=nn.Linear(2, 2), b=nn.Linear(3, 3)), tree(a=nn.Linear(2, 2)), rename=lambda key: key
    )
    assert error.report.fix["ignore"] == ["b.*"]
    assert pickle.loads(pickle.dumps(error)).report.missing_keys == ["b.weight", "b.bias"]


def _into_shards():
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    source, group = scrambled(apart()), torch.distributed.group.WORLD
    wide = tree(embed=nn.Embedding(7, 2), fc=nn.Linear(3, 5, bias=False))
    narrow = {"embed.weight": torch.rand(4, 2), "fc.weight": torch.rand(3, 5)}
    expected = {"embed.weight": torch.cat([narrow["embed.weight"], wide.embed.weight.data[4:]])}
    for model, file, options, state in [
        (fused(), source, {"rename": JOIN}, fused(source).state_dict()),
        (apart(), fused(source), {"rename": SPLIT}, source.state_dict()),
        (wide, narrow, None, expected | {"fc.weight": narrow["fc.weight"].t()}),
    ]:
        model = fully_shard(tree(net=copy.deepcopy(model)))
        file = pc.save(
            {f"net.{key}": x for key, x in (file if options is None else file.state_dict()).items()}
        )
        if options is None:
            with pytest.raises(pc.MismatchError) as caught:
                pc.load_into(model, file, group=group)
            pc.load_into(model, file, **caught.value.report.fix)
        else:
            pc.load_into(model, file, group=group, **options)
        assert_same({key: x.full_tensor() for key, x in model.net.state_dict().items()}, state)


@needs_fsdp2
def test_a_sharded_target():
    on_ranks(2, _into_shards)


def test_a_rule_for_one_name_of_a_tie_serves_the_other_whatever_the_shape():
    source, model = (tree(a=nn.Linear(2, 2, bias=False), b=nn.Linear(2, 2, bias=False)) for _ in range(2))
    source.b.weight, model.b.weight = source.a.weight, model.a.weight
    pc.load_into(model, pc.save(source), adapt={"a.weight": "transpose"})
    assert_same(model.b.weight.data, source.a.weight.data.t())


def test_a_part_that_the_model_lacks_is_the_rest():
    source, model = scrambled(fused()), apart()
    for block in model:
        block.k.bias = None
    pc.load_into(model, source, rename=SPLIT, ignore="*.k.bias")
    assert_same(model[1].v.bias.data, source[1].qkv.bias.data[6:])


def test_norms_of_two_dtypes_join_and_split(saved):
    source, model = (
        scrambled(tree(a=nn.BatchNorm1d(2).half(), b=nn.BatchNorm1d(3))),
        tree(ab=nn.BatchNorm1d(5)),
    )
    pc.load_into(model, saved(source), rename={("a.", "b."): "ab."})
    assert_same(model.ab.running_var, torch.cat([source.a.running_var, source.b.running_var]))
    back = tree(a=nn.BatchNorm1d(2), b=nn.BatchNorm1d(3))
    pc.load_into(back, saved(model), rename={"ab.": ("a.", "b.")})
    assert_same(back.b.running_mean, source.b.running_mean)


def test_a_lazy_layer_takes_the_shape_that_it_is_given():
    source, model = nn.Linear(3, 2), nn.LazyLinear(2)
    pc.load_into(model, pc.save(source), adapt={"*": "overlap"})
    assert_same(model, source)
