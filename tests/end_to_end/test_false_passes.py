"""Ordinary use that must not reach exit 0 with a wrong or an unchecked result, through the real command."""

import json
import platform
import shutil
import subprocess
import sys

import pytest

from support.workspace import FIXTURES, MATRIX, PRODUCT

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="it is written for x86")
GENERIC = ["--python", sys.executable, "--cpu", "generic", "--suite", "jumping"]
BROKEN = {"COARSE": "1", "DARK": "1"}


@x86_only
@pytest.mark.parametrize("recorded_by", ["this release", "an earlier one", "an earlier one, then updated"])
def test_a_regression_never_sets_its_own_limit(workspace, recorded_by):
    shutil.copytree(FIXTURES / "envelope-method-1", workspace.folder, dirs_exist_ok=True)
    if recorded_by == "this release":
        shutil.rmtree(workspace.folder / "golden")
    if recorded_by != "an earlier one":
        workspace("update-golden", *GENERIC).expect(0)
        assert all(
            list(e["envelopes"]) == ["v2-mm24-conv24"]
            for e in workspace.entries("reference", "jumping").values()
        )
    # On this target, only the references judge.
    assert set(workspace("run", *GENERIC[:2], "--suite", "jumping").expect(0).verdicts.values()) == {"new"}
    before = workspace.locks()
    done = workspace("update-golden", *GENERIC, "--reason", "faster", **BROKEN).expect(1, "3 refused")
    assert (set(done.verdicts.values()), workspace.locks()) == ({"failed"}, before)


@x86_only
def test_nor_does_it_on_hardware_that_has_no_stored_envelope(workspace):
    shutil.copytree(FIXTURES / "envelope-method-1", workspace.folder, dirs_exist_ok=True)
    emulated = [*GENERIC[:2], "--gpu", "a100", "--precision", "strict", "--emulate", "--suite", "jumping"]
    assert set(workspace("run", *emulated).expect(0).verdicts.values()) == {"new"}
    assert set(workspace("run", *emulated, **BROKEN).expect(1).verdicts.values()) == {"failed"}


@x86_only
def test_bits_that_an_earlier_release_could_not_bound_are_not_accepted_unseen(workspace):
    shutil.copytree(FIXTURES / "envelope-method-1", workspace.folder, dirs_exist_ok=True)
    # In float64 this changes nothing, so only the golden shows that the recorded code was finer.
    coarse = "right = torch.Tensor.sigmoid\ntorch.Tensor.sigmoid = lambda x: right(x) + 8 - 8"
    before = workspace.locks()
    done = workspace("update-golden", *GENERIC, "-k", "pixels", **on_start(workspace, coarse)).expect(1)
    assert (done.verdicts, workspace.locks()) == ({"pixels[bfloat16]": "unproved"}, before)


def test_nor_by_an_edit_or_a_new_reference_without_a_reason(workspace):
    workspace.suite(PRODUCT)
    workspace("update-golden").expect(0, "but not a logic bug")
    workspace.suite(PRODUCT.replace("* planted()", ".half().to(t.dtype)"))
    assert workspace("update-golden", "--new-reference").expect(1, "--reason").verdicts == {
        "product": "stale"
    }
    (workspace.folder / "golden" / "reference" / "mine.lock").unlink()
    workspace("update-golden", "--from", "runs/latest").expect(1, "Replacing its golden needs --reason")
    workspace("update-golden", "--from", "runs/latest", "--reason", "halves").expect(0, "1 replaced")


def test_what_proves_nothing_is_no_pass_beside_what_does(workspace):
    workspace.suite(
        PRODUCT,
        """
        from goldmatrix import invariants

        @case(params={"meant": [False, True]})
        def not_a_number(t, meant):
            t.allow(*["nonfinite"] * meant)
            return {"y": t.randn(4), "loss": (-t.rand(8) - 1).sqrt()}

        @case(params={"meant": [False, True]})
        def nothing(t, meant):
            t.allow("empty" if meant else "nonfinite")
            return t.randn(8)[8:]

        @case(reference=None)
        def uncompared(t):
            invariants.require(True, "")
            return t.randn(2)

        @case(dtypes=["float64", "int64"])
        def same_kernels(t):
            return t.randint(0, 9, 8).to(t.dtype).cumsum(0)

        @case(dtypes=["float64"])
        def same_but_for_a_constant(t):
            return t.randn(8).exp() * torch.ones(8)

        @case
        def insists(t):
            x = t.randn(8).float()
            assert x.dtype == torch.float32
            return x.exp()

        @case
        def crashes_when_watched(t):
            if torch._C._len_torch_dispatch_stack():
                os.abort()
            return t.randn(2)

        @case
        def raises_when_watched(t):
            return t.randn(2) * (1 // (not torch._C._len_torch_dispatch_stack()))
        """,
    )
    done = workspace("run").expect(
        3, "9 of its 12 cases proved nothing", 't.allow("empty")', "no fault of the case"
    )
    assert "follow t.dtype" not in done.text
    assert [name for name, verdict in done.verdicts.items() if verdict != "unproved"] == [
        "product",
        "not_a_number[float32,meant=True]",
        "nothing[float32,meant=True]",
    ]
    assert 'errors="10"' in (done.folder / "junit.xml").read_text()
    workspace("compare", "runs/latest", "runs/latest").expect(3, "2 not compared")
    workspace("update-golden", "--from", "runs/latest").expect(1, "8 added, 4 refused")


