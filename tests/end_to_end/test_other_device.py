"""validate --device, on a device that is written in Python."""

import subprocess
import sys
import types

import pytest
import torch

from goldmatrix.core.cell import Cell
from goldmatrix.portable.arithmetic import Arithmetic
from goldmatrix.portable.fingerprint import Fingerprint
from goldmatrix.run.fallbacks import fallbacks_in
from goldmatrix.runners.local.precision import wrong_precision
from goldmatrix.worker.devices import open_device
from goldmatrix.worker.devices.switches import Switches
from support.workspace import PRODUCT, REPOSITORY

DEVICE_FILE = REPOSITORY / "tests" / "support" / "python_device.py"
TOY = ["--python", sys.executable, "--device", "toy", "--import", DEVICE_FILE]
GELU = """
@case
def gelu(t):
    return torch.nn.functional.gelu(t.module(torch.nn.Linear(9, 9))(t.randn(9, 9)).t())
"""


@pytest.fixture
def no_project(workspace):
    (workspace.folder / "matrix.yaml").unlink()
    return workspace


@pytest.mark.slow
@pytest.mark.parametrize("float64", ["", "raises", "narrows"])
def test_a_healthy_device_passes_the_default_validate(no_project, float64):
    done = no_project("validate", *TOY, TOY_FLOAT64=float64).expect(0, "This build has no fault of its own.")
    assert list(done.verdicts.values()).count("new") > (2500 if float64 else 2950)


@pytest.mark.slow
def test_the_default_validate_names_a_planted_fault_and_nothing_else(no_project):
    done = no_project(
        "validate", *TOY, TOY_FAULTS="atan2", TOY_FLOAT64="narrows", TOY_FALLBACKS="erfinv cummax"
    )
    done.expect(
        1, "faults that its PyTorch release is not known to have, in atan2.", "to the CPU:\n  cummax, erfinv"
    )
    assert (done.cell["target"], done.cell["complete"]) == ("toy-toy_one-strict", True)
    assert list(done.verdicts.values()).count("new") > 2500
    assert done.cell["fingerprint"]["lacks_float64"] == "this device silently computes float64 as float32"


def test_what_a_device_lacks_or_never_computes_gets_no_verdict(workspace):
    workspace.suite(
        PRODUCT,
        """
        @case(dtypes="float64")
        def wide(t):
            return t.randn(9).exp()

        @case
        def widens(t):
            return t.randn(9).double().exp()

        @case
        def no_kernel(t):
            return t.randn(9).sinh()

        @case
        def leaves_at_once(t):
            return t.randn(9).cpu().exp()

        @case
        def comes_back(t):
            return t.randn(9).exp().cpu()

        @case
        def forgets_the_device(t):
            return t.randn(9) + torch.ones(9)

        @case
        def has_a_neighbour(t):
            raise RuntimeError("toy out of memory. Tried to allocate 20.00 MiB")
        """,
    )
    done = workspace("validate", *TOY, TOY_FLOAT64="raises", TOY_MISSING="sinh").expect(
        1, "ran out of memory"
    )
    assert done.verdicts == {
        **dict.fromkeys(["product", "comes_back"], "new"),
        **dict.fromkeys(["wide[float64]", "widens", "no_kernel", "leaves_at_once"], "skipped"),
        "forgets_the_device": "error",
    }
    assert [case["id"] for case in done.cell["unjudged"]] == ["mine::has_a_neighbour[float32]"]


def test_a_device_has_its_own_goldens_and_explain_finds_its_wrong_operator(workspace):
    workspace.suite(GELU)
    workspace("update-golden", *TOY).expect(0, "toy-toy_one-strict  1 added")
    done = workspace("run", *TOY, TOY_FAULTS="gelu").expect(1)
    workspace("explain", done.folder, "gelu", TOY_FAULTS="gelu").expect(0, "aten.gelu")
    (script,) = done.folder.rglob("reproduce.py")
    healthy = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (healthy.returncode, "on toy" in healthy.stdout) == (0, True), healthy.stderr


def test_the_probe_gives_the_row_for_an_unknown_arithmetic(workspace):
    workspace.suite(PRODUCT)
    row = "{architecture: toy*, precision: strict, matmul_bits: 11}"
    workspace("validate", *TOY, TOY_BITS="11").expect(3, "its matmul keeps 11", row)
    workspace.write("golden/tolerances.yaml", f"arithmetic:\n  - {row}\n")
    assert workspace("validate", *TOY, TOY_BITS="11").expect(0).verdicts == {"product": "new"}


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--device", "npu"], 3, "name that with --import"),
        (["--device", "xpu:1"], 2, "a type with no index"),
        (["--device", "rocm"], 2, "torch calls that device 'cuda'"),
        (["--device", "npu", "--import", "absent.py"], 2, "neither a module's name nor a Python file"),
    ],
)
def test_a_device_that_is_not_there_is_no_pass(workspace, arguments, code, message):
    workspace.suite(PRODUCT)
    workspace("validate", "--python", sys.executable, *arguments).expect(code, message)


@pytest.mark.parametrize("name", ["meta", "mps", "xpu"])
def test_a_device_that_torch_only_knows_by_name_runs_no_case(name):
    warns_always = torch.is_warn_always_enabled()
    assert name in open_device(name).obstacle()
    torch.set_warn_always(warns_always)


def test_the_precision_modes_drive_ascends_own_switches(monkeypatch):
    npu = types.SimpleNamespace(
        **{n: types.SimpleNamespace(allow_hf32=n == "conv") for n in ("matmul", "conv")}
    )
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    monkeypatch.setattr(torch, "set_warn_always", bool)
    device, threads = open_device("npu"), torch.get_num_threads()
    assert Switches(device, "default", threads).precision == "tf32conv"
    for precision, wanted in {
        "tf32": (True, True),
        "tf32conv": (False, True),
        "strict": (False, False),
    }.items():
        with (switches := Switches(device, precision, threads)).preserved():
            switches.reset(0)
            assert (npu.matmul.allow_hf32, npu.conv.allow_hf32) == wanted


def test_a_mode_that_the_device_has_no_switch_for_is_refused():
    cell, found = (
        Cell("", precision="tf32conv"),
        Fingerprint(device="xpu", architecture="xpu", precision="tf32"),
    )
    assert "has no mode tf32conv" in next(wrong_precision(cell, found, Arithmetic(11, 11)))


def test_each_backends_warning_of_a_fallback_is_understood(tmp_path):
    (tmp_path / "cases.log").write_bytes(
        b"x.py:3: UserWarning: The operator 'aten::nonzero' is not currently supported on the MPS backend "
        b"and will fall back to run on the CPU.\n\xff\n"
        b"The operator 'aten::cholesky.out on the XPU backend is falling back to run on the CPU.\n"
        b"[W610 Fallback.cpp:250] Warning: CAUTION: The operator 'torchvision::nms' is not currently "
        b"supported on the NPU backend and will fall back to run on the CPU.\n"
        b"The operator 'aten::sinh' is not currently implemented for the MPS device.\n"
    )
    assert fallbacks_in(tmp_path) == ["cholesky", "nonzero", "torchvision::nms"]
