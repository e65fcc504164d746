"""Attention, with every kind of mask."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from _sweep.autodiff import Array
from _sweep.operands import Operand, Source, constant, data, fan_in, weights
from _sweep.table import each, family
from _sweep.tables.common import softmax, transposed, without

# batch, heads, queries, keys, width
SIZES = {
    "one": (1, 1, 1, 2, 8),
    "short": (1, 2, 5, 7, 8),
    "decode": (2, 2, 1, 37, 16),
    "tail": (2, 2, 19, 35, 24),
    "block": (1, 2, 128, 128, 64),
    "long": (1, 1, 9, 1100, 16),
}


def allowed(*shape: int, hidden: float | None = None) -> Operand:
    """Every query sees some key, though not always one of the first. ``hidden`` makes the mask additive."""

    def make(source: Source, count: int) -> Array:
        seen = (source.uniform(count) < 0.7).reshape(shape)
        seen[..., ::2, : shape[-1] // 2] = False  # as left padding does, which can hide a whole block
        seen[..., -1] = True
        return seen if hidden is None else np.where(seen, 0.0, hidden)

    return Operand(shape, make, False, True)


def operands(batch: int, heads: int, queries: int, keys: int, width: int, kind: str) -> dict[str, Operand]:
    shared = (batch, heads, keys, width)
    masks = {
        "boolean": allowed(queries, keys),
        "padding": allowed(batch, 1, 1, keys),
        "infinite": allowed(batch, heads, queries, keys, hidden=-math.inf),
        "bias": constant(weights(1, heads, queries, keys))._replace(shrinks=("column",)),
        "blind": Operand((queries, keys), lambda _, count: np.arange(count) >= keys, False, True),
    }
    q = data(batch, heads * (1 + (kind == "grouped")), queries, width)
    return {
        "q": q,
        "k": weights(*shared),
        "v": weights(*shared),
        **({"mask": masks[kind]} if kind in masks else {}),
    }


def attend(q: Array, k: Array, v: Array, mask: Array = None, kind: str = "") -> Array:
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ transposed(k) * (0.25 if kind == "scaled" else 1 / math.sqrt(q.shape[-1]))
    if kind == "causal":
        mask = np.tri(*scores.shape[-2:], dtype=bool)
    if kind == "blind":  # a query that sees no key gives zeros
        return softmax(scores) @ v * mask.any(-1, keepdims=True)
    if mask is not None:
        scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    return softmax(scores) @ v


def aligned(x: Any) -> Any:
    """CUDA's fused kernels take any tensor whose last stride is 1, and fault if its rows are not aligned."""
    if x is None or not x.is_cuda or x.stride(-1) != 1:
        return x
    crooked = x.data_ptr() % 16 or any(stride % 8 for stride in x.stride()[:-1])
    return x.clone(memory_format=torch.contiguous_format) if crooked else x


def fused(q: Any, k: Any, v: Any, mask: Any = None, kind: str = "") -> Any:
    keywords: Any = {
        "causal": {"is_causal": True},
        "scaled": {"scale": 0.25},
        "grouped": {"enable_gqa": True},
    }
    y = functional.scaled_dot_product_attention(*map(aligned, (q, k, v, mask)), **keywords.get(kind, {}))
    if y.requires_grad:
        y.register_hook(aligned)
    return y


def layer_operands(
    batch: int, heads: int, queries: int, keys: int, width: int, kind: str
) -> dict[str, Operand]:
    masks = {
        "boolean": allowed(queries, keys),
        "padding": allowed(batch, keys),
        "bias": constant(weights(queries, keys)),
    }
    return {
        "x": data(queries, batch, 2 * width),
        "memory": weights(keys, batch, 2 * width),
        "inward": fan_in(6 * width, 2 * width),
        "outward": fan_in(2 * width, 2 * width),
        **({"mask": masks[kind]} if kind in masks else {}),
    }


def layer(
    x: Array, memory: Array, inward: Array, outward: Array, mask: Array = None, kind: str = ""
) -> Array:
    def heads(tokens: Array, part: int) -> Array:
        projected = tokens @ transposed(inward.reshape(3, *outward.shape)[part])
        return np.moveaxis(projected.reshape(*tokens.shape[:2], 2, -1), 0, 2)

    y = attend(
        heads(x, 0), heads(memory, 1), heads(memory, 2), mask[:, None, None] if kind == "padding" else mask
    )
    return np.moveaxis(y, 2, 0).reshape(x.shape) @ transposed(outward)


def call_layer(x: Any, memory: Any, inward: Any, outward: Any, mask: Any = None, kind: str = "") -> Any:
    # Here a true element hides a key.
    masks = {
        "key_padding_mask" if kind == "padding" else "attn_mask": ~mask
        if kind in ("boolean", "padding")
        else mask
    }
    return functional.multi_head_attention_forward(
        x, memory, memory, len(outward), 2, inward, None, None, None, False, 0.0, outward, None, **masks
    )[0]


attention = family(operands=operands, call=fused, sizes=SIZES, values=("normal", "tiny", "nan"))
FEWER = without(SIZES, "long", "decode")

OPERATORS = [
    attention(
        "scaled_dot_product_attention",
        attend,
        options=each(
            "kind",
            **{kind: kind for kind in ("unmasked", "causal", "boolean", "padding", "infinite", "bias")},
        ),
        since="2.0",
        large=(1, 2, 1024, 1024, 64),
    ),
    attention(
        "attention_scaled",
        attend,
        options=each("kind", scaled="scaled"),
        sizes=FEWER,
        values=("normal", "huge"),
        since="2.1",
    ),
    attention(
        "attention_grouped",
        attend,
        options=each("kind", grouped="grouped"),
        sizes=FEWER,
        values=["normal"],
        since="2.5",
    ),
    attention(
        "attention_blind_row",
        attend,
        options=each("kind", blind="blind"),
        sizes=FEWER,
        values=["normal"],
        since="2.5",
    ),
    attention(
        "multi_head_attention",
        layer,
        call=call_layer,
        operands=layer_operands,
        options=each("kind", **{kind: kind for kind in ("unmasked", "boolean", "padding", "bias")}),
        sizes={**FEWER, "block": (2, 2, 64, 64, 32)},
        values=["normal"],
    ),
]
