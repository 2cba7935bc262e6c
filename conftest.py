"""Shared by the tests and by the examples in docstrings."""

import pytest
import torch
from hypothesis import HealthCheck, settings

import portable_ckpt as pc

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

HAS_GPU = torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, without a GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)("there is no GPU here")


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch, doctest_namespace):
    """Every test runs seeded, in an empty folder of its own."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    doctest_namespace.update({name: getattr(pc, name) for name in pc.__all__}, torch=torch, nn=torch.nn)
