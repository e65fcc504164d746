"""A few seconds of what every model relies on, forward and backward.

Activations are smooth, since a gradient jumps wherever rounding moves a value across a ReLU's zero.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from goldmatrix import Context, case, skip

BOTH = ["float32", "bfloat16"]


def with_gradients(t: Context, y: Tensor, **inputs: Tensor) -> dict[str, Tensor]:
    # A random incoming gradient: with ones, the gradient of a normalisation is zero.
    gradients = torch.autograd.grad(y, list(inputs.values()), t.randn(y.shape))
    return {"y": y, **{f"d{name}": gradient for name, gradient in zip(inputs, gradients)}}


def leaf(t: Context, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return t.randn(*shape, mean=mean, std=std).requires_grad_()


@case(dtypes=BOTH, params={"size": [(16, 32, 24), (17, 33, 9)]})
def matmul(t: Context, size: tuple[int, int, int]) -> object:
    """Aligned sizes reach tensor cores; odd ones reach the tails of kernels."""
    rows, depth, columns = size
    a, b = leaf(t, rows, depth), leaf(t, depth, columns)
    return with_gradients(t, a @ b, a=a, b=b)


@case(dtypes=BOTH)
def deep_matmul(t: Context) -> object:
    """Long enough to be split over threads or blocks."""
    return t.randn(16, 8192) @ t.randn(16, 8192).t()


@case(dtypes=BOTH)
def batched_matmul(t: Context) -> object:
    return torch.baddbmm(t.randn(3, 16, 8), t.randn(3, 16, 40), t.randn(3, 40, 8), beta=0.5, alpha=0.25)


@case(dtypes=BOTH, params={"stride": [1, 2]})
def conv2d(t: Context, stride: int) -> object:
    x, weight, bias = leaf(t, 2, 8, 7, 7), leaf(t, 8, 8, 3, 3, std=0.125), leaf(t, 8)
    return with_gradients(
        t, functional.conv2d(x, weight, bias, stride, padding=1), x=x, weight=weight, bias=bias
    )


@case(dtypes=BOTH)
def depthwise_conv1d(t: Context) -> object:
    x, weight = leaf(t, 2, 8, 37), leaf(t, 8, 1, 5)
    return with_gradients(t, functional.conv1d(x, weight, padding=2, groups=8), x=x, weight=weight)


@case(dtypes=BOTH)
def pointwise_conv3d(t: Context) -> object:
    """A 1×1×1 kernel, which libraries hand to their matrix product."""
    return functional.conv3d(t.randn(2, 16, 4, 4, 4), t.randn(8, 16, 1, 1, 1), t.randn(8))


@case(dtypes=BOTH)
def conv_transpose2d(t: Context) -> object:
    return functional.conv_transpose2d(t.randn(2, 8, 5, 5), t.randn(8, 4, 3, 3), stride=2, padding=1)


@case(dtypes=BOTH)
def layer_norm(t: Context) -> object:
    x, weight, bias = leaf(t, 6, 100), leaf(t, 100, mean=1, std=0.1), leaf(t, 100)
    return with_gradients(t, functional.layer_norm(x, (100,), weight, bias), x=x, weight=weight, bias=bias)


@case
def layer_norm_far_from_zero(t: Context) -> object:
    """A variance taken as E[x²] - E[x]² cancels here."""
    return functional.layer_norm(t.randn(4, 512, mean=300, std=0.5), (512,))


@case(dtypes=BOTH)
def batch_norm(t: Context) -> object:
    norm, x = t.module(nn.BatchNorm2d(6)), leaf(t, 4, 6, 5, 5, mean=1)
    outputs = with_gradients(t, norm(x), x=x, weight=norm.weight, bias=norm.bias)
    return {**outputs, "running_mean": norm.running_mean, "running_var": norm.running_var}


@case(dtypes=BOTH)
def group_norm(t: Context) -> object:
    norm, x = t.module(nn.GroupNorm(2, 8)), leaf(t, 2, 8, 6, 6)
    return with_gradients(t, norm(x), x=x, weight=norm.weight)


@case(dtypes=BOTH)
def sums(t: Context) -> object:
    x = t.rand(300, 257)
    return {"rows": x.sum(1), "columns": x.sum(0), "mean": x.mean()}


@case
def long_sum(t: Context) -> object:
    """Long enough to be split over threads."""
    x = t.randn(4, 250_000, mean=0.5)
    return {"sum": x.sum(), "norm": x.norm(dim=1), "var": x.var(1), "dot": x[0] @ x[1]}


@case(dtypes=BOTH)
def softmax(t: Context) -> object:
    x = leaf(t, 5, 131, std=2)
    return with_gradients(t, x.softmax(-1), x=x)


@case(dtypes=BOTH)
def cross_entropy(t: Context) -> object:
    logits = leaf(t, 12, 50, std=2)
    return with_gradients(t, functional.cross_entropy(logits, t.randint(0, 50, (12,))), logits=logits)


@case(params={"size": [5, 8]})
def bicubic(t: Context, size: int) -> object:
    """At its own size, an image must come back as it is."""
    return functional.interpolate(t.randn(3, 2, 5, 5), (size, size), mode="bicubic", align_corners=False)


@case(dtypes=["int64"])
def integers(t: Context) -> object:
    x = t.randint(-(2**40), 2**40, (9, 67))
    return {"sum": x.sum(1), "cumsum": x[0].cumsum(0), "sorted": x[1].sort()[0], "argmax": x.argmax(1)}


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention, in operators that every release has."""
    scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(-1) @ v


@case(dtypes=BOTH)
def attention(t: Context) -> object:
    q, k, v = (leaf(t, 1, 2, 12, 16) for _ in range(3))
    return with_gradients(t, attend(q, k, v), q=q, k=k, v=v)


@case(dtypes=BOTH)
def fused_attention(t: Context) -> object:
    if not hasattr(functional, "scaled_dot_product_attention"):
        skip("scaled_dot_product_attention came with torch 2.0")
    q, k, v = (leaf(t, 1, 2, 12, 16) for _ in range(3))
    return with_gradients(t, functional.scaled_dot_product_attention(q, k, v, is_causal=True), q=q, k=k, v=v)


@case(dtypes=BOTH)
def cnn(t: Context) -> object:
    first, last = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.Linear(32, 10)
    middle = [
        nn.BatchNorm2d(8),
        nn.GELU(),
        nn.Conv2d(8, 8, 3, stride=2, padding=1),
        nn.Tanh(),
        nn.AvgPool2d(2),
    ]
    net, x = t.module(nn.Sequential(first, *middle, nn.Flatten(), last)), leaf(t, 4, 3, 8, 8)
    return with_gradients(t, net(x), x=x, first=first.weight, last=last.weight)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).view(*x.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        x = x + self.out(attend(q, k, v).transpose(1, 2).flatten(2))
        y: Tensor = x + self.mlp(x)
        return y


@case(dtypes=BOTH)
def transformer(t: Context) -> object:
    embedding, first = nn.Embedding(20, 16), Block(16, heads=2)
    net = t.module(nn.Sequential(embedding, first, Block(16, heads=2), nn.LayerNorm(16), nn.Linear(16, 20)))
    return with_gradients(t, net(t.randint(0, 20, (2, 10))), embedding=embedding.weight, qkv=first.qkv.weight)
