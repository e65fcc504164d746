"""Installed outside the checkout, with nothing but what the package brings."""

import json
import shutil
import sys

import pytest

from support.git import commit_all
from support.manual import follow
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


def install(venv, what):
    call(venv / "bin" / "python", "-m", "pip", "uninstall", "-y", "goldmatrix")
    call(venv / "bin" / "python", "-m", "pip", "install", "--no-compile", what)


def test_the_tutorial_with_a_wheel(source, venv, tmp_path):
    call(venv / "bin" / "python", "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    install(venv, next(tmp_path.glob("*.whl")))
    demo = follow("tutorial.md", tmp_path, venv / "bin", GOLDMATRIX_CACHE=str(CACHE / "cache"))
    assert json.loads((demo / "runs/latest/results.json").read_text())["cells"][0]["runtime"].startswith(
        "venv "
    )


def test_init_and_run_from_a_git_url(source, venv, tmp_path):
    install(venv, f"git+{source.as_uri()}")
    project = Workspace(tmp_path / "project")
    (project.folder / "matrix.yaml").unlink()
    project.command = [venv / "bin" / "goldmatrix"]
    project.environment = {"GOLDMATRIX_CACHE": str(CACHE / "cache")}
    project("init").expect(0, "Next: goldmatrix run")
    project("init").expect(2, "Nothing was changed")
    done = project("run", "--cpu", "generic").expect(0, "4 new")
    assert {case["verdict"] for case in done.cell["cases"] if case["id"].startswith("mine::")} == {"new"}
    assert len(done.cell["cases"]) > 40
    project("easybuild-hook").expect(0, "def post_sanitycheck_hook")
    for name in ("images/pip.Dockerfile", "suites/_sweep/tables/linalg.py"):
        assert list((venv / "lib").glob(f"*/site-packages/goldmatrix/shipped/{name}"))
