"""These tests are written against "the accelerator": the simulation, as CUDA or as MPS, or a real card."""

import pytest

import simulation
from support.accelerator import BACKEND, SIMULATED


@pytest.fixture(autouse=True)
def _nothing_is_freed_in_use():
    yield
    BACKEND.synchronize()
    if SIMULATED:
        freed = simulation.number("freed in use")
        simulation.set_number("freed in use", 0)
        assert not freed
