"""A real torch 1.7.1 on Python 3.8, against the shipped goldens, which 2.13.0 recorded."""

import sys

import numpy as np
import pytest

from goldmatrix.portable import tensors
from goldmatrix.worker.cases.context import Context
from goldmatrix.worker.cases.random_stream import rounded
from support import stacks
from support.gpus import A100, machine_with
from support.workspace import PRODUCT

pytestmark = pytest.mark.compat

# Its bfloat16 matrix product, which convolution uses too, sums in bfloat16.
NARROW_SUMS = {"deep_matmul[bfloat16]", "conv2d[bfloat16,stride=1]", "conv2d[bfloat16,stride=2]"}
NARROW_SUMS |= {
    "matmul[bfloat16,size=16x32x24]",
    "matmul[bfloat16,size=17x33x9]",
    "pointwise_conv3d[bfloat16]",
}


@pytest.fixture(scope="module")
def python():
    return stacks.torch_1_7_1()


def test_its_bugs_are_named_and_its_healthy_cases_pass(workspace, python):
    (workspace.folder / "matrix.yaml").unlink()
    done = workspace("validate", "--python", python, "--suite", "smoke")
    done.expect(0, "faults of its PyTorch release affect you", "(products-in-half)")
    failed = {name for name, verdict in done.verdicts.items() if verdict == "known"}
    # The norm of a long row is just past its limit with some instruction sets, and just within with others.
    assert failed - {"long_sum"} == {"layer_norm_far_from_zero", "bicubic[float32,size=5]", *NARROW_SUMS}
    others = {name: verdict for name, verdict in done.verdicts.items() if name not in failed}
    assert set(others.values()) == {"identical", "close", "skipped"}
    assert [name for name in others if others[name] == "skipped" and "bfloat16" not in name] == [
        "fused_attention"
    ]
    assert done.cell["fingerprint"]["python"].startswith("3.8.")

    # The deep product's failure is no false alarm: a loop that sums in bfloat16 gives its very bits.
    t = Context("smoke::deep_matmul[bfloat16]", "bfloat16", "cpu")
    a, b = (t.randn(16, 8192).float().numpy() for _ in range(2))
    total = np.zeros((16, 16), np.float32)
    for k in range(8192):
        total = rounded(total + rounded(np.outer(a[:, k], b[:, k]), "bfloat16"), "bfloat16")
    digest = done.cases["deep_matmul[bfloat16]"]["produced"]["digest"]
    outputs, _ = tensors.read(tensors.path_in(done.folder / "tensors", digest))
    assert np.array_equal(outputs["output"].values(), total.ravel())


def test_without_stored_envelopes_it_uses_the_fixed_tolerance_and_says_so(workspace, python):
    workspace.suite(PRODUCT)
    workspace("update-golden", "--python", python).expect(0, "1 added")
    workspace("validate", "--python", python, PLANTED="1.000001").expect(0, "1 close", "fixed rule")
    assert workspace("validate", "--python", python, PLANTED="1.001").expect(1).verdicts == {
        "product": "failed"
    }


def test_float32_in_a_case_is_not_its_own_reference(workspace, python):
    workspace.suite("""
        @case(params={"how": ["cast", "factory"], "gain": [1, 2]})
        def narrow(t, how, gain):
            x = t.randn(8).float() if how == "cast" else torch.linspace(0, 1, 8, dtype=torch.float32)
            angles = torch.arange(4088, 4096).float() * torch.linspace(0.3, 1, 8)
            return x.exp() * (gain if x.dtype == torch.float32 else 1) + angles.cos()
    """)
    assert (
        list(workspace("validate", "--python", python).expect(1).verdicts.values()) == ["new", "failed"] * 2
    )


def test_a_cuda_build_that_cant_use_the_gpu_never_passes_on_the_cpu(workspace, python):
    workspace.suite(PRODUCT)
    workspace.environment |= machine_with(A100)
    workspace("validate", "--python", python).expect(
        3, "built for a GPU, but can't use this machine's", "Found no NVIDIA driver"
    )
    workspace("validate", "--python", python, "--gpu", "a100").expect(3, "Found no NVIDIA driver")


def test_an_old_release_never_sets_a_reference_that_a_newer_one_can(workspace, python):
    workspace.write(
        "matrix.yaml",
        f"""
        suites: mine
        matrix: [{{cpu: generic, torch: 1.7.1}}, {{cpu: native, torch: 2.13.0}}]
        runners: {{old: {{cpu: generic, python: "{python}"}}, new: {{python: "{sys.executable}"}}}}
        """,
    )
    same_size = "@case\ndef same_size(t):\n    return interpolate(t.randn(3, 2, 5, 5), 5, mode='bicubic')"
    workspace.suite("from torch.nn.functional import interpolate", same_size, PRODUCT)
    workspace("update-golden").expect(1, "REFUSED mine::same_size[float32]  x86-generic-strict")
    before = workspace.entries("reference")["mine::product[float32]"]

    workspace.suite(PRODUCT.replace("planted()", "(planted())"))
    workspace("update-golden", "--cpu", "generic").expect(0, "1 unchanged")
    after = workspace.entries("reference")["mine::product[float32]"]
    assert after == before | {"source": after["source"]} != before


def test_the_sweep_finds_its_bugs_with_no_golden_and_no_envelope(workspace, python):
    kinds = {
        "layer_norm_plain[float32,size=tail,values=far": "known",
        "layer_norm_plain[float32,size=tail,values=normal": "new",
        "interpolate_bicubic[float32,option=same,size=short,values=normal": "known",
        "baddbmm[float32,option=beta0,size=empty": "known",
        "::sum[bfloat16,option=outer,size=tall,values=far": "known",
        "fmod[float32,size=tail,values=wide,form=forward": "known",
        # As far from zero, and as ill-conditioned, but right: the rough envelope lets it pass.
        "instance_norm[float32,size=tail,values=far,form=forward]": "new",
        "adaptive_max_pool2d[float32,option=uneven,size=empty": "skipped",
    }
    chosen = [part for kind in kinds for part in ("-k", kind)]
    cases = workspace("validate", "--python", python, "--suite", "ops", *chosen).expect(0).cell["cases"]
    assert {kind: {case["verdict"] for case in cases if kind in case["id"]} for kind in kinds} == {
        kind: {verdict} for kind, verdict in kinds.items()
    }


def test_without_an_envelope_tf32_excuses_only_a_case_that_has_a_product(workspace, python):
    workspace.write("golden/tolerances.yaml", "arithmetic: [{matmul_bits: 11}]")
    workspace.suite(PRODUCT, "@case\ndef total(t):\n    return t.rand(16, 64).sum(1) * planted()")
    workspace("update-golden", "--python", python).expect(0, "2 added")
    done = workspace("validate", "--python", python, PLANTED="1.003").expect(1)
    assert done.verdicts == {"product": "close", "total": "failed"}


def test_explain_names_the_module_where_there_are_no_dispatch_modes(workspace, python):
    workspace.suite("""
        from torch import nn

        @case
        def far(t):
            net = t.module(nn.Sequential(nn.Linear(32, 512), nn.Sequential(nn.LayerNorm(512), nn.Tanh())))
            net[0].bias.data += 300
            return net(t.randn(4, 32))
    """)
    workspace("update-golden").expect(0)
    workspace("validate", "--python", python).expect(1)
    done = workspace("explain", "runs/latest", "far").expect(
        0, "torch 2.13.0+cpu → 1.7.1", "fails in this cell"
    )
    done.expect(0, "The first module that goes wrong\n  Sequential.1.0 (LayerNorm), at suites/mine.py:")
