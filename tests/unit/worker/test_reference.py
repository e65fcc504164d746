"""A reference computes in float64, whatever dtypes its case asks for."""

import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.distributions import Bernoulli
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from support.in_process import RecordedCase

TABLE = torch.linspace(0.5, 2, 64)


def norm(x):
    wide = x.to(torch.float32)
    return (wide * wide.square().mean(-1, keepdim=True).rsqrt()).exp().to(x.dtype)


def with_gradient(t):
    x = t.randn(8, 64).requires_grad_()
    return torch.autograd.grad(norm(x), x, t.randn(8, 64))


def own_layer(t):
    torch.manual_seed(0)
    layer = nn.Linear(64, 8)
    layer(t.randn(4, 64).float()).exp().sum().backward()
    return layer.weight.grad


NARROW = {
    "float": ("float32", lambda t: t.randn(64).float().exp()),
    "a norm in bfloat16": ("bfloat16", lambda t: norm(t.randn(8, 64))),
    "a norm in float64": ("float64", lambda t: norm(t.randn(8, 64))),
    "its gradient": ("float16", with_gradient),
    "the nominal dtype": ("bfloat16", lambda t: t.randn(64).to(t.nominal_dtype).exp()),
    "a region in half": (
        "float32",
        lambda t: (t.randn(8, 64).half() @ t.randn(64, 8, std=0.1).half()).exp().float(),
    ),
    "a factory": ("float32", lambda t: torch.linspace(-1, 1, 64).exp()),
    "a list": ("float32", lambda t: torch.tensor([0.1, 0.2, 0.3]).exp()),
    "an array": ("float32", lambda t: torch.from_numpy(np.float32([0.1, 0.2])).exp()),
    "integers": ("float32", lambda t: (t.randint(1, 9, 64) / 7).exp()),
    "a constant of the module": ("float32", lambda t: TABLE.exp() * t.randn(64)),
    "a layer that t never saw": ("float32", own_layer),
    "a buffer": ("float32", lambda t: torch.empty(64).copy_(t.randn(64)).exp()),
    "a product of two dtypes": ("float32", lambda t: t.randn(8, 64) @ TABLE.exp()),
}


@pytest.mark.filterwarnings("ignore:(?s).*verriding")
@pytest.mark.parametrize("name", NARROW)
def test_a_narrow_kernel_is_not_its_own_reference(name):
    dtype, function = NARROW[name]
    assert RecordedCase(function, dtype).verdict() == "new"
    library = torch.library.Library("aten", "IMPL")
    library.impl("exp", lambda x: (x.expm1() + 1) * (1 if x.dtype == torch.float64 else 1.3), "CPU")
    try:
        assert RecordedCase(function, dtype).verdict() == "failed"
    finally:
        library._destroy()


def test_code_that_asks_for_its_dtype_sees_float64():
    def faulty(x):
        return x * (2 if x.dtype == torch.float32 else 1)

    def backward(t):
        x = t.randn(64).requires_grad_()
        y = x.exp()
        y.register_hook(lambda gradient: faulty(gradient.float()).to(gradient.dtype))
        return torch.autograd.grad(y.sum(), x)

    for function in (
        lambda t: faulty(t.randn(64).float()),
        lambda t: faulty(torch.empty(9).fill_(3)),
        backward,
    ):
        assert RecordedCase(function, "float32").verdict() == "failed"


def bits(t):
    return ((t.randn(64).float().view(torch.int32) >> 16) << 16).view(torch.float32)


def in_place(t):
    total = torch.empty(64).zero_()
    return torch.mul(total.add_(t.randn(64)).exp_(), 3, out=torch.empty(0))


@functools.cache
def cached_table():
    return (torch.arange(4096.0) * 0.7).sin()


def seeded_weights(t):
    torch.manual_seed(0)
    return t.module(nn.Linear(8, 8), keep_weights=True)(t.randn(4, 8).float().to(t.dtype))


def dual(t):
    with forward_ad.dual_level():
        x = forward_ad.make_dual(t.randn(9), t.randn(9))
        return forward_ad.unpack_dual((x * t.randn(9)).sin().relu()).tangent


def checkpointed(t):
    x = t.randn(4, 64).requires_grad_()
    checkpoint(norm, x, use_reentrant=False).backward(t.randn(4, 64))
    return x.grad


def scaled(t):
    layer, scaler = t.module(nn.Linear(8, 4)), torch.amp.GradScaler("cpu")
    optimiser = torch.optim.SGD(layer.parameters(), lr=0.1)
    scaler.scale(layer(t.randn(8, 8)).square().mean()).backward()
    scaler.step(optimiser)
    scaler.update()
    return layer.weight.detach().clone()


HONEST = {
    "the bits of a float": bits,
    "in place": in_place,
    "a cached table": lambda t: cached_table() * t.randn(4096),
    "seeded weights": seeded_weights,
    "a softmax's dtype": lambda t: functional.softmax(t.randn(8, 64), -1, dtype=torch.float32),
    "what a cast loses": lambda t: (x := t.randn(64)) - x.half().to(x.dtype) + x,
    "quantised": lambda t: torch.quantize_per_tensor(t.randn(64).float(), 2**-5, 0, torch.qint8).dequantize(),
    "forward mode": dual,
    "an epsilon": lambda t: functional.rms_norm(t.randn(4, 64, std=1e-3).float(), [64]),
    "finfo": lambda t: (x := t.randn(64).float().relu()).clamp_min(torch.finfo(x.dtype).tiny).log(),
    "nan_to_num": lambda t: (1 / t.randn(64).float().relu()).nan_to_num().log(),
    "halves that end in NumPy": lambda t: (t.randn(8, 64).half() @ t.randn(64, 8).half()).float().numpy(),
    "a check that noise trips": lambda t: Bernoulli(probs=(t.randn(64) * 10).float().sigmoid()).logits,
    "a checkpoint": checkpointed,
    "a gradient scaler": scaled,
    "jacfwd": lambda t: torch.func.jacfwd(lambda x: (x @ x.T).tanh())(t.randn(3, 2)),
    "hessian": lambda t: torch.func.hessian(lambda x: (x.cos() * x).sum())(t.randn(5)),
}


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("name", HONEST)
def test_what_a_case_really_asks_for_passes(name):
    recorded = RecordedCase(HONEST[name], "float32")
    assert (recorded.verdict(), recorded.verdict(scaled_by=1.2), recorded.is_rerun) == (
        "new",
        "failed",
        False,
    )
