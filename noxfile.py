"""Tasks. Plain `nox` runs the tests; `nox -l` lists the rest."""

import shutil
import subprocess
import sys
from pathlib import Path

import nox

nox.needs_version = ">=2025.2"
nox.options.sessions = ["tests"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "venv"

PROJECT = nox.project.load_toml("pyproject.toml")
FIND_TORCH = """
import importlib.util, os, sys
print(sys.version_info[:2], os.path.dirname(os.path.dirname(importlib.util.find_spec("torch").origin)))
"""


def install(session, *groups):
    """Install the project and these dependency groups. A torch that the user already has is borrowed."""
    for python in filter(None, (shutil.which("python"), sys.executable)):
        found = subprocess.run([python, "-c", FIND_TORCH], capture_output=True, text=True).stdout.strip()
        version = f"{sys.version_info[:2]} "
        if found.startswith(version):
            code = "import sysconfig; print(sysconfig.get_path('purelib'))"
            packages = session.run("python", "-c", code, silent=True, log=False).strip()
            Path(packages, "zz_borrowed_torch.pth").write_text(found.removeprefix(version) + "\n")
            break
    session.install("-e", ".", *nox.project.dependency_groups(PROJECT, *groups))


@nox.session
def tests(session):
    """Run the tests, and the examples in the docs and docstrings."""
    install(session, "test")
    session.run("python", "-m", "pytest", *(session.posargs or ["-n", "auto", "--maxprocesses", "4"]))


@nox.session
def gpu(session):
    """Run the tests that need a GPU. Fails without one."""
    install(session, "test")
    session.run("python", "-m", "pytest", "-m", "gpu", "--require-gpu", *session.posargs)


@nox.session
def lint(session):
    """Check style, types and the direction of imports."""
    install(session, "test", "lint")
    session.run("python", "-m", "ruff", "check", ".")
    session.run("python", "-m", "ruff", "format", "--check", ".")
    session.run("python", "-m", "mypy")
    session.run("python", "-c", "import importlinter.cli as cli; cli.lint_imports_command()")


@nox.session
def pretrained(session):
    """Save three pretrained models from DDP, and load them in another process. Downloads about 1 GB."""
    install(session, "pretrained")
    session.run("python", "examples/pretrained.py", *session.posargs)


FUZZED = ["zip", "stream", "tar", "safetensors", "index", "torchscript", "archive", "compressed", "pickle"]


@nox.session
def fuzz(session):
    """Fuzz each parser for 20 minutes, or those named after `--`."""
    install(session, "test", "fuzz")
    for name in session.posargs or FUZZED:
        session.run("python", "tools/fuzz.py", name, "-max_total_time=1200")


@nox.session
def formats_table(session):
    """Rewrite the table of what opens, in docs/formats.md."""
    install(session, "test")
    session.run("python", "tools/formats_table.py")


@nox.session
def bench(session):
    """Compare speed and memory with the peers. Needs 12 GB of memory and of disk; name cases after `--`."""
    install(session, "bench")
    session.run("python", "-m", "pip", "install", "--quiet", "tensorizer", success_codes=[0, 1])
    session.run("python", "benchmarks/run.py", *session.posargs)
