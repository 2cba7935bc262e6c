"""The examples in the README, the docs and `examples/` run."""

import re
import runpy
import sys
import types

import pytest
import torch

import portable_ckpt as pc

from support import ROOT, python

PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks_run(page, monkeypatch):
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    names = vars(module)
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, str(page), "exec"), names)
    assert names["pc"] is pc


def test_quickstart(capsys):
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert 'load_into(model, "model.pt", ignore=["head.*"])' in output
    assert int(re.search(r"(\d+)%", output)[1]) > 90


def test_a_plain_load_imports_no_other_format_and_no_code_for_saves_hooks_or_optimizers():
    pc.save(torch.nn.Linear(2, 2), "model.pt")
    imported = python("""
        import sys, torch, portable_ckpt as pc
        pc.load_into(torch.nn.Linear(2, 2), "model.pt")
        print(*(name.rpartition(".")[2] for name in sys.modules if name.startswith("portable_ckpt.")))
    """).split()
    formats = {
        "safetensors",
        "legacy",
        "plain_pickle",
        "exported",
        "torchscript",
        "tar_index",
        "archive",
        "dcp",
    }
    assert "torch_zip" in imported
    assert formats.isdisjoint(imported)
    assert {"atomic", "downloads", "pickler", "trial", "optimizer_pairing"}.isdisjoint(imported)


def test_a_load_that_fits_imports_neither_fixes_nor_the_formats_of_folders():
    output = python("""
        import sys, torch, portable_ckpt as pc

        def show():
            print(*(f"portable_ckpt.{name}" in sys.modules for name in ("_fixes", "_formats.trainers")))

        pc.save(model := torch.nn.Linear(2, 2), "model.pt")
        pc.load_into(model, "model.pt"), show()
        try:
            pc.load_into(torch.nn.Linear(2, 3), "model.pt")
        except pc.MismatchError:
            show()
    """)
    assert output.split() == ["False", "False", "True", "False"]


def test_importing_patches_nothing_and_starts_nothing():
    output = python("""
        import copyreg, logging, sys, threading, warnings, torch

        def world():
            return (
                torch.save, torch.load, dict(vars(torch.nn.Module)), torch.serialization.get_safe_globals(),
                dict(copyreg.dispatch_table), list(warnings.filters), list(logging.root.handlers),
                threading.active_count(), torch.cuda.is_initialized(),
            )

        before, loaded = world(), set(sys.modules)
        from portable_ckpt import *
        assert world() == before
        extras = {"isal", "tqdm", "fsspec", "safetensors", "lightning", "torch._dynamo", "torch.distributed.checkpoint"}
        assert not extras & (set(sys.modules) - loaded)
    """)
    assert output == ""
