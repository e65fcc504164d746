"""Installed outside the checkout, with nothing but what the package brings."""

import shutil
import sys

import pytest

from support.git import commit_all
from support.servers import CACHE, call
from support.workspace import REPOSITORY, Workspace


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository that holds the working tree."""
    folder = tmp_path_factory.mktemp("source") / "goldmatrix"
    shutil.copytree(
        REPOSITORY, folder, ignore=shutil.ignore_patterns(".git", ".nox", ".venv", "runs", ".*_cache")
    )
    commit_all(folder)
    return folder


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    call(sys.executable, "-m", "venv", folder)
    return folder


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_init_and_run_do_the_main_job(source, venv, tmp_path, form):
    pip = [venv / "bin" / "python", "-m", "pip"]
    if form == "wheel":
        call(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    call(*pip, "uninstall", "-y", "goldmatrix")
    call(*pip, "install", "--no-compile", next(tmp_path.glob("*.whl"), f"git+{source.as_uri()}"))

    project = Workspace(tmp_path / "project")
    (project.folder / "matrix.yaml").unlink()
    project.command = [venv / "bin" / "goldmatrix"]
    project.environment = {"GOLDMATRIX_CACHE": str(CACHE / "cache")}
    project("init").expect(0, "Next: goldmatrix run")
    project("init").expect(2, "Nothing was changed")
    done = project("run", "--cpu", "generic").expect(0, "4 new")
    assert done.cell["runtime"].startswith("venv ")
    assert {case["verdict"] for case in done.cell["cases"] if case["id"].startswith("mine::")} == {"new"}
    assert len(done.cell["cases"]) > 40
    project("update-golden", "--from", "runs/latest", "--suite", "mine").expect(0, "4 added")
    project("run", "--cpu", "generic", "--suite", "ops", "-k", "::relu[float32,size=one").expect(0, " new")
    assert list((venv / "lib").glob("*/site-packages/goldmatrix/shipped/images/pip.Dockerfile"))
