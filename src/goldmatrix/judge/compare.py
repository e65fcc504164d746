"""Sets one output against what is expected of it, a chunk at a time."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from goldmatrix.judge.tolerance import CHUNK, Rms, Tolerance
from goldmatrix.results import Comparison, Element, Evidence
from goldmatrix.tensors import FLOATS, Tensor

if TYPE_CHECKING:
    from goldmatrix.tensors import Array


def mismatch(name: str, actual: Tensor, expected: Tensor, against: Evidence) -> Comparison | None:
    """A difference in kind, which no tolerance covers. A reference may have a wider dtype."""
    if actual.data.shape != expected.data.shape:
        shapes = str(list(actual.data.shape)), str(list(expected.data.shape))
        return Comparison(output=name, against=against, fault="shape", found=shapes[0], wanted=shapes[1])
    if against == "golden" and actual.dtype != expected.dtype:
        return Comparison(
            output=name, against=against, fault="dtype", found=actual.dtype, wanted=expected.dtype
        )
    return None


class Chunk(NamedTuple):
    start: int
    found: "Array"
    wanted: "Array"
    size: "Array"  # of each wanted value; zero if it is not finite
    limits: "Array"
    margins: "Array"


def chunks(actual: Tensor, expected: Tensor, tolerance: Tolerance) -> Iterator[Chunk]:
    for start in range(0, actual.data.size, CHUNK):
        found, wanted = actual.values(start, start + CHUNK), expected.values(start, start + CHUNK)
        with np.errstate(all="ignore"):
            size = np.abs(np.where(np.isfinite(wanted), wanted, 0).astype(np.float64))
            limits = tolerance.limits(size, start)
            errors = _errors(found, wanted, actual.dtype)
            margins = np.where((errors == 0) | ~np.isfinite(limits), 0.0, errors / limits)
        yield Chunk(start, found, wanted, size, limits, margins)


def compare(
    name: str, actual: Tensor, expected: Tensor, against: Evidence, tolerance: Tolerance, weakest: float
) -> Comparison:
    """``weakest`` is the share of the output's RMS that its RMS limit may reach and still prove something."""
    result = Comparison(output=name, against=against, tolerance=tolerance.name, elements=actual.data.size)
    margins, sizes, limit_sizes, leverages = Rms(), Rms(), Rms(), Rms()
    largest_leverage = 0.0
    unbounded = misplaced = 0
    for start, found, wanted, size, limits, margin in chunks(actual, expected, tolerance):
        bounded = np.isfinite(limits)
        with np.errstate(all="ignore"):
            leverage = np.where(size == 0, 0.0, size / limits)[bounded]  # the margin of an error of 100%
        past = margin > 1
        result.past += int(past.sum())
        misplaced += int((past & ~(np.isfinite(found) & np.isfinite(wanted))).sum())
        unbounded += int((~bounded).sum())
        margins.add(margin[bounded])
        leverages.add(leverage)
        largest_leverage = max(largest_leverage, float(leverage.max(initial=0)))
        sizes.add(size[bounded])
        limit_sizes.add(limits[bounded])
        worst = int(margin.argmax())
        if margin[worst] > result.margin:
            result.margin = float(margin[worst])
            index = [int(i) for i in np.unravel_index(start + worst, actual.data.shape)]
            values = {"actual": found[worst].item() + 0, "expected": wanted[worst].item() + 0}
            result.worst = Element(index=index, limit=float(limits[worst]), **values)

    result.rms_margin = margins.value / tolerance.rms_share
    result.margin = max(result.margin, result.rms_margin)
    if largest_leverage:
        result.sensitivity = 1 / max(largest_leverage, leverages.value / tolerance.rms_share)
    result.noise = limit_sizes.value * tolerance.sigma_share / sizes.value if sizes.value else 0.0
    if result.margin > 1:
        result.fault = "nonfinite" if misplaced else "values"
    elif tolerance.name != "override":
        vague = limit_sizes.value * tolerance.rms_share > max(
            weakest * sizes.value, _negligible(tolerance.working_dtype)
        )
        result.inconclusive = vague or unbounded > weakest * actual.data.size
    return result


def _negligible(dtype: str) -> float:
    """An output of exact zeros still gets the limit that underflow needs, and that is not vagueness."""
    if dtype not in FLOATS:
        return 0.0
    return FLOATS[dtype].smallest_normal * (32 * FLOATS[dtype].roundoff if dtype == "float16" else 2)


def _errors(found: "Array", wanted: "Array", dtype: str) -> "Array":
    """Absolute errors: zero where NaN or infinity is in its right place, infinite where it is not."""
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
