"""Arithmetic, mathematical functions, activations, comparisons and casts."""

from __future__ import annotations

import functools
import math
import statistics
from typing import Any, Callable

import numpy as np
import torch

from _sweep.autodiff import Array, plain, primitive
from _sweep.layouts import SHRUNK
from _sweep.operands import (
    ANYTHING,
    FINITE,
    WITH_NAN,
    between,
    constant,
    data,
    mask,
    nonzero,
    positive,
    weights,
)
from _sweep.table import FLOATS, SINGLE, each, family
from _sweep.tables.common import sigmoid, softplus
from goldmatrix.worker.cases.random_stream import rounded

SIZES = {
    "empty": (0, 3, 2, 2),
    "one": (1, 1, 1, 1),
    "short": (1, 1, 2, 3),
    "tail": (2, 2, 2, 67),
    "block": (2, 8, 41, 53),
}
INTEGERS = ("int64", "int32", "int8", "uint8")
ALL = (*FLOATS, *INTEGERS)
BOUNDED = ("normal", "special")
# Past these, the function overflows or is flat.
MODERATE = ("normal", "tiny", "special")


def of(*kinds: Any, **keywords: Any) -> Callable[..., Any]:
    """Operands of one shape, named x, y and z. The last ones may be smaller."""
    return lambda *shape, **_: {
        name: kind(*shape, **keywords)._replace(shrinks=SHRUNK * (name != "x"))
        for name, kind in zip("xyz", kinds)
    }


def each_element(function: Callable[[float], float], x: Array) -> Array:
    return np.vectorize(function, otypes=[float])(plain(x))


def bell(x: Array) -> Array:
    return np.exp(-(plain(x) ** 2)) * 2 / math.sqrt(math.pi)


def erf(x: Array) -> Array:
    return primitive(x, each_element(math.erf, x), lambda g: g * bell(x))


def erfc(x: Array) -> Array:
    return primitive(x, each_element(math.erfc, x), lambda g: -g * bell(x))


def erfinv(x: Array) -> Array:
    y = each_element(statistics.NormalDist(0, math.sqrt(0.5)).inv_cdf, (x + 1) / 2)
    return primitive(x, y, lambda g: g / bell(y))


def clamp(x: Array, min: float, max: float) -> Array:
    return np.minimum(np.maximum(x, min), max)


def elu(x: Array, alpha: float = 1.0) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0.0)))


def gelu_tanh(x: Array, approximate: str) -> Array:
    return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def divide_rounding(x: Array, y: Array, rounding_mode: str) -> Array:
    return x // y if rounding_mode == "floor" else (x - np.fmod(x, y)) // y


function = family(
    operands=of(data), sizes=SIZES, forms="backward inplace out", values=ANYTHING, elementwise=True
)
activation = family(
    operands=of(data),
    sizes=SIZES,
    forms="backward inplace",
    values=(*WITH_NAN, "wide", "overflowed"),
    elementwise=True,
)
# A kernel may compute exp(x) - 1, which leaves nothing of a tiny value.
elu_like = functools.partial(activation, values=("normal", "far", "huge", "nan", "wide", "overflowed"))
STEP = {"forms": "inplace out"}
TEST = {"forms": "out", "dtypes": ALL}
UNIT = {"operands": of(between, low=-0.98, high=0.98), "values": BOUNDED}
BITS = {"operands": of(data, data), "dtypes": INTEGERS, "values": ("normal", "huge"), **STEP}
PAIR = of(data, data)

