"""A float64 run follows the decisions that another run made at a ReLU, a max-pool or a top-k."""

import math

import pytest
import torch

from goldmatrix.portable.arithmetic import Arithmetic
from goldmatrix.worker.cases.context import Context
from goldmatrix.worker.cases.outputs import capture
from goldmatrix.worker.reference.branches import Branches, RecordingMode
from goldmatrix.worker.reference.replay import replayed


@pytest.mark.parametrize(
    "branch_point",
    [
        torch.abs,
        torch.nn.functional.leaky_relu,
        lambda x: torch.nn.functional.hardtanh(x, -0.7, 0.3),
        lambda x: torch.nn.functional.hardswish(x * 8),
        lambda x: x.clamp(min=0.1),
        lambda x: torch.nn.functional.adaptive_max_pool2d(x[None], 20),
        lambda x: x.max(1).values,
        lambda x: x.topk(3).values,
    ],
)
def test_each_kind_of_branch_point_is_replayed(branch_point):
    def gradient(mode, reference):
        t = Context("jumps", "bfloat16", "cpu", reference=reference)
        with mode:
            x = t.randn(200, 200, std=0.2).requires_grad_()
            y = branch_point((x * 1.1 + t.randn(200, 200, std=0.2) * 1.3).tanh())
            return capture(torch.autograd.grad(y.sum(), x)[0])

    seen = Branches()
    found = gradient(RecordingMode(seen), False)["output"].values()
    exact = gradient(torch.enable_grad(), True)["output"].values()
    replay = replayed(
        lambda mode: gradient(mode, True), "bfloat16", Arithmetic(), capture(seen.decisions), [math.inf]
    )
    assert replay.accepted > 0 == replay.refused
    assert abs(found - exact).max() > 5 * abs(found - exact - replay.shifts["output"].values()).max()


def test_the_noise_of_masked_rows_excuses_no_wrong_choice_in_the_others():
    def choices(mode, reference):
        t = Context("jumps", "float32", "cpu", reference=reference)
        with mode:
            scores = t.randn(32, 8) @ t.randn(8, 8) * (1 if reference else -1)
            return capture((scores + t.tensor([[-2e8]] * 16 + [[0.0]] * 16)).argmax(-1))

    seen = Branches()
    choices(RecordingMode(seen), False)
    replay = replayed(
        lambda mode: choices(mode, True), "float32", Arithmetic(), capture(seen.decisions), [math.inf]
    )
    assert (replay.refused, replay.shifts["output"].data[16:].any()) == (16, False)
