"""The limit of each element of one output: derived from an envelope, or fixed by a rule."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from goldmatrix.judge.tolerances_yaml import Limits, Rule
from goldmatrix.portable.envelope import Spread
from goldmatrix.portable.limits import SQUARABLE, derived_limits, rms_share
from goldmatrix.portable.tensors import FLOATS, Array, Tensor

CHUNK = 1 << 16


@dataclass(frozen=True)
class Derived:
    """Limits from an envelope."""

    spread: Spread
    dtype: str
    case_dtype: str
    factors: Limits
    widening: float  # two correct results lie further apart than one lies from the reference
    narrowed: tuple[float, float] | None = None  # the share of the limits that remains, and its rms_share

    @property
    def name(self) -> Literal["derived", "exact"]:
        return "derived" if self.dtype in FLOATS or self.spread.sigma.data.any() else "exact"

    @property
    def stretch(self) -> float:
        """Heavy tails widen each element's limit by this factor, but not that of the RMS."""
        return max(1.0, self.spread.tails)

    @property
    def rms_share(self) -> float:
        """The RMS of the errors may reach this share of their limits."""
        if self.narrowed:
            return self.narrowed[1]
        return rms_share(self.spread.freedom, self.factors.rms / self.factors.element) / self.stretch

    @property
    def sigma_share(self) -> float:
        """The standard deviation of rounding, as a share of the limit."""
        return 1 / (
            self.factors.element * self.widening * self.stretch * (self.narrowed[0] if self.narrowed else 1)
        )

    @property
    def working_dtype(self) -> str:
        """The dtype whose rounding the limits allow for. An output in a narrower one gets no wider limit."""
        return self.case_dtype if {self.case_dtype, self.dtype} <= FLOATS.keys() else self.dtype

    def limits(self, size: Array, start: int) -> Array:
        """For the flat slice that begins at ``start``. ``size`` holds the expected magnitudes."""
        sigma = self.spread.sigma.narrow(start, start + len(size))
        return derived_limits(sigma, size, self.working_dtype, 1 / self.sigma_share, self.rms_share)


@dataclass(frozen=True)
class Fixed:
    """Limits from a rule in tolerances.yaml. It has the same members as ``Derived``."""

    rule: Rule
    dtype: str
    scale: float  # the RMS of the expected output
    name: Literal["fixed", "override", "exact"]
    rms_share: float = 1.0
    sigma_share: float = 0.0
    moved: Tensor | None = None  # from a rough envelope
    moved_factor: float = 0.0
    bias: float = 0.0  # the relative error that all elements may have in common; zero if it is not checked

    @property
    def working_dtype(self) -> str:
        return self.dtype

    def limits(self, size: Array, start: int) -> Array:
        limits: Array = size * self.rule.rtol
        limits += self.rule.atol + self.rule.rms * self.scale
        if self.dtype not in FLOATS:
            limits += self.rule.ulp
            return limits
        form = FLOATS[self.dtype]
        last_places = _power_of_two_below(np.maximum(size, form.smallest_normal))
        # A float64 reference lies up to half a place from the best answer that the dtype can give.
        last_places *= (self.rule.ulp + 0.5) * 2 * form.roundoff
        limits += last_places
        if self.moved is not None:
            limits += self.moved_factor * self.moved.narrow(start, start + len(size))
        return limits


Tolerance = Derived | Fixed


def _power_of_two_below(size: Array) -> Array:
    """Rounds in place, by keeping only the exponent's bits. Those are the bits that are set in infinity."""
    bits = size.view(f"i{size.itemsize}")
    bits &= np.array(np.inf, size.dtype).view(bits.dtype)
    return size


class Rms:
    """A root mean square that is fed in chunks, and neither overflows nor underflows."""

    def __init__(self) -> None:
        self._norm, self._count = 0.0, 0

    def add(self, values: Array) -> None:
        self._count += len(values)
        if largest := float(np.abs(values).max(initial=0)):
            scaled = values / largest if math.isfinite(largest) else np.ones(1)
            self._norm = math.hypot(self._norm, largest * math.sqrt(float(np.square(scaled).sum())))

    def add_ordinary(self, count: int, sum_of_squares: float) -> None:
        self._norm, self._count = math.hypot(self._norm, math.sqrt(sum_of_squares)), self._count + count

    @property
    def value(self) -> float:
        return self._norm / math.sqrt(self._count or 1)


def rms_of(tensor: Tensor, dtype: str) -> float:
    """The RMS, without the elements that overflow ``dtype``, or that dwarf the rest as a mask's -1e9 does."""
    if tensor.data.size > CHUNK and tensor.dtype in FLOATS and (plain := _plain_rms(tensor, dtype)):
        return plain

    def sizes() -> Iterator[Array]:
        for start in range(0, tensor.data.size, CHUNK):
            values = np.abs(tensor.values(start, start + CHUNK).astype(np.float64, copy=False))
            yield values[values <= FLOATS.get(dtype, FLOATS["float64"]).largest]

    bias = 1100  # makes every exponent an index
    counts = np.zeros(2 * bias, np.int64)
    for values in sizes():
        counts += np.bincount(np.frexp(values[values > 0])[1] + bias, minlength=len(counts))
    lower_quartile = int(np.searchsorted(counts.cumsum(), counts.sum() / 4)) - bias
    # A quarter of tiny values, as in an activation's tail, must not cut off the ordinary ones.
    ceiling = math.ldexp(1, min(1023, max(lower_quartile, 0) + 20))
    rms = Rms()
    for values in sizes():
        rms.add(values[values <= ceiling])
    return rms.value


def _plain_rms(tensor: Tensor, dtype: str) -> float:
    """Five times as fast. Returns zero if an element might have to be left out, or the squares underflow."""
    rms, largest = Rms(), min(2.0**20, FLOATS.get(dtype, FLOATS["float64"]).largest)
    for start in range(0, tensor.data.size, CHUNK):
        values = tensor.narrow(start, start + CHUNK)
        with np.errstate(all="ignore"):
            squares = float(values @ values)
        if not (squares <= largest**2 or float(np.abs(values).max()) <= largest):
            return 0.0
        rms.add_ordinary(len(values), squares)
    return rms.value if rms.value > SQUARABLE[0] else 0.0
