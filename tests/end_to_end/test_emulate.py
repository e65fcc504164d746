"""Cells that run with --emulate."""

import shutil

import pytest

from support.workspace import MATRIX, REPOSITORY


@pytest.fixture
def laptop(workspace):
    cells = "{gpu: [a100, t4], torch: [2.9.1, 2.13.0], cuda: 12.6, precision: [strict, tf32]}"
    workspace.write("matrix.yaml", MATRIX.replace("{cpu: native, torch: 2.13.0}", cells))
    shutil.copytree(REPOSITORY / "golden", workspace.folder / "golden")
    return workspace


def test_tf32_is_named_where_it_proves_nothing_and_where_it_is_forbidden(laptop):
    chosen = ["--gpu", "a100", "--emulate", "--suite", "smoke,invariance"]
    chosen += ["-k", "pointwise_conv3d[float32", "-k", "ill_conditioned"]
    done = laptop("run", *chosen, "--precision", "tf32").expect(3, "TF32 keeps no digit here", "Emulated: ")
    done.expect(
        3,
        "every selected case of invariance was",
        "Not selected: 1 cell for a100 (1): --emulate takes the newest release",
    )
    assert done.verdicts == {"pointwise_conv3d": "new", "ill_conditioned_product": "inconclusive"}
    assert (done.cell["target"], done.cell["emulated"]) == ("sm80-tf32-emulated", True)
    assert done.cell["fingerprint"]["probe"] == {"matmul": 11, "convolution": 11}

    leak = "import torch\nconv3d = torch.nn.functional.conv3d\n"
    leak += (
        "def leaky(*operands):\n    torch.backends.cudnn.allow_tf32 = True\n    return conv3d(*operands)\n"
    )
    laptop.suite(f"{leak}torch.nn.functional.conv3d = leaky\n@case\ndef pointwise(t):\n    return t.randn(1)")
    strict = laptop("run", *chosen[:3], "--precision", "strict", "--suite", "smoke,mine", "-k", "pointwise")
    strict.expect(1, "emulated a100 · torch 2.13.0 · strict", "this looks like TF32, which this cell forbids")
    assert strict.cases["pointwise_conv3d"]["produced"] == done.cases["pointwise_conv3d"]["produced"]


def test_an_emulated_golden_is_kept_apart_from_a_real_one(laptop):
    chosen = ["--gpu", "a100", "--precision", "tf32", "--emulate", "--suite", "smoke", "-k", "::cnn[float32"]
    before = laptop.locks()
    laptop("update-golden", *chosen).expect(0, "1 added")
    assert laptop.locks().keys() - before.keys() == {"sm80-tf32-emulated/smoke.lock"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--emulate takes a GPU"),
        (["--gpu", "a100", "--cpu", "native"], "--emulate takes a GPU"),
        (["--gpu", "t4"], "no model of the t4 (sm75)"),
    ],
)
def test_what_cant_be_emulated_is_refused(laptop, arguments, message):
    laptop("run", "--suite", "smoke", "--emulate", *arguments).expect(2, message)
