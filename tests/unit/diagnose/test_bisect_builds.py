"""The builds that bisect searches, and the cell that each of them gives."""

import pytest

from goldmatrix.core.errors import UsageError
from goldmatrix.diagnose.bisect.builds import builds_of
from goldmatrix.diagnose.options import BisectOptions
from goldmatrix.project.project import Project
from goldmatrix.project.selection import select
from support.git import commit_all, git

SITE = """
installs: {old: {module: PyTorch/2.1}, new: {python: /sw/bin/python}}
sources: {default: {url: URL, env: {USE_MKLDNN: 0}}}
matrix:
  - {gpu: a100, torch: [2.8.0, 2.13.0], cuda: 12.6, precision: strict}
  - {cpu: generic, torch: 2.13.0, build: source}
exclude: {torch: 2.7.0}
runners:
  hpc: {via: slurm, gpu: a100, torch: [2.8, 2.13], account: ours}
"""


@pytest.fixture
def assigned(workspace, monkeypatch):
    monkeypatch.chdir(workspace.folder)

    def of(url="../torch", **given):
        workspace.write("matrix.yaml", SITE.replace("URL", url))
        project = Project(options := BisectOptions(**given))
        for build in builds_of(project, options)[0]:
            own = build.options(options, project, workspace.folder / "runs")
            varied = Project(own)
            (assignment,) = select(varied, own)[0]
            assert varied.root == project.root
            yield assignment, varied.provisioner

    return of


def test_releases_keep_the_hardware_and_the_runner_and_get_their_own_libraries(assigned):
    found = [a for a, _ in assigned(torch=["2.7.1..2.5.1"], runner=["hpc"])]
    assert [(a.cell.torch, a.cell.cuda) for a in found] == [
        ("2.7.1", "12.6"),
        ("2.7.0", "12.6"),
        ("2.6.0", "12.4"),
        ("2.5.1", "12.4"),
    ]
    assert {(a.cell.gpu, a.cell.precision, a.runner.account, a.is_submitted) for a in found} == {
        ("a100", "strict", "ours", True)
    }


def test_a_library_is_swapped_in_one_release(assigned):
    with pytest.raises(UsageError, match="takes one cell"):
        list(assigned(nccl=["2.27.5,2.28.3"], runner=["hpc"]))
    wheels = [a.cell.wheel for a, _ in assigned(nccl=["2.27.3..2.28.3"], torch=["2.8"], runner=["hpc"])]
    assert {(wheel.torch, wheel.variant) for wheel in wheels} == {("2.8.0", "cu126")}
    assert (wheels[0].swaps, wheels[-1].swaps) == ((), ("nvidia-nccl-cu12==2.28.3.*",))
    assert ("nvidia-nccl-cu12==2.27.5.*",) in [wheel.swaps for wheel in wheels]


def test_installs_go_through_the_runner(assigned):
    found = [a.runner for a, _ in assigned(install=["old,new"], runner=["hpc"])]
    assert [(r.via, r.module, r.python) for r in found] == [
        ("slurm", ("PyTorch/2.1",), ""),
        ("slurm", (), "/sw/bin/python"),
    ]


@pytest.mark.parametrize("is_remote", [False, True])
def test_commits_start_where_a_release_s_branch_forked(assigned, tmp_path, is_remote):
    (source := tmp_path / "torch").mkdir()

    def commit(text):
        (source / "file").write_text(text)
        (source / "version.txt").write_text("2.13.0a0\n" if text < "d" else "2.14.0a0\n")
        return commit_all(source)

    main = [commit(text) for text in "abcd"]
    git(source, "checkout", "-b", "release", main[1])
    commit("a backport")
    git(source, "tag", "--annotate", "-m", "release", "v1")
    git(source, "config", "uploadpack.allowFilter", "true")
    url = source.as_uri() if is_remote else "../torch"
    recipes = [provisioner.recipe(a.cell) for a, provisioner in assigned(url, commit="v1..main")]
    assert [recipe.checkout.commit for recipe in recipes] == main[1:]
    assert [recipe.packages.wheel.torch for recipe in recipes] == ["2.13.0", "2.13.0", "2.14.0"]
    assert {recipe.variables["USE_MKLDNN"] for recipe in recipes} == {"0"}
    for given, phrase in {f"main..{main[0]}": "doesn't come after", "v1..mian": "'mian' is no tag"}.items():
        with pytest.raises(UsageError, match=phrase):
            list(assigned(url, commit=given))
