"""Matrix products, in floats and in int8."""

from __future__ import annotations

import os
from typing import Any, Callable

import numpy as np
import torch

from _sweep.autodiff import Array
from _sweep.layouts import SHRUNK
from _sweep.operands import WITH_NAN, Operand, Source, constant, data, fan_in, rigid, weights
from _sweep.table import FLOATS, SINGLE, each, family
from _sweep.tables.common import length, transposed, without
from goldmatrix import skip

# batch, rows, depth, columns
SIZES = {
    "empty": (2, 3, 0, 4),
    "one": (1, 1, 1, 1),
    "short": (2, 3, 5, 4),
    "row": (2, 1, 67, 19),
    "tail": (3, 17, 67, 9),
    "block": (2, 64, 128, 96),
    "long": (2, 4, 4104, 3),
}
LARGE = (2, 256, 4096, 256)
SCALES = {"plain": {}, "scaled": {"beta": 0.5, "alpha": -1.5}, "beta0": {"beta": 0}}


def shaped(**dimensions: str) -> Callable[..., dict[str, Operand]]:
    """Operands by the letters of their dimensions: b, m, k and n. ``c`` is the term that is added."""

    def operands(*numbers: int, beta: float = 1, **_: Any) -> dict[str, Operand]:
        shapes = {name: [numbers["bmkn".index(d)] for d in letters] for name, letters in dimensions.items()}
        found = {name: (data if name in "ac" else weights)(*shape) for name, shape in shapes.items()}
        if "c" in found:
            found["c"] = found["c"]._replace(shrinks=SHRUNK)
        if beta == 0:  # PyTorch promises to ignore it then
            found["c"] = found["c"]._replace(make=lambda _, count: np.full(count, np.nan), learned=False)
        return found

    return operands


