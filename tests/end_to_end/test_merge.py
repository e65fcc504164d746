"""Shards, merged runs, resuming on one machine, and the reports that are made of them."""

import json
import shutil
import signal
from xml.etree import ElementTree

import pytest

from goldmatrix.core.results import CaseResult, CellResult, Results
from goldmatrix.portable.fingerprint import Fingerprint
from goldmatrix.report import junit
from goldmatrix.report.markdown import as_markdown
from support.workspace import MATRIX, PRODUCT, Workspace, wait_until

DRAWS = """
@case(reference=None, params={"number": range(6)})
def drawn(t, number):
    return t.randn(4) * planted()
"""


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    project = Workspace(tmp_path_factory.mktemp("sharded") / "project")
    project.suite(DRAWS)
    project("update-golden").expect(0)
    project.write("plan.json", project("plan", "--json").text)
    project("run", "--shard", "1/2", "--out", "parts/a").expect(0, "native-torch2.13.0 1/2")
    project("run", "--shard", "2/2", "--out", "parts/b").expect(0)
    project("run", "--shard", "2/2", "--out", "wrong", PLANTED="2").expect(1)
    return project


@pytest.fixture
def project(workspace, sharded):
    return workspace.copy_of(sharded)


def test_shards_merge_into_a_pass_only_when_all_are_there(project):
    whole = next(project.folder.glob("parts/b/tensors/*"))
    (project.folder / "parts/a/tensors" / whole.name).write_bytes(b"what a killed worker left")
    done = project("report", "parts", "--expect", "plan.json").expect(0, "6 identical")
    assert (done.folder / "tensors" / whole.name).read_bytes() == whole.read_bytes()
    assert (done.cell["shard"], len(list(done.folder.glob("tensors/*")))) == ("", 6)
    project("report", "parts/a").expect(3, "there is no result of the shard 2/2")
    project("update-golden", "--from", "runs/latest").expect(3)
    for order in (["wrong", "parts"], ["parts", "wrong"]):
        project("report", *order).expect(1, "FAILED mine::drawn")

    shutil.rmtree(project.folder / "parts/a"), shutil.rmtree(project.folder / "parts/b")
    done = project("report", "parts", "--expect", "plan.json").expect(3, "its job left no result")
    assert ElementTree.parse(done.folder / "junit.xml").getroot().get("errors") == "1"


def test_shards_of_other_cases_or_with_damaged_results_complete_nothing(project):
    project("run", "--shard", "2/2", "--out", "other", "-k", "number=1", "-k", "number=2", "-k", "number=3")
    project("report", "parts/a", "other").expect(3, "for the same cases as the other shards")
    path = project.folder / "parts/b/results.json"
    path.write_text(path.read_text().replace('"2/2"', '"x"'))
    project("report", "parts", "--expect", "plan.json").expect(3, "not the results of a run", "shard 2/2")


def test_outputs_that_slim_left_out_are_refused_once_their_golden_is_replaced(project):
    project("run", "--slim", "--out", "slim", "-k", "number=0").expect(0)
    project("update-golden", "-k", "number=0", "--reason", "x", PLANTED="3").expect(0)
    project("update-golden", "--from", "slim", "--reason", "x").expect(1, "has been replaced since")


def test_shards_from_two_targets_never_share_a_golden(project):
    path = project.folder / "parts/b/results.json"
    results = json.loads(path.read_text())
    results["cells"][0]["target"] = "sm80-strict"
    path.write_text(json.dumps(results))
    done = project("report", "parts").expect(3, "and sm80-strict. Narrow its runner")
    assert 0 < len(done.cases) < 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["report", "parts", "--out", "parts"], "holds a run that is to be merged"),
        (["report", "suites"], "is not a run's folder"),
        (["report", "parts", "--expect", "matrix.yaml"], "takes what 'goldmatrix plan --json' prints"),
        (["run", "--shard", "3/2"], "not one of several"),
        (["run", "--each-node", "--all"], "no selected cell goes to a Slurm runner"),
        (["run", "parts/a"], "Only --resume takes"),
        (["run", "--runner", "her"], "Did you mean 'here'?"),
    ],
)
def test_wrong_arguments_are_exit_2(project, arguments, message):
    project(*arguments).expect(2, message)
    assert (project.folder / "parts/a/results.json").exists()


def test_a_killed_run_resumes_from_anywhere_with_the_cells_that_it_lacks(workspace, tmp_path):
    workspace.write("matrix.yaml", MATRIX.replace("cpu: native", "cpu: [native, generic]"))
    workspace.suite(
        PRODUCT.replace(
            "    return",
            "    time.sleep(float(os.environ.get('MKL_CBWR') and os.environ['WAIT'] or 0))\n    return",
        )
    )
    process = workspace.start("run", WAIT="60")
    wait_until(
        lambda: any(
            '"Started"' in p.read_text()
            for p in workspace.folder.glob("runs/latest/cells/gen*/*/*/events.jsonl")
        )
    )
    workspace("run", "--resume").expect(2, "another run is writing")
    process.send_signal(signal.SIGHUP)
    first = workspace.finish(process).expect(130)
    done = Workspace(tmp_path / "elsewhere")("run", "--resume", first.folder, WAIT="0").expect(
        0, "2 cells passed"
    )
    assert "[1/1] generic" in done.text


def result_with(cases, cells=1):
    found = [CellResult(id=f"cell{n}", target="t", complete=True, cases=cases) for n in range(cells)]
    results = Results(suites={"mine": "mine"}, cells=found)
    for cell in found:
        cell.conclude(results.gates)
    return results


def test_a_junit_file_past_gitlabs_limit_is_folded_and_keeps_each_cells_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(junit, "_MOST_BYTES", 100_000)
    passing = [
        CaseResult(id=f"mine::good[{n}]", verdict="identical", evidence=["golden"]) for n in range(100)
    ]
    failing = [CaseResult(id=f"mine::bad[{n}]", verdict="failed", reason="<é>" * 200) for n in range(30)]
    (tmp_path / "junit.xml").write_text(junit.as_junit(result_with(passing + failing, cells=20), "run"))
    assert (tmp_path / "junit.xml").stat().st_size <= 100_000
    for suite in ElementTree.parse(tmp_path / "junit.xml").getroot():
        names = [test.get("name") for test in suite]
        shown = sum(name.startswith("mine::bad") for name in names)
        assert shown > 0
        assert names[shown:] == [f"{30 - shown} other cases: failure", "100 other cases: passed"]


def test_a_users_text_stays_text_in_markdown():
    from markdown_it import MarkdownIt

    text = "<img src=x> | `a` ``` @all #1 [x](http://example.org)\n```\n# heading"
    results = result_with([CaseResult(id=f"mine::{text}", verdict="failed", reason=text)])
    results.cells[0].fingerprint = Fingerprint(torch=text)
    page = MarkdownIt("commonmark").enable("table").render(as_markdown(results, "run"))
    assert page.count("&lt;img src=x&gt;") == 4
    assert not any(tag in page for tag in ("<img", "<a ", "<h1"))
