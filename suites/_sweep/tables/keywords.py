"""Keywords that models leave at their defaults, and that have code of their own."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from _sweep.autodiff import Array, plain, primitive
from _sweep.operands import constant, data, indices, weights
from _sweep.table import SINGLE, each, family
from _sweep.tables import convolutions, resampling
from _sweep.tables.common import IMAGES, ROWS, length, softplus, variance, without
from _sweep.tables.indexing import TABLES, scatter_add, scattering
from _sweep.tables.losses import LOGITS, known_chance

FILLED = without(ROWS, "empty")


def by_frequency(table: Array, index: Array) -> Array:
    """The same values, with each row's gradient divided by the number of its lookups."""
    counts = np.bincount(index.ravel(), minlength=len(table)).clip(1)[:, None]
    return primitive(table, plain(table), lambda g: g / counts)


def renormed(table: Array, index: Array) -> Array:
    lengths = length(table, 1, True)
    return np.where(lengths > 0.5, table * 0.5 / (lengths + 1e-7), table)[index]


def bag_of_maxima(table: Array, index: Array) -> Array:
    found = table[index]
    return np.take_along_axis(found, plain(found).argmax(1)[:, None], 1)[:, 0]


def lookups(rows: int, width: int, count: int, **_: Any) -> dict[str, Any]:
    return {"table": data(rows, width), "index": indices(3, count, below=rows)}


def scatter_mean(x: Array, index: Array, source: Array, dim: int, include_self: bool) -> Array:
    counts = scatter_add(np.zeros(x.shape), index, np.ones(source.shape), dim)
    is_own = include_self | (counts == 0)
    return scatter_add(x * is_own, index, source, dim) / (counts + is_own)


def conv_same(x: Array, weight: Array, bias: Array) -> Array:
    """An even kernel is padded more at the end."""
    return convolutions.conv(np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 1)]), weight[..., :2, :2], bias)


def conv_transpose_padded(x: Array, weight: Array, bias: Array) -> Array:
    return convolutions.conv_transpose(x, weight, bias, stride=2)[..., 1:, 1:]


def at_flat_index(name: str) -> Any:
    return lambda x: x.reshape(-1)[getattr(torch, name)(x).reshape(1)]


rare = family(
    operands=lambda *shape, **_: {"x": data(*shape)}, sizes=FILLED, values=["normal"], dtypes=SINGLE
)
LOOKUPS = {"operands": lookups, "sizes": without(TABLES, "long")}
KERNELS = {"sizes": without(convolutions.SIZES, "empty", "pixel")}

OPERATORS = [
    rare(
        "embedding_by_frequency",
        lambda table, index: by_frequency(table, index)[index],
        call=lambda table, index: functional.embedding(index, table, scale_grad_by_freq=True),
        **LOOKUPS,
    ),
    rare(
        "embedding_bag_by_frequency",
        lambda table, index: by_frequency(table, index)[index].sum(1),
        call=lambda table, index: functional.embedding_bag(index, table, mode="sum", scale_grad_by_freq=True),
        **LOOKUPS,
    ),
    rare(
        "embedding_max_norm",
        renormed,
        call=lambda table, index: functional.embedding(index, table.clone(), max_norm=0.5),
        forms="",
        **LOOKUPS,
    ),
    rare(
        "embedding_bag_max",
        bag_of_maxima,
        call=lambda table, index: functional.embedding_bag(index, table, mode="max"),
        selects=True,
        **LOOKUPS,
    ),
    rare(
        "embedding_bag_padded",
        lambda table, index: (table[index] * (index != 0)[..., None]).sum(1),
        call=lambda table, index: functional.embedding_bag(index, table, mode="sum", padding_idx=0),
        since="1.9",
        **LOOKUPS,
    ),
    rare(
        "scatter_reduce_mean",
        scatter_mean,
        call=lambda x, index, source, dim, **rest: x.scatter_reduce(dim, index, source, "mean", **rest),
        operands=lambda *shape, dim, **_: scattering(True, False)(*shape, dim=dim),
        options={"with_self": {"dim": 0, "include_self": True}, "without": {"dim": 2, "include_self": False}},
        since="1.12",
    ),
    rare(
        "index_add_scaled",
        lambda x, index, source: scatter_add(x, index, source * -1.5, 1),
        call=lambda x, index, source: x.index_add(1, index, source, alpha=-1.5),
        operands=lambda *shape: scattering(False, False)(*shape, dim=1),
        since="1.9",
    ),
    rare(
        "conv2d_same",
        conv_same,
        call=lambda x, weight, bias: functional.conv2d(x, weight[..., :2, :2], bias, padding="same"),
        operands=lambda *size: convolutions.operands(2, False, *size, padding=1),
        since="1.9",
        **KERNELS,
    ),
    rare(
        "conv_transpose2d_padded",
        conv_transpose_padded,
        call=lambda x, weight, bias: functional.conv_transpose2d(x, weight, bias, 2, 1, output_padding=1),
        operands=lambda *size: convolutions.operands(2, True, *size, padding=1),
        **KERNELS,
    ),
    rare(
        "avg_pool2d_divisor",
        lambda x: resampling.weighted(x, resampling.sliding(2, 2)) * (4 / 3),
        call=lambda x: functional.avg_pool2d(x, 2, divisor_override=3),
        sizes=without(IMAGES, "empty", "pixel"),
    ),
    rare("var_biased", lambda x: variance(x, -1), call=lambda x: x.var(-1, False), values=("normal", "far")),
    rare(
        "sort_stable",
        lambda x: np.argsort(x, -1, kind="stable"),
        call=lambda x: x.sort(dim=-1, stable=True)[1],
        dtypes=("int64", "uint8"),
        forms="",
        since="1.9",
    ),
    rare("argmax_flat", lambda x: x.max().reshape(1), call=at_flat_index("argmax"), forms=""),
    rare("argmin_flat", lambda x: x.min().reshape(1), call=at_flat_index("argmin"), forms=""),
    rare(
        "round_decimals",
        lambda x, decimals: np.round(x * 1.0, decimals),
        call="round",
        operands=lambda *shape, **_: {"x": weights(*shape, std=300)},
        options=each("decimals", hundreds=-2),
        forms="out",
        elementwise=True,
        since="1.11",
    ),
    rare(
        "logits_with_pos_weight",
        lambda x, target, share: (share * target * softplus(-x) + (1 - target) * softplus(x)).mean(),
        call=lambda x, target, share: functional.binary_cross_entropy_with_logits(
            x, target, pos_weight=share
        ),
        operands=lambda n, c: {
            "x": data(n, c),
            "target": known_chance(n, c),
            "share": constant(weights(c, mean=2, std=0.25)),
        },
        sizes=without(LOGITS, "tall", "long"),
    ),
    rare(
        "kl_div_log_target",
        lambda x, target: (np.exp(target) * (target - x)).sum(),
        call=lambda x, target: functional.kl_div(x, target, reduction="sum", log_target=True),
        operands=lambda *shape: {"x": data(*shape), "target": constant(weights(*shape))},
        elementwise=True,
    ),
]
