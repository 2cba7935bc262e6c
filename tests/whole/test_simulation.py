"""The tests of `tests/devices`, in processes that have the simulated device."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import simulation
from support import ROOT, environment


@pytest.fixture(autouse=True)
def _built(request):
    if obstacle := simulation.obstacle():
        (pytest.fail if request.config.getoption("--require-simulation") else pytest.skip)(obstacle)
    simulation.build()


def run(*arguments, **variables):
    variables = environment(OMP_NUM_THREADS="1", **variables)  # other tests are using the cores
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=variables, timeout=800
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_as_cuda_through_the_command_for_a_real_gpu():
    run(ROOT / "tools" / "gpu_check.py", "--rehearse")
    report = Path("gpu-report.md").read_text()
    assert "2 x a simulated device" in report
    assert len(re.findall(r"^\| GPU", report, re.MULTILINE)) == 4
    everything = run(
        "-m", "pytest", "--collect-only", "-q", ROOT / "tests" / "devices", SIMULATED_DEVICE="cuda"
    )
    assert sum(map(int, re.findall(r"(\d+) (?:passed|skipped)", report))) == everything.count("::")


def test_as_mps():
    assert " passed" in run(
        "-m", "pytest", "-q", "--tb=short", ROOT / "tests" / "devices", SIMULATED_DEVICE="mps"
    )
