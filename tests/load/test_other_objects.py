"""What `load` makes of everything that is not a tensor."""

import argparse
import collections
import datetime
import decimal
import enum
import io
import pathlib
import sys
import types

import numpy as np
import omegaconf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import portable_ckpt as pc

from support import (
    SAMPLES,
    Holder,
    Net,
    assert_same,
    bits,
    flip_bit,
    python,
    quietly,
    scrambled,
    specimens,
    tree,
)
from support.specimens import SPECIMENS, saved, stream

# --- Equal to torch.load


@st.composite
def views(draw):
    """Tensors on one storage."""
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]))
    base = (torch.arange(24) % 7).to(dtype).view(2, 3, 4)
    cuts = [
        lambda t: t,
        lambda t: t[1],
        lambda t: t.mT,
        lambda t: t[:, ::2, 1],
        lambda t: t[0, 0, 0],
        lambda t: t[:0],
    ]
    cuts += [lambda t: t[:1].expand(5, 3, 4), lambda t: t.conj()]
    found = [cut(base) for cut in draw(st.lists(st.sampled_from(cuts), min_size=1, max_size=3))]
    if base.is_floating_point():
        found += [nn.Parameter(base, draw(st.booleans())), base.detach().requires_grad_()]
        found[-2].note = draw(st.text(max_size=3))
    return found


NUMPY = [
    np.float32(1.5), np.int64(-3), np.bool_(True), np.str_("é"), np.str_(""), np.dtype("<u2"), np.float64,
    np.arange(6).reshape(2, 3).T, np.array(["a", "bcd"]), np.array([1, None, "x"], dtype=object), np.zeros((0, 2)),
    np.array([(1, 2.0)], dtype=[("a", "i4"), ("b", "f8")]), np.array(["2020-01-02"], dtype="datetime64[D]"),
    np.random.RandomState(0).get_state(), np.array(2.5), np.timedelta64(3, "s"),
]  # fmt: skip
OTHERS = [
    torch.Size([2, 3]), torch.float16, torch.device("cuda:1"), torch.strided, torch.per_tensor_affine, torch.Tensor,
    torch.__version__, range(1, 9, 2), slice(1, None), ..., pathlib.Path("a/b"), pathlib.PureWindowsPath("C:/x"), int,
]  # fmt: skip
keys = st.one_of(
    st.text(max_size=4), st.integers(), st.tuples(st.integers(), st.text(max_size=2)), st.dates()
)
leaves = st.one_of(
    keys, views(), st.none(), st.booleans(), st.floats(), st.binary(max_size=4), st.complex_numbers(), st.sets(keys),
    st.frozensets(keys), st.builds(bytearray, st.binary(max_size=4)), st.timedeltas(), st.times(),
    st.decimals(allow_nan=False), st.datetimes(timezones=st.sampled_from([None, datetime.timezone.utc])),
    st.builds(collections.Counter, st.text(max_size=4)), st.sampled_from(NUMPY), st.sampled_from(OTHERS),
)  # fmt: skip


def containers(inner):
    lists, dicts = st.lists(inner, max_size=3), st.dictionaries(keys, inner, max_size=3)
    attributes = st.dictionaries(st.sampled_from(["a", "lr", "_x"]), inner)
    return st.one_of(
        lists, dicts, lists.map(tuple), lists.map(lambda items: [items, items]), dicts.map(collections.OrderedDict),
        dicts.map(lambda items: collections.defaultdict(list, items)), lists.map(lambda v: collections.deque(v, 5)),
        attributes.map(lambda v: argparse.Namespace(**v)), attributes.map(lambda v: types.SimpleNamespace(**v)),
    )  # fmt: skip


def describe(value, seen):
    """Everything observable about a value, with identities and storages as the order of first sight."""
    if isinstance(value, (torch.Tensor, list, dict, collections.deque, np.ndarray)):
        if id(value) in seen:
            return "seen", seen[id(value)][0]
        seen[id(value)] = len(seen), value
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        shared = seen.setdefault(("storage", storage.data_ptr()), (len(seen), storage))[0]
        geometry = value.shape, value.stride(), value.storage_offset(), storage.nbytes(), shared
        return (
            type(value),
            value.dtype,
            geometry,
            value.requires_grad,
            value.is_conj(),
            bits(value),
            vars(value),
        )
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.flags.f_contiguous, value.flags.writeable, value.tolist()
    if isinstance(value, (argparse.Namespace, types.SimpleNamespace)):
        return type(value), describe(vars(value), seen)
    extras = getattr(value, "default_factory", None), getattr(value, "maxlen", None)
    if isinstance(value, (dict, list, tuple, collections.deque)):
        items = list(value.items()) if isinstance(value, dict) else value
        return type(value), extras, [describe(item, seen) for item in items]
    return type(value), value if isinstance(value, (set, frozenset)) else repr(value)


