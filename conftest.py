"""Shared by the tests and by the examples in docstrings."""

import pytest
import torch
from hypothesis import HealthCheck, settings

import portable_ckpt as pc

from support import accelerator

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Without an accelerator, `tests/whole/test_simulation.py` runs these in processes that have a simulated one.
collect_ignore = [] if accelerator.KIND else ["tests/devices"]


def pytest_addoption(parser):
    parser.addoption(
        "--require-simulation", action="store_true", help="fail, not skip, if it cannot be built"
    )


def pytest_collection_modifyitems(items):
    """The longest go first, so that no worker is left with them at the end."""
    items.sort(key=lambda item: item.path.name != "test_simulation.py")


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch, doctest_namespace):
    """Every test runs seeded, in an empty folder of its own."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    doctest_namespace.update({name: getattr(pc, name) for name in pc.__all__}, torch=torch, nn=torch.nn)
