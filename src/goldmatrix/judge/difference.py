"""What kind of difference an output shows."""

import math

import numpy as np

from goldmatrix.judge.compare import chunks
from goldmatrix.judge.tolerance import Rms, Tolerance, rms_of
from goldmatrix.results import Comparison, Difference
from goldmatrix.tensors import FLOATS, Tensor

# A scale or an offset must account for this share of the squared error.
_EXPLAINED = 0.8
_FEWEST_ELEMENTS_TO_FIT = 8
_FEWEST_BITS = 5


def difference(actual: Tensor, expected: Tensor, comparison: Comparison, tolerance: Tolerance) -> Difference:
    """For tensors of one shape."""
    unit = rms_of(expected, actual.dtype) or 1.0
    sums, inliers = np.zeros(5), Rms()
    first, last = np.array(actual.data.shape), np.full(actual.data.ndim, -1)
    misplaced = 0
    for start, found, wanted, _, _, margins in chunks(actual, expected, tolerance):
        with np.errstate(all="ignore"):
            finite = np.isfinite(found) & np.isfinite(wanted)
            ordinary = finite & (np.abs(wanted) <= unit * 2.0**20)  # not a mask's -1e9
            w = wanted[ordinary] / unit
            e = found[ordinary] / unit - w
            sums += np.array([len(e), e.sum(), e @ w, w @ w, e @ e])
        past = margins > 1
        inliers.add(margins[~past])
        misplaced += int((past & ~finite).sum())
        if past.any() and actual.data.ndim:
            places = np.array(np.unravel_index(start + np.flatnonzero(past), actual.data.shape))
            first, last = np.minimum(first, places.min(1)), np.maximum(last, places.max(1))

    count, total, along, energy, squares = map(float, sums)
    relative = math.sqrt(squares / energy) if energy else math.inf if squares else 0.0
    spans = [(int(a), int(b)) for a, b in zip(first, last, strict=True)] if comparison.past else []
    result = Difference(kind="rounding", shape=list(actual.data.shape), spans=spans, relative=relative)
    boxed = math.prod(b - a + 1 for a, b in spans) <= actual.data.size / 2
    isolated = inliers.value <= tolerance.rms_share and (boxed or comparison.past <= actual.data.size / 10)
    fitted = count >= _FEWEST_ELEMENTS_TO_FIT and actual.dtype in FLOATS and squares > 0
    by_scale, by_offset = (
        (along**2 / (energy or math.inf) / squares, total**2 / count / squares) if fitted else (0, 0)
    )
    if not comparison.fault:
        result.kind = "ill-conditioning" if comparison.inconclusive else "rounding"
    elif misplaced:
        result.kind, result.amount = "nonfinite", misplaced
    elif max(by_scale, by_offset) >= _EXPLAINED:
        result.kind, result.amount = (
            ("scale", along / energy) if by_scale > by_offset else ("offset", total / count * unit)
        )
    elif comparison.past and isolated:
        result.kind, result.amount = "elements", comparison.past
    elif actual.dtype in FLOATS and 0 < relative < 2.0**-_FEWEST_BITS:
        result.kind = "precision"
    else:
        result.kind = "widespread"
    return result
