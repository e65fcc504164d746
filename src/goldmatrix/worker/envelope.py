"""How far honest rounding can move each output: the spread of noisy float64 runs.

An envelope holds ``sigma/<output>``, a standard deviation for each element, and ``freedom/<output>``,
the number of independent errors in the output. An infinite sigma marks an element that rounding alone
can turn into anything. A case whose outputs can jump also has ``jumps``: the flips that its runs saw.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Iterator, Sequence

import numpy as np
import torch

from goldmatrix.protocol import Arithmetic
from goldmatrix.tensors import FLOATS, Tensor
from goldmatrix.worker.jumps import Jumps
from goldmatrix.worker.noise import Noise

if TYPE_CHECKING:
    from goldmatrix.tensors import Array, Tensors

    Evaluate = Callable[[ContextManager[None]], Tensors]

RUNS = 16
# A case that computes this many values gets fewer runs, and leans on the mean of its many elements.
_HEAVY_VALUES, _HEAVY_RUNS = 1 << 23, 6
# An integer either flips or doesn't, so its runs get noise as large as the limit of a float.
_INTEGER_RUNS, _INTEGER_GAIN = 8, 10.0


def envelopes(
    evaluate: Evaluate,
    dtype: str,
    arithmetics: Sequence[Arithmetic],
    *,
    in_lockstep: bool = False,
    jumps: Jumps | None = None,
) -> dict[str, Tensors]:
    """One for each arithmetic, by its key. Arithmetics that treat this case alike share the work.

    Ranks run ``in_lockstep``: each makes the same number of runs, whatever it computes.
    """
    jumps = jumps or Jumps()
    quiet = Noise(dtype, Arithmetic(), seed=0, gain=0, jumps=jumps)
    centre = evaluate(_unfused(quiet))
    floats = [name for name in centre if centre[name].dtype in FLOATS]
    integers = [name for name in centre if name not in floats]
    runs = _HEAVY_RUNS if quiet.values_read > _HEAVY_VALUES and not in_lockstep else RUNS
    plan = [(floats, runs, 1.0), (integers, _INTEGER_RUNS, _INTEGER_GAIN)]
    if not in_lockstep:  # a case that only moves values needs no run at all
        plan = [step for step in plan if step[0] and quiet.values_read]

    measured: list[tuple[dict[str, Any], Tensors]] = []
    found = {}
    for arithmetic in arithmetics:
        alike = [
            e for used, e in measured if used.items() <= arithmetic._asdict().items() and not in_lockstep
        ]
        if not alike:
            jumps.flips = 0
            used, envelope = _measure(
                evaluate, centre, dtype, arithmetic, plan, quiet.is_componentwise, jumps
            )
            if jumps.matter and not in_lockstep:
                envelope["jumps"] = Tensor.from_values(np.array(jumps.flips), "int64")
            measured.append((used, envelope))
        found[arithmetic.key] = alike[0] if alike else measured[-1][1]
    return found


def noiseless(evaluate: Evaluate, dtype: str, jumps: Jumps) -> Tensors:
    """The run that the noisy ones are measured from."""
    return evaluate(_unfused(Noise(dtype, Arithmetic(), seed=0, gain=0, jumps=jumps)))


def _measure(
    evaluate: Evaluate,
    centre: Tensors,
    dtype: str,
    arithmetic: Arithmetic,
    plan: Sequence[tuple[list[str], int, float]],
    is_componentwise: bool,
    jumps: Jumps,
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    spreads = {name: _Spread(tensor, dtype) for name, tensor in centre.items()}
    consulted: dict[str, Any] = {}
    for names, runs, gain in plan:
        for seed in range(runs):
            noise = Noise(dtype, arithmetic, seed, gain, jumps.follower(gain))
            outputs = evaluate(_unfused(noise))
            consulted.update(noise.consulted)
            for name in names:
                spreads[name].add(outputs.get(name))
    envelope = {}
    for name, spread in spreads.items():
        envelope[f"sigma/{name}"], envelope[f"freedom/{name}"] = (
            spread.sigma(is_componentwise),
            spread.freedom(),
        )
    return consulted, envelope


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
    def __init__(self, centre: Tensor, dtype: str) -> None:
        self._shape, self._values = centre.data.shape, centre.values()
        self._is_float = centre.dtype in FLOATS
        sizes = np.abs(self._values.astype(np.float64))
        self._in_range = sizes <= FLOATS.get(dtype, FLOATS["float32"]).largest
        # Errors are measured against the largest value, so that their squares stay in range.
        self._unit = float(sizes[self._in_range].max(initial=0)) or 1.0
        self._squares = np.zeros(self._values.shape)
        self._always_moved = np.ones(self._values.shape, bool)
        self._energies: list[float] = []

    def add(self, sample: Tensor | None) -> None:
        if sample is None or sample.data.shape != self._shape:
            self._squares += np.inf
            return
        values = sample.values()
        same = (values == self._values) | ((values != values) & (self._values != self._values))
        with np.errstate(all="ignore"):
            squares = ((values - self._values) / self._unit) ** 2 if self._is_float else np.inf
            squares = np.where(same, 0, np.where(np.isnan(squares), np.inf, squares))
        # What lies far past the dtype's range is infinite, however much it moves.
        squares[~self._in_range & np.isinf(squares) & np.isfinite(values) & np.isfinite(self._values)] = 0
        self._squares += squares
        self._always_moved &= ~same
        self._energies.append(float(squares[self._in_range & np.isfinite(squares)].sum()))

    def sigma(self, is_componentwise: bool) -> Tensor:
        variance = self._squares / max(1, len(self._energies))
        settled = variance[self._in_range & np.isfinite(variance)]
        # So few runs can miss the noise of one element, so it gets at least the mean of its output.
        floor: Any = 0.0
        if settled.any():
            # Elements whose noise dwarfs the rest, as that of a mask's -1e9 does, keep to themselves.
            ceiling = np.quantile(settled[settled > 0], 0.1) * 4.0**10
            floor = np.where(variance > ceiling, settled.mean(), settled[settled <= ceiling].mean())
        if is_componentwise and len(self._energies) >= RUNS:
            # But that would hide a wrong exp(-20) beside exp(20), whose own noise is well known.
            floor = np.where(self._always_moved, np.minimum(floor, 2 * variance), floor)
        sigma: Array = np.sqrt(np.maximum(variance, floor)).reshape(self._shape) * self._unit
        magnitudes = sigma[np.isfinite(sigma) & (sigma > 0)]
        fits = not magnitudes.size or (magnitudes.min() > 1e-37 and magnitudes.max() < 1e37)
        return Tensor.from_values(sigma, "float32" if fits else "float64")

    def freedom(self) -> Tensor:
        """A sum of n independent squares varies from run to run by sqrt(2 / n) of its mean."""
        energies = np.array(self._energies or [0.0])
        most = max(1, self._values.size)
        varies = np.var(energies / energies.mean()) if energies.any() else 0.0
        return Tensor.from_values(np.array(min(most, max(1, 2 / varies)) if varies else most), "float32")
