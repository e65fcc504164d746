"""What people expect to make no difference. PyTorch promises few of these bit for bit.

So each way must lie within the envelope of the first, and the size of its difference is a figure.
"""

from __future__ import annotations

import math
from typing import Any, Callable

import _networks
import numpy as np
import torch
from _releases import is_before
from torch import Tensor, nn
from torch.nn import functional

from goldmatrix import Context, case, invariants, skip

FLOATS = ["float32", "bfloat16", "float16"]
NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "image_encoder": (_networks.VisionTransformer, (3, 32, 32)),
    "resnet": (_networks.resnet, (3, 32, 32)),
    "gpt_block": (_networks.gpt_block, (24, 64)),
    "linear": (lambda: nn.Linear(2048, 64), (2048,)),
}


@case(dtypes=FLOATS, params={"network": list(NETWORKS)})
def batch_size(t: Context, network: str) -> object:
    """The reference sees the sample alone, so one that leaks into another fails."""
    make, shape = NETWORKS[network]
    net, x = t.module(make()).eval(), t.randn(17, *shape)
    with torch.no_grad():
        return t.alike(
            alone=lambda: net(x[:1]),
            first_of_2=lambda: net(x[:2])[:1],
            first_of_17=lambda: net(x)[:1],
            last_of_17=lambda: net(x.flip(0))[-1:],
        )


def sums_of_a_corner(t: Context, a: Tensor) -> Any:
    corner = a[:100, :100]
    return t.alike(copy=corner.clone().sum, view=corner.sum, transposed=corner.t().sum)


@case(dtypes=FLOATS)
def layout_of_a_sum(t: Context) -> object:
    return sums_of_a_corner(t, t.rand(300, 300))


@case(dtypes=["int64"])
def layout_of_an_integer_sum(t: Context) -> object:
    sums = sums_of_a_corner(t, t.randint(-(2**48), 2**48, (300, 300)))
    invariants.equal(sums, "an integer sum")
    return sums


@case(dtypes=FLOATS)
def layout_of_images(t: Context) -> object:
    net: Any = t.module(_networks.resnet()).eval()
    x, last = t.randn(4, 3, 32, 32), torch.channels_last
    with torch.no_grad():
        return t.alike(
            contiguous=lambda: net(x),
            channels_last=lambda: net.to(memory_format=last)(x.contiguous(memory_format=last)),
        )


@case(dtypes=FLOATS)
def layout_of_a_product(t: Context) -> object:
    a, b = t.randn(24, 520), t.randn(520, 40)
    return t.alike(
        by_rows=lambda: a @ b,
        by_columns=lambda: a.t().contiguous().t() @ b.t().contiguous().t(),
        unaligned=lambda: functional.pad(a, (1, 0))[:, 1:] @ b,
    )


def both_orders(t: Context, a: Tensor, b: Tensor) -> object:
    return t.alike(direct=lambda: a.t() @ b, swapped=lambda: (b.t() @ a).t())


@case(dtypes=FLOATS)
def transposed_product(t: Context) -> object:
    return both_orders(t, t.randn(512, 8), t.randn(512, 256))


@case
def ill_conditioned_product(t: Context) -> object:
    """``b`` is huge along one direction, and ``a`` has no part along it. TF32 then keeps no digit.

    Both orders are equally wrong under TF32, so their agreement alone would prove nothing.
    """
    n, grid = 512, 2**14

    def integers(*shape: int) -> Any:
        # Their products are exact, so every machine makes the same inputs.
        return t.randint(-grid, grid, shape).cpu().numpy().astype(np.float64)

    u, factor, a = integers(n, 1), integers(n, n), integers(n, 6)
    unit = grid / math.sqrt(3)  # their standard deviation
    b = factor @ factor.T / (unit * unit * n) + u * u.T * (1e6 / (u * u).sum())
    a = (a - u * (u * a).sum(0) / (u * u).sum()) / unit
    return both_orders(t, t.tensor(a), t.tensor(b))


@case
def mean_of_twelve(t: Context) -> object:
    """A GPU multiplies by 1/12 where a CPU divides by 12. For these values, the last bit differs."""
    x = t.tensor(
        [
            [0.0014468701556324959, 0.19974617660045624, 0.2590259611606598, 3.7469475269317627],
            [0.027207523584365845, 0.2559516727924347, 0.1512461155653, 2.632812023162842],
            [0.1647290289402008, 0.4095090329647064, 0.24858342111110687, 0.1345278024673462],
        ]
    )
    return t.alike(mean=x.mean(), divided=x.sum() / 12, multiplied=x.sum() * (1 / 12))


def racing(t: Context, work: str) -> Callable[[], object]:
    """Work in which many threads add into one place, in an order that may change from call to call."""
    net: Any
    if work == "index_add":
        places, x = t.randint(0, 8, 20_000), t.randn(20_000, 16)
        return lambda: x.new_zeros(8, 16).index_add(0, places, x)
    if work == "embedding":
        net, x = t.module(nn.Embedding(8, 16)), t.randint(0, 8, (4, 1000))
    elif work == "convolution":
        net, x = t.module(nn.Conv2d(16, 16, 3)), t.randn(8, 16, 18, 18)
    else:
        net, x = t.module(_networks.gpt_block()), t.randn(2, 256, 64)
    incoming = t.randn(net(x).shape)
    return lambda: {k: v for k, v in _networks.gradients(net(x), incoming, net).items() if k != "y"}


WORK = {"work": ["index_add", "embedding", "convolution", "attention"]}


@case(params=WORK)
def repeats(t: Context, work: str) -> object:
    once = racing(t, work)
    return t.alike(first=once, second=once, third=once)


@case(params=WORK)
def deterministic_mode(t: Context, work: str) -> object:
    """Here the same bits are promised."""
    once = racing(t, work)

    def deterministically() -> object:
        (getattr(torch, "use_deterministic_algorithms", None) or vars(torch)["set_deterministic"])(True)
        try:
            runs = {f"run {number}": once() for number in (1, 2, 3)}
        except RuntimeError as error:
            if "CUBLAS_WORKSPACE_CONFIG" in str(error):
                skip("deterministic mode needs CUBLAS_WORKSPACE_CONFIG=:4096:8 in the cell's environment")
            if "does not have a deterministic implementation" in str(error) and is_before("1.9"):
                skip(f"this release has no deterministic {work} on this device")
            raise
        invariants.equal(runs, "in deterministic mode")
        return runs["run 1"]

    return t.alike(default=once, deterministic=deterministically)
