"""validate's default: it accepts a healthy build, rejects a broken one, and says whose fault a failure is."""

import sys
import sysconfig
import venv

import pytest

from support.workspace import REPOSITORY, Workspace

VALIDATE = ["validate", "--python", sys.executable]
BY_FREQUENCY = ["-k", "::embedding_bag_by_frequency[float32", "-k", "::cosh["]


def broken(ways, **more):
    return {"PYTHONPATH": str(REPOSITORY / "tests" / "support" / "broken_builds"), "BROKEN": ways, **more}


def keywords(*names):
    return [part for name in names for part in ("-k", f"acceptance::{name}[")]


def site_in(folder):
    """A folder with no project."""
    site = Workspace(folder)
    (folder / "matrix.yaml").unlink()
    return site


@pytest.fixture
def site(tmp_path):
    return site_in(tmp_path / "site")


@pytest.fixture(scope="module")
def other_python(tmp_path_factory):
    """Another installation of the same torch: a link would lead back to the one under test."""
    folder = tmp_path_factory.mktemp("other")
    venv.create(folder, symlinks=True)
    (packages,), ours = folder.glob("lib/python*/site-packages"), sysconfig.get_path("purelib")
    (packages / "rest.pth").write_text(ours)
    (packages / "torch").mkdir()
    for path in (REPOSITORY / ours / "torch").iterdir():
        (packages / "torch" / path.name).symlink_to(path)
    return folder / "bin" / "python"


def test_a_healthy_build_is_accepted_with_its_upstream_faults_and_computes_no_reference(site):
    done = site(*VALIDATE, "--strict").expect(
        0,
        "This build has no fault of its own.",
        "faults of its PyTorch release affect you:",
        "fused SGD leaves most half-precision weights unchanged (fused-sgd-half)",
        "Not tested:\n  any GPU",
    )
    counts = [case["verdict"] for case in done.cell["cases"] if case["id"].startswith("acceptance::")]
    assert counts.count("new") > 2900
    assert not list(done.folder.glob("cells/*/references*"))
    assert "Remove it" not in done.text
    assert "fused-sgd-half" in (done.folder / "report.md").read_text()
    assert "OpenBLAS" in "".join(done.cell["fingerprint"]["blas_files"].values())


def test_the_shipped_references_stay_small_and_have_no_spare_packs():
    folder = REPOSITORY / "acceptance"
    lock = (folder / "reference" / "acceptance.lock").read_text()
    assert sum(path.stat().st_size for path in folder.rglob("*.*")) < 15e6
    assert [path.name for path in folder.glob("packs/*") if path.stem not in lock] == []


def test_broken_kernels_are_rejected_by_operator_with_the_settings_that_fail(site):
    chosen = keywords("relu", "silu", "max_pool2d", "gelu", "softmax", "mm", "tanh")
    done = site(*VALIDATE, *chosen, **broken("gradients threads gemm")).expect(
        1,
        "FAILED relu, only with form=backward: ",
        "FAILED silu, only with form=backward: ",
        "FAILED max_pool2d, only with form=backward: ",
        "FAILED gelu, only with size=block",
        "FAILED softmax, only with size=block or large",
        "FAILED acceptance::mm[float32,size=large",
        "0.5 times",
    )
    assert {verdict for name, verdict in done.verdicts.items() if name.startswith("tanh[")} == {"new"}
    assert "no fault of its own" not in done.text


def test_a_wrong_dgemm_flushed_denormals_and_a_failing_process_group_are_rejected_with_the_cause(site):
    site(*VALIDATE, *keywords("mm", "all_gather"), **broken("dgemm denormals ranks")).expect(
        1,
        "FAILED acceptance::mm[float64",
        "flushes denormal numbers to zero",
        "init_process_group failed: ",
        "no transport is compiled in",
    )


def test_an_upstream_fault_is_recognised_by_what_it_does_and_not_by_the_version(site):
    done = site(*VALIDATE, *BY_FREQUENCY, **broken("future")).expect(0, "1 fault of its PyTorch release")
    assert [fault["name"] for fault in done.cell["upstream"]] == ["embedding-bag-frequency"]
    done = site(*VALIDATE, *BY_FREQUENCY, **broken("mended")).expect(0)
    assert (done.cell["upstream"], set(done.verdicts.values())) == ([], {"new"})


