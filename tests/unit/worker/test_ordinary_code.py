"""Code as models have it: random draws, masks, float8 and fake quantisation."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from support.in_process import RecordedCase


def with_dropout(t):
    net = t.module(nn.Sequential(nn.Linear(32, 64), nn.Dropout(0.3), nn.GELU(), nn.Linear(64, 8)))
    y = net(t.randn(16, 32))
    y.backward(t.randn(y.shape))
    return y, net[0].weight.grad


def seeded_in_its_dtype(t):
    torch.manual_seed(3)
    return nn.Linear(32, 32, dtype=t.dtype)(torch.randn(20, 32, dtype=t.dtype)).tanh()


def sampled(t):
    logits = t.randn(16, 32) @ t.randn(32, 10, std=0.2)
    return logits.gather(1, logits.softmax(1).multinomial(1))


DRAWING = {
    "dropout": with_dropout,
    "a GPU's dropout": lambda t: torch.native_dropout(t.randn(16, 32).exp(), 0.25, True)[0].sum(1),
    "dropout in attention": lambda t: functional.scaled_dot_product_attention(
        *t.randn(3, 1, 2, 8, 16), None, 0.2
    ),
    "seeded weights": seeded_in_its_dtype,
    "kept weights": lambda t: t.module(nn.Linear(32, 32), keep_weights=True)(t.randn(4, 32)),
    "noise": lambda t: (x := t.randn(64)) + torch.randn_like(x) * 0.1,
    "a computed mean": lambda t: torch.normal(t.randn(64).exp(), t.rand(64, low=1, high=2)),
    "a shuffle": lambda t: t.randn(32, 16)[torch.randperm(32)[:8]].sum(0),
    "a sample": sampled,
    "a mask that seldom drops": lambda t: (
        (x := t.randn(2, 64)).exp() * (torch.rand(2, 1, dtype=x.dtype) < 0.999)
    ),
    "rrelu": lambda t: functional.rrelu(t.randn(64) * 1.3, training=True, inplace=True).exp(),
    "a beta distribution": lambda t: (
        t.randn(64) * torch.distributions.Beta(2.0, 3.0).sample([64]).to(t.dtype)
    ).exp(),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", DRAWING)
def test_a_reference_is_given_what_the_case_drew(name, dtype):
    recorded = RecordedCase(DRAWING[name], dtype)
    assert (bool(recorded.draws), recorded.returns_draws) == (True, False)
    assert (recorded.verdict(), recorded.verdict(1.0001 if dtype == "float32" else 1.15)) == ("new", "failed")


def test_a_draw_hides_no_fault_in_what_scales_it():
    def wrong_mean(t):
        return torch.normal(t.randn(64).exp() * (1 if t.dtype == torch.float64 else 1.01), 1.0)

    assert RecordedCase(wrong_mean, "float32").verdict() == "failed"


def test_draws_that_no_output_depends_on_are_not_kept():
    def encoder(t):
        layer = nn.TransformerEncoderLayer(16, 2, 16, 0.0)  # the encoder copies it
        return t.module(nn.TransformerEncoder(layer, 1, enable_nested_tensor=False))(t.randn(4, 2, 16))

    assert RecordedCase(encoder, "float32").draws == ""


@pytest.mark.parametrize("function", [lambda t: torch.randn(64), lambda t: t.rand(4, 10).multinomial(1) + 1])
def test_a_case_that_returns_only_its_draws_is_noticed(function):
    assert RecordedCase(function, "float32").returns_draws


@pytest.mark.filterwarnings("ignore:(?s).*verriding")
def test_a_mask_with_the_wrong_odds_fails():
    library = torch.library.Library("aten", "IMPL")
    library.impl(
        "bernoulli_.float", lambda x, p=0.5, generator=None: x.copy_(torch.rand(x.shape) < p / 2), "CPU"
    )
    try:
        with pytest.raises(AssertionError, match=r"should keep 70\.0%"):
            RecordedCase(with_dropout, "float32")
    finally:
        library._destroy()


def hidden(t):
    return (t.randn(96, 64) @ t.randn(64, 96, std=0.125)).tanh() * 3


def scaled_product(t):
    a, b = hidden(t).to(torch.float8_e4m3fn), t.randn(32, 96).to(torch.float8_e4m3fn).T
    return torch._scaled_mm(a, b, torch.tensor(0.5), torch.tensor(0.25), out_dtype=torch.float32)


def quantised_with_gradient(t):
    x = hidden(t).detach().requires_grad_()
    y = torch.fake_quantize_per_tensor_affine(x, 0.03, 3, -64, 63)
    return y, *torch.autograd.grad(y, x, t.randn(x.shape))


def per_channel(t):
    scales, zeros = torch.linspace(0.02, 0.05, 96), torch.zeros(96, dtype=torch.int32)
    return torch.fake_quantize_per_channel_affine(hidden(t).float(), scales, zeros, 1, -128, 127)


def routed(t):
    weights, experts = hidden(t)[:, :16].softmax(1).topk(4, sorted=False)
    return (t.randn(16, 8)[experts] * weights[..., None]).sum(1)


JUMPING = {
    "experts in any order": routed,
    "e4m3": lambda t: hidden(t).to(torch.float8_e4m3fn),
    "e5m2": lambda t: hidden(t).to(torch.float8_e5m2),
    "a float8 operand": lambda t: hidden(t).to(torch.float8_e4m3fn).to(t.dtype) @ t.randn(96, 8),
    "a scaled product": scaled_product,
    "fake quantisation": quantised_with_gradient,
    "for each channel": per_channel,
    "by hand": lambda t: ((hidden(t) * 4).round() / 4) @ t.randn(96, 8),
    "floor": lambda t: (hidden(t) * 2).floor(),
    "where": lambda t: torch.where((x := hidden(t)) > 0.4, x + 5, -x),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", JUMPING)
def test_a_jump_neither_fails_a_right_result_nor_hides_a_wrong_one(name, dtype):
    recorded = RecordedCase(JUMPING[name], dtype)
    assert (recorded.verdict(), recorded.is_rerun) == ("new", False)
    assert recorded.verdict(1.0001 if dtype == "float32" else 1.06) == "failed"


def test_a_cast_to_float8_that_truncates_fails():
    def truncating(t):
        x = hidden(t)
        if t.dtype == torch.float32:
            x = (x.view(torch.int32) & -(1 << 20)).view(torch.float32)
        return x.to(torch.float8_e4m3fn)

    assert RecordedCase(truncating, "float32").verdict() == "failed"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_row_that_is_masked_throughout_as_in_a_padded_batch(dtype):
    def attention(t):
        scores = t.randn(8, 16) @ t.randn(16, 8, std=0.25)
        mask = torch.full_like(scores, torch.finfo(scores.dtype).min).triu()
        return functional.softmax(scores + mask, -1, dtype=torch.float32).to(scores.dtype) @ t.randn(8, 16)

    recorded = RecordedCase(attention, dtype)
    assert (recorded.verdict(), recorded.verdict(1.1)) == ("new", "failed")


def channels_of_many_sizes(t, layer):
    return layer(t.randn(2, 6, 12, 12), t.tensor([1e3, 1.0, 1e-3, 1e3, 1.0, 1e3]))


TINY_BESIDE_LARGE = {
    "a convolution": lambda x, s: functional.conv2d(
        x, (x[0, :, :3, :3] * s.view(6, 1, 1, 1)).flip(1), padding=1
    ),
    "a batch norm": lambda x, s: functional.batch_norm(x, None, None, s, None, True),
    "a layer norm": lambda x, s: functional.layer_norm(x.movedim(1, -1), [6], s).movedim(-1, 1),
}


@pytest.mark.parametrize("name", TINY_BESIDE_LARGE)
def test_a_wrong_channel_shows_beside_far_larger_ones(name):
    def spoiled(values):
        values[:, 1] *= 1.001
        return values

    recorded = RecordedCase(lambda t: channels_of_many_sizes(t, TINY_BESIDE_LARGE[name]), "float32")
    assert (recorded.verdict(), recorded.result(spoiled).verdict) == ("new", "failed")
