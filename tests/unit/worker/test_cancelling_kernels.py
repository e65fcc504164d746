"""Correct results that cancel inside a kernel pass, and still fail when they are a little wrong."""

import pytest
import torch

from support.in_process import RecordedCase


def complex_values(t, mean=0.0):
    return torch.complex(t.randn(500, mean=mean), t.randn(500, mean=mean))


@pytest.mark.parametrize(
    "function",
    [
        lambda t: complex_values(t).abs(),
        lambda t: torch.view_as_real(complex_values(t).sgn()),
        lambda t: torch.view_as_real(complex_values(t, 3000) * complex_values(t, 3000)),
        lambda t: torch.view_as_real(complex_values(t) / complex_values(t)),
        lambda t: torch.blackman_window(200, dtype=t.dtype),
        lambda t: torch.nn.functional.binary_cross_entropy(t.rand(99, low=0.1), t.tensor([1.0] * 99)),
    ],
    ids=["abs", "sgn", "mul", "div", "window", "labels of one"],
)
def test_rounding_passes_and_a_fault_fails(function):
    recorded = RecordedCase(function, "float32")
    assert (recorded.verdict(), recorded.verdict(1.0001)) == ("new", "failed")
