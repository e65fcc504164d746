"""Normalisation layers."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from _sweep.autodiff import Array
from _sweep.operands import WITH_NAN, Operand, constant, data, weights
from _sweep.table import each, family
from _sweep.tables.common import IMAGES, ROWS, length, variance, without

EPSILON = 1e-5
PLANES = {**IMAGES, "long": (2, 2, 100, 103)}
LARGE = (16, 4, 256, 256)


def affine(*shape: int, axis: int = 1, **_: Any) -> dict[str, Operand]:
    return {"x": data(*shape), "weight": weights(shape[axis], mean=1, std=0.25), "bias": weights(shape[axis])}


def with_statistics(*shape: int, **_: Any) -> dict[str, Operand]:
    running = {"mean": weights(shape[1]), "var": weights(shape[1], mean=1, std=0.125)}
    return {**affine(*shape), **{name: constant(operand) for name, operand in running.items()}}


def standardised(x: Array, dim: Any) -> Array:
    return (x - x.mean(dim, keepdims=True)) / np.sqrt(variance(x, dim, keepdims=True) + EPSILON)


def by_channel(values: Array, x: Array) -> Array:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def batch_norm(x: Array, weight: Array, bias: Array, mean: Array, var: Array, training: bool) -> Array:
    weight, bias = by_channel(weight, x), by_channel(bias, x)
    if not training:
        return (x - by_channel(mean, x)) / np.sqrt(by_channel(var, x) + EPSILON) * weight + bias
    others, count = (0, *range(2, x.ndim)), x.size / len(mean)
    return {
        "y": standardised(x, others) * weight + bias,
        "mean": 0.9 * mean + 0.1 * x.mean(others),
        "var": 0.9 * var + 0.1 * variance(x, others) * count / (count - 1),
    }


def call_batch_norm(x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool) -> Any:
    if not training:
        return functional.batch_norm(x, mean, var, weight, bias)
    mean, var = mean.clone(), var.clone()
    return {"y": functional.batch_norm(x, mean, var, weight, bias, True), "mean": mean, "var": var}


def groups_of(x: Array, channels_each: int) -> int:
    """The number of groups whose size divides the channels, and is at most ``channels_each``."""
    return int(
        x.shape[1] // next(n for n in range(min(channels_each, x.shape[1]), 0, -1) if x.shape[1] % n == 0)
    )


def group_norm(x: Array, weight: Array, bias: Array, channels_each: int = 1) -> Array:
    groups = groups_of(x, channels_each)
    y = standardised(x.reshape(len(x), groups, int(np.prod(x.shape[1:])) // groups), -1).reshape(x.shape)
    return y * by_channel(weight, x) + by_channel(bias, x)


def local_response_norm(x: Array, size: int, alpha: float) -> Array:
    squares = np.pad(x * x, [(0, 0), (size // 2, size // 2), (0, 0), (0, 0)])
    return x / (1 + alpha / size * sum(squares[:, i : i + x.shape[1]] for i in range(size))) ** 0.75


norm = family(operands=affine, values=WITH_NAN)
BATCH = {
    "call": call_batch_norm,
    "operands": with_statistics,
    "options": each("training", train=True, eval=False),
}
TOKENS = {**without(ROWS, "one"), "short": (2, 1, 7), "tall": (1003, 5, 8), "long": (1, 2, 20011)}

OPERATORS = [
    norm("batch_norm", batch_norm, sizes=without(PLANES, "empty"), large=LARGE, **BATCH),
    norm(
        "batch_norm_1d",
        batch_norm,
        sizes={"one": (7, 1), "short": (5, 3), "tail": (9, 67), "block": (256, 160), "tall": (10007, 4)},
        never=[{"option": "train", "grad": "expanded"}],  # every gradient cancels
        large=(500_000, 4),
        **BATCH,
    ),
    norm(
        "batch_norm_3d",
        batch_norm,
        sizes={"one": (1, 1, 3, 4, 5), "tail": (2, 35, 2, 3, 5), "block": (2, 32, 8, 8, 10)},
        **BATCH,
    ),
    norm(
        "instance_norm",
        group_norm,
        call=lambda x, weight, bias: functional.instance_norm(x, weight=weight, bias=bias),
        sizes=without(PLANES, "empty", "pixel"),
        large=(2, 4, 512, 512),
    ),
    norm(
        "group_norm",
        group_norm,
        call=lambda x, weight, bias, channels_each: functional.group_norm(
            x, groups_of(x, channels_each), weight, bias
        ),
        options=each("channels_each", groups=8, whole=1000),
        sizes=PLANES,
        large=(2, 16, 256, 256),
    ),
    norm(
        "layer_norm",
        lambda x, weight, bias: standardised(x, -1) * weight + bias,
        call=lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
        operands=lambda *shape: affine(*shape, axis=-1),
        sizes=TOKENS,
        large=(16, 2048, 64),
    ),
    norm(
        "layer_norm_plain",
        lambda x: standardised(x, (1, 2)),
        call=lambda x: functional.layer_norm(x, x.shape[1:]),
        operands=lambda *shape: {"x": data(*shape)},
        sizes=without(TOKENS, "tall"),
        large=(2, 1024, 1024),
    ),
    norm(
        "rms_norm",
        lambda x, weight: x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * weight,
        call=lambda x, weight: functional.rms_norm(x, list(weight.shape), weight, EPSILON),
        operands=lambda *shape: without(affine(*shape, axis=-1), "bias"),
        sizes=TOKENS,
        since="2.4",
    ),
    norm(
        "local_response_norm",
        local_response_norm,
        operands=lambda *shape, **_: {"x": data(*shape)},
        options={"": {"size": 3, "alpha": 0.5}},
        sizes=without(IMAGES, "empty"),
        values=("normal", "nan"),
    ),
    norm(
        "weight_norm",
        lambda v, g: v * g / length(v, (1, 2), True),
        call=lambda v, g: torch._weight_norm(v, g, 0),
        operands=lambda *shape: {"v": data(*shape), "g": weights(shape[0], 1, 1)},
        sizes=without(ROWS, "empty", "one"),
    ),
]
