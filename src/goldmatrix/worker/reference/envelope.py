"""Measures an envelope: the spread of float64 runs that imitate the rounding of the case's dtype."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable, ContextManager, Iterator, Sequence

import numpy as np

from goldmatrix.portable.arithmetic import Arithmetic
from goldmatrix.portable.envelope import Envelope, Spread
from goldmatrix.portable.tensors import FLOATS, Array, Tensor, Tensors
from goldmatrix.worker.reference.branches import Branches
from goldmatrix.worker.reference.noise import Noise

Evaluate = Callable[[ContextManager[None]], Tensors]

_RUNS = 16
# A case that reads this many values gets fewer runs. The mean over its many elements makes up for that.
_HEAVY_VALUES, _HEAVY_RUNS = 1 << 23, 6
# Normal noise seldom flips an integer output, so it also gets runs with noise as large as a float's limit.
_AMPLIFIED_RUNS, _AMPLIFIED_GAIN = 16, 10.0
# An integer's limit (ten sigmas) is this many times the step that the element was seen to make.
_STEPS = 1.5
_ENOUGH_ELEMENTS = 256


def envelopes(
    evaluate: Evaluate, dtype: str, arithmetics: Sequence[Arithmetic], *, in_lockstep: bool = False
) -> dict[str, Envelope]:
    """An envelope for each arithmetic, by its key. Arithmetics that treat this case alike share one.

    ``in_lockstep`` is for ranks: each must make the same number of runs, or their collectives would hang.
    """
    free = NoisyRuns(evaluate, dtype, Branches(is_measured=True), in_lockstep)
    measured: list[tuple[dict[str, Any], Envelope]] = []
    found = {}
    for arithmetic in arithmetics:
        envelope = next((e for used, e in measured if used.items() <= arithmetic._asdict().items()), None)
        if envelope is None or in_lockstep:
            envelope = _envelope(free, arithmetic)
            measured.append((free.consulted, envelope))
        found[arithmetic.key] = envelope
    return found


def least_sigmas(evaluate: Evaluate, dtype: str, arithmetic: Arithmetic) -> dict[str, float]:
    """For each output, a sigma below every one that its envelope would have. It takes one noisy run."""
    spreads = NoisyRuns(evaluate, dtype, Branches(is_measured=True)).sample(arithmetic)
    return {name: spread.least_sigma() for name, spread in spreads.items()}


def _envelope(free: NoisyRuns, arithmetic: Arithmetic) -> Envelope:
    spreads, branches = free.measure(arithmetic), free.branches
    flips, reach = branches.flips, branches.take_reach()
    may_choose = branches.has_choices and any(spread.is_moved_integer for spread in spreads.values())
    can_replay = (branches.flips_matter or may_choose) and not free.in_lockstep
    steady: dict[str, _Spread] = {}
    if flips and can_replay:
        held = NoisyRuns(free.evaluate, free.dtype, Branches(branches.decisions, is_measured=True))
        # Rounding can change which operators the case calls, and then no decision can be imposed.
        with contextlib.suppress(IndexError, RuntimeError):
            steady = held.measure(arithmetic)
            reach = held.branches.take_reach()

    wide, narrow = {}, {}
    for name, spread in spreads.items():
        wide[name] = spread.summary()
        sigma = wide[name].sigma.data
        if name in steady and (tight := steady[name].summary()).sigma.data.tobytes() != sigma.tobytes():
            narrow[name] = tight
        if spread.is_moved_integer and branches.has_choices and flips:
            # A nearby index is not a nearly right answer, so only a branch replay can judge these.
            is_index = spread.moved & ~steady[name].moved if name in steady else spread.moved
            sigma[is_index.reshape(sigma.shape)] = np.inf
    return Envelope(
        spreads=wide,
        reshaped=frozenset(name for name, spread in spreads.items() if spread.is_reshaped),
        flips=flips if can_replay else None,
        reach=reach if can_replay else None,
        steady=narrow,
    )


class NoisyRuns:
    """Noisy runs of one case. ``branches`` records their decisions, and may impose others."""

    def __init__(self, evaluate: Evaluate, dtype: str, branches: Branches, in_lockstep: bool = False) -> None:
        self.evaluate, self.dtype, self.branches, self.in_lockstep = evaluate, dtype, branches, in_lockstep
        self.consulted: dict[str, Any] = {}  # the last arithmetic's fields that the runs read
        self._noiseless = Noise(dtype, Arithmetic(), seed=0, gain=0, branches=branches)
        self.baseline = evaluate(self._noiseless.applied())  # the same operators, without noise

    def sample(self, arithmetic: Arithmetic) -> dict[str, _Spread]:
        """The float outputs' spreads after a single run."""
        spreads = {name: spread for name, spread in self._empty_spreads().items() if spread.is_float}
        (outputs,) = self._runs(arithmetic, 1, 1.0)
        for name, spread in spreads.items():
            spread.add(outputs.get(name))
        return spreads

    def measure(self, arithmetic: Arithmetic) -> dict[str, _Spread]:
        self.consulted, plain, spreads = {}, self._noiseless, self._empty_spreads()
        if not (plain.values_read or self.in_lockstep):  # a case that only moves values needs no run
            return spreads
        integers = {name: spread for name, spread in spreads.items() if not spread.is_float}
        if integers or self.in_lockstep:
            for outputs in self._runs(arithmetic, _AMPLIFIED_RUNS, _AMPLIFIED_GAIN):
                for name, spread in integers.items():
                    spread.add_moves(outputs.get(name))
        if self.in_lockstep or any(spread.is_float or spread.is_moved_integer for spread in spreads.values()):
            is_heavy = plain.values_read > _HEAVY_VALUES and not self.in_lockstep
            for outputs in self._runs(arithmetic, _HEAVY_RUNS if is_heavy else _RUNS, 1.0):
                for name, spread in spreads.items():
                    spread.add(outputs.get(name))
        return spreads

    def _empty_spreads(self) -> dict[str, _Spread]:
        return {n: _Spread(y, self.dtype, self._noiseless.is_componentwise) for n, y in self.baseline.items()}

    def _runs(self, arithmetic: Arithmetic, count: int, gain: float) -> Iterator[Tensors]:
        for seed in range(count):
            noise = Noise(self.dtype, arithmetic, seed, gain, self.branches.for_noisy_run(gain))
            yield self.evaluate(noise.applied())
            self.consulted.update(noise.consulted)


