"""``goldmatrix bisect``, on builds that are the tests' own torch with a planted fault."""

import os
import shlex
import signal
import sys
import sysconfig
import venv
from pathlib import Path

from support.git import commit_all, git
from support.manual import blocks
from support.wheels import make_wheel, pip_with, write_index
from support.workspace import MATRIX, REPOSITORY, wait_until

OWN_PACKAGES = sysconfig.get_path("purelib")
# It needs no reference, which would take a second worker in each of the many runs.
PRODUCT = """
@case(reference=None)
def product(t):
    from goldmatrix.invariants import equal

    equal({"planted": torch.tensor(planted()), "right": torch.tensor(1.0)}, "the gain")
"""


def install(folder, gain):
    venv.create(folder, symlinks=True)
    lines = f"{OWN_PACKAGES}\nimport os; os.environ['PLANTED'] = '{gain}'\n" if gain else ""
    (next(folder.glob("lib/*/site-packages")) / "build.pth").write_text(lines)
    return ["--python", folder]


def test_installs_with_one_that_cannot_run_and_an_interruption(workspace, tmp_path):
    gains = {"a": 1, "b": 1, "no-torch": None, "d": 1.01}
    pythons = [word for name, gain in gains.items() for word in install(tmp_path / name, gain)]
    workspace.write("matrix.yaml", f"history: kept\n{MATRIX}")
    workspace.suite(PRODUCT)
    process = workspace.start("bisect", *pythons, "--out", "search")
    wait_until(lambda: list(workspace.folder.glob("search/1-*/2/results.json")))
    workspace("bisect", "--resume", "search").expect(2, "another bisect is writing")
    process.send_signal(signal.SIGINT)
    workspace.finish(process).expect(130, "goldmatrix bisect --resume search")
    (first,) = workspace.folder.glob("search/1-*/1/results.json")
    before = first.read_text()

    workspace("bisect", *pythons, "--out", "search").expect(2, "Add --resume")
    done = workspace("bisect", "--resume", "search").expect(
        3, f"Skipped {tmp_path}/no-torch", "any of 2 builds"
    )
    assert done.text.splitlines()[-3:-1] == [
        f"  last that passes: {tmp_path}/b",
        f"  first that fails: {tmp_path}/d",
    ]
    assert first.read_text() == before
    assert not (workspace.folder / "kept").exists()
    workspace.suite(PRODUCT, "# edited")
    workspace("bisect", "--resume", "search").expect(2, "mine.py has changed")


def test_releases_are_installed_as_needed_from_either_index(workspace, tmp_path):
    def release(folder, version, gain):
        code = (
            f"import os, sys; os.environ['PLANTED'] = '{gain}'; sys.path.append({OWN_PACKAGES!r})\n"
            f"import torch; torch.__version__ = type(torch.__version__)('{version}')"
        )
        make_wheel(tmp_path / folder / "torch", "torch", version, files={"sitecustomize.py": code})

    release("theirs/cpu", "2.12.1+cpu", 1.01)
    release("own", "2.13.0", 1)
    make_wheel(tmp_path / "own/numpy", "numpy", "2.0", files={})
    for folder in ("theirs/cpu/torch", "own/torch", "own/numpy"):
        write_index(tmp_path / folder)
    workspace.environment |= pip_with(tmp_path / "own", tmp_path / "theirs")
    workspace.suite(PRODUCT)
    # The matrix's runner has a torch of its own, which must not stand in for the releases.
    done = workspace("bisect", "--torch", "2.12.1..2.13.0").expect(0, "FOUND: mine::product[float32]")
    last, first, changed = done.text.splitlines()[-3:]
    assert (last, first) == ("  last that fails: torch 2.12.1", "  first that passes: torch 2.13.0")
    assert "torch 2.12.1+cpu → 2.13.0" in changed
    (run,) = workspace.folder.glob("runs/bisect-*/1-*/1")
    workspace("explain", run, "product").expect(0)


def test_mistakes_are_refused_before_anything_is_installed(workspace):
    workspace.write("matrix.yaml", "matrix: {cpu: [generic, native], torch: 2.13.0}")
    for arguments, phrase in {
        "--torch 2.13.0": "say which builds",
        "--torch 2.1...2.3": "not a range of versions",
        "--torch 2.3,2.3": "two builds or more, each given once",
        "--torch 2.3,latest": "--torch latest:",
        "--torch 2.1..2.3 --nccl 2.20..2.28": "varies one thing",
        "--torch 2.1..2.3 --cpu generic,native": "takes one cell",
        "--cudnn 9.1..9.10": "needs a cell with a GPU",
        "--commit main": "no cell of matrix.yaml matches",
        "--resume": "can't be resumed",
    }.items():
        workspace("bisect", *shlex.split(arguments)).expect(2, phrase)
    assert not (workspace.folder / "runs").exists()
    workspace("bisect", "--python", sys.executable, "--python", "python3", "--cpu", "generic,native").expect(
        2, "one cell"
    )


def test_the_recipe_for_git_bisect_run(workspace, tmp_path):
    (script,) = [
        text for _, text in blocks(REPOSITORY / "docs/how-to/find-the-first-bad-build.md") if "#!" in text
    ]
    # The build only hands on the commit's gain, and fails without one.
    build = "PLANTED=$(grep . gain) && export PLANTED"
    workspace.write("judge.sh", script.replace("pip install --no-build-isolation .", build)).chmod(0o755)
    (checkout := tmp_path / "torch").mkdir()
    commits = []
    for number, gain in enumerate(["1", "1", "", "1", "1.01", "1.01"]):
        (checkout / "gain").write_text(gain + "\n" * number)
        commits.append(commit_all(checkout))
    git(checkout, "bisect", "start", commits[-1], commits[0])
    path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"
    git(
        checkout,
        "bisect",
        "run",
        "env",
        path,
        workspace.folder / "judge.sh",
        "--suite",
        workspace.suite(PRODUCT),
    )
    log = git(checkout, "bisect", "log")
    assert (f"first bad commit: [{commits[4]}]" in log, f"skip {commits[2]}" in log) == (True, True)
