"""A first run stops measuring once the outputs pass limits that the envelope's can only exceed."""

import pytest
import torch
from torch import nn

from support.in_process import RecordedCase


def block(t):
    layer = t.module(nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True))
    y = layer(t.randn(2, 12, 32))
    y.backward(t.randn(y.shape))
    return y, layer.linear1.weight.grad


HEALTHY = {
    "exp": lambda t: t.randn(64, std=3).exp(),
    "matmul": lambda t: t.randn(16, 256) @ t.randn(256, 16),
    "block": block,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_bound_never_exceeds_its_envelope(name):
    recorded = RecordedCase(HEALTHY[name], "float32")
    bound = recorded.bound()
    assert bound.spreads.keys() == recorded.outputs.keys()
    for output, (sigma, freedom, _) in bound.spreads.items():
        whole = recorded.envelope.spreads[output]
        assert (sigma.data <= whole.sigma.data).all()
        assert freedom >= whole.freedom


def centred_sum(t):
    x = t.randn(8, 64)
    return (x - x.mean(1, keepdim=True)).sum(1)


MEANINGLESS = {
    "terms that cancel": ("float32", centred_sum),
    "zeros by luck": ("float32", lambda t: (x := t.randn(8, 64)).sum(1) - x.flip(1).flip(1).sum(1)),
    "a sign by luck": ("float32", lambda t: ((x := t.randn(64)).sum() - x.sum() * 1).sign() + 0 * x[0]),
    "digits that are lost": ("bfloat16", lambda t: (t.randn(64) + 300) - 300),
}


@pytest.mark.parametrize("name", MEANINGLESS)
def test_an_output_that_rounding_makes_meaningless_gets_its_whole_envelope(name):
    recorded = RecordedCase(MEANINGLESS[name][1], MEANINGLESS[name][0])
    assert (recorded.bound(), recorded.verdict()) == (None, "inconclusive")


def test_a_wrong_result_gets_no_bound():
    def scaled(t):
        return block(t)[0] * (1 if t.dtype == torch.float64 else 1.00002)

    recorded = RecordedCase(scaled, "float32")
    assert (recorded.bound(), recorded.verdict()) == (None, "failed")
