"""The operands of an operator, and the kinds of values that the sweep fills them with."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple, Sequence

import numpy as np

from _sweep.autodiff import Array
from goldmatrix.portable.tensors import FLOATS
from goldmatrix.worker.cases.random_stream import Stream, rounded

FINITE = ("normal", "far", "huge", "tiny")
WITH_NAN = (*FINITE, "nan")
WITH_INFINITY = (*WITH_NAN, "inf")
# For elementwise operators: every exponent, and NaN, infinities, zeros and ones all over.
ANYTHING = (*FINITE, "wide", "special")

# These put NaN or infinity among normal values.
NONFINITE = ("nan", "inf", "overflowed", "masked", "special")

_SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0])


class Source(Stream):
    """Portable values of one kind. All arithmetic here is exact, or IEEE."""

    def __init__(self, seed: int, dtype: str, kind: str) -> None:
        super().__init__(seed)
        self.dtype, self.kind = dtype, kind

    def swept(self, count: int) -> Array:
        if self.dtype not in FLOATS:
            limits = np.iinfo(self.dtype)
            low, high = (
                (limits.min // 2, limits.max // 2) if self.kind == "huge" else (max(limits.min, -9), 10)
            )
            return self.integers(low, high, count).astype(self.dtype)
        values = self.normal(count)
        if self.kind == "far":
            return values / 2 + (8 if self.dtype.endswith("16") else 300)
        if self.kind in ("huge", "tiny"):
            # Squares still fit in the float32 that kernels compute in.
            return np.ldexp(
                values, (7 if self.dtype == "float16" else 40) * (1 if self.kind == "huge" else -1)
            )
        if self.kind == "wide":
            most = 13 if self.dtype == "float16" else 120
            exponents = self.integers(-most, most + 1, count).astype(np.int32)
            return np.ldexp(np.copysign(1 + self.uniform(count), values), exponents)
        return self.spoiled(values)

    def spoiled(self, values: Array) -> Array:
        """Values of this kind, with the NaNs or infinities that it asks for."""
        count = len(values)
        if self.kind == "special":
            return np.where(self.uniform(count) < 0.4, _SPECIAL[self.integers(0, 7, count)], values)
        if self.kind == "masked":
            return np.where((self.uniform(count) < 0.5) | (np.arange(count) < 2), -np.inf, values)
        if self.kind in NONFINITE and count:
            places = self.integers(0, count, 1 if count < 256 else 3)
            signed = np.copysign(np.inf, values[places])
            values[places] = {"nan": np.nan, "inf": signed, "overflowed": np.inf}[self.kind]
        return values

    def shuffled(self, count: int) -> Array:
        return self.uniform(count).argsort(kind="stable")

    def untied(self, count: int) -> Array:
        """Neighbouring half-precision numbers around ±1, each once, for up to 60,000 elements."""
        ranks = self.shuffled(count)
        steps = ranks // 2 - count // 4
        per_binade = 128 if self.dtype == "bfloat16" else 1024
        sizes = np.ldexp(1 + steps % per_binade / per_binade, (steps // per_binade).astype(np.int32))
        return np.where(ranks % 2, sizes, -sizes)

    def off_ties(self, values: Array, is_first: bool) -> Array:
        """Set the last bit of the first operand and clear it in the others.

        No value then lies on a kink or equals its partner, where releases choose different gradients.
        """
        bits = FLOATS[self.dtype].bits
        fraction, exponent = np.frexp(rounded(values, self.dtype).astype(np.float64))
        even = np.trunc(np.ldexp(fraction, bits - 1)) * 2
        return np.ldexp(even + np.sign(even) * is_first, exponent - bits)


class Operand(NamedTuple):
    shape: tuple[int, ...]
    make: Callable[[Source, int], Array]  # flat values, from a source and their count
    learned: bool = True  # it gets a gradient
    rigid: bool = False  # a layout that repeats its values would break their structure, or make them cancel
    shrinks: tuple[str, ...] = ()  # the smaller shapes from which the operator broadcasts it


def data(*shape: int) -> Operand:
    """An operand that gets the case's kind of values, such as huge ones or NaN."""
    return Operand(shape, Source.swept)


def positive(*shape: int, above: float = 0.0) -> Operand:
    def make(source: Source, count: int) -> Array:
        values = source.swept(count)
        return values if source.kind == "special" else np.abs(values) + above + (source.kind == "normal") / 8

    return Operand(shape, make)


def nonzero(*shape: int) -> Operand:
    def make(source: Source, count: int) -> Array:
        values = source.swept(count)
        if source.dtype not in FLOATS:
            return values + (values == 0)
        return values + np.sign(values) / 8 if source.kind == "normal" else values

    return Operand(shape, make)


def between(*shape: int, low: float, high: float) -> Operand:
    return Operand(shape, lambda source, count: source.spoiled(low + source.uniform(count) * (high - low)))


def weights(*shape: int, mean: float = 0.0, std: float = 1.0) -> Operand:
    """Normal values, whatever the kind."""
    return Operand(shape, lambda source, count: mean + source.normal(count) * std)


def fan_in(*shape: int) -> Operand:
    """A layer's weights, scaled so that its output is as large as its input."""
    return weights(*shape, std=1 / math.sqrt(max(1, math.prod(shape[1:]))))


def constant(operand: Operand) -> Operand:
    return operand._replace(learned=False)


def rigid(operand: Operand) -> Operand:
    return operand._replace(rigid=True)


def indices(*shape: int, below: int, dtype: str = "int64") -> Operand:
    return Operand(shape, lambda source, count: source.integers(0, max(1, below), count).astype(dtype), False)


def distinct_indices(shape: Sequence[int], axis: int, below: int) -> Operand:
    """No index twice along ``axis``, so that the order of the writes doesn't matter."""

    def make(source: Source, count: int) -> Array:
        whole = [below if place == axis % len(shape) else size for place, size in enumerate(shape)]
        order = source.uniform(math.prod(whole)).reshape(whole).argsort(axis, kind="stable")
        return order.take(np.arange(shape[axis]), axis)

    return Operand(tuple(shape), make, False, True)


def mask(*shape: int) -> Operand:
    return Operand(shape, lambda source, count: source.uniform(count) < 0.5, False)
