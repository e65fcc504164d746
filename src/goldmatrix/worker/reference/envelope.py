"""Measures an envelope: the spread of float64 runs that imitate the rounding of the case's dtype."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Iterator, Sequence

import numpy as np
import torch

from goldmatrix.portable.envelope import Arithmetic, Envelope, Spread
from goldmatrix.portable.tensors import FLOATS, Array, Tensor, Tensors
from goldmatrix.worker.reference.branches import Branches
from goldmatrix.worker.reference.noise import Noise

if TYPE_CHECKING:
    Evaluate = Callable[[ContextManager[None]], Tensors]

RUNS = 16
# A case that computes this many values gets fewer runs, and leans on the mean of its many elements.
_HEAVY_VALUES, _HEAVY_RUNS = 1 << 23, 6
# An integer either flips or doesn't, so it also gets runs whose noise is as large as the limit of a float.
_LOUD_RUNS, _LOUD_GAIN = 16, 10.0
# An integer's limit, which is ten times its sigma, spans this many of the steps that it was seen to make.
_STEPS = 1.5


def envelopes(
    evaluate: Evaluate, dtype: str, arithmetics: Sequence[Arithmetic], *, in_lockstep: bool = False
) -> dict[str, Envelope]:
    """One for each arithmetic, by its key. Arithmetics that treat this case alike share the work.

    Ranks run ``in_lockstep``: each makes the same number of runs, whatever it computes.
    """
    free = NoisyRuns(evaluate, dtype, Branches(is_measured=True), in_lockstep)
    measured: list[tuple[dict[str, Any], Envelope]] = []
    found = {}
    for arithmetic in arithmetics:
        alike = [
            e for used, e in measured if used.items() <= arithmetic._asdict().items() and not in_lockstep
        ]
        if not alike:
            envelope = _envelope(free, arithmetic)
            measured.append((free.consulted, envelope))
        found[arithmetic.key] = alike[0] if alike else measured[-1][1]
    return found


def _envelope(free: NoisyRuns, arithmetic: Arithmetic) -> Envelope:
    spreads, jumps = free.measure(arithmetic), free.jumps
    flips, reach = jumps.flips, jumps.take_reach()
    may_choose = jumps.has_choices and any(spread.is_moved_integer for spread in spreads.values())
    has_second_look = (jumps.matter or may_choose) and not free.in_lockstep
    steady: dict[str, _Spread] = {}
    if flips and has_second_look:
        held = NoisyRuns(free.evaluate, free.dtype, Branches(jumps.decisions, is_measured=True))
        # Rounding can also change which operators it calls, and then no decision can be imposed.
        with contextlib.suppress(IndexError, RuntimeError):
            steady = held.measure(arithmetic)
            reach = held.jumps.take_reach()

    wide, narrow = {}, {}
    for name, spread in spreads.items():
        wide[name] = spread.summary()
        sigma = wide[name].sigma.data
        if name in steady and (tight := steady[name].summary()).sigma.data.tobytes() != sigma.tobytes():
            narrow[name] = tight
        if spread.is_moved_integer and jumps.has_choices and flips:
            # Between two indices lie others that don't tie, so only a second look can judge these.
            is_index = spread.moved & ~steady[name].moved if name in steady else spread.moved
            sigma[is_index.reshape(sigma.shape)] = np.inf
    return Envelope(
        spreads=wide,
        reshaped=frozenset(name for name, spread in spreads.items() if spread.is_reshaped),
        flips=flips if has_second_look else None,
        reach=reach if has_second_look else None,
        steady=narrow,
    )


def noiseless(evaluate: Evaluate, dtype: str, jumps: Branches) -> Tensors:
    """The run that the noisy ones are measured from."""
    return evaluate(_unfused(Noise(dtype, Arithmetic(), seed=0, gain=0, jumps=jumps)))


class NoisyRuns:
    """Runs of one case. ``jumps`` follows their decisions, and imposes its own if it has any."""

    def __init__(self, evaluate: Evaluate, dtype: str, jumps: Branches, in_lockstep: bool = False) -> None:
        self.evaluate, self.dtype, self.jumps, self.in_lockstep = evaluate, dtype, jumps, in_lockstep
        self.consulted: dict[str, Any] = {}  # the parts of the last arithmetic that mattered
        self._quiet = Noise(dtype, Arithmetic(), seed=0, gain=0, jumps=jumps)
        self._centre = evaluate(_unfused(self._quiet))

    def measure(self, arithmetic: Arithmetic) -> dict[str, _Spread]:
        self.consulted = {}
        spreads = {
            name: _Spread(y, self.dtype, self._quiet.is_componentwise) for name, y in self._centre.items()
        }
        if not (self._quiet.values_read or self.in_lockstep):  # a case that only moves values needs no run
            return spreads
        integers = {name: spread for name, spread in spreads.items() if not spread.is_float}
        for outputs in self._runs(arithmetic, _LOUD_RUNS if integers or self.in_lockstep else 0, _LOUD_GAIN):
            for name, spread in integers.items():
                spread.add_loud(outputs.get(name))
        if self.in_lockstep or any(spread.is_float or spread.is_moved_integer for spread in spreads.values()):
            is_heavy = self._quiet.values_read > _HEAVY_VALUES and not self.in_lockstep
            for outputs in self._runs(arithmetic, _HEAVY_RUNS if is_heavy else RUNS, 1.0):
                for name, spread in spreads.items():
                    spread.add(outputs.get(name))
        return spreads

    def _runs(self, arithmetic: Arithmetic, count: int, gain: float) -> Iterator[Tensors]:
        for seed in range(count):
            noise = Noise(self.dtype, arithmetic, seed, gain, self.jumps.follower(gain))
            yield self.evaluate(_unfused(noise))
            self.consulted.update(noise.consulted)


@contextlib.contextmanager
def _unfused(noise: Noise) -> Iterator[None]:
    # Attention then gets the noise of its parts.
    fused = torch.backends.cuda.flash_sdp_enabled()
    torch.backends.cuda.enable_flash_sdp(False)
    try:
        with noise.applied():
            yield
    finally:
        torch.backends.cuda.enable_flash_sdp(fused)


class _Spread:
    def __init__(self, centre: Tensor, dtype: str, is_componentwise: bool) -> None:
        self._is_componentwise = is_componentwise
        self._shape, self._values = centre.data.shape, centre.values()
        self.is_float = centre.dtype in FLOATS
        sizes = np.abs(self._values.astype(np.float64))
        self._in_range = sizes <= (FLOATS.get(dtype, FLOATS["float32"]).largest if self.is_float else np.inf)
        # Errors are measured against the largest value, so that their squares stay in range.
        self._unit = float(sizes[self._in_range].max(initial=0)) or 1.0
        self._squares = np.zeros(self._values.shape)
        self._always_moved = np.ones(self._values.shape, bool)
        self._energies: list[float] = []
        self.is_reshaped = False  # some run gave it another shape
        # Of an integer: the smallest and the largest move of each element, in any run.
        self._step = np.full(0 if self.is_float else len(self._values), np.inf)
        self._longest = np.zeros(len(self._step))

    @property
    def moved(self) -> Array:
        return self._longest > 0

    @property
    def is_moved_integer(self) -> bool:
        return bool(self._longest.any())

    def add_loud(self, sample: Tensor | None) -> None:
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
            self.add_loud(sample)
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
        return Spread(
            Tensor.from_values(sigma.reshape(self._shape), "float32" if fits else "float64"), freedom
        )

    def _of_integer(self) -> tuple[Array, float]:
        """An element that no run moved must be exact. One at a tie flips often, but never far."""
        moved, sigma = self.moved, np.zeros(len(self._values))
        own = np.sqrt(self._squares[moved] / max(1, len(self._energies))) * self._unit
        if not own.size:
            return sigma, self._freedom()
        floored = np.maximum(own, np.median(own))
        sigma[moved] = np.clip(floored, self._step[moved] * _STEPS / 10, self._longest[moved] * _STEPS / 10)
        mostly_ties = np.sum((own / sigma[moved]) ** 2) > 2 * len(sigma)
        # Then honest errors are a large share of the limits, as those of a single number are.
        return sigma, 1.0 if mostly_ties else self._freedom()

    def _sigma(self) -> Array:
        variance = self._squares / max(1, len(self._energies))
        settled = variance[self._in_range & np.isfinite(variance)]
        # So few runs can miss the noise of one element, so it gets at least the mean of its output.
        floor: Any = 0.0
        if settled.any():
            # Elements whose noise dwarfs the rest, as that of a mask's -1e9 does, keep to themselves.
            ceiling = np.quantile(settled[settled > 0], 0.1) * 4.0**10
            floor = np.where(variance > ceiling, settled.mean(), settled[settled <= ceiling].mean())
        if self._is_componentwise and len(self._energies) >= RUNS:
            # But that would hide a wrong exp(-20) beside exp(20), whose own noise is well known.
            floor = np.where(self._always_moved, np.minimum(floor, 2 * variance), floor)
        sigma: Array = np.sqrt(np.maximum(variance, floor)) * self._unit
        return sigma

    def _freedom(self) -> float:
        """A sum of n independent squares varies from run to run by sqrt(2 / n) of its mean."""
        energies = np.array(self._energies or [0.0])
        most = max(1, self._values.size)
        varies = np.var(energies / energies.mean()) if energies.any() else 0.0
        return float(min(most, max(1, 2 / varies)) if varies else most)
