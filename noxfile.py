"""Tasks. Plain `nox` runs the tests; `nox -l` lists the rest."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

nox.needs_version = ">=2025.2"
nox.options.sessions = ["tests"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "venv"

PROJECT = nox.project.load_toml("pyproject.toml")
PARALLEL = ["-n", "auto", "--maxprocesses", "4"]
# The tests start many processes, which should neither compile everything anew nor spin on each other's cores.
QUICK = {"PYTHONDONTWRITEBYTECODE": "", "OMP_WAIT_POLICY": "PASSIVE"}
EXTREMES = {"3.10": "torch==2.4.0", "3.14": "torch"}
COMPAT_PYTHONS = []
WHERE_THEY_INSTALL = [
    "tensorizer",
    "fastsafetensors",
    "runai-model-streamer[s3]",
    "s3torchconnector",
    "obstore",
    "mfusepy",
]
TORCH_RELEASE = "import importlib.metadata as m; print(m.version('torch').partition('+')[0])"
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
    install(session, "test", "ecosystem")
    session.run("python", "-m", "pytest", *(session.posargs or PARALLEL), env=QUICK)


@nox.session
def coverage(session):
    """Measure branch coverage, in the tests' child processes too."""
    install(session, "test", "ecosystem", "coverage")
    with tempfile.TemporaryDirectory() as folder:
        env = {
            "COVERAGE_FILE": str(Path(folder, "data")),
            "COVERAGE_RCFILE": str(Path("pyproject.toml").resolve()),
        }
        # That test runs under a cap on CPU time, which leaves no room for tracing.
        options = session.posargs or [*PARALLEL, "-k", "not bombs_are_refused"]
        session.run("python", "-m", "coverage", "run", "-m", "pytest", *options, env=env)
        session.run("python", "-m", "coverage", "combine", "--quiet", env=env)
        session.run("python", "-m", "coverage", "report", env=env)


@nox.session
def gpu(session):
    """Run the tests and the benchmark's rows that need a GPU, and write gpu-report.md. Fails without one."""
    install(session, "test")
    session.run("python", "tools/gpu_check.py", *session.posargs)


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
    """Save three pretrained models from DDP into another process, and fine-tune and port one. Downloads about 1 GB."""
    install(session, "pretrained")
    session.run("python", "examples/pretrained.py", *session.posargs)
    session.run("python", "examples/port.py")
    with tempfile.TemporaryDirectory() as folder:
        session.run("python", "examples/lora.py", folder)


@nox.session
@nox.parametrize("major", [4, 5])
def hub(session, major):
    """Check what transformers and PEFT declare, with each major version. Downloads about 1.9 GB."""
    install(session, "test")
    session.install(f"transformers=={major}.*", "peft")
    session.run("python", "-m", "pytest", "tests/fixes/test_libraries.py")
    session.run("python", "tools/hub_models.py")


@nox.session
def vision(session):
    """Test `patched` on the libraries that need torchvision, which brings the torch that it was built for."""
    session.install("-e", ".", *nox.project.dependency_groups(PROJECT, "test", "vision"))
    session.run("python", "-c", "import lpips, timm")  # or their tests would be skipped
    session.run("python", "-m", "pytest", "tests/patched")


@nox.session
def other_trainers(session):
    """Have today's releases of the other libraries write their checkpoints anew, and test those."""
    install(session, "test", "other-trainers")
    session.install("--no-deps", "verl")  # its checkpoint manager needs few of them
    with tempfile.TemporaryDirectory() as folder:
        for name in ("trainers", "zero"):
            session.run("python", f"tests/data/{name}/make.py", Path(folder, name), env=QUICK)
        tests = [f"tests/formats/test_{name}.py" for name in ("trainers", "zero")]
        session.run("python", "-m", "pytest", *tests, env={"OTHER_TRAINERS": folder})


FUZZED = [
    "zip", "stream", "tar", "safetensors", "index", "torchscript", "archive", "compressed", "pickle",
    "exported", "sharded", "hub_shards", "zero", "trainer", "per_rank", "lightning", "diffusers",
]  # fmt: skip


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
    """Compare us with the peers. Needs 12 GB of memory and of disk; name cases, or `quick`, after `--`."""
    install(session, "bench")
    for peer in () if session.posargs[:1] == ["quick"] else WHERE_THEY_INSTALL:
        session.run("python", "-m", "pip", "install", "--quiet", peer, success_codes=[0, 1])
    session.run("python", "benchmarks/run.py", *session.posargs)


@nox.session(python=list(EXTREMES), reuse_venv=False)
def compat(session):
    """Run the tests on the oldest Python and torch, and on the newest of each."""
    session.install(EXTREMES[session.python], "-e", ".", *nox.project.dependency_groups(PROJECT, "test"))
    session.run("python", "-m", "pytest", *(session.posargs or PARALLEL))
    # Each saves its files, and opens all that are there. The earlier ones then go again, to open the later ones'.
    folder = session.cache_dir / "exchange"
    COMPAT_PYTHONS.insert(0, shutil.which("python", path=session.bin))
    for python in COMPAT_PYTHONS:
        session.run(python, "tools/exchange.py", folder, external=True)


@nox.session(reuse_venv=False)
def package(session):
    """Build the wheel and the sdist, and run the main job from the wheel and from a git URL, without numpy."""
    session.install("build")
    root, found = (
        Path.cwd(),
        subprocess.run([sys.executable, "-c", TORCH_RELEASE], capture_output=True, text=True),
    )
    torch = f"torch=={found.stdout.strip()}" if found.returncode == 0 else "torch"
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        session.run("python", "-m", "build", "--outdir", "dist", root)  # the wheel is built from the sdist
        for name, source in (("wheel", next(Path("dist").glob("*.whl"))), ("git", f"git+{root.as_uri()}")):
            session.run("python", "-m", "venv", name)
            scripts = Path(folder, name, "Scripts" if sys.platform == "win32" else "bin")
            for command in (
                ["python", "-m", "pip", "install", "--quiet", torch, source],
                ["python", "-c", "import importlib.util as u; assert not u.find_spec('numpy')"],
                ["python", root / "examples" / "quickstart.py"],
                ["portable-ckpt", "verify", root / "tests" / "data" / "golden" / "format-1.pt"],
            ):
                session.run(shutil.which(command[0], path=scripts), *command[1:], external=True)


@nox.session
def docs(session):
    """Build the site into site/. Any warning fails."""
    session.install(*nox.project.dependency_groups(PROJECT, "docs"))
    session.run("python", "-m", "mkdocs", "build", "--strict")
