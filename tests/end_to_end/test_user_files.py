"""No command deletes or overwrites a file that goldmatrix didn't write."""

import shutil
from pathlib import Path

import pytest

from goldmatrix.core.errors import UsageError
from goldmatrix.project.init import init
from goldmatrix.report.files import make_reports
from goldmatrix.run import run_folder
from support.workspace import FIXTURES, PRODUCT


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def test_a_reused_folder_keeps_a_user_s_files_at_any_depth_and_none_of_the_earlier_run_s(workspace):
    workspace.suite(PRODUCT)
    out = workspace.folder / "out"
    workspace("run", "--out", out).expect(0)
    workspace("explain", out, "product").expect(0)
    folders = [out, *filter(Path.is_dir, out.rglob("*"))]
    names = ("notes.log", "mine.py", "mine.safetensors")
    mine = {workspace.write(folder / name, "mine") for folder in folders for name in names}
    (out / "cells/elsewhere").symlink_to(workspace.write("kept/data.txt", "mine").parent)
    workspace("explain", out, "product").expect(0)
    workspace("run", "--out", out).expect(0)
    assert {path.read_text() for path in (*mine, out / "cells/elsewhere/data.txt")} == {"mine"}

    workspace("report", FIXTURES / "format-1/run", "--out", out)
    left = {str(path.relative_to(out)) for path in files_in(out) - mine if path.name[0] != "."}
    merged = {f"tensors/{path.name}" for path in FIXTURES.glob("format-1/run/tensors/*")}
    assert left == {"results.json", "junit.xml", "report.md", "report.html", *merged}


@pytest.fixture
def earlier(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1/run", tmp_path / "runs/earlier")
    run_folder.save(run_folder.load(folder)[0], folder, make_reports)
    with run_folder.claim(folder, tmp_path, keep=True):
        return folder


@pytest.mark.parametrize(
    "name", ["report.md", "report.html", "junit.xml", "request.json", "jobs", ".running"]
)
def test_a_user_s_file_under_a_run_s_name_is_refused(earlier, name):
    text = (earlier / name).read_text() + "My notes" if name == "report.md" else "mine"
    (earlier / name).write_text(text)
    with (
        pytest.raises(UsageError, match=f"{name} is not as an earlier run left it"),
        run_folder.claim(earlier, earlier),
    ):
        pass
    assert (earlier / name).read_text() == text


@pytest.mark.parametrize("name", ["report.md", "explain", "cells/a/install.log"])
def test_a_link_under_a_run_s_name_is_refused(earlier, tmp_path, name):
    (earlier / name).parent.mkdir(parents=True, exist_ok=True)
    (earlier / name).unlink(missing_ok=True)
    (earlier / name).symlink_to(tmp_path / "elsewhere")
    before = files_in(earlier)
    with pytest.raises(UsageError, match=name), run_folder.claim(earlier, tmp_path):
        pass
    assert (earlier / name).is_symlink()
    assert files_in(earlier) == before


def test_runs_latest_is_replaced_only_if_it_is_a_link(earlier, tmp_path):
    latest = tmp_path / "runs/latest"
    latest.write_text("mine")
    with run_folder.claim(None, tmp_path):
        assert latest.read_text() == "mine"
    latest.unlink()
    earlier.rename(latest)
    with pytest.raises(UsageError, match="would pass for the newest"), run_folder.claim(None, tmp_path):
        pass


def test_init_keeps_links_and_settings(workspace):
    folder = workspace.folder / "new"
    workspace.write("new/golden/tolerances.yml", "limits: {element: 20}")
    (folder / "matrix.schema.json").symlink_to("not-mounted")
    init(folder)
    assert (folder / "matrix.schema.json").is_symlink()
    assert [path.name for path in folder.glob("golden/*.y*ml")] == ["tolerances.yml"]
    (folder / "matrix.yaml").rename(folder / "matrix.yml")
    workspace("init", "new").expect(2, "matrix.yml exists")
