"""Checks the float64 arithmetic of a worker that computes references, against goldmatrix's own NumPy.

A stack's NumPy often calls the same BLAS and math library as its torch. A fault in those would spoil the
reference just as it spoils the case, and the case would pass.
"""

from __future__ import annotations

import functools
import math
from typing import Callable, Iterator, Mapping, Sequence

import numpy as np

from goldmatrix.portable.tensors import Array

# Rows, depth and columns. A BLAS has other kernels for small, thin, deep and large products.
_PRODUCTS = ((3, 5, 4), (17, 67, 9), (1, 300, 200), (64, 128, 96), (4, 4104, 3), (300, 530, 310))
_FUNCTIONS = ("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "tanh", "sinh", "arctan", "sqrt")
_AGREEMENT = 1e-11


def checksums(products: Mapping[str, Callable[[Array, Array], Array]]) -> dict[str, list[float]]:
    """``products`` has the matrix products to try, by the name of their library."""
    found: dict[str, list[float]] = {}
    for name, result in _results(products):
        flat = np.ravel(result)
        found.setdefault(name, []).extend([float((flat * _values(len(flat))).sum()), float(abs(flat).sum())])
    return found


def wrong_parts(reported: Mapping[str, Sequence[float]]) -> list[str]:
    """The parts of a worker's ``checksums`` that this process computes otherwise."""

    def agrees(name: str) -> bool:
        theirs, ours = (
            np.reshape(side, (-1, 2)) for side in (reported[name], _own()[name.partition("'s ")[2]])
        )
        return bool((abs(theirs - ours) <= _AGREEMENT * ours[:, 1:]).all())

    return [name for name in reported if not agrees(name)]


@functools.lru_cache(maxsize=None)
def _own() -> dict[str, list[float]]:
    return {name.partition("'s ")[2]: sums for name, sums in checksums({"NumPy": np.matmul}).items()}


def _values(*shape: int) -> Array:
    """Scattered over (0, 1] by integer arithmetic, which is the same everywhere."""
    steps = np.arange(math.prod(shape), dtype=np.int64)
    return ((steps * steps * 7919 + steps * 104_729) % 65_521 + 1).reshape(shape) / 65_521


def _results(products: Mapping[str, Callable[[Array, Array], Array]]) -> Iterator[tuple[str, Array]]:
    for rows, depth, columns in _PRODUCTS:
        a, b = _values(rows, depth), _values(columns, depth) - 0.5
        for library, multiply in products.items():
            yield from ((f"{library}'s matrix product", multiply(a, x)) for x in (b.T, b.T.copy()))
    noise = (_values(72, 72) - 0.5) / 30
    matrix = np.eye(72) + noise + noise.T
    for solver in (np.linalg.inv, np.linalg.cholesky, np.linalg.eigvalsh, np.linalg.det):
        yield "NumPy's LAPACK", solver(matrix)
    yield "NumPy's LAPACK", np.linalg.svd(matrix, compute_uv=False)
    x = _values(1003) * 1.5
    yield from ((f"NumPy's {name}", getattr(np, name)(x)) for name in _FUNCTIONS)
    yield "Python's erf", np.array([math.erf(value) for value in x])
