"""Collects how one output varies over noisy runs, and turns that into each element's sigma."""

from __future__ import annotations

from typing import Any

import numpy as np

from goldmatrix.portable.envelope import Spread
from goldmatrix.portable.tensors import FLOATS, Array, Tensor
from goldmatrix.worker.reference.operators import Mixing

RUNS = 16
# An integer's limit (ten sigmas) is this many times the step that the element was seen to make.
_STEPS = 1.5
# A few runs can't count an output's independent errors, so a sketch assumes no more than this.
_FEW_ERRORS = 4
# One run shows the mean variance of many elements well. So the floor never falls below this share of the
# first run's, and a bound can rely on that much.
_MANY_ELEMENTS, _SHARE_OF_FIRST = 64, 0.25
# A slice of at least this many elements gets a floor of its own, at this many times its mean variance.
_LONG_SLICE, _QUIET_SLICE = 8, 16


class Deviations:
    """How one output varies over the noisy runs."""

    def __init__(self, baseline: Tensor, dtype: str, mixing: Mixing) -> None:
        self._mixing = mixing
        self._shape, self._values = baseline.data.shape, baseline.values()
        self.is_float = baseline.dtype in FLOATS
        sizes = np.abs(self._values.astype(np.float64))
        self._in_range = sizes <= (FLOATS.get(dtype, FLOATS["float32"]).largest if self.is_float else np.inf)
        # Errors are measured against the largest value, so that their squares stay in range.
        self._unit = float(sizes[self._in_range].max(initial=0)) or 1.0
        self._squares = np.zeros(self._values.shape)
        self._always_moved = np.ones(self._values.shape, bool)
        self._energies: list[float] = []
        self._first_floor: Any = 0.0
        self.is_reshaped = False
        # For an integer output: the smallest and the largest move of each element, in any run.
        self._step = np.full(0 if self.is_float else len(self._values), np.inf)
        self._longest = np.zeros(len(self._step))

    @property
    def moved(self) -> Array:
        return self._longest > 0

    @property
    def is_moved_integer(self) -> bool:
        return bool(self._longest.any())

    def add_moves(self, sample: Tensor | None) -> None:
        if sample is None or sample.data.shape != self._shape:
            self.is_reshaped = True
            return
        values = sample.values()
        # Integers past 2^53 can differ and still be equal as floats.
        moves = np.maximum(np.abs(values.astype(np.float64) - self._values), values != self._values)
        self._step = np.where(moves > 0, np.minimum(self._step, moves), self._step)
        self._longest = np.maximum(self._longest, moves)

    def add(self, sample: Tensor | None) -> None:
        if not self.is_float:
            self.add_moves(sample)
        if sample is None or sample.data.shape != self._shape:
            self.is_reshaped = True
            return
        values = sample.values().astype(np.float64, copy=False)
        same = (values == self._values) | ((values != values) & (self._values != self._values))
        with np.errstate(all="ignore"):
            squares = ((values - self._values) / self._unit) ** 2
            squares = np.where(same, 0, np.where(np.isnan(squares), np.inf, squares))
        # What lies far past the dtype's range is infinite, however much it moves.
        squares[~self._in_range & np.isinf(squares) & np.isfinite(values) & np.isfinite(self._values)] = 0
        self._squares += squares
        if self.is_float and not self._energies:
            self._first_floor = self._floor(squares)
        self._always_moved &= ~same
        self._energies.append(float(squares[self._in_range & np.isfinite(squares)].sum()))

    def summary(self) -> Spread:
        if self.is_float:
            return self._spread(self._sigma(len(self._energies)), self._freedom())
        return self._spread(*self._of_integer())

    def bound(self, runs: int) -> Spread:
        """The least that ``summary`` can be after ``runs`` runs: further runs only add to the squares."""
        return self._spread(self._sigma(runs), self._values.size or 1)

    def sketch(self) -> Spread:
        """A guess at ``summary`` from a few runs."""
        if not self.is_float:
            return self.summary()
        return self._spread(self._sigma(len(self._energies)), min(self._values.size, _FEW_ERRORS) or 1)

    def _spread(self, sigma: Array, freedom: float) -> Spread:
        magnitudes = sigma[np.isfinite(sigma) & (sigma > 0)]
        fits = not magnitudes.size or (magnitudes.min() > 1e-37 and magnitudes.max() < 1e37)
        dtype = "float32" if fits else "float64"
        return Spread(Tensor.from_values(sigma.reshape(self._shape), dtype), freedom)

    def _of_integer(self) -> tuple[Array, float]:
        """An element that no run moved must be exact. One at a tie flips often, but never far."""
        moved, sigma = self.moved, np.zeros(len(self._values))
        own = np.sqrt(self._squares[moved] / max(1, len(self._energies))) * self._unit
        if not own.size:
            return sigma, self._freedom()
        floored = np.maximum(own, np.median(own))
        sigma[moved] = np.clip(floored, self._step[moved] * _STEPS / 10, self._longest[moved] * _STEPS / 10)
        mostly_ties = np.sum((own / sigma[moved]) ** 2) > 2 * len(sigma)
        # With many ties, correct results use much of their limits, so the RMS gets a single number's limit.
        return sigma, 1.0 if mostly_ties else self._freedom()

    def _floor(self, variance: Array) -> Any:
        """Few runs can underestimate an element's noise, so it gets at least the mean over its output."""
        is_settled = self._in_range & np.isfinite(variance)
        settled = variance[is_settled]
        if not settled.any():
            return 0.0
        quiet, ceiling = _quiet_mean(settled)
        floor = np.where(variance > ceiling, settled.mean(), quiet)
        if self._mixing is Mixing.ALL or len(self._shape) < 2:
            return floor
        slices = _least_slice_means(np.where(is_settled, variance, np.inf).reshape(self._shape))
        return np.minimum(floor, _QUIET_SLICE * slices.reshape(-1))

    def _sigma(self, runs: int) -> Array:
        variance = self._squares / max(1, runs)
        floor = self._first_floor / runs if len(self._energies) == 1 else self._floor(variance)
        if self._values.size >= _MANY_ELEMENTS:
            floor = np.maximum(floor, self._first_floor * _SHARE_OF_FIRST)
        if self._mixing is Mixing.NONE and runs >= RUNS:
            # Each element's noise is well known here. The floor would hide a wrong exp(-20) beside exp(20).
            floor = np.where(self._always_moved, np.minimum(floor, 2 * variance), floor)
        sigma: Array = np.sqrt(np.maximum(variance, floor)) * self._unit
        return sigma

    def _freedom(self) -> float:
        """Estimates the number n of independent errors: their sum of squares varies by sqrt(2 / n)."""
        energies = np.array(self._energies or [0.0])
        most = max(1, self._values.size)
        varies = np.var(energies / energies.mean()) if energies.any() else 0.0
        return float(min(most, max(1, 2 / varies)) if varies else most)


def _quiet_mean(variances: Array) -> tuple[float, float]:
    """The mean without the elements that have far more noise, as a mask's -1e9 has, and where those begin."""
    positive = variances[variances > 0]
    tenth = len(positive) // 10
    ceiling = float(np.partition(positive, tenth)[tenth]) * 4.0**10
    return float(variances[variances <= ceiling].mean()), ceiling


def _least_slice_means(variances: Array) -> Array:
    """For each element: the least mean among the slices that hold it, such as its row and its channel."""
    least = np.full(variances.shape, np.inf)
    for side, length in enumerate(variances.shape):
        if length > 1 and variances.size >= _LONG_SLICE * length:
            others = tuple(other for other in range(variances.ndim) if other != side)
            means = variances.mean(others, keepdims=True)
            # A slice that no run moved may be a gradient that cancels, and kernels need not cancel exactly.
            np.minimum(least, np.where(means > 0, means, np.inf), out=least)
    return least
