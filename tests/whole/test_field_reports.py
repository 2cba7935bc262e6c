"""Files and models as projects really have them, and what is said about each."""

import io
import pickle
import re
import sys
import types

import omegaconf
import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import Net, assert_same, paste_fix, quietly, refused, scrambled, tree


def test_a_trusted_class_that_needs_others_names_them_all():
    config = omegaconf.OmegaConf.create({"a": 1, "b": {"c": [1, 2]}})
    torch.save({"cfg": config}, "x.pt")
    with pytest.raises(pc.CheckpointError, match="needs other classes too") as caught:
        pc.load("x.pt", key="cfg", classes=[omegaconf.DictConfig])
    assert type(caught.value) is pc.CheckpointError
    names = re.search(r"too: (.*?)\. For", str(caught.value))[1].split(", ")
    others = {name: getattr(sys.modules[name.rpartition(".")[0]], name.rpartition(".")[2]) for name in names}
    classes = others | {"omegaconf.dictconfig.DictConfig": omegaconf.DictConfig}
    if isinstance(others["typing.Any"], type):  # from Python 3.11
        assert pc.load("x.pt", key="cfg", classes=classes) == config


def test_the_warning_of_a_lenient_load_says_what_its_call_would_do():
    pc.save(source := tree(a=nn.Linear(2, 3), b=nn.Linear(3, 4)), "x.pt")
    model = tree(a=nn.Linear(2, 3), b=nn.Linear(3, 4), head=nn.Linear(4, 1))
    with pytest.warns(pc.CheckpointWarning, match="loads the same without a warning") as caught:
        pc.load_into(model, "x.pt", strict=False)
    assert paste_fix(caught[0].message, model=model).ok
    model = tree(a=nn.Linear(2, 3), new=tree(b=nn.Linear(3, 4)))
    with pytest.warns(pc.CheckpointWarning, match="loads more") as caught:
        pc.load_into(model, "x.pt", strict=False)
    paste_fix(caught[0].message, model=model)
    assert_same(model.new.b, source.b)


def test_under_an_inferred_prefix_each_key_is_spelled_as_its_own_side_spells_it():
    source, backbone = Net(), Net()
    del backbone.head
    text = str(refused(tree(backbone=backbone), pc.save(source)))
    assert re.search(r"in the file only\n +head\.weight, head\.bias\n", text)


@pytest.mark.parametrize("register", ["register_buffer", "register_parameter"])
def test_no_fix_drops_a_tensor_that_is_none_in_the_model(register):
    def build(value):
        getattr(layer := nn.Linear(2, 2), register)("scale", value)
        return nn.Sequential(layer)

    pc.save(source := build(nn.Parameter(torch.rand(3))), "x.pt")
    error = refused(model := build(None), "x.pt")
    assert error.report.fix is None and error.report.guess is None and "load_into(" not in str(error)
    assert "None in the model" in str(error) and "shape (3,) to 0.scale" in str(error)
    with pytest.warns(pc.CheckpointWarning, match="None in the model"):
        pc.load_into(model, "x.pt", strict=False)
    model[0].scale = nn.Parameter(torch.empty(3))
    pc.load_into(model, "x.pt")
    assert_same(model, source)


def test_a_new_head_without_a_bias_is_still_left_out_whole():
    model = Net()
    model.head = nn.Linear(4, 7, bias=False)
    assert refused(model, pc.save(Net())).report.guess == {"ignore": ["head.*"]}


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_the_fix_unties_what_the_saved_model_had_apart(wrap):
    def build(*, tied):
        model = tree(shared=nn.Embedding(5, 2), encoder=nn.Embedding(5, 2), head=nn.Linear(2, 5, bias=False))
        model.encoder.weight = model.shared.weight
        if tied:
            model.head.weight = model.shared.weight
        return model

    source, model = build(tied=False), wrap(build(tied=True))
    torch.save({key: x for key, x in source.state_dict().items() if key != "encoder.weight"}, "x.pt")
    fix = str(refused(model, "x.pt")).partition("optimizer:\n")[2]
    exec("if True:\n" + fix, {"model": model, "load_into": pc.load_into})
    assert_same(pc.unwrap(model), source)
    assert pc.unwrap(model).encoder.weight is pc.unwrap(model).shared.weight