def test_a_recorded_case_cant_drop_out_without_a_reason(workspace):
    others = """
        @case
        def old_name(t):
            return t.randn(2) * 3

        @case
        def shy(t):
            return skip("not today") if planted() != 1 else t.randn(2) * 3
    """
    workspace.suite(PRODUCT, others)
    workspace("update-golden").expect(0, "3 added")
    shutil.copytree(next(workspace.folder.glob("golden/*-strict")), workspace.folder / "golden" / "sm80-tf32")
    workspace.suite(PRODUCT.replace("planted()", "1"), others.replace("old_name", "new_name"))
    workspace.environment["PLANTED"] = "2"
    workspace("run", "-k", "name").expect(0)
    done = workspace("run").expect(
        1, "its suite no longer has it", "now skips it", "--suite mine --reason WHY"
    )
    assert done.verdicts == {"old_name": "stale", "product": "identical", "new_name": "new", "shy": "stale"}
    workspace("update-golden", "--from", "runs/latest").expect(1, "Dropping what was recorded needs --reason")
    workspace("update-golden", "--from", "runs/latest", "--reason", "tidied").expect(0, "2 dropped")
    assert list(workspace.entries("sm80-tf32")) == ["mine::product[float32]", "mine::shy[float32]"]
    assert workspace("run").expect(0).verdicts["shy"] == "skipped"

    (workspace.folder / "suites" / "mine.py").rename(workspace.folder / "suites" / "ours.py")
    workspace.write("matrix.yaml", MATRIX.replace("mine", "ours"))
    workspace("run", "--suite", "ours").expect(1, "STALE mine::product", "its suite no longer has it")
    workspace("update-golden", "--from", "runs/latest", "--reason", "renamed").expect(0, "2 added, 3 dropped")
    workspace("run").expect(0)


def test_a_mistyped_golden_folder_is_an_error_but_an_empty_one_is_fine(workspace):
    workspace.suite(PRODUCT)
    for command in (["run"], ["validate"], ["golden", "verify"]):
        workspace(*command, "--golden", "goldne").expect(2, "goldne doesn't exist")
    workspace("run", "--golden", "suites").expect(2, "holds other files")
    (workspace.folder / "none").mkdir()
    workspace("run", "--golden", "none").expect(0, "1 new")


def on_start(workspace, code):
    """The environment in which a worker runs this code before anything else."""
    indented = "".join(f"    {line}\n" for line in ["import torch", *code.splitlines()])
    workspace.write(
        "site/sitecustomize.py", f"import sys\nif sys.orig_argv[1].endswith('main.py'):\n{indented}"
    )
    return {"PYTHONPATH": str(workspace.folder / "site")}


@x86_only
def test_a_library_that_flushes_denormals_fails_the_stack(workspace):
    source = workspace.write("fast.c", "float twice(float x) { return 2 * x; }")
    library = workspace.folder / "libfast.so"
    startup = subprocess.check_output(["gcc", "-print-file-name=crtfastmath.o"], text=True).strip()
    subprocess.run(["gcc", "-shared", "-fPIC", source, startup, "-o", library], check=True)
    load = f"import ctypes; ctypes.CDLL({json.dumps(str(library))})"
    tiny = """
        @case
        def tiny(t):
            t.figure("smallest", float(torch.tensor(1e-40)))
            return t.randn(2) * 3
    """

    workspace.suite(tiny)
    done = workspace("update-golden", **on_start(workspace, load))
    done.expect(1, "flushes denormal numbers to zero, as soon as torch is imported", "-ffast-math")
    assert (done.cases["tiny"]["figures"], workspace.locks()) == ({"smallest": 0}, {})
    workspace.suite(load, tiny)
    workspace("run").expect(1, "FAILED goldmatrix::denormals", "once the suite mine is imported")

    asks = "@case\ndef asks(t):\n    torch.set_flush_denormal(True)\n    return t.randn(2) * 3\n"
    workspace.suite(asks, f"@case\ndef loads(t):\n    {load}\n    return t.randn(2) * 3\n", tiny)
    done = workspace("run").expect(1, "it loaded a library that flushes")
    assert done.verdicts == {"asks": "new", "loads": "failed", "tiny": "new"}
    assert done.cases["tiny"]["figures"]["smallest"] > 0


@pytest.mark.parametrize("factor", [1.001, 0])
def test_a_matmul_that_is_plainly_wrong_is_a_failure(workspace, factor):
    workspace.suite("@case\ndef no_product(t):\n    return t.randn(2).exp()")
    fault = on_start(workspace, f"torch.Tensor.__matmul__ = lambda a, b: torch.matmul(a, b) * {factor}")
    workspace("run", **fault).expect(1, "FAILED goldmatrix::matmul", "matmul is wrong")
