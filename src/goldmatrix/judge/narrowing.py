"""Narrows an output's limits by the error that its golden really had.

The factors in tolerances.yaml leave room for an envelope that underestimates the noise. A golden that is
close to its reference shows that this envelope doesn't, so most of that room can go.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from goldmatrix.judge.compare import chunk_at
from goldmatrix.judge.tolerance import CHUNK, Derived
from goldmatrix.portable.arithmetic import Arithmetic
from goldmatrix.portable.tensors import FLOATS, Tensor

# Another correct kernel may always have this many times the golden's error.
_TIMES_GOLDEN = 2.5
# A golden with fewer sigmas of error hasn't tested what the envelope allows, such as a long plain loop.
_LEAST_TELLING = 0.05
# Correct math libraries differ by this many roundoffs of float32: in the RMS, and in one element.
_RMS_ROUNDOFFS, _ELEMENT_ROUNDOFFS = 3.5, 7
# The RMS of few errors varies more than that of many: by up to this, over the root of their number.
_CHANCE = 3.6


class _Least(NamedTuple):
    """The shares of the usual limits that always remain, for a kernel that rounds as badly as it may."""

    element: float
    rms: float


_IN_ANY_ORDER = _Least(0.5, 0.45)
# Halves that are summed in float32 lose almost nothing to the order of a sum, so correct kernels differ less.
_ROUNDED_ONCE = _Least(0.4, 1 / 3)


class _Errors(NamedTuple):
    """As shares of the elements' limits."""

    largest: float
    rms: float
    typical: float  # the RMS, in which a few wrong elements count for little
    # The same for the expected values.
    largest_size: float
    rms_size: float


def narrowed(
    tolerance: Derived, actual: Tensor, golden: Tensor, expected: Tensor, arithmetic: Arithmetic
) -> Derived:
    form = FLOATS[tolerance.working_dtype]
    is_rounded_once = form.bits < 24 and not arithmetic.half_reductions
    least = _ROUNDED_ONCE if is_rounded_once else _IN_ANY_ORDER
    recorded, factors = _errors(golden, expected, tolerance), tolerance.factors
    if recorded.rms * factors.element < _LEAST_TELLING:
        return tolerance
    chance = 1 + _CHANCE / math.sqrt(tolerance.spread.freedom)
    rms = max(
        _TIMES_GOLDEN * recorded.rms, least.rms * chance * factors.rms / factors.element / tolerance.stretch
    )
    element = max(_TIMES_GOLDEN * recorded.largest, 1 if tolerance.spread.tails else least.element, rms)
    if form.bits >= 24:
        rms = max(rms, _RMS_ROUNDOFFS * form.roundoff * recorded.rms_size)
        element = max(element, rms, _ELEMENT_ROUNDOFFS * form.roundoff * recorded.largest_size)
    if not is_rounded_once and element < 1:
        # A noisier kernel has larger outliers too. An element fails if it stands out from this run's others.
        element = max(element, _errors(actual, expected, tolerance).typical * factors.element)
    element = min(element, 1.0)
    return replace(tolerance, narrowed=(element, min(rms, tolerance.rms_share) / element))


def _errors(found: Tensor, expected: Tensor, tolerance: Derived) -> _Errors:
    largest = squares = clipped = largest_size = sizes = 0.0
    count, ceiling = 0, tolerance.factors.rms / tolerance.factors.element
    for start in range(0, found.data.size, CHUNK):
        chunk = chunk_at(start, found, expected, tolerance)
        margins = np.minimum(chunk.margins[np.isfinite(chunk.limits)], 1.0)
        largest, count = max(largest, float(margins.max(initial=0))), count + len(margins)
        shares = np.divide(chunk.size, chunk.limits, out=np.zeros(len(chunk.size)), where=chunk.limits > 0)
        largest_size, sizes = max(largest_size, float(shares.max())), sizes + float(shares @ shares)
        squares += float(np.square(margins).sum())
        clipped += float(np.square(np.minimum(margins, ceiling)).sum())
    rms, typical, rms_size = (math.sqrt(total / (count or 1)) for total in (squares, clipped, sizes))
    return _Errors(largest, rms, typical, largest_size, rms_size)
