"""The formulas for an error and its limit, which the judge and the tracer share."""

from __future__ import annotations

import math

import numpy as np

from goldmatrix.portable.factors import ELEMENT_SIGMAS, RMS_SIGMAS
from goldmatrix.portable.tensors import FLOATS, Array

# The squares of numbers in this range are ordinary float32 numbers.
SQUARABLE = (1e-15, 1e15)


def rms_share(freedom: float, of_many: float = RMS_SIGMAS / ELEMENT_SIGMAS) -> float:
    """The share of an element's limit that the RMS of ``freedom`` independent errors may reach.

    The RMS of few errors varies more than that of many, but less than the largest of many does.
    """
    return min(1.0, of_many + max(0.0, 0.7 - of_many) / math.sqrt(freedom))


def derived_limits(sigma: Array, size: Array, dtype: str, sigmas: float, share: float) -> Array:
    """Each element's limit. ``size`` is its expected magnitude, and ``share`` is from ``rms_share``."""
    if dtype not in FLOATS:
        exact: Array = sigma.astype(size.dtype) * sigmas
        return exact
    form = FLOATS[dtype]
    last_rounding = np.maximum(size, form.smallest_normal)
    last_rounding *= form.roundoff / 2
    limits = _hypot(sigma, last_rounding)
    limits *= sigmas
    if dtype != "float16":  # hardware may flush subnormals to zero, but not those of float16
        limits += form.smallest_normal / share
    return limits


def margin(errors: Array, limits: Array, share: float) -> float:
    """The largest error over its limit, or the RMS of those ratios over ``share``, if that is more."""
    with np.errstate(all="ignore"):
        margins = np.where(np.isinf(limits) | (errors == 0), 0, errors / limits)
        return float(max(margins.max(), math.sqrt(np.square(margins).mean()) / share))


def _hypot(a: Array, b: Array) -> Array:
    """np.hypot is about seven times slower, so it is only used where a square would overflow or vanish."""
    with np.errstate(all="ignore"):
        root: Array = np.square(b)
        root += np.square(a, dtype=b.dtype)
        np.sqrt(root, out=root)
        is_safe = root.size and root.min() >= SQUARABLE[0] and root.max() <= SQUARABLE[1]
        return root if is_safe else np.hypot(a, b, dtype=b.dtype)


def absolute_errors(found: Array, wanted: Array, dtype: str) -> Array:
    """Each element's error. A NaN or an infinity gives zero if it is expected, and else infinity."""
    with np.errstate(all="ignore"):
        if dtype not in FLOATS:
            # Integers past 2^53 can differ and still be equal as floats.
            distance = np.abs(found.astype(np.float64) - wanted.astype(np.float64))
            distance = np.where(np.isnan(distance), np.inf, np.maximum(distance, np.finfo(float).tiny))
            return np.where(found == wanted, 0.0, np.maximum(distance, wanted.dtype.kind != "f"))
        errors: Array = np.abs(found - wanted)
        odd = ~np.isfinite(errors)
        if odd.any():
            found, wanted = found[odd], wanted[odd].astype(np.float64)
            # An infinity stands for every value that overflows the dtype.
            overflow = FLOATS[dtype].largest * (1 + FLOATS[dtype].roundoff / 2)
            short_of_overflow = np.maximum(overflow - np.sign(found) * wanted, 0)
            distance = np.where(np.isinf(found) & np.isfinite(wanted), short_of_overflow, math.inf)
            errors[odd] = np.where((found == wanted) | (np.isnan(found) & np.isnan(wanted)), 0.0, distance)
        return errors
