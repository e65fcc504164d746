"""Sizes and formulas that several families share."""

from __future__ import annotations

from typing import Any

import numpy as np

from _sweep.autodiff import Array, plain

# "short" is less than one vector register, "tail" a few and a remainder, "block" enough for threads.
ROWS = {
    "empty": (0, 3, 5),
    "one": (1, 1, 1),
    "short": (2, 1, 3),
    "tail": (3, 5, 67),
    "block": (4, 64, 160),
}
DEEP_ROWS = {**ROWS, "tall": (2003, 5, 4), "long": (1, 2, 20011)}
# With a size of one, strides fit several layouts: samples and channels, the position, or samples alone.
IMAGES = {
    "empty": (0, 4, 6, 6),
    "one": (1, 1, 7, 6),
    "pixel": (5, 4, 1, 1),
    "sample": (1, 19, 6, 7),
    "narrow": (2, 3, 9, 2),
    "short": (2, 3, 4, 5),
    "tail": (2, 35, 5, 9),
    "block": (4, 32, 16, 20),
}


def without(sizes: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: size for name, size in sizes.items() if name not in names}


def shifted(x: Array, dim: Any) -> tuple[Array, Array]:
    """Returns ``x`` minus its largest finite value, so that exp can't overflow, and that value."""
    top = np.max(plain(x), dim, keepdims=True, initial=-np.inf)
    top = np.where(np.isfinite(top), top, 0)
    return x - top, top


def log_softmax(x: Array, dim: int = -1) -> Array:
    x = x - np.max(plain(x), dim, keepdims=True, initial=-np.inf)
    return x - np.log(np.exp(x).sum(dim, keepdims=True))


def softmax(x: Array, dim: int = -1) -> Array:
    return np.exp(log_softmax(x, dim))


def softplus(x: Array) -> Array:
    return np.logaddexp(x, 0.0)


def sigmoid(x: Array) -> Array:
    return np.exp(-softplus(-x))


def variance(x: Array, dim: Any, keepdims: bool = False) -> Array:
    return ((x - x.mean(dim, keepdims=True)) ** 2).mean(dim, keepdims=keepdims)


def length(x: Array, dim: Any, keepdims: bool = False) -> Array:
    return np.sqrt((x * x).sum(dim, keepdims=keepdims))


def transposed(x: Array) -> Array:
    return x.swapaxes(-1, -2)
