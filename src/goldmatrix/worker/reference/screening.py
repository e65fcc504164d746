"""Finds the results that lie so far inside their limits that they need no whole envelope.

It gives no verdict. It only decides when the worker may stop measuring, and hand the judge narrower limits.
"""

from __future__ import annotations

import math
from typing import Mapping

import numpy as np

from goldmatrix.portable.envelope import Spread
from goldmatrix.portable.factors import Factors
from goldmatrix.portable.limits import absolute_errors, derived_limits, margin, rms_share
from goldmatrix.portable.tensors import FLOATS, Array, Tensor, Tensors

# The judge computes the limits in another dtype, and must not come to another answer.
_SHARE_OF_LIMIT = 0.99
# A few runs may underestimate the noise, so an output this close to being inconclusive gets them all.
_VAGUENESS_FACTOR = 4
# So many different values don't agree with their reference by chance.
_ENOUGH_VALUES = 8


class Screen:
    """The outputs that a case gave in its cell, beside their reference."""

    def __init__(self, outputs: Tensors, reference: Tensors, dtype: str, factors: Factors) -> None:
        self._reference, self._factors = reference, factors
        self._dtypes = {
            n: dtype if {dtype, y.dtype} <= FLOATS.keys() else y.dtype for n, y in outputs.items()
        }
        shapes = [{name: y.data.shape for name, y in side.items()} for side in (outputs, reference)]
        self._is_comparable = shapes[0] == shapes[1]
        self._errors: dict[str, Array] = {}
        self._sizes: dict[str, Array] = {}
        for name, found in outputs.items() if self._is_comparable else ():
            wanted = reference[name].values()
            self._errors[name] = absolute_errors(found.values(), wanted, found.dtype)
            self._sizes[name] = np.abs(np.where(np.isfinite(wanted), wanted, 0).astype(np.float64))

    def without_runs(self) -> dict[str, Spread]:
        """Limits that allow only for the last rounding, if the outputs pass them, and not by chance."""
        if not (self._is_comparable and all(map(self._is_telling, self._reference))):
            return {}
        spreads = {
            name: Spread(Tensor("float32", np.zeros(y.data.shape, np.float32)), y.data.size or 1)
            for name, y in self._reference.items()
        }
        return spreads if self.passes(spreads) else {}

    def passes(self, spreads: Mapping[str, Spread]) -> bool:
        return self._fits(spreads) and all(
            margin(errors, *self._limits(name, spreads[name])) <= _SHARE_OF_LIMIT
            for name, errors in self._errors.items()
            if errors.any()
        )

    def is_vague(self, spreads: Mapping[str, Spread]) -> bool:
        """Whether an output might be inconclusive under its envelope, of which ``spreads`` is a sketch."""

        def is_vague(name: str, size: Array) -> bool:
            sigma, unit = spreads[name].sigma.values(), float(size.max(initial=0)) or 1.0
            with np.errstate(over="ignore"):
                noise = np.linalg.norm(sigma / unit) * self._factors.rms * _VAGUENESS_FACTOR
            return bool(noise > self._factors.inconclusive * np.linalg.norm(size / unit))

        return not self._fits(spreads) or any(is_vague(name, size) for name, size in self._sizes.items())

    def _fits(self, spreads: Mapping[str, Spread]) -> bool:
        return self._is_comparable and all(
            name in spreads and spreads[name].sigma.data.shape == y.data.shape
            for name, y in self._reference.items()
        )

    def _limits(self, name: str, spread: Spread) -> tuple[Array, float]:
        element, rms, _ = self._factors
        share = rms_share(spread.freedom, rms / element)
        return derived_limits(
            spread.sigma.narrow(), self._sizes[name], self._dtypes[name], element, share
        ), share

    def _is_telling(self, name: str) -> bool:
        """An output that rounding makes meaningless may still equal its reference, if it has few digits."""
        sizes, form = self._sizes[name][:256], FLOATS.get(self._dtypes[name])
        if form and sizes.max(initial=0) < form.smallest_normal * 16:
            return False
        values = set(sizes.tolist())
        if len(values) >= _ENOUGH_VALUES:
            return True
        return bool(form and form.bits >= 24 and any(math.frexp(value)[0] * 2**12 % 1 for value in values))