OPERATORS = [
    function("abs", np.abs, dtypes=ALL),
    function("neg", np.negative, dtypes=ALL),
    function("sign", np.sign, dtypes=ALL, values=(*FINITE, "wide"), **STEP),
    function("ceil", np.ceil, **STEP),
    function("floor", np.floor, **STEP),
    function("round", np.rint, **STEP),
    function("trunc", np.trunc, **STEP),
    function("frac", lambda x: x - np.trunc(x)),
    function("reciprocal", lambda x: 1 / x, operands=of(nonzero)),
    function("sqrt", np.sqrt, operands=of(positive)),
    function("rsqrt", lambda x: 1 / np.sqrt(x), operands=of(positive)),
    function("exp", np.exp, values=(*MODERATE, "huge", "wide")),
    function("exp2", np.exp2, values=(*MODERATE, "huge", "wide")),
    function("expm1", np.expm1, values=(*MODERATE, "huge", "wide")),
    function("log", np.log, operands=of(positive)),
    function("log2", lambda x: np.log(x) / math.log(2), operands=of(positive)),
    function("log10", lambda x: np.log(x) / math.log(10), operands=of(positive)),
    function("log1p", np.log1p, operands=of(positive)),
    function("sin", np.sin),
    function("cos", np.cos),
    function("tan", np.tan, **STEP),
    function("asin", np.arcsin, **UNIT),
    function("acos", np.arccos, **UNIT),
    function("atan", np.arctan),
    function("sinh", np.sinh, values=MODERATE),
    function("cosh", np.cosh, values=MODERATE),
    function("tanh", np.tanh, values=(*MODERATE, "huge", "wide")),
    function("asinh", np.arcsinh),
    function("acosh", np.arccosh, operands=of(positive, above=1.0)),
    function("atanh", np.arctanh, **UNIT),
    function("erf", erf, values=(*MODERATE, "huge", "wide")),
    function("erfc", erfc, values=(*MODERATE, "huge", "wide")),
    function("erfinv", erfinv, operands=UNIT["operands"], values=["normal"]),
    function(
        "lgamma",
        lambda x: each_element(math.lgamma, x),
        operands=of(positive, above=3.0),
        values=FINITE,
        **STEP,
    ),
    function("sigmoid", sigmoid, values=(*MODERATE, "huge", "wide")),
    function(
        "logit", lambda x: np.log(x / (1 - x)), operands=of(between, low=0.02, high=0.98), values=BOUNDED
    ),
    function("clamp", clamp, options={"": {"min": -0.5, "max": 1.0}}),
    function(
        "nan_to_num",
        lambda x, **fills: np.nan_to_num(x, **fills),
        options={"": {"nan": 2.0, "posinf": 3.0, "neginf": -4.0}},
        since="1.8",
        **STEP,
    ),
    function(
        "pow_scalar",
        lambda x, exponent: x**exponent,
        call="pow",
        operands=of(positive),
        options=each("exponent", square=2, cube=3, root=0.5, rsqrt=-0.5, inverse=-2, other=1.75),
        values=FINITE,
    ),
    function(
        "add_scalar", lambda x, other: x + other, call="add", options=each("other", small=3), dtypes=ALL
    ),
    function(
        "mul_scalar",
        lambda x, other: x * other,
        call="mul",
        options=each("other", third=1 / 3, past_half=2.0**17),
    ),
    function(
        "div_scalar",
        lambda x, other: x / other,
        call="div",
        options=each("other", twelve=12, past_half=2.0**19),
    ),
    function(
        "add",
        lambda x, y, alpha: x + alpha * y,
        operands=PAIR,
        options=each("alpha", plain=1, scaled=3),
        dtypes=ALL,
    ),
    function("sub", np.subtract, operands=PAIR, dtypes=ALL),
    function("mul", np.multiply, operands=PAIR, dtypes=ALL),
    function("div", np.true_divide, operands=of(data, nonzero)),
    function(
        "div_rounding",
        divide_rounding,
        call="div",
        operands=of(data, nonzero),
        options=each("rounding_mode", floor="floor", trunc="trunc"),
        dtypes=INTEGERS,
        values=("normal", "huge"),
        since="1.8",
        **STEP,
    ),
    function("fmod", np.fmod, operands=of(data, nonzero), dtypes=ALL, **STEP),
    function("remainder", np.remainder, operands=of(data, nonzero), dtypes=ALL, **STEP),
    function("pow", np.power, operands=of(positive, weights), values=("normal", "huge", "tiny", "special")),
    function("atan2", np.arctan2, operands=of(data, nonzero)),
    function("hypot", np.hypot, operands=of(data, nonzero)),
    function("maximum", np.maximum, operands=PAIR, forms="backward out", dtypes=ALL),
    function("minimum", np.minimum, operands=PAIR, forms="backward out", dtypes=ALL),
    function("logaddexp", np.logaddexp, operands=PAIR, forms="backward out"),
    function("copysign", np.copysign, operands=PAIR, values=(*FINITE, "wide"), since="1.8", **STEP),
    function(
        "xlogy",
        lambda x, y: np.where((x == 0) & ~np.isnan(y), 0.0, x * np.log(y)),
        operands=of(data, positive),
        since="1.8",
    ),
    function(
        "addcmul",
        lambda x, y, z, value: x + value * y * z,
        operands=of(data, data, data),
        options=each("value", half=0.5),
        values=(*FINITE, "special"),
    ),
    function(
        "addcdiv",
        lambda x, y, z, value: x + value * y / z,
        operands=of(data, data, nonzero),
        options=each("value", half=0.5),
        values=(*FINITE, "special"),
    ),
    function("lerp", lambda x, y, z: x + z * (y - x), operands=of(data, data, weights), values=WITH_NAN),
    function(
        "where",
        lambda x, y, z: np.where(z, x, y),
        call=lambda x, y, z: torch.where(z, x, y),
        operands=of(data, data, mask),
        forms="backward",
        dtypes=ALL,
    ),
    function("eq", np.equal, operands=PAIR, **TEST),
    function("lt", np.less, operands=PAIR, **TEST),
    function("ge", np.greater_equal, operands=PAIR, **TEST),
    function("logical_and", np.logical_and, operands=PAIR, **TEST),
    function("isnan", np.isnan, forms=""),
    function("isfinite", np.isfinite, forms=""),
    function("bitwise_and", np.bitwise_and, **BITS),
    function("bitwise_xor", np.bitwise_xor, **BITS),
    function(
        "shift_right",
        lambda x: x >> 3,
        call=lambda x: x >> 3,
        dtypes=INTEGERS,
        values=BITS["values"],
        forms="",
    ),
    function(
        "to_half",
        lambda x, dtype: rounded(x, dtype),
        call=lambda x, dtype: x.to(getattr(torch, dtype)),
        options=each("dtype", bfloat16="bfloat16", float16="float16"),
        dtypes=SINGLE,
        has_float64=False,
        forms="",
    ),
    function(
        "to_int32", lambda x: x.astype(np.int32), call=lambda x: x.int(), values=("normal", "far"), forms=""
    ),
    activation("relu", lambda x: np.maximum(x, 0.0), values=ANYTHING),
    activation("relu6", lambda x: clamp(x, 0.0, 6.0)),
    activation("leaky_relu", lambda x: np.where(x > 0, x, x * 0.01)),
    elu_like("elu", elu, options=each("alpha", plain=1.0, scaled=0.5)),
    elu_like("selu", lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772)),
    elu_like("celu", lambda x, alpha: alpha * elu(x / alpha), options=each("alpha", scaled=2.0)),
    activation("gelu", lambda x: x * erfc(-x / math.sqrt(2)) / 2, forms="backward out"),
    activation(
        "gelu_tanh",
        gelu_tanh,
        call="gelu",
        options={"": {"approximate": "tanh"}},
        forms="backward out",
        since="1.12",
    ),
    activation("silu", lambda x: x * sigmoid(x)),
    activation("mish", lambda x: x * np.tanh(softplus(x)), since="1.9"),
    activation(
        "softplus",
        lambda x, beta: softplus(x * beta) / beta,
        options=each("beta", plain=1, sharp=2),
        forms="backward out",
    ),
    activation(
        "logsigmoid", lambda x: -softplus(-x), values=(*MODERATE[:2], "huge", "nan", "wide"), forms="backward"
    ),
    activation("softsign", lambda x: x / (1 + abs(x)), values=("normal", "tiny", "nan"), forms="backward"),
    activation("hardtanh", lambda x: clamp(x, -1.0, 1.0)),
    activation("hardsigmoid", lambda x: clamp(x + 3, 0.0, 6.0) / 6),
    activation("hardswish", lambda x: x * clamp(x + 3, 0.0, 6.0) / 6),
    activation("softshrink", lambda x: x - clamp(x, -0.5, 0.5), forms="backward"),
    activation(
        "prelu",
        lambda x, slope: np.where(x > 0, x, x * slope.reshape(-1, 1, 1)),
        operands=lambda *shape: {"x": data(*shape), "slope": weights(shape[1])},
        values=WITH_NAN,
        forms="backward",
    ),
    activation(
        "glu",
        lambda x: x[..., : x.shape[-1] // 2] * sigmoid(x[..., x.shape[-1] // 2 :]),
        operands=lambda *shape: {"x": data(*shape[:-1], 2 * shape[-1])},
        values=("normal", "tiny", "nan"),
        forms="backward",
    ),
    activation(
        "fake_quantize",
        lambda x, scale: clamp(np.rint(x / scale), -128, 127) * scale,
        call=lambda x, scale: torch.fake_quantize_per_tensor_affine(x, scale, 0, -128, 127),
        operands=lambda *shape, scale: {"x": constant(data(*shape))},
        options=each("scale", int8=2.0**-6),
        dtypes=SINGLE,
        has_float64=False,
        values=("normal", "far", "tiny"),
        forms="",
    ),
]
