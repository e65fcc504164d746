"""Each session installs the locked environment once, then calls one tool."""

import hashlib
from pathlib import Path

import nox

nox.options.sessions = ["matrix"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "venv"

ROOT = Path(__file__).parent
LOCK = ROOT / "requirements" / "dev.txt"


def install(session: nox.Session, *, dev: bool = False) -> None:
    wanted = hashlib.sha256(
        bytes(ROOT) + LOCK.read_bytes() + (ROOT / "pyproject.toml").read_bytes()
    ).hexdigest()
    stamp = Path(session.virtualenv.location, "installed")
    if stamp.exists() and stamp.read_text() == wanted:
        return
    session.install("-e", ".", "-r" if dev else "-c", str(LOCK))
    if dev:
        session.run("python", "tests/support/install_torch.py")
    stamp.write_text(wanted)


def goldmatrix(session: nox.Session, command: str) -> None:
    install(session)
    # After Ctrl-C, goldmatrix needs time to remove its containers and write its results.
    session.run("goldmatrix", command, *session.posargs, interrupt_timeout=None)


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
def tests(session: nox.Session) -> None:
    """Run goldmatrix's own tests."""
    install(session, dev=True)
    session.run("pytest", "-n", "auto", "--maxprocesses", "4", "--dist", "loadfile", *session.posargs)


@nox.session
def compat(session: nox.Session) -> None:
    """Run the tests that need old PyTorch releases, qemu or a pretrained model."""
    install(session, dev=True)
    session.run("pytest", "-m", "compat", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and the imports between packages."""
    install(session, dev=True)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")
