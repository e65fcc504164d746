"""The pytest plugin, in a pytest of its own."""

import os
import subprocess

import pytest

from support.gpus import A100, FAKE_GPU, machine_with
from support.workspace import PRODUCT, REPOSITORY, with_pytest


@pytest.fixture
def pytest_in(workspace):
    return with_pytest(workspace)


def test_a_gpus_goldens_follow_its_precision_switches(workspace, pytest_in):
    workspace.write(
        "test_gpu.py",
        """
        import pytest, sitecustomize, torch
        sitecustomize.install()

        @pytest.mark.parametrize("tf32", [False, True])
        def test_product(golden, tf32):
            torch.backends.cuda.matmul.allow_tf32 = tf32
            golden.check(torch.ones(2), device="cuda")
            assert torch.backends.cuda.matmul.allow_tf32 == tf32
        """,
    )
    pytest_in("--update-golden", PYTHONPATH=str(FAKE_GPU), **machine_with(A100)).expect(0, "2 added")
    assert list(workspace.locks()) == ["sm80-tf32/test_gpu.lock", "sm80-tf32conv/test_gpu.lock"]


def test_cases_share_their_goldens_with_the_command_and_stop_in_pdb(workspace, pytest_in):
    workspace.suite(
        PRODUCT,
        """
        @case(ranks=2, start="fork", reference=None)
        def spread(t):
            return t.randn(2) * t.rank

        @case
        def raises(t):
            clue = 6 * 7
            if planted() != 1:
                raise ValueError("planted")
            skip("not today")
        """,
    )
    pytest_in("suites/mine.py", "--update-golden").expect(0, "2 passed, 1 skipped", "2 added")
    pytest_in("suites/mine.py", "-k", "raises").expect(1, "1 skipped", "which proves nothing")
    workspace("run", "-k", "product", "--exact", "--require-golden").expect(0, "1 identical")
    done = subprocess.run(
        [*pytest_in.command, "suites/mine.py", "-k", "not spread", "--pdb"],
        input="p outputs['y'].shape, expected['y'].shape\nc\np 'clue', clue\nc\n",
        cwd=workspace.folder,
        env=os.environ | workspace.environment | {"PLANTED": "1.01"},
        capture_output=True,
        text=True,
    )
    for phrase in ("FAILED mine::product[float32]", "((16, 8), (16, 8))", "('clue', 42)", "2 failed"):
        assert phrase in done.stdout, done.stdout
    workspace.suite(PRODUCT)
    pytest_in("suites/mine.py").expect(1, "1 failed, 1 passed", "its suite no longer has it")


def test_a_built_in_suite_runs_by_keyword(pytest_in):
    pytest_in(REPOSITORY / "suites/smoke.py", "-k", "conv2d").expect(
        0, " passed", "deselected", "goldmatrix: "
    )


def test_loading_it_imports_nothing_heavy(workspace, pytest_in):
    workspace.write(
        "test_plain.py",
        """
        import sys

        def test_modules(golden):
            assert "goldmatrix.plugin" in sys.modules
            assert not {"torch", "boto3", "numpy", "pydantic"} & set(sys.modules)
        """,
    )
    assert "goldmatrix" not in pytest_in().expect(0, "1 passed").text


def test_a_check_needs_values_and_sees_a_common_error_in_bfloat16(workspace, pytest_in):
    workspace.write(
        "test_weak.py",
        """
        import os, pytest, torch

        def test_halves(golden):
            golden.check((torch.linspace(-3, 3, 64).sin() * float(os.environ.get("PLANTED", 1))).bfloat16())

        @pytest.mark.parametrize("allow", [(), ("empty", "nonfinite")])
        @pytest.mark.parametrize("size", [0, 3])
        def test_blank(golden, size, allow):
            golden.check(torch.full([size], torch.nan), allow=allow)
        """,
    )
    pytest_in("--update-golden").expect(1, "2 failed, 3 passed", "3 added", 'add allow="empty"')
    pytest_in(PLANTED="1.03").expect(1, "3 failed, 2 passed", "have a common sign")
    pytest_in("--golden-dir", "goldne").expect(1, "goldne doesn't exist")
