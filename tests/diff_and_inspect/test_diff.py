"""The text of the diff, and that its fix works when pasted."""

import pytest
import torch
from torch import nn

import portable_ckpt as pc
from portable_ckpt._matching.patterns import fold

from support import Net, assert_same, paste_fix, refused, resnet, scrambled, tree


def explain(model, source, **options):
    pc.save(source, "best.pth")
    error = refused(model, "best.pth", **options)
    assert len(str(error).splitlines()) <= 25
    return error


def test_a_prefix_and_another_head():
    source, model = scrambled(resnet()), resnet(classes=10)
    error = explain(model, tree(backbone=source))
    assert str(error) == (
        '"best.pth" does not fit Module: 0 of 122 tensors match.\n'
        '  renamed   120 tensors have the prefix "backbone." in the file only\n'
        "              backbone.conv1.weight, backbone.bn1.* (5), backbone.layer{1-4}.* (114)\n"
        "  shape     fc.weight   file (1000, 32)   model (10, 32)\n"
        "            fc.bias     file (1000,)      model (10,)\n"
        "  fix       loads 120 of 122 tensors; fc.* stays as it is\n"
        "The model was not changed. To load the rest:\n"
        '  load_into(model, "best.pth", rename={"backbone.": ""}, ignore=["fc.*"])'
    )
    assert paste_fix(error, model=model).ok
    assert_same(model.layer4, source.layer4)


def blocks(name, count=30):
    return nn.Sequential(*(tree(**{name: nn.Linear(2, 2)}, mlp=nn.Linear(2, 2)) for _ in range(count)))


def mlp():
    return tree(fc1=nn.Linear(3, 3), fc2=nn.Linear(3, 3))


@pytest.mark.parametrize(
    ("source", "model", "fix", "complete"),
    [
        (resnet, lambda: resnet(classes=10), 'ignore=["fc.*"]', False),
        (resnet, lambda: resnet(head="head"), 'rename={"fc.": "head."})', True),
        (resnet, lambda: tree(model=resnet()), 'rename={"": "model."})', True),
        (lambda: tree(a=tree(b=resnet())), lambda: tree(c=resnet()), 'rename={"a.b.": "c."})', True),
        (lambda: tree(net=resnet()), lambda: resnet(head="head"), '{"net.": "", "net.fc.": "head."})', True),
        (lambda: resnet((3, 4, 6, 3)), resnet, "ignore=[", False),
        (resnet, lambda: resnet((3, 4, 6, 3)), "ignore=[", False),
        (
            resnet,
            lambda: tree(body=resnet(), decoder=nn.Linear(5, 5)),
            '{"": "body."}, ignore=["decoder.*"]',
            False,
        ),
        (
            mlp,
            lambda: nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3)),
            '{"fc1.": "0.", "fc2.": "2."}',
            True,
        ),
        (lambda: blocks("attn"), lambda: blocks("attention"), 'rename={"*.attn.": "*.attention."})', True),
    ],
)
def test_the_fix_works_when_pasted(source, model, fix, complete):
    source, model = scrambled(source()), model()
    error = explain(model, nn.DataParallel(source).state_dict())
    assert fix in str(error).splitlines()[-1]
    assert paste_fix(error, model=model).ok
    count = None if complete else 1
    assert_same(list(model.parameters())[:count], list(source.parameters())[:count])


def test_two_prefixes_that_would_both_fit_are_both_named():
    error = explain(resnet(), tree(student=resnet(), teacher=resnet()))
    assert '"teacher." would fit as well' in str(error)
    assert paste_fix(error, model=resnet()).ok


def test_the_fix_keeps_the_callers_options_and_mends_a_wrong_rule():
    error = explain(resnet(classes=2), tree(net=resnet()), rename={"": "x."}, device="cpu", ignore="bn1.*")
    assert str(error).endswith('device="cpu", rename={"net.": ""}, ignore=["bn1.*", "fc.*"])')
    assert paste_fix(error, model=resnet(classes=2)).ok


def test_the_fix_names_the_entry_where_it_would_become_ambiguous():
    error = explain(resnet(), {"model": tree(net=resnet()), "ema": tree(net=resnet())})
    assert 'key="model"' in str(error)
    assert paste_fix(error, model=resnet()).ok


def test_fixes_for_a_dict_do_not_harm_its_other_modules():
    source = {"a": scrambled(resnet()), "b": scrambled(resnet())}
    state = {"a": resnet(classes=3), "b": resnet()}
    paste_fix(explain(state, source), state=state)
    assert_same([state["a"].conv1, state["b"]], [source["a"].conv1, source["b"]])

    state = {"a": resnet(head="head"), "b": Net()}
    error = explain(state, {"a": resnet(), "b": Net()})
    assert str(error).endswith('load_into(state, "best.pth", rename={"fc.": "head."})')


