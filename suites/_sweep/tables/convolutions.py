"""Convolutions in one to three dimensions, plain and transposed, and their im2col."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, Sequence

import numpy as np

from _sweep.autodiff import Array, scatter_sum
from _sweep.operands import Operand, data, fan_in, weights
from _sweep.table import Operator, family
from _sweep.tables.common import IMAGES, transposed

# batch, channels in, channels out, positions
SIZES = {
    "empty": (0, 4, 4, 36),
    "one": (1, 1, 8, 64),
    "pixel": (2, 4, 4, 1),
    "short": (1, 3, 2, 27),
    "tail": (2, 19, 17, 45),
    "block": (4, 32, 32, 216),
}
OPTIONS: dict[str, dict[str, int]] = {
    "plain": {"padding": 1},
    "pointwise": {},
    "strided": {"padding": 1, "stride": 2},
    "dilated": {"padding": 2, "dilation": 2},
    "grouped": {"padding": 1, "groups": 2},
    "depthwise": {"padding": 1, "groups": 18},
}


def operands(
    dimensions: int, is_transposed: bool, *size: int, padding: int = 0, groups: int = 1, **_: int
) -> dict[str, Operand]:
    batch, inward, outward, positions = size
    inward, outward = (1, 1) if groups > 2 else (-(-inward // groups), -(-outward // groups))
    side = round(positions ** (1 / dimensions))
    space = [side + axis * (side > 1) for axis in range(dimensions)]  # unequal, so that a swap shows
    kernel = [3 if padding else 1] * dimensions
    channels = (inward * groups, outward) if is_transposed else (outward * groups, inward)
    x = data(batch, inward * groups, *space)
    return {"x": x, "weight": fan_in(*channels, *kernel), "bias": weights(outward * groups)}


def windows(space: Sequence[int], kernel: Sequence[int], stride: int, dilation: int) -> Array:
    """Flat positions, by the place in the kernel and then the place of the window."""
    counts = [(size - dilation * (k - 1) - 1) // stride + 1 for size, k in zip(space, kernel)]
    starts = np.indices(counts) * stride
    places = itertools.product(*map(range, kernel))
    return np.stack(
        [np.ravel_multi_index([s + dilation * p for s, p in zip(starts, place)], space) for place in places]
    )


def gathered(x: Array, kernel: Sequence[int], stride: int, padding: int, dilation: int) -> Array:
    x = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * len(kernel))
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:]))[
        :, :, windows(x.shape[2:], kernel, stride, dilation)
    ]


def scattered(
    columns: Array, space: Sequence[int], kernel: Sequence[int], stride: int, padding: int, dilation: int
) -> Array:
    """Undoes ``gathered``, and adds up where windows overlap. ``columns`` is batch, channel, anything."""
    padded, planes = [size + 2 * padding for size in space], columns.shape[:2]
    places = np.arange(math.prod(planes)).reshape(*planes, 1) * math.prod(padded)
    places = places + windows(padded, kernel, stride, dilation).ravel()
    total = scatter_sum(columns.reshape(places.shape), places, [*planes, *padded])
    return total[(..., *(slice(padding, padding + size) for size in space))]


def conv(
    x: Array,
    weight: Array,
    bias: Array,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
) -> Array:
    columns = gathered(x, weight.shape[2:], stride, padding, dilation)
    space, depth = columns.shape[3:], math.prod(weight.shape[1:])
    y = weight.reshape(groups, -1, depth) @ columns.reshape(len(x), groups, depth, math.prod(space))
    return y.reshape(len(x), len(weight), *space) + bias.reshape(-1, *[1] * len(space))


def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
) -> Array:
    kernel, inward, positions = weight.shape[2:], len(weight) // groups, math.prod(x.shape[2:])
    columns = transposed(weight.reshape(groups, inward, -1)) @ x.reshape(len(x), groups, inward, positions)
    space = [(n - 1) * stride + dilation * (k - 1) + 1 - 2 * padding for n, k in zip(x.shape[2:], kernel)]
    columns = columns.reshape(len(x), len(bias), math.prod(kernel) * positions)
    return scattered(columns, space, kernel, stride, padding, dilation) + bias.reshape(-1, *[1] * len(space))


def unfold(x: Array, kernel_size: int, padding: int, stride: int = 1) -> Array:
    columns = gathered(x, [kernel_size] * 2, stride, padding, 1)
    return columns.reshape(len(x), math.prod(columns.shape[1:3]), math.prod(columns.shape[3:]))


def fold(x: Array, output_size: Sequence[int], kernel_size: int) -> Array:
    area = kernel_size**2
    return scattered(
        x.reshape(len(x), x.shape[1] // area, area * x.shape[2]), output_size, [kernel_size] * 2, 1, 0, 1
    )


def convolution(dimensions: int, is_transposed: bool, **own: Any) -> Operator:
    # No NaN: Winograd and FFT may rightly spread one over a whole tile.
    return Operator(
        f"conv{'_transpose' * is_transposed}{dimensions}d",
        conv_transpose if is_transposed else conv,
        functools.partial(operands, dimensions, is_transposed),
        SIZES,
        options=OPTIONS,
        **own,
    )


columns = family(sizes=IMAGES, values=("normal", "nan"))

OPERATORS = [
    convolution(1, False),
    convolution(2, False, large=(8, 32, 32, 2304)),
    convolution(3, False),
    *(convolution(dimensions, True) for dimensions in (1, 2, 3)),
    columns(
        "unfold",
        unfold,
        operands=lambda *shape, **_: {"x": data(*shape)},
        options={"": {"kernel_size": 3, "padding": 1, "stride": 2}},
    ),
    columns(
        "fold",
        fold,
        operands=lambda n, c, *_, **__: {"x": data(n, 4 * c, 20)},
        options={"": {"output_size": (5, 6), "kernel_size": 2}},
    ),
]
