"""Keeps the goldens of large outputs small, while every element still affects them."""

from __future__ import annotations

import functools
import math

import numpy as np

from _sweep.autodiff import Array
from _sweep.operands import NONFINITE
from goldmatrix.portable.tensors import FLOATS
from goldmatrix.worker.cases.random_stream import Stream

WHOLE = 600  # an output of up to this many elements is stored whole
_SAMPLE, _SUMS = 128, 64


def sample(flat: Array) -> Array:
    """Both ends, where kernels have their special cases, and places in between."""
    return flat[_plan(len(flat))[0]]


def sums(flat: Array, dtype: str, values: str) -> Array:
    """Each run of elements, summed with random signs, so that one wrong or misplaced element shows."""
    _, signs, starts = _plan(len(flat))
    if flat.dtype.kind != "f" or dtype not in FLOATS:
        return np.add.reduceat(flat.astype(np.int64) * signs, starts)
    if values in NONFINITE:
        # NaN and infinity would hide the rest of their run, so numbers stand in for them.
        flat = np.where(np.isnan(flat), 48, flat.clip(-64, 64))
    else:
        # What overflows is infinite here and finite in the reference. Clipped, both are the same.
        flat = flat.clip(-FLOATS[dtype].largest, FLOATS[dtype].largest)
    # The scale keeps a sum as large as its elements.
    return np.add.reduceat(flat.astype(np.float64) * signs, starts) / math.sqrt(len(flat) / _SUMS)


@functools.lru_cache(maxsize=8)
def _plan(count: int) -> tuple[Array, Array, Array]:
    stream, end = Stream(count), np.arange(_SAMPLE // 4)
    places = np.concatenate([end, np.sort(stream.integers(0, count, _SAMPLE // 2)), count - len(end) + end])
    return places, (stream.integers(0, 2, count) * 2 - 1).astype(np.int8), np.arange(_SUMS) * count // _SUMS
