"""Each session installs the locked environment once, then calls one tool."""

import hashlib
import logging
import shutil
import sys
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["matrix"]
# Sessions share two environments: one for using goldmatrix, and one for working on it.
nox.options.default_venv_backend = "none"
# nox looks for uv even so, and a new user would take its remark for an error.
logging.getLogger("nox").addFilter(lambda record: record.getMessage() != "uv binary not found.")

ROOT = Path(__file__).parent
LOCK = ROOT / "requirements" / "dev.txt"


def install(session: nox.Session, *, dev: bool = False) -> Path:
    """Returns the folder of the environment's commands."""
    home = ROOT / ".nox" / ("dev" if dev else "use")
    wanted = hashlib.sha256(
        bytes(ROOT) + LOCK.read_bytes() + (ROOT / "pyproject.toml").read_bytes()
    ).hexdigest()
    stamp, python = home / "installed", home / "bin" / "python"
    if python.exists() and stamp.exists() and stamp.read_text() == wanted:
        return python.parent
    session.run(sys.executable, "-m", "venv", "--clear", home)
    locked = ["-r" if dev else "-c", str(LOCK)]
    session.run(python, "-m", "pip", "install", "-e", ".", *locked, silent=True)
    if dev:
        session.run(python, "tests/support/install_torch.py")
    stamp.write_text(wanted)
    return python.parent


def goldmatrix(session: nox.Session, command: str) -> None:
    program = install(session) / "goldmatrix"
    # After Ctrl-C, goldmatrix needs time to remove its containers and write its results.
    session.run(program, command, *session.posargs, interrupt_timeout=None)


def pytest(session: nox.Session, *selection: str) -> None:
    # Even on two cores, since many tests wait for a server.
    in_parallel = ["-n", "4", "--dist", "loadfile", "--no-loadscope-reorder"]
    session.run(install(session, dev=True) / "pytest", *in_parallel, *selection, *session.posargs)


@nox.session
def matrix(session: nox.Session) -> None:
    """Run the selected cells and judge them."""
    goldmatrix(session, "run")


@nox.session(name="update-golden")
def update_golden(session: nox.Session) -> None:
    """Record goldens."""
    goldmatrix(session, "update-golden")


@nox.session
def validate(session: nox.Session) -> None:
    """Judge an installed PyTorch."""
    goldmatrix(session, "validate")


@nox.session
def images(session: nox.Session) -> None:
    """Build, pull, push or list images."""
    goldmatrix(session, "images")


@nox.session(name="record-acceptance")
def record_acceptance(session: nox.Session) -> None:
    """Compute the references of the acceptance suite, which ship in the package. -k adds only some."""
    tools, shipped = install(session, dev=True), ROOT / "acceptance"
    with tempfile.TemporaryDirectory() as scratch:
        who = ["--by", "goldmatrix maintainers", "--reason", "the shipped references"]
        stack = ["--python", str(tools / "python"), "--suite", "acceptance", "--golden", scratch]
        if session.posargs:
            shutil.copytree(shipped, scratch, dirs_exist_ok=True)
        session.run(tools / "goldmatrix", "update-golden", *stack, *who, *session.posargs)
        # The goldens stay behind: they would serve only CPUs like this one.
        shutil.rmtree(shipped, ignore_errors=True)
        shutil.copytree(Path(scratch, "reference"), shipped / "reference")
        lock = (shipped / "reference" / "acceptance.lock").read_text(encoding="utf-8")
        (shipped / "packs").mkdir()
        for pack in Path(scratch, "packs").glob("*.safetensors"):
            if pack.stem in lock:
                shutil.copyfile(pack, shipped / "packs" / pack.name)


@nox.session
def tests(session: nox.Session) -> None:
    """Run goldmatrix's own tests."""
    pytest(session)


@nox.session
def compat(session: nox.Session) -> None:
    """Run the tests that need old PyTorch releases, qemu or a pretrained model."""
    pytest(session, "-m", "compat")


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and the imports between packages."""
    tools = install(session, dev=True)
    session.run(tools / "ruff", "check")
    session.run(tools / "ruff", "format", "--check")
    session.run(tools / "mypy")
    session.run(tools / "lint-imports", "--no-logo")
