"""Check this checkout on a GPU, and write one report: python tools/gpu_check.py [--report FILE].

It needs torch 2.11 or later, pytest, hypothesis and safetensors, and installs and downloads nothing. Each step runs
in a process of its own, for a limited time, and a failure does not stop the others.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CARD = """
import platform, torch
from support.accelerator import BACKEND, COUNT, KIND, SIMULATED
assert KIND, "there is no accelerator here"
card = getattr(BACKEND, "get_device_name", KIND.upper)()
print(f"{COUNT} x", "a simulated device, whose figures say nothing of a GPU" if SIMULATED else card)
print(f"torch {torch.__version__}, Python {platform.python_version()}, {torch.get_num_threads()} threads")
"""
BENCHMARK = """
import gpu_rows
from harness import HEADER
from support.accelerator import KIND, SIMULATED
print(HEADER)
for row in gpu_rows.rows(KIND, rehearsal=bool(SIMULATED)):
    print(row, flush=True)
"""


def tests(*names):
    files = (str(ROOT / "tests" / "devices" / f"test_{name}.py") for name in names)
    return [
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-o",
        "faulthandler_timeout=30",
        "-p",
        "no:cacheprovider",
        *files,
    ]


# Each with its most seconds, which come to under 8 minutes, and its arguments for Python.
STEPS = {
    "Card": (20, ["-c", CARD]),
    "Transfers": (70, tests("bus")),
    "Placement, replicas, awkward values, and an example's outputs": (
        90,
        tests("placement", "several_devices", "awkward", "outputs"),
    ),
    "Optimizers, AMP and random state, resumed bit for bit": (40, tests("resuming")),
    "NCCL and gloo": (120, tests("groups")),
    "Benchmark": (120, ["-W", "ignore", "-c", BENCHMARK]),
}


def run(arguments, seconds, environment):
    """Returns the verdict, and all that was printed."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            verdict = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
            process.send_signal(signal.SIGINT)  # on which pytest prints the failures so far
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
        finally:
            with contextlib.suppress(ProcessLookupError):  # with the ranks that it has started
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return verdict, log.read().strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default="gpu-report.md")
    parser.add_argument(
        "--rehearse", action="store_true", help="run on the simulated device, with no time limits"
    )
    options = parser.parse_args()
    folders = [str(ROOT / name) for name in ("src", "tests", "benchmarks")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*folders, os.environ.get("PYTHONPATH", "")])}
    environment["SIMULATED_DEVICE"] = "cuda" if options.rehearse else ""
    verdicts = []
    with open(options.report, "w", encoding="utf-8") as report:
        for title, (seconds, arguments) in STEPS.items():
            start = time.monotonic()
            verdict, output = run(arguments, None if options.rehearse else seconds, environment)
            verdicts.append(verdict)
            for file in (sys.stdout, report):
                heading = f"## {title}: {verdict} in {time.monotonic() - start:.0f} s"
                print(f"{heading}\n\n```text\n{output}\n```\n", file=file, flush=True)
            if title == "Card" and verdict == "FAILED":
                break
    print(f"{verdicts.count('passed')} of {len(STEPS)} steps passed. The report is in {options.report}.")
    return verdicts.count("passed") < len(STEPS)


if __name__ == "__main__":
    sys.exit(main())