@settings(max_examples=400)
@given(
    st.recursive(leaves, containers, max_leaves=8),
    st.sampled_from([saved, stream]),
    st.integers(2, 5),
    st.booleans(),
)
def test_load_equals_torch_load(value, write, protocol, weights_only):
    data = write(value, pickle_protocol=protocol)
    expected = quietly(torch.load, io.BytesIO(data), weights_only=False)
    assert describe(pc.load(data, weights_only=weights_only), {}) == describe(expected, {})


def test_a_path_of_another_system_comes_back_pure():
    foreign = "Posix" if sys.platform == "win32" else "Windows"
    loaded = pc.load(f"\x80\x02cpathlib\n{foreign}Path\nU\x01aU\x01b\x86R.".encode("latin-1"))
    assert loaded == getattr(pathlib, f"Pure{foreign}Path")("a/b")


def test_without_numpy_its_values_are_opaque_and_the_weights_still_load():
    SPECIMENS["pickle.dump of numpy arrays (Detectron2)"]("arrays.pkl")
    output = python(
        """
        import sys, warnings
        sys.modules["numpy"] = None
        warnings.simplefilter("ignore")
        import portable_ckpt as pc
        from torch import nn
        print(pc.load(sys.argv[1])["best_acc"])
        print(pc.load_into(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), "arrays.pkl").ok)
        """,
        SAMPLES / "py37-torch1.7.1" / "training.pth.tar",
    )
    assert output.split() == ["<Opaque", "numpy.core.multiarray.scalar>", "True"]


# --- Opaque, classes and weights_only=False


class Config:
    def __init__(self):
        self.lr, self.scale, self.me = decimal.Decimal("0.1"), torch.ones(2), self


class Colour(enum.Enum):
    RED = 1


class Slotted:
    __slots__ = ("x",)


class Tagged(torch.Tensor):
    pass


Point = collections.namedtuple("Point", "x y")


def test_unknown_objects_are_opaque_with_one_warning():
    with pytest.warns(pc.CheckpointWarning, match=r"Opaque: .*Config, .*Adam, .*Point") as caught:
        config, cls, point = pc.load(saved([Config(), torch.optim.Adam, Point(1, 2)]))
    assert [warning.filename for warning in caught] == [__file__]
    assert (config.class_name, config.state["scale"].tolist()) == ("test_other_objects.Config", [1, 1])
    assert config.state["me"] is config
    assert (cls.class_name, point.args) == ("torch.optim.adam.Adam", (1, 2))
    for use in (
        bool,
        len,
        float,
        lambda o: o == 1,
        lambda o: o.lr,
        lambda o: o["a"],
        lambda o: o(),
        lambda o: 2 * o,
    ):
        with pytest.raises(pc.CheckpointError, match=r"classes=.*weights_only=False"):
            use(config)
    with pytest.raises(pc.CheckpointError, match=r'"run\.config" is an Opaque'):
        pc.save({"run": {"config": config}})


@pytest.mark.parametrize("how", ["classes", "safe_globals", "trusted"])
def test_trusted_classes_come_back_real(how):
    slotted, tagged = Slotted(), torch.ones(2).as_subclass(Tagged)
    slotted.x, tagged.tag = 3, "a"
    data, classes = (
        saved([Config(), Colour.RED, slotted, Point(1, 2), tagged]),
        [Config, Colour, Slotted, Point, Tagged],
    )
    before = torch.serialization.get_safe_globals()
    try:
        torch.serialization.add_safe_globals(classes * (how == "safe_globals"))
        loaded = pc.load(data, classes=classes * (how == "classes"), weights_only=how != "trusted")
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)
    assert [type(value) for value in loaded] == classes
    assert (loaded[0].me, loaded[1], loaded[2].x, loaded[3], loaded[4].tag) == (
        loaded[0],
        Colour.RED,
        3,
        (1, 2),
        "a",
    )