def test_no_lines_untie_one_layer_that_has_two_names():
    layer = nn.Linear(2, 2)
    error = refused(tree(a=layer, b=layer), pc.save(tree(a=nn.Linear(2, 2), b=nn.Linear(2, 2))))
    assert "Untie them" in str(error) and "load_into(" not in str(error)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_a_nested_tensor_is_refused_by_name(layout):
    def build():
        model = nn.Module()
        model.register_buffer(
            "rows", torch.nested.nested_tensor([torch.rand(2, 3), torch.rand(4, 3)], layout=layout)
        )
        return model

    torch.save(build().state_dict(), "x.pt")
    for source in ("x.pt", build().state_dict()):
        with pytest.raises(pc.MismatchError, match="rows is a nested tensor"):
            pc.load_into(build(), source)


class Generated(nn.Module):
    """It stores a child through `__getstate__`, as e3nn's tensor products do."""

    def __init__(self, store):
        super().__init__()
        self.weight, self.code, self.store = nn.Parameter(torch.ones(2)), nn.Linear(2, 2), store

    def __getstate__(self):
        return vars(self) | {"_modules": {}, "store": None, "stored": {"code": self.store(self.code)}}


def scripted(module):
    quietly(torch.jit.save, quietly(torch.jit.script, module), stream := io.BytesIO())
    return stream.getvalue()


@pytest.mark.filterwarnings("ignore:.*pickled modules", "ignore:.*TypedStorage")
@pytest.mark.parametrize("store", [scripted, pickle.dumps, nn.Module.state_dict, lambda module: module])
def test_children_that_a_module_stores_by_itself_are_named(store):
    torch.save(tree(product=Generated(store)), "x.pt")
    with pytest.warns(pc.CheckpointWarning, match=r"left out: product\.stored"):
        assert list(pc.load("x.pt")) == ["product.weight"]
    assert "product.stored" in str(pc.inspect("x.pt"))


def test_an_attribute_that_refers_to_a_child_hides_nothing():
    model = scrambled(Net())
    model.stages = [model.conv, model.head, nn.ReLU(), model]
    torch.save(model, "x.pt")
    assert pc.load_into(Net(), "x.pt").notes == []


def test_a_quantized_script_that_cannot_be_read_names_the_cause():
    def script():
        model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LSTM(2, 2)), {nn.LSTM})
        torch.jit.save(torch.jit.script(model[0]), "x.pt")

    quietly(script)
    with pytest.raises(pc.FormatError, match=r"quantized and packed.*weights_only=False"):
        pc.load("x.pt")


def test_a_pickled_keras_model_is_named(monkeypatch):
    joblib, home = pytest.importorskip("joblib"), types.ModuleType("keras")
    home.Sequential = type("Sequential", (), {"__module__": "keras"})
    monkeypatch.setitem(sys.modules, "keras", home)
    joblib.dump(home.Sequential(), "model.joblib", compress=3)
    with pytest.raises(pc.FormatError, match="Keras model, and no PyTorch checkpoint"):
        pc.load("model.joblib")


@pytest.mark.parametrize(
    "target",
    [
        "../weights/v2.pt",
        "model_v2.pth",
        "checkpoints/last.ckpt\n",
        "../my runs/é.pt",
        "/data/blobs/1f3a",
        "(v2).pt",
    ],
)
def test_a_link_that_git_has_checked_out_as_text_is_named(target):
    with pytest.raises(pc.FormatError, match=f"{re.escape(target.strip())}.*symbolic link"):
        pc.load(target.encode())


@pytest.mark.parametrize("text", [b"Not Found", b"I/O error on the server", b"404: Not Found.", b"Forbidden"])
def test_an_error_from_a_server_is_no_link(text):
    with pytest.raises(pc.FormatError, match="error from a server"):
        pc.load(text)
