"""Random numbers that are the same on every CPU and every NumPy.

NumPy promises to keep PCG64's raw integers stable, but not its distributions, and torch's own values
change with the instruction set. So values are made from those integers with IEEE addition and
multiplication alone. Stored goldens depend on every bit: a change here needs a new GENERATOR.
"""

from __future__ import annotations

import functools
import hashlib
import statistics

import numpy as np

from goldmatrix.portable.tensors import Array

GENERATOR = 1

_INTERVAL_BITS = 14
KNOT_GRID = 2.0**20
_PIECE = 1 << 15


def seed_of(case_id: str) -> int:
    return int.from_bytes(hashlib.sha256(case_id.encode()).digest()[:16], "big")


class Stream:
    def __init__(self, seed: int) -> None:
        self._bits = np.random.PCG64(seed)
        self.position = 0

    def skip(self, count: int) -> None:
        self._bits.advance(count)
        self.position += count

    def _raw(self, count: int) -> Array:
        self.position += count
        return self._bits.random_raw(count)

    def uniform(self, count: int) -> Array:
        """Float64 values in [0, 1)."""
        values: Array = (self._raw(count) >> np.uint64(11)) * 2.0**-53
        return values

    def normal(self, count: int) -> Array:
        knots, slopes = _inverse_cdf()
        position = self.uniform(count) * 2.0**_INTERVAL_BITS
        interval = position.astype(np.int64)
        values: Array = knots[interval] + (position - interval) * slopes[interval]
        return values

    def integers(self, low: int, high: int, count: int) -> Array:
        values: Array = (self._raw(count) % np.uint64(high - low)).astype(np.int64) + np.int64(low)
        return values


def quantiles() -> Array:
    points = 2**_INTERVAL_BITS + 1
    normal = statistics.NormalDist()
    return np.array([normal.inv_cdf((i + 0.5) / points) for i in range(points)])


@functools.lru_cache(maxsize=None)
def _inverse_cdf() -> tuple[Array, Array]:
    # The C library's log may differ in its last bits. Rounding hides that, as no quantile is near a tie.
    knots = np.round(quantiles() * KNOT_GRID) / KNOT_GRID
    return knots, np.diff(knots)


def rounded(values: Array, dtype: str) -> Array:
    """A C-contiguous copy, rounded to ``dtype``. It is float32, unless ``dtype`` is float64."""
    with np.errstate(over="ignore"):
        copy = np.array(values, np.float64 if dtype == "float64" else np.float32, order="C")
        # In pieces that fit the CPU's cache, since a model has hundreds of megabytes of weights.
        for start in range(0, copy.size if dtype in ("float16", "bfloat16") else 0, _PIECE):
            piece = copy.reshape(-1)[start : start + _PIECE]
            piece[:] = piece.astype(np.float16) if dtype == "float16" else _to_bfloat16(piece)
    return copy


def _to_bfloat16(single: Array) -> Array:
    bits = single.view(np.uint32)
    nearest_even = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) & np.uint32(0xFFFF0000)
    return np.where(np.isnan(single), single, nearest_even.view(np.float32))
