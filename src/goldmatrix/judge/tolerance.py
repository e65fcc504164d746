"""The limit of each element of one output."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

from goldmatrix.judge.policy import Limits, Rule
from goldmatrix.protocol import rms_share
from goldmatrix.tensors import FLOATS, FloatFormat, Tensor

if TYPE_CHECKING:
    from goldmatrix.tensors import Array

CHUNK = 1 << 16
QUICK_RANGE = (1e-15, 1e15)  # their squares are ordinary float32 numbers


class Tolerance(Protocol):
    @property
    def name(self) -> Literal["derived", "fixed", "override", "exact"]: ...

    @property
    def rms_share(self) -> float:
        """The RMS of the errors may reach this share of their limits."""

    @property
    def sigma_share(self) -> float:
        """The standard deviation of honest rounding, as a share of the limit; zero if unknown."""

    @property
    def working_dtype(self) -> str:
        """The dtype whose rounding and underflow the limits allow for."""

    def limits(self, expected: "Array", start: int) -> "Array":
        """For the flat slice of the output that begins at ``start``. ``expected`` is finite."""

    def quick_limits(self, size: "Array", start: int) -> "Array":
        """The same for floats, in the dtype of ``size``. Right only where they lie within QUICK_RANGE."""


@dataclass(frozen=True)
class Derived:
    """From an envelope."""

    sigma: Tensor
    freedom: float
    dtype: str
    case_dtype: str
    factors: Limits
    spread: float  # two honest results lie further apart than one lies from the truth

    @property
    def name(self) -> Literal["derived", "exact"]:
        return "derived" if self.dtype in FLOATS or self.sigma.data.any() else "exact"

    @property
    def rms_share(self) -> float:
        return rms_share(self.factors.rms / self.factors.element, self.freedom)

    @property
    def sigma_share(self) -> float:
        return 1 / (self.factors.element * self.spread)

    @property
    def working_dtype(self) -> str:
        # The case's, or a result that is wrongly narrow would excuse itself. Casts are in sigma.
        return self.case_dtype if {self.case_dtype, self.dtype} <= FLOATS.keys() else self.dtype

    def limits(self, expected: "Array", start: int) -> "Array":
        sigma = self.sigma.values(start, start + len(expected))
        if self.dtype not in FLOATS:
            return sigma * (self.factors.element * self.spread)
        dtype = self.working_dtype
        form = FLOATS[dtype]
        last_rounding = form.roundoff / 2 * np.maximum(np.abs(expected), form.smallest_normal)
        limits: Array = np.hypot(sigma, last_rounding) * (self.factors.element * self.spread)
        # Hardware may flush subnormals to zero, but not those of float16.
        return limits if dtype == "float16" else limits + form.smallest_normal / self.rms_share

    def quick_limits(self, size: "Array", start: int) -> "Array":
        form = FLOATS[self.working_dtype]
        limits: Array = _normal(size, form) * (form.roundoff / 2)
        limits *= limits
        limits += np.square(self.sigma.narrow(start, start + len(size)), dtype=size.dtype)
        np.sqrt(limits, out=limits)
        limits *= self.factors.element * self.spread
        return limits


@dataclass(frozen=True)
class Fixed:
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

    def limits(self, expected: "Array", start: int) -> "Array":
        size = np.abs(expected)
        limits: Array = self.rule.rtol * size + (self.rule.atol + self.rule.rms * self.scale)
        if self.dtype not in FLOATS:
            return limits + self.rule.ulp
        form = FLOATS[self.dtype]
        last_place = np.ldexp(1.0, np.frexp(np.maximum(size, form.smallest_normal))[1] - form.bits)
        # A float64 reference lies up to half a place from the best answer that the dtype can give.
        limits += (self.rule.ulp + 0.5) * last_place
        if self.moved is not None:
            limits += self.moved_factor * self.moved.values(start, start + len(expected))
        return limits

    def quick_limits(self, size: "Array", start: int) -> "Array":
        form, exponent = FLOATS[self.dtype], np.array(np.inf, size.dtype).view(f"i{size.itemsize}")
        limits: Array = (_normal(size, form).view(exponent.dtype) & exponent).view(size.dtype)
        limits *= (self.rule.ulp + 0.5) * 2 * form.roundoff
        limits += size * self.rule.rtol
        limits += self.rule.atol + self.rule.rms * self.scale
        if self.moved is not None:
            limits += self.moved_factor * self.moved.narrow(start, start + len(size))
        return limits


def _normal(size: "Array", form: FloatFormat) -> "Array":
    return np.maximum(size, form.smallest_normal) if form.smallest_normal > QUICK_RANGE[0] else size


class Rms:
    """A root mean square that is fed in chunks, and neither overflows nor underflows."""

    def __init__(self) -> None:
        self._norm, self._count = 0.0, 0

    def add(self, values: "Array") -> None:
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
    """Without the elements that overflow ``dtype``, or that dwarf the rest as a mask's -1e9 does."""
    if tensor.data.size > CHUNK and tensor.dtype in FLOATS and (plain := _plain_rms(tensor, dtype)):
        return plain

    def sizes() -> Iterator["Array"]:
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
    """In one pass. Zero if an element might have to be left out, or the squares underflow."""
    rms, largest = Rms(), min(2.0**20, FLOATS.get(dtype, FLOATS["float64"]).largest)
    for start in range(0, tensor.data.size, CHUNK):
        values = tensor.narrow(start, start + CHUNK)
        with np.errstate(all="ignore"):
            squares = float(values @ values)
        if not (squares <= largest**2 or float(np.abs(values).max()) <= largest):
            return 0.0
        rms.add_ordinary(len(values), squares)
    return rms.value if rms.value > QUICK_RANGE[0] else 0.0