class _Spread:
    """How one output varies over the noisy runs."""

    def __init__(self, baseline: Tensor, dtype: str, is_componentwise: bool) -> None:
        self._is_componentwise = is_componentwise
        self._shape, self._values = baseline.data.shape, baseline.values()
        self.is_float = baseline.dtype in FLOATS
        sizes = np.abs(self._values.astype(np.float64))
        self._in_range = sizes <= (FLOATS.get(dtype, FLOATS["float32"]).largest if self.is_float else np.inf)
        # Errors are measured against the largest value, so that their squares stay in range.
        self._unit = float(sizes[self._in_range].max(initial=0)) or 1.0
        self._squares = np.zeros(self._values.shape)
        self._always_moved = np.ones(self._values.shape, bool)
        self._energies: list[float] = []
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
        self._always_moved &= ~same
        self._energies.append(float(squares[self._in_range & np.isfinite(squares)].sum()))

    def summary(self) -> Spread:
        sigma, freedom = (self._sigma(), self._freedom()) if self.is_float else self._of_integer()
        magnitudes = sigma[np.isfinite(sigma) & (sigma > 0)]
        fits = not magnitudes.size or (magnitudes.min() > 1e-37 and magnitudes.max() < 1e37)
        dtype = "float32" if fits else "float64"
        return Spread(Tensor.from_values(sigma.reshape(self._shape), dtype), freedom)

    def least_sigma(self) -> float:
        """No sigma lies below the floor in ``_sigma``, and many elements show that floor after one run."""
        variance = self._squares[self._in_range & np.isfinite(self._squares)] / max(1, len(self._energies))
        if self._is_componentwise or len(variance) < _ENOUGH_ELEMENTS or not variance.any():
            return 0.0
        return math.sqrt(min(_quiet_mean(variance)[0], float(np.median(variance)))) * self._unit / 2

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

    def _sigma(self) -> Array:
        variance = self._squares / max(1, len(self._energies))
        settled = variance[self._in_range & np.isfinite(variance)]
        # Few runs can underestimate an element's noise, so it gets at least the mean over its output.
        floor: Any = 0.0
        if settled.any():
            quiet, ceiling = _quiet_mean(settled)
            floor = np.where(variance > ceiling, settled.mean(), quiet)
        if self._is_componentwise and len(self._energies) >= _RUNS:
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
    ceiling = float(np.quantile(variances[variances > 0], 0.1)) * 4.0**10
    return float(variances[variances <= ceiling].mean()), ceiling