def test_a_name_used_for_two_classes_needs_the_dict():
    data = b"\x80\x02](cold\nSlotted\n)\x81colder\nSlotted\n)\x81e."
    with pytest.raises(pc.CheckpointError, match=r'classes=\{"old\.Slotted"'):
        pc.load(data, classes=[Slotted])
    loaded = pc.load(data, classes={"old.Slotted": Slotted, "older.Slotted": Config})
    assert [type(value) for value in loaded] == [Slotted, Config]
    with pytest.raises(pc.CheckpointError, match=r"old\.Slotted.*classes="):
        pc.load(data, weights_only=False)


def test_weights_load_beside_a_real_omegaconf_config():
    source, model = scrambled(Net()), Net()
    config = omegaconf.OmegaConf.create({"lr": 0.1, "layers": [1, {"a": "${lr}"}]})
    data = saved({"state_dict": source.state_dict(), "hyper_parameters": config})
    assert isinstance(pc.load_into(model, data).extra["hyper_parameters"], pc.Opaque)
    assert_same(model, source)
    assert pc.load(data, weights_only=False)["hyper_parameters"] == config


def test_key_reads_only_its_own_tensors():
    pc.save({"a": torch.ones(4), "b": {"c": torch.zeros(4)}}, "x.pt")
    flip_bit("x.pt", "data/0")
    assert pc.load("x.pt", key=("b", "c")).tolist() == [0] * 4


@pytest.mark.parametrize("option", [{"pickle_module": io}, {"fix_imports": False}, {"typo": 1}])
def test_torchs_other_arguments_are_refused_by_name(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        pc.load(pc.save(1), **option)


# --- Whole pickled models


def awkward():
    shared = nn.Linear(2, 2, bias=False)
    model = tree(
        a=shared, b=Holder(nn.DataParallel(shared)), module=nn.LSTM(2, 2), listed=nn.ParameterList([torch.ones(1)]),
        normed=quietly(nn.utils.weight_norm, nn.Linear(2, 2)), spectral=nn.utils.spectral_norm(nn.Linear(2, 2)),
        compiled=torch.compile(nn.Linear(1, 1), backend="eager"), kept=torch.ones(1),
    )  # fmt: skip
    model.register_buffer("transient", torch.ones(1), persistent=False)
    model.register_buffer("unset", None)
    model.plain = torch.ones(1)
    return model


@pytest.mark.parametrize("make", [awkward, lambda: torch.fx.symbolic_trace(Net())])
def test_a_pickled_module_has_the_keys_of_its_state_dict(make):
    model = make()
    with pytest.warns(pc.CheckpointWarning, match="state dict"):
        loaded = pc.load(saved({"model": model}))["model"]
    expected = pc.load(pc.save(model))
    assert list(loaded) == list(expected)
    assert_same(loaded, expected)
    assert not any(tensor.requires_grad for tensor in loaded.values())


def test_a_parametrized_module_pickled_by_force(monkeypatch):
    """torch refuses to pickle one, but dill and cloudpickle users get past that."""
    source, model = (nn.utils.parametrizations.orthogonal(nn.Linear(2, 2)) for _ in range(2))
    expected = source.state_dict()
    source.__class__ = nn.Linear
    pc.load_into(model, saved(source))
    assert_same(model, expected)


# --- Weights in other containers


class Doubling(list):
    def append(self, value):
        super().append(2 * value)


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = 2 * state[prefix + "weight"]
        super()._load_from_state_dict(state, prefix, metadata, *args)


def test_a_pickled_module_is_not_taken_for_its_oldest_version():
    source, model = Versioned(2, 2), Versioned(2, 2)
    pc.load_into(model, saved(source))
    assert_same(model, source)


def test_weights_are_found_in_named_tuples_and_slots():
    source, slotted = scrambled(Net()), Slotted()
    slotted.x = source.state_dict()
    for holder in (Point(source.state_dict(), 1), slotted):
        pc.load_into(model := Net(), saved(holder))
        assert_same(model, source)


def test_subclasses_of_containers_keep_what_they_hold():
    assert pc.load(saved(Doubling([1, 2])), weights_only=False) == [1, 2]
    holder = specimens.Config(w=torch.ones(1))
    holder.ema = torch.zeros(1)
    with pytest.warns(pc.CheckpointWarning, match="plain"):
        loaded = pc.load(saved(holder))
    assert (loaded["w"], loaded.ema) == (1, 0)
