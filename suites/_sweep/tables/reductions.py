"""Sums, statistics, norms, scans, selection and sorting."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import torch

from _sweep.autodiff import Array, plain, primitive
from _sweep.operands import FINITE, WITH_INFINITY, WITH_NAN, Operand, data, indices, mask, nonzero, rigid
from _sweep.table import NUMBERS, SINGLE, each, family
from _sweep.tables.common import DEEP_ROWS, ROWS, length, log_softmax, shifted, softmax, variance, without

ONE_DIM = each("dim", last=-1, first=0)
ANY_DIM = each("dim", last=-1, first=0, middle=1)
MANY_DIMS = each("dim", last=-1, first=0, outer=(0, 2), all=(0, 1, 2))
SOME_DIMS = each("dim", last=-1, first=0, all=(0, 1, 2))
LARGE = (64, 16, 2048)
FILLED = without(ROWS, "empty")


def factors(*shape: int, **_: Any) -> dict[str, Operand]:
    """Near ±1, so that a product stays in range."""

    def make(source: Any, count: int) -> Array:
        values = source.normal(count)
        return source.spoiled(np.sign(values) + values / 64)

    return {"x": Operand(shape, make)}


def prod(x: Array, dim: int) -> Array:
    y = plain(x).prod(dim, keepdims=True)
    return primitive(x, y.squeeze(dim), lambda g: g.reshape(y.shape) * y / plain(x))


def cumprod(x: Array, dim: int) -> Array:
    y = plain(x).cumprod(dim)
    return primitive(x, y, lambda g: np.flip(np.flip(g * y, dim).cumsum(dim), dim) / plain(x))


def extreme(pick: Callable[..., Array]) -> Callable[..., Array]:
    """Elements that tie share the gradient."""

    def formula(x: Array, dim: Any) -> Array:
        y = pick(plain(x), dim, keepdims=True)
        won = plain(x) == y
        return primitive(x, y.squeeze(dim), lambda g: won * g.reshape(y.shape) / won.sum(dim, keepdims=True))

    return formula


def unbiased(x: Array, dim: Any) -> Array:
    count = np.float64(np.prod(np.take(x.shape, dim)))
    return variance(x, dim) * (count / (count - 1))


def logsumexp(x: Array, dim: Any) -> Array:
    x, top = shifted(x, dim)
    return np.log(np.exp(x).sum(dim)) + top.squeeze(dim)


def logcumsumexp(x: Array, dim: int) -> Array:
    x, top = shifted(x, dim)
    return np.log(np.exp(x).cumsum(dim)) + top


def ordered(x: Array, dim: int, descending: bool = False) -> Array:
    """NaN counts as the largest value."""
    order = plain(x).argsort(dim)
    return np.take_along_axis(x, np.flip(order, dim) if descending else order, dim)


def ranked(x: Array, dim: int, rank: int) -> Array:
    return np.take(ordered(x, dim), [rank], dim)


def median(x: Array, dim: int) -> Array:
    has_nan = np.isnan(plain(x).astype(float)).any(dim, keepdims=True)
    return np.where(has_nan, ranked(x, dim, -1), ranked(x, dim, (x.shape[dim] - 1) // 2))


def cummax(x: Array, dim: int) -> Array:
    best = np.maximum.accumulate(plain(x), dim)
    places = np.indices(x.shape)[dim] * ((plain(x) == best) | (plain(x) != plain(x)))
    return np.take_along_axis(x, np.maximum.accumulate(places, dim), dim)


def selecting(name: str, formula: Callable[..., Array], call: Callable[..., Any], **own: Any) -> Any:
    """Tied indices may differ, so they are judged by the values that they select."""

    def by_formula(x: Array, dim: int) -> dict[str, Array]:
        return dict.fromkeys(["y", "at_indices"], formula(x, dim))

    def by_torch(x: torch.Tensor, dim: int) -> dict[str, torch.Tensor]:
        values, places = call(x, dim)
        return {"y": values, "at_indices": x.gather(dim, places)}

    shared = {"sizes": FILLED, "dtypes": NUMBERS, "values": ("normal", "nan", "inf"), "selects": True}
    return reduction(name, by_formula, call=by_torch, **{**shared, **own})


def largest(x: Array, dim: int) -> Array:
    return np.take_along_axis(x, np.expand_dims(plain(x).argmax(dim), dim), dim)


def smallest(x: Array, dim: int) -> Array:
    return np.take_along_axis(x, np.expand_dims(plain(x).argmin(dim), dim), dim)


def half_of(x: Array, dim: int) -> int:
    return int(x.shape[dim] + 1) // 2


def boundaries(*shape: int, **_: Any) -> dict[str, Operand]:
    edges = Operand(shape[-1:], lambda source, count: np.sort(source.swept(count)), False, True)
    return {"x": data(*shape), "edges": edges}


reduction = family(operands=lambda *shape, **_: {"x": data(*shape)}, sizes=DEEP_ROWS, options=ONE_DIM)
SUMS = {"values": WITH_INFINITY, "forms": "backward out"}
# A sample variance needs two elements.
SPREADS = {"sizes": {**without(DEEP_ROWS, "empty", "one"), "short": (2, 1, 3), "long": (3, 1, 20011)}}
EXTREMES = {"sizes": without(DEEP_ROWS, "empty", "tall"), "options": SOME_DIMS, "dtypes": NUMBERS}
EXPONENTS = ("normal", "far", "huge", "nan", "inf", "masked")
OUT = {"forms": "backward out"}
COUNTS = {"sizes": ROWS, "forms": "", "values": ["normal"]}

OPERATORS = [
    reduction("sum", lambda x, dim: x.sum(dim), options=MANY_DIMS, dtypes=NUMBERS, large=LARGE, **SUMS),
    reduction("mean", lambda x, dim: x.mean(dim), options=MANY_DIMS, large=LARGE, **SUMS),
    reduction(
        "nansum",
        lambda x, dim: np.where(np.isnan(x), 0.0, x).sum(dim),
        sizes=ROWS,
        values=("normal", "nan", "inf"),
    ),
    reduction("prod", prod, operands=factors, sizes=ROWS, values=("normal", "nan")),
    reduction("amax", extreme(np.max), values=("normal", "nan", "inf"), forms="backward out", **EXTREMES),
    reduction("amin", extreme(np.min), values=("normal", "nan", "inf"), **EXTREMES),
    reduction("var", unbiased, options=SOME_DIMS, values=WITH_NAN, large=LARGE, **SPREADS, **OUT),
    reduction(
        "std_mean",
        lambda x, dim: {"y": np.sqrt(unbiased(x, dim)), "mean": x.mean(dim)},
        call=lambda x, dim: dict(zip(["y", "mean"], torch.std_mean(x, dim))),
        forms="",
        values=WITH_NAN,
        **SPREADS,
    ),
    reduction("logsumexp", logsumexp, sizes=without(DEEP_ROWS, "empty"), values=EXPONENTS, **OUT),
    reduction(
        "norm",
        length,
        call=lambda x, dim: x.norm(2, dim),
        options=SOME_DIMS,
        values=WITH_INFINITY,
        large=LARGE,
    ),
    reduction(
        "norm_p",
        lambda x, p, dim: extreme(np.max)(abs(x), dim) if p == np.inf else (abs(x) ** p).sum(dim) ** (1 / p),
        call="norm",
        operands=lambda *shape, **_: {"x": nonzero(*shape)},
        options={name: {"p": p, "dim": -1} for name, p in {"l1": 1, "l3": 3, "max": np.inf}.items()},
        sizes=without(DEEP_ROWS, "empty", "tall"),
        values=("normal", "far", "nan"),
    ),
    reduction(
        "normalize", lambda x, dim: x / length(x, dim, True), sizes=without(ROWS, "one"), values=FINITE[:3]
    ),
    reduction(
        "cosine_similarity",
        lambda x, y, dim: (x * y).sum(dim) / length(x, dim) / length(y, dim),
        operands=lambda *shape, dim: {"x": data(*shape), "y": data(*shape)},
        sizes=without(ROWS, "one", "empty"),
        options=each("dim", last=-1),
        values=("normal", "huge", "nan"),
    ),
    reduction("softmax", softmax, call=torch.softmax, options=ANY_DIM, values=EXPONENTS, large=LARGE, **OUT),
    reduction(
        "log_softmax",
        log_softmax,
        call=torch.log_softmax,
        options=ANY_DIM,
        values=EXPONENTS,
        large=(4, 4, 131072),
        **OUT,
    ),
    reduction(
        "cumsum",
        lambda x, dim: x.cumsum(dim),
        dtypes=NUMBERS,
        values=("normal", "far", "nan", "inf"),
        forms="backward out",
        large=(2, 2, 500_000),
    ),
    reduction("cumprod", cumprod, operands=factors, sizes=ROWS, values=("normal", "nan"), **OUT),
    reduction("logcumsumexp", logcumsumexp, sizes=ROWS, values=("normal", "far", "masked"), **OUT),
    reduction(
        "any",
        lambda x, dim: x.any(dim),
        operands=lambda *shape, dim: {"x": mask(*shape)},
        dtypes=["bool"],
        **COUNTS,
    ),
    reduction(
        "all",
        lambda x, dim: x.all(dim),
        operands=lambda *shape, dim: {"x": mask(*shape)},
        dtypes=["bool"],
        **COUNTS,
    ),
    reduction(
        "count_nonzero", lambda x, dim: np.sum(x != 0, dim), options=SOME_DIMS, dtypes=NUMBERS, **COUNTS
    ),
    selecting("max", largest, lambda x, dim: x.max(dim, True)),
    selecting("min", smallest, lambda x, dim: x.min(dim, True)),
    selecting(
        "argmax", largest, lambda x, dim: (x.amax(dim, True), x.argmax(dim, True)), forms="", large=LARGE
    ),
    selecting("argmin", smallest, lambda x, dim: (x.amin(dim, True), x.argmin(dim, True)), forms=""),
    selecting("median", median, lambda x, dim: x.median(dim, True)),
    selecting(
        "kthvalue",
        lambda x, dim: ranked(x, dim, half_of(x, dim) - 1),
        lambda x, dim: x.kthvalue(half_of(x, dim), dim, True),
    ),
    selecting("cummax", cummax, lambda x, dim: x.cummax(dim)),
    selecting(
        "sort", ordered, lambda x, dim: x.sort(dim), sizes=without(DEEP_ROWS, "tall"), large=(1, 2, 500_000)
    ),
    selecting("sort_descending", lambda x, dim: ordered(x, dim, True), lambda x, dim: x.sort(dim, True)),
    selecting(
        "topk",
        lambda x, dim: np.take(ordered(x, dim, True), range(min(5, x.shape[dim])), dim),
        lambda x, dim: x.topk(min(5, x.shape[dim]), dim),
        sizes=without(DEEP_ROWS, "empty", "tall"),
        large=(4, 4, 131072),
    ),
    reduction(
        "quantile",
        lambda x, dim: np.quantile(x, 0.375, dim),
        call=lambda x, dim: torch.quantile(x, 0.375, dim),
        sizes=FILLED,
        dtypes=SINGLE,
        values=("normal", "far"),
        forms="",
    ),
    reduction(
        "unique",
        lambda x: dict(zip(["y", "counts"], np.unique(x, return_counts=True))),
        call=lambda x: dict(zip(["y", "counts"], torch.unique(x, return_counts=True))),
        options={"": {}},
        dtypes=("int64", "uint8", "float32"),
        **COUNTS,
    ),
    reduction(
        "bucketize",
        lambda x, edges, right: np.searchsorted(edges, x, "right" if right else "left"),
        operands=boundaries,
        options=each("right", left=False, right=True),
        dtypes=NUMBERS,
        **{**COUNTS, "forms": "out"},
    ),
    reduction(
        "bincount",
        lambda places, x: np.bincount(places, x, 7),
        call=lambda places, x: torch.bincount(places, x, 7),
        operands=lambda a, b, c: {"places": indices(a * b * c, below=7), "x": rigid(data(a * b * c))},
        options={"": {}},
        sizes=FILLED,
        dtypes=SINGLE,
        forms="",
    ),
]