def added(product: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    return lambda c, a, b, beta=1, alpha=1: alpha * product(a, b) + (beta * c if beta else 0)


def mv(a: Array, b: Array) -> Array:
    return (a * b).sum(-1)


def outer(a: Array, b: Array) -> Array:
    return a[:, None] * b


def int8(*shape: int) -> Operand:
    """Seven bits, as quantisers use where there is no VNNI; or all eight, for the kind "huge"."""

    def make(source: Source, count: int) -> Array:
        bound = 128 if source.kind == "huge" else 64
        return source.integers(-bound, bound, count).astype(np.int8)

    return Operand(shape, make, False)


def int_mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.is_cuda:  # cuBLASLt takes no other layout
        a, b = a.contiguous(), b.t().contiguous().t()
    elif "ONEDNN_MAX_CPU_ISA" in os.environ and (b > 63).any():
        skip("eight full bits need VNNI, which torch finds on the CPU but this cell denies to oneDNN")
    return torch._int_mm(a, b)


def int8_weight_linear(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    if x.dtype == torch.float64:  # torch has no float64 kernel for this, and the envelope needs one
        return x @ weight.t().double() * scales
    return torch._weight_int8pack_mm(x.contiguous(), weight.contiguous(), scales.contiguous())


product = family(sizes=SIZES, values=WITH_NAN, forms="backward out")
SUMMED = {"options": SCALES, "forms": "backward inplace out"}
COMPOSED = {"forms": "backward", "sizes": without(SIZES, "long", "row"), "values": ("normal", "far", "nan")}
VECTORS = without(SIZES, "row")
# CUDA wants more than 16 rows, and multiples of 8.
INT8_SIZES = {
    "short": (1, 17, 8, 8),
    "tail": (1, 19, 72, 24),
    "block": (1, 64, 128, 96),
    "long": (1, 17, 4104, 8),
}

OPERATORS = [
    product("mm", np.matmul, operands=shaped(a="mk", b="kn"), values=(*WITH_NAN, "inf"), large=LARGE),
    product("bmm", np.matmul, operands=shaped(a="bmk", b="bkn"), large=(8, 128, 2048, 128)),
    product("addmm", added(np.matmul), operands=shaped(c="mn", a="mk", b="kn"), **SUMMED),
    product("baddbmm", added(np.matmul), operands=shaped(c="bmn", a="bmk", b="bkn"), **SUMMED),
    product(
        "addbmm", added(lambda a, b: (a @ b).sum(0)), operands=shaped(c="mn", a="bmk", b="bkn"), **SUMMED
    ),
    product("mv", mv, operands=shaped(a="mk", b="k"), large=(1, 16, 131072, 1)),
    product("addmv", added(mv), operands=shaped(c="m", a="mk", b="k"), **SUMMED),
    product(
        "dot", mv, operands=shaped(a="k", b="k"), sizes=VECTORS, forms="backward", large=(1, 1, 2_000_000, 1)
    ),
    product("outer", outer, operands=shaped(a="m", b="n"), sizes=without(VECTORS, "empty", "long")),
    product(
        "addr",
        added(outer),
        operands=shaped(c="mn", a="m", b="n"),
        sizes=without(VECTORS, "empty", "long"),
        **SUMMED,
    ),
    product("matmul_folded", np.matmul, call="matmul", operands=shaped(a="bmk", b="kn")),
    product("matmul_broadcast", np.matmul, call="matmul", operands=shaped(a="mk", b="bkn"), **COMPOSED),
    product(
        "linear",
        lambda x, weight, bias: x @ transposed(weight) + bias,
        operands=lambda b, m, k, n: {"x": data(b, m, k), "weight": fan_in(n, k), "bias": weights(n)},
        forms="backward",
        large=(4, 512, 1024, 256),
    ),
    product(
        "bilinear",
        lambda x, y, weight: transposed((x @ weight * y).sum(-1)),
        operands=lambda b, m, k, n: {"x": data(m, k), "y": weights(m, n), "weight": fan_in(b, k, n)},
        **{**COMPOSED, "sizes": without(SIZES, "empty", "long", "row")},
    ),
    product(
        "einsum",
        lambda a, b: transposed(a @ transposed(b)),
        call=lambda a, b: torch.einsum("bmk,bnk->bnm", a, b),
        operands=shaped(a="bmk", b="bnk"),
        **COMPOSED,
    ),
    product(
        "tensordot",
        lambda a, b: (a @ b).sum(0),
        call=lambda a, b: torch.tensordot(a, b, ([0, 2], [0, 1])),
        operands=shaped(a="bmk", b="bkn"),
        **COMPOSED,
    ),
    product(
        "cross",
        lambda a, b, dim: np.roll(a * np.roll(b, -1, dim) - np.roll(a, -1, dim) * b, -1, dim),
        operands=lambda b, m, k, n, dim: {"a": data(m, k, 3), "b": rigid(weights(m, k, 3))},
        options=each("dim", last=2),
        sizes=without(VECTORS, "long", "empty"),
    ),
    product(
        "cdist",
        lambda a, b: length(a[:, :, None] - b[:, None], -1),
        operands=lambda b, m, k, n: {"a": data(b, m, k), "b": rigid(weights(b, n, k))},
        sizes={**without(VECTORS, "long", "empty"), "block": (2, 40, 32, 48)},
        dtypes=SINGLE,
        values=("normal", "far"),
        forms="backward",
    ),
    product(
        "int8_mm",
        lambda a, b: a.astype(np.int64) @ b.astype(np.int64),
        call=int_mm,
        operands=lambda _, m, k, n: {"a": int8(m, k), "b": int8(k, n)},
        sizes=INT8_SIZES,
        dtypes=["int8"],
        values=("normal", "huge"),
        forms="",
        since="2.4",
    ),
    product(
        "int8_weight_linear",
        lambda x, weight, scales: x @ weight.T * scales,
        call=int8_weight_linear,
        operands=lambda _, m, k, n: {
            "x": data(m, 2 * k),
            "weight": int8(n, 2 * k),
            "scales": constant(weights(n, mean=2.0**-10, std=2.0**-13)),
        },
        sizes=INT8_SIZES,
        dtypes=FLOATS,
        has_float64=False,
        values=("normal", "far"),
        forms="",
        since="2.9",
    ),
]
