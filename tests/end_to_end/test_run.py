"""``goldmatrix run``, as a user calls it."""

import signal
import sys
from xml.etree import ElementTree

import pytest

from support.workspace import MATRIX, PRODUCT, REPOSITORY, is_running, wait_until


def test_the_shipped_goldens_pass_on_every_instruction_set_here(workspace):
    shipped = (REPOSITORY / "matrix.yaml").read_text()
    workspace.write(
        "matrix.yaml", shipped.partition("\nrunners:")[0] + "\n" + MATRIX[MATRIX.index("runners:") :]
    )
    done = workspace("run", "--golden", REPOSITORY / "golden").expect(0, "Not selected: ")
    assert len(done.results["cells"]) >= 2
    for cell in done.results["cells"]:
        assert len(cell["cases"]) >= 40
        expected = {"identical", "close"} if cell["target"].startswith("x86") else {"new"}
        assert {case["verdict"] for case in cell["cases"]} <= expected
        assert cell["axes"]["cpu"] in ("native", cell["fingerprint"]["isa"])
    assert not list(done.folder.glob("cells/*/references"))
    assert sum(path.stat().st_size for path in (REPOSITORY / "golden").rglob("*")) < 5e6


def test_whatever_goes_wrong_in_a_case_costs_that_case(workspace):
    workspace.suite(
        """
        @case
        def raises(t):
            raise ValueError("<b>&\\x1b[2J\\x00 [red]")

        @case
        def crashes(t):
            os.abort()

        @case
        def exits(t):
            raise SystemExit(0)

        @case(timeout=1)
        def hangs(t):
            time.sleep(600)

        @case
        def skips(t):
            skip("not here")

        @case
        def meddles(t):
            x = t.randn(2)
            torch.set_default_dtype(torch.float64)
            torch.set_grad_enabled(False)
            torch.set_num_threads(1)
            torch.use_deterministic_algorithms(True)
            torch.set_float32_matmul_precision("medium")
            torch.backends.fp32_precision = "tf32"
            torch.backends.cudnn.conv.fp32_precision = "ieee"
            torch.backends.cudnn.benchmark = True
            torch.set_default_device("meta")
            return x

        @case
        def inherits_nothing(t):
            b = torch.backends
            assert (torch.ones(1).dtype, torch.ones(1).device.type) == (torch.float32, "cpu")
            assert torch.is_grad_enabled() and torch.get_num_threads() == 2
            assert not (b.cudnn.allow_tf32 or b.cuda.matmul.allow_tf32 or b.cudnn.benchmark)
            assert b.mkldnn.matmul.fp32_precision == b.mkldnn.conv.fp32_precision == "none"
            assert not torch.are_deterministic_algorithms_enabled()
            assert not [name for name in os.environ if "SECRET" in name or "TOKEN" in name]
            return t.randn(2)

        @case
        def own_weights(t):
            return torch.nn.Linear(2, 2).to(t.dtype)(t.randn(2))

        @case
        def float32_only(t):
            assert t.dtype == torch.float32
            return t.randn(2)

        @case
        def overflows(t):
            return t.randn(3) * (float("nan") if t.dtype == t.nominal_dtype else 1)
        """
    )
    done = workspace("run", AWS_SECRET_ACCESS_KEY="hunter2", CI_JOB_TOKEN="hunter2")
    done.expect(1, "mine.py:11: ValueError: <b>&\\x1b[2J\\x00 [red]", "ended by SIGABRT", "time limit of 1 s")
    done.expect(1, "Make the case follow t.dtype", "Skipped: not here")
    assert done.verdicts == {
        **dict.fromkeys(["raises", "crashes", "exits", "hangs", "float32_only"], "error"),
        "skips": "skipped",
        "meddles": "new",
        "own_weights": "new",
        "inherits_nothing": "new",
        "overflows": "failed",
    }
    assert "but not a logic bug" in done.cases["meddles"]["notes"][0]
    assert not [path for path in done.folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]

    report = ElementTree.parse(done.folder / "junit.xml").getroot()
    assert [report.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["10", "1", "5", "1"]
    assert "<b>&\\x1b" in report.find(".//error").get("message")


def test_gates(workspace):
    workspace.suite(PRODUCT, "@case\ndef vague(t):\n    return (t.randn(99) + 1e7) - 1e7")
    assert workspace("run").expect(0, "Inconclusive: ").verdicts == {
        "product": "new",
        "vague": "inconclusive",
    }
    workspace("update-golden", "--from", "runs/latest", "-k", "product").expect(0, "1 added")
    done = workspace("run", "--exact", "--require-golden", PLANTED="1.0000002")
    done.expect(1, "CLOSE mine::product", "INCONCLUSIVE mine::vague")
    workspace("run", "--strict", "-k", "VAGUE").expect(1, "INCONCLUSIVE mine::vague")


def test_known_issues_cover_only_what_they_name(workspace):
    wrong = """
        @case(params={"n": [1, 2, 3, 4, 5, 6]})
        def wrong(t, n):
            gain = 2 if t.dtype == t.nominal_dtype else 1
            return {"a": t.randn(2) * gain, "b": t.randn(2) * (gain if n == 2 else 1)}
    """
    workspace.suite(PRODUCT, wrong, "@case\ndef raises(t):\n    raise RuntimeError('no engine')")
    workspace.write(
        "golden/known-issues.yaml",
        """\
        issues:
          - case: ["mine::wrong[float32,n=1]", "mine::wrong[*,n=2]"]
            output: a
            kind: values
            cell: {torch: ">=2.1,<2.14", precision: strict, cpu: native}
            reason: doubled
          - {case: "mine::wrong[*n=3]", kind: nonfinite, reason: another kind}
          - {case: "mine::wrong[*n=4]", kind: values, cell: {gpu: a100}, reason: another cell}
          - {case: "mine::wrong[*n=5]", kind: values, expires: 2020-01-01, reason: too old}
          - {case: mine::product, kind: values, reason: fixed since}
          - {case: mine::raises, kind: raised, message: no engine, reason: expected}
        """,
    )
    done = workspace("run").expect(
        1, "Known: doubled (golden/known-issues.yaml:2)", ":9 expired on 2020-01-01"
    )
    done.expect(1, "known-issues.yaml:10 no longer fails")
    assert list(done.verdicts.values()) == ["new", "known", *["failed"] * 5, "known"]
    recorded = workspace(
        "update-golden", "--from", "runs/latest", "-k", "n=1", "-k", "raises", "-k", "product"
    )
    recorded.expect(0, "1 added, 2 known")
    assert list(workspace.entries()) == ["mine::product[float32]"]


@pytest.mark.parametrize(
    ("suite", "arguments", "code", "message"),
    [
        ("", [], 2, "has no cases"),
        (PRODUCT, ["-k", "product", "-k", "typo"], 2, "-k 'typo' is part of no case's id"),
        (PRODUCT, ["--suite", "smoek"], 2, "Did you mean 'smoke'?"),
        (PRODUCT, ["--gpu", ""], 2, "it is empty"),
        (PRODUCT, ["--python", "/absent"], 2, "is not an executable file"),
        (PRODUCT, ["--python", sys.executable, "--cuda", "12"], 2, "--cuda doesn't go with --python"),
        (PRODUCT, ["--python", "false"], 3, "exited with code 1 before any case"),
        (PRODUCT, ["--python", "true"], 3, "exited with code 0 before any case"),
        (PRODUCT, ["--cpu", "native", "--runtime", "docker"], 3, "no Docker engine answers"),
        ("def f(:", [], 2, "mine.py:8: not valid Python"),
        ("undefined_name", [], 2, "mine.py:8: NameError"),
        ("import absent_package" + PRODUCT, [], 3, "No module named 'absent_package'"),
        ("@case\ndef f(t):\n    skip('no')", [], 3, "that proves nothing"),
        ("@case(reference=None)\ndef f(t):\n    return t.randn(1)", [], 3, "nothing was compared"),
        (
            "@case\ndef f(t):\n    return (t.randn(99) + 1e7) - 1e7",
            [],
            3,
            "skipped, inconclusive or a known error",
        ),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_nothing_is_skipped_into_a_pass(workspace, suite, arguments, code, message):
    workspace.suite(suite)
    workspace("run", *arguments).expect(code, message)


def test_a_gpu_that_is_not_here_is_exit_3_but_a_failure_outranks_that(workspace):
    workspace.write("matrix.yaml", MATRIX.replace("cpu: native", "cpu: native, gpu: a100"))
    workspace.suite("@case\ndef f(t):\n    raise ValueError")
    done = workspace("run", "--gpu", "a100").expect(3, "no a100 here", "This machine can run --cpu native.")
    assert ElementTree.parse(done.folder / "junit.xml").getroot().get("errors") == "1"
    done = workspace("run", "--all").expect(1)
    assert [cell["status"] for cell in done.results["cells"]] == ["unrun", "failed"]
    workspace("doctor").expect(0, "Can run 1 cell\n  native-torch2.13.0", "Can't run 1 cell: no a100 here")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_the_results_so_far_and_leaves_no_process(workspace, stop):
    workspace.suite(PRODUCT)
    workspace("update-golden").expect(0)
    waits = """
        @case
        def waits(t):
            import pathlib, signal, subprocess
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            pathlib.Path("partial").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
            os.rename("partial", "pids")
            time.sleep(600)
    """
    workspace.suite(PRODUCT, waits)
    process = workspace.start("run")
    wait_until((workspace.folder / "pids").exists)
    process.send_signal(stop)
    process.send_signal(stop)
    done = workspace.finish(process).expect(130, "INTERRUPTED")
    assert (done.verdicts, done.cell["status"]) == ({"product": "identical"}, "unrun")
    assert [case["id"] for case in done.cell["unjudged"]] == ["mine::waits[float32]"]
    assert not any(map(is_running, (workspace.folder / "pids").read_text().split()))


def test_out_takes_an_earlier_run_s_folder_but_not_a_user_s_files(workspace):
    workspace.suite(PRODUCT)
    precious = workspace.write("mine/cells/data.txt", "precious")
    workspace.write("mine/results.json", '{"format": 1, "accuracy": 0.9}')
    workspace("run", "--out", "mine").expect(2, "would be lost")
    assert precious.read_text() == "precious"
    for _ in range(2):
        workspace("run", "--out", "a b", "--python", "true").expect(3, "Report: a b/report.html")


def test_the_controller_never_imports_torch_and_the_worker_gets_none_of_its_packages(workspace):
    workspace.suite(
        """
        @case
        def alone(t):
            import goldmatrix
            assert not os.path.exists(os.path.join(goldmatrix.__path__[0], "judge"))
            return t.randn(1)
        """
    )
    workspace.command[1:1] = ["-X", "importtime"]
    imported = {line.rpartition("|")[2].strip() for line in workspace("run").expect(0).text.splitlines()}
    assert "goldmatrix.run.matrix_run" in imported
    assert not imported & {"torch", "boto3"}


def test_a_suite_that_proves_nothing_is_not_carried_by_another(workspace):
    workspace.suite(PRODUCT)
    workspace.suite("@case\ndef f(t):\n    skip('no')", name="idle")
    workspace("run", "--suite", "mine,idle").expect(3, "every selected case of idle was skipped")


def test_suites_cant_be_judged_on_each_other_s_helpers(workspace):
    for name in "ab":
        workspace.write(f"{name}/{name}.py", "import model")
        workspace.write(f"{name}/model.py", "")
    workspace("run", "--suite", "a/a.py", "--suite", "b/b.py").expect(2, "are 'import model'. Rename one.")


def test_habits_of_pytorch_users(workspace):
    workspace.suite(
        """
        torch.backends.disable_global_flags()  # as importing PyTorch's test helpers does

        @case
        def seeds_torch(t):
            torch.manual_seed(0)
            return torch.randn(64, dtype=t.dtype)

        @case
        def own_generator(t):
            return torch.randn(64, dtype=t.dtype, generator=torch.Generator().manual_seed(0)).exp()

        @case
        def unseeded(t):
            return t.randn(64) * (1 + int.from_bytes(os.urandom(4), "big") * 1e-12)

        @case
        def ends_in_numpy(t):
            return t.randn(9, 300).numpy() @ t.randn(300, 9).numpy()
        """
    )
    done = workspace("run").expect(1, "only what it drew", "a torch.Generator", "can't repeat", "fixed rule")
    errors = dict.fromkeys(["own_generator", "unseeded"], "error")
    assert done.verdicts == {"seeds_torch": "unproved", "ends_in_numpy": "new", **errors}


# Each verdict takes as long as 500 real ones, and the first sends the signal.
SLOW_JUDGE = """
import os, time
from goldmatrix.cli import main
from goldmatrix.run import cell_run
right = cell_run.verdict
def slow(evidence):
    os.kill(os.getpid(), 15)
    time.sleep(0.5)
    return right(evidence)
cell_run.verdict = slow
main()
"""


def test_after_sigterm_the_results_are_written_before_all_is_judged(workspace):
    workspace.suite("@case(params={'n': range(200)})\ndef f(t, n):\n    raise ValueError")
    workspace.command[1:] = ["-c", SLOW_JUDGE]
    cell = workspace("run").expect(130, "INTERRUPTED").cell
    assert (cell["status"], len(cell["cases"]) + len(cell["unjudged"])) == ("failed", 200)
    assert len(cell["cases"]) < 20
