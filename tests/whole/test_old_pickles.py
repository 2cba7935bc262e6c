"""Users' own pickles of our objects, made by each release, keep opening. New ones spell public names."""

import doctest
import pickle

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import DATA, TORCH, python
from support.processes import on_ranks

RELEASES = sorted((DATA / "golden").glob("pickles-*"))
each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)


@each_release
def test_plain_torch_opens_them_in_a_process_that_has_not_imported_us(folder):
    python(
        """
        import sys, torch
        old = torch.load(sys.argv[1], weights_only=False)
        import portable_ckpt as pc
        assert old["data_parallel"](torch.ones(2)).item() == 6 and old["data_parallel"].in_features == 2
        assert type(old["random_state"]) is pc.RandomState and old["limits"] == pc.Limits(depth=7)
        assert old["report"].ok and old["report"].extra["epoch"] == 3 and "large" in old["report"].extra
        assert old["mismatch"].mismatched["weight"].model == (1, 3) and "does not fit" in str(old["mismatch"])
        assert old["opaque"].state == {"lr": 0.1} and old["tensor_info"].shape == (1,)
        """,
        folder / "objects.pt",
    )


@pytest.mark.parametrize("module", ["_inspecting", "_inspect.api"])
def test_a_class_opens_under_each_module_that_a_release_had_it_in(module):
    info = pc.inspect(pc.save({"x": torch.ones(1)})).tensors["x"]
    assert pickle.loads(f"cportable_ckpt.{module}\nTensorInfo\n.".encode()) is type(info)


def open_ddp(path):
    wrapper = torch.load(path, weights_only=False)
    assert (type(wrapper), wrapper(torch.ones(2)).item()) == (type(pc.wrap(nn.Linear(1, 1), "cpu")), 6)


@each_release
@pytest.mark.skipif(TORCH < (2, 13), reason="torch cannot unpickle a DDP of a later torch")
def test_a_pickled_ddp_wrapper_opens(folder):
    on_ranks(1, open_ddp, folder / "ddp.pt")
    pc.load_into(model := nn.Linear(2, 1), folder / "ddp.pt")
    assert model.bias.item() == 3


@each_release
def test_a_class_is_trusted_under_its_old_name_too(folder):
    path = folder / "objects.pt"
    assert pc.load(path, key="limits", classes=[pc.Limits]) == pc.Limits(depth=7)
    torch.serialization.add_safe_globals([pc.RandomState])
    try:
        assert type(pc.load(path, key="random_state")) is pc.RandomState
    finally:
        others = [cls for cls in torch.serialization.get_safe_globals() if cls is not pc.RandomState]
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(others)


@pytest.mark.parametrize("name", [name for name in pc.__all__ if isinstance(getattr(pc, name), type)])
def test_a_public_class_is_pickled_by_its_public_name_and_its_example_runs(name, doctest_namespace):
    cls = getattr(pc, name)
    assert pickle.dumps(cls, 2).startswith(f"\x80\x02cportable_ckpt\n{name}\n".encode("latin-1"))
    example = doctest.DocTestParser().get_doctest(cls.__doc__, dict(doctest_namespace), name, None, None)
    assert doctest.DocTestRunner().run(example).failed == 0