@pytest.mark.parametrize("source", [nn.TransformerEncoderLayer(32, 2, 4), {}, {"epoch": 3}, torch.ones(3)])
def test_no_fix_is_invented_for_a_wholly_different_file(source):
    message = str(explain(resnet(), source))
    assert "0 of 122 tensors match" in message
    assert "load_into(" not in message


def test_the_text_stays_short_however_much_differs():
    def make(name, size):
        return tree(
            **{f"{name}_{chr(97 + i % 26) * (1 + i // 26)}": nn.Linear(size + i, 1) for i in range(200)}
        )

    explain(tree(a=make("x", 1), b=make("y", 900)), tree(a=make("x", 2), b=make("z", 500)))


def test_control_characters_in_a_files_keys_are_escaped():
    message = str(explain(Net(), {**Net().state_dict(), "a.\x1b[2J\nb": torch.ones(7)}))
    assert "\x1b" not in message
    assert r"a.\x1b[2J\nb" in message


def test_fold():
    keys = [f"h.{layer}.attn.{name}" for layer in (0, 1, 2, 7) for name in ("bias", "mask")]
    assert fold(keys) == ["h.{0-2,7}.attn.bias (4)", "h.{0-2,7}.attn.mask (4)"]


@pytest.mark.parametrize("first", ["module", "mapping", "file"])
@pytest.mark.parametrize("second", ["module", "mapping", "file"])
def test_diff_takes_any_two_and_changes_nothing(first, second):
    def as_(kind, model, name):
        pc.save({"net": model, "epoch": 1}, name)
        return {"module": model, "mapping": model.state_dict(), "file": name}[kind]

    a, b = tree(x=nn.Linear(2, 2), y=torch.ones(1)), nn.DataParallel(tree(x=nn.Linear(3, 2), z=torch.ones(2)))
    before = a.x.bias.clone()
    report = pc.diff(as_(first, a, "a.pt"), as_(second, b, "b.pt"))
    assert (report.missing_keys, report.unexpected_keys, list(report.mismatched)) == (
        ["y"],
        ["z"],
        ["x.weight"],
    )
    assert pc.diff(as_(first, a, "a.pt"), as_(second, nn.DataParallel(a), "b.pt")).ok
    assert_same(a.x.bias, before)


def test_diff_of_two_training_checkpoints_covers_every_entry():
    report = pc.diff(
        pc.save({"model": Net(), "ema": Net()}), pc.save({"model": Net(), "ema": nn.Linear(1, 1)})
    )
    assert report.unexpected_keys == ["ema.weight", "ema.bias"]


def test_diff_of_models_on_meta_and_of_a_missing_entry():
    assert pc.diff(nn.Linear(2, 2, device="meta"), nn.Linear(2, 2, device="meta")).ok
    state = nn.Linear(1, 1).state_dict()
    assert pc.diff({"G": state, "D": dict(state)}, {"G": state}).missing_keys == ["D.weight", "D.bias"]


@pytest.mark.parametrize(
    "make",
    [
        lambda x, y: {"a.b": x, "a": {"b": y}},
        lambda x, y: {"w": {1: x, "1": y}},
        lambda x, y: {"w": {(1, 2): x}, "v": {"v": y}},
    ],
)
def test_tensors_whose_names_are_spelled_alike_are_each_compared(make):
    one, two = torch.ones(1), torch.ones(2)
    first = pc.save(make(one, one.clone()))
    assert len(pc.inspect(first).tensors) == 2
    assert pc.diff(first, first).ok
    assert not pc.diff(first, pc.save(make(two, one)))
    assert not pc.diff(first, pc.save(make(one, two)))


@pytest.mark.parametrize("damaged", ["a.pt", "b.pt"])
@pytest.mark.parametrize(
    "options", [{"values": True}, {"values": True, "adapt": {"w": lambda tensor, _: tensor}}]
)
def test_the_error_names_the_one_of_two_files_that_is_damaged(tmp_path, damaged, options):
    for name in ("a.pt", "b.pt"):
        pc.save({"w": torch.full((1000,), 7.0)}, tmp_path / name)
    data = bytearray((tmp_path / damaged).read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / damaged).write_bytes(data)

    with pytest.raises(pc.FormatError, match=rf'{damaged}": it is damaged: the checksum of tensor "w"'):
        pc.diff(tmp_path / "a.pt", tmp_path / "b.pt", **options)