def test_a_fault_that_its_release_had_mended_and_a_kernel_that_it_had_are_the_builds_own(site):
    site(*VALIDATE, *keywords("softshrink", "cosh"), **broken("old_fault no_kernel")).expect(
        1,
        "torch 2.13.0+cpu had this kernel",
        "FAILED goldmatrix::softshrink-loses-nan",
        "this build shows a fault that PyTorch 2.7.1 had mended: softshrink turns NaN into 0",
    )


def test_the_reproducer_of_a_projects_known_issue_is_never_run(workspace):
    ran = workspace.folder / "ran"
    entry = f"{{case: 'acceptance::cosh', kind: values, reason: ours, reproducer: \"open('{ran}', 'w')\"}}"
    workspace.write("golden/known-issues.yaml", f"issues: [{entry}]")
    chosen = ["--suite", "acceptance", "--require-golden", *BY_FREQUENCY]
    workspace(*VALIDATE, *chosen, **broken("cosh", GAIN="1.01")).expect(0, "Known: ours")
    assert not ran.exists()


def test_a_baseline_run_excuses_only_the_same_failures_of_the_same_size(site):
    chosen = [*VALIDATE, *keywords("cosh", "relu")]
    site(*chosen, "--out", "before", **broken("cosh", GAIN="1.1")).expect(1)
    chosen += ["--baseline", "before"]
    site(*chosen, **broken("cosh", GAIN="1.11")).expect(0, "the baseline fails in the same way")
    site(*chosen, **broken("cosh", GAIN="1.5")).expect(1, "FAILED cosh")
    done = site(*chosen, **broken("cosh gradients", GAIN="1.1")).expect(1, "FAILED relu")
    assert "FAILED cosh" not in done.text
    site(*VALIDATE, "--baseline", "nowhere").expect(2, "neither a Python nor a run's folder")


def test_a_baseline_python_shares_neither_the_builds_variables_nor_its_torch(site, other_python):
    chosen, faulty = [*VALIDATE, *keywords("cosh"), "--baseline"], broken("cosh", GAIN="1.01")
    site(*chosen, other_python, **faulty).expect(1, "asking the baseline about", "FAILED cosh")
    site(*chosen, sys.executable, **faulty).expect(3, "imports the torch under test")


def test_a_baseline_python_that_has_the_fault_too_excuses_it(site, other_python, tmp_path):
    wrapper = tmp_path / "python"
    faulty = broken("cosh", GAIN="1.01")
    wrapper.write_text(f'#!/bin/sh\nPYTHONPATH={faulty["PYTHONPATH"]} exec {other_python} "$@"\n')
    wrapper.chmod(0o755)
    done = site(*VALIDATE, *keywords("cosh"), "--baseline", wrapper, **faulty).expect(0)
    assert "known" in done.verdicts.values()


def test_a_stack_that_is_wrong_in_float64_computes_no_references(site):
    way, part = "dgemm lapack", "torch's matrix product, NumPy's LAPACK"
    chosen = [*VALIDATE, "--suite", "ops", "-k", "::inverse[float32,size=short,values=normal"]
    site(*chosen, **broken(way)).expect(3, f"is wrong in float64, in {part}", "--reference-python")
    site(*chosen, "--reference-python", sys.executable, **broken(way)).expect(0)
    site("update-golden", "--from", "runs/latest", **broken(way)).expect(0, "added")


def test_a_suite_that_cant_be_loaded_hides_no_failure_of_another(workspace):
    workspace.suite("@case\ndef wrong(t):\n    return t.randn(9) * (2 if t.dtype == torch.float32 else 1)")
    workspace.suite("import no_such_module", name="other")
    workspace("run", "--suite", "mine,other").expect(1, "FAILED mine::wrong")


def test_an_update_never_names_a_pack_of_the_package(workspace):
    chosen = ["--suite", "acceptance", *keywords("cosh")]
    workspace("update-golden", *chosen).expect(0)
    workspace("golden", "verify").expect(0)
    assert set(workspace("run", *chosen).expect(0).verdicts.values()) == {"identical"}
