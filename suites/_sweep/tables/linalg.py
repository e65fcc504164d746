"""Solvers and factorisations, on matrices that are well conditioned.

A factor is only defined up to signs, so it is normalised, or judged by the product that it gives back.
"""

from __future__ import annotations

import math
from typing import Any, Callable

import numpy as np
import torch

from _sweep.autodiff import Array, plain, primitive
from _sweep.operands import Operand, Source, data
from _sweep.table import SINGLE, each, family
from _sweep.tables.common import transposed, without

# batch, order, columns on the right
SIZES = {"empty": (0, 3, 2), "one": (1, 1, 1), "short": (2, 3, 2), "tail": (3, 11, 5), "block": (2, 72, 40)}


def near_identity(*shape: int, then: Callable[[Array], Array] = np.asarray) -> Operand:
    def make(source: Source, count: int) -> Array:
        noise = source.normal(count).reshape(shape) / (5 * math.sqrt(shape[-2]))
        return np.ldexp(
            then(np.eye(shape[-2], shape[-1]) + noise), {"huge": 20, "tiny": -20}.get(source.kind, 0)
        )

    return Operand(shape, make, True, True)


def symmetric(a: Array) -> Array:
    return (a + transposed(a)) / 2


def matrix(then: Callable[[Array], Array] = np.asarray, with_right: bool = False, extra_rows: int = 0) -> Any:
    def operands(batch: int, order: int, columns: int, **_: Any) -> dict[str, Operand]:
        found = {"a": near_identity(batch, order + extra_rows, order, then=then)}
        return {**found, "b": data(batch, order + extra_rows, columns)} if with_right else found

    return operands


def pivoting(a: Array) -> Array:
    return np.roll(a, 1, -2)


def inverse(a: Array) -> Array:
    y = np.linalg.inv(plain(a))
    return primitive(a, y, lambda g: -transposed(y) @ g @ transposed(y))


def log_determinant(a: Array) -> Array:
    return primitive(
        a, np.linalg.slogdet(plain(a))[1], lambda g: g[:, None, None] * transposed(inverse(plain(a)))
    )


def pseudo_inverse(a: Array) -> Array:
    return inverse(transposed(a) @ a) @ transposed(a)


def qr(a: Array) -> dict[str, Array]:
    r = transposed(np.linalg.cholesky(transposed(a) @ a))
    return {"y": a @ inverse(r), "r": r}


def call_qr(a: Any) -> dict[str, Any]:
    q, r = torch.linalg.qr(a)
    signs = r.diagonal(0, -2, -1).sign()
    return {"y": q * signs[:, None], "r": r * signs[..., None]}


def call_svd(a: Any) -> dict[str, Any]:
    u, s, v = torch.svd(a)
    return {"y": s, "product": u * s[:, None] @ v.transpose(1, 2)}


def call_eigh(a: Any) -> dict[str, Any]:
    values, vectors = torch.linalg.eigh(a)
    return {"y": values, "product": vectors * values[:, None] @ vectors.transpose(1, 2)}


def matrix_exp(a: Array) -> Array:
    total = term = np.eye(a.shape[-1])
    for power in range(1, 30):
        term = term @ a / power
        total = total + term
    return total


solver = family(operands=matrix(pivoting), sizes=SIZES, dtypes=SINGLE, values=("normal", "huge", "tiny"))
FACTORS = {"forms": "", "sizes": without(SIZES, "empty")}
UNSCALED = {"values": ["normal"]}

OPERATORS = [
    solver("inverse", inverse, forms="backward out", large=(1, 512, 1)),
    solver(
        "solve",
        lambda a, b: inverse(a) @ b,
        call="linalg.solve",
        operands=matrix(pivoting, True),
        forms="backward out",
        since="1.8",
    ),
    solver(
        "solve_triangular",
        lambda a, b, upper: inverse(np.triu(a) if upper else np.tril(a)) @ b,
        call="linalg.solve_triangular",
        operands=matrix(with_right=True),
        options=each("upper", upper=True, lower=False),
        forms="backward out",
        since="1.11",
    ),
    solver(
        "cholesky",
        np.linalg.cholesky,
        call="linalg.cholesky",
        operands=matrix(symmetric),
        forms="out",
        since="1.8",
        large=(1, 512, 1),
    ),
    solver(
        "cholesky_solve",
        lambda a, b: inverse(a @ transposed(a)) @ b,
        call=lambda a, b: torch.cholesky_solve(b, a),
        operands=matrix(np.tril, True),
        forms="",
    ),
    solver("det", lambda a: np.linalg.slogdet(plain(a))[0] * np.exp(log_determinant(a)), **UNSCALED),
    solver(
        "slogdet",
        lambda a: {"y": log_determinant(a), "sign": np.linalg.slogdet(plain(a))[0]},
        call=lambda a: dict(zip(["sign", "y"], torch.slogdet(a))),
    ),
    solver("pinverse", pseudo_inverse, operands=matrix(extra_rows=3), **FACTORS),
    solver(
        "lstsq",
        lambda a, b: pseudo_inverse(a) @ b,
        call=lambda a, b: torch.linalg.lstsq(a, b, driver="gels")[0],
        operands=matrix(with_right=True, extra_rows=3),
        since="1.9",
        **FACTORS,
    ),
    solver("qr", qr, call=call_qr, operands=matrix(extra_rows=3), since="1.8", **FACTORS),
    solver(
        "svd",
        lambda a: {"y": np.linalg.svd(a, compute_uv=False), "product": a},
        call=call_svd,
        operands=matrix(extra_rows=3),
        **FACTORS,
    ),
    solver(
        "eigh",
        lambda a: {"y": np.linalg.eigvalsh(a), "product": a},
        call=call_eigh,
        operands=matrix(symmetric),
        since="1.8",
        **FACTORS,
    ),
    solver("matrix_exp", matrix_exp, sizes=FACTORS["sizes"], **UNSCALED),
    solver("matrix_power", lambda a, n: a @ a @ a, options=each("n", cube=3), **UNSCALED),
]
