"""How far honest rounding can move each output: the spread of noisy float64 runs.

An envelope holds ``sigma/<output>``, a standard deviation for each element, and ``freedom/<output>``,
the number of independent errors in the output. An infinite sigma marks an element that rounding alone
can turn into anything.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Iterator, Sequence

import numpy as np
import torch

from goldmatrix.protocol import Arithmetic
from goldmatrix.tensors import FLOATS, Tensor
from goldmatrix.worker.noise import Noise

if TYPE_CHECKING:
    from goldmatrix.tensors import Array, Tensors

    Evaluate = Callable[[ContextManager[None]], Tensors]

RUNS = 16
# An integer either flips or doesn't, so its runs get noise as large as the limit of a float.
_INTEGER_RUNS, _INTEGER_GAIN = 8, 10.0


def envelopes(evaluate: Evaluate, dtype: str, arithmetics: Sequence[Arithmetic]) -> dict[str, Tensors]:
    """One for each arithmetic, by its key. Arithmetics that treat this case alike share the work."""
    centre = evaluate(_unfused(Noise(dtype, Arithmetic(), seed=0, gain=0)))
    measured: list[tuple[dict[str, Any], Tensors]] = []
    found = {}
    for arithmetic in arithmetics:
        alike = [e for used, e in measured if used.items() <= arithmetic._asdict().items()]
        if not alike:
            measured.append(_measure(evaluate, centre, dtype, arithmetic))
        found[arithmetic.key] = alike[0] if alike else measured[-1][1]
    return found


def _measure(
    evaluate: Evaluate, centre: Tensors, dtype: str, arithmetic: Arithmetic
) -> tuple[dict[str, Any], Tensors]:
    spreads = {name: _Spread(tensor) for name, tensor in centre.items()}
    floats = [name for name in centre if centre[name].dtype in FLOATS]
    integers = [name for name in centre if name not in floats]
    consulted: dict[str, Any] = {}
    for names, runs, gain in ((floats, RUNS, 1.0), (integers, _INTEGER_RUNS, _INTEGER_GAIN)):
        for seed in range(runs if names else 0):
            noise = Noise(dtype, arithmetic, seed, gain)
            outputs = evaluate(_unfused(noise))
            consulted.update(noise.consulted)
            for name in names:
                spreads[name].add(outputs.get(name))
    envelope = {}
    for name, spread in spreads.items():
        envelope[f"sigma/{name}"], envelope[f"freedom/{name}"] = spread.sigma(), spread.freedom()
    return consulted, envelope


@contextlib.contextmanager
def _unfused(noise: Noise) -> Iterator[None]:
    # Attention then gets the noise of its parts. The switch is reset before the next run.
    torch.backends.cuda.enable_flash_sdp(False)
    with noise.applied():
        yield


class _Spread:
    def __init__(self, centre: Tensor) -> None:
        self._shape, self._values = centre.data.shape, centre.values()
        self._is_float = centre.dtype in FLOATS
        # Errors are measured against the largest value, so that their squares stay in range.
        finite = np.abs(self._values[np.isfinite(self._values)]) if self._is_float else np.zeros(0)
        self._unit = float(finite.max(initial=0)) or 1.0
        self._squares = np.zeros(self._values.shape)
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
        self._squares += squares
        self._energies.append(float(squares[np.isfinite(squares)].sum()))

    def sigma(self) -> Tensor:
        variance = self._squares / RUNS
        settled = variance[np.isfinite(variance)]
        # So few runs can miss the noise of one element, so none gets less than the output's mean.
        floor = settled.mean() if settled.size else 0.0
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
