"""What kind of difference an output shows."""

import math

import numpy as np

from goldmatrix.core.results import HISTOGRAM_EDGES, Comparison, Difference
from goldmatrix.judge.compare import chunk_at
from goldmatrix.judge.tolerance import CHUNK, Fixed, Rms, Tolerance, rms_of
from goldmatrix.portable.limits import SQUARABLE
from goldmatrix.portable.tensors import FLOATS, Array, Tensor

# A scale or an offset must account for this share of the squared error.
_EXPLAINED = 0.8
_FEWEST_ELEMENTS_TO_FIT = 8
_FEWEST_BITS = 5
_MAP_ROWS, _MAP_COLUMNS = 16, 32


class _Picture:
    """How large the errors are, and where."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._sides = (math.prod(shape[:-1]), math.prod(shape[-1:]))
        self._blocks = (min(self._sides[0], _MAP_ROWS), min(self._sides[1], _MAP_COLUMNS))
        self._past = np.zeros(math.prod(self._blocks), np.int64)
        self.histogram = np.zeros(len(HISTOGRAM_EDGES) + 1, np.int64)

    def add(self, start: int, margins: Array) -> None:
        # Counting above each edge in turn is far quicker than a search, since few edges are ever reached.
        left = len(margins)
        for index, edge in enumerate([*HISTOGRAM_EDGES, math.inf]):
            above = int(np.count_nonzero(margins > edge))
            self.histogram[index] += left - above
            if not (left := above):
                break
        places = np.divmod(start + np.flatnonzero(margins > 1), self._sides[1])
        row, column = (
            p * blocks // side for p, blocks, side in zip(places, self._blocks, self._sides, strict=True)
        )
        self._past += np.bincount(row * self._blocks[1] + column, minlength=len(self._past))

    def map(self) -> list[str]:
        if not self._past.any():
            return []
        heights, widths = (
            np.diff(-(-np.arange(blocks + 1) * side // blocks))
            for blocks, side in zip(self._blocks, self._sides, strict=True)
        )
        ninths = -(-9 * self._past.reshape(self._blocks) // np.outer(heights, widths))
        return ["".join(map(str, row)) for row in ninths]


def _sums(errors: Array, wanted: Array) -> Array:
    return np.array([len(errors), errors.sum(), errors @ wanted, wanted @ wanted, errors @ errors], float)


def _ordinary_chunk(
    start: int, actual: Tensor, expected: Tensor, tolerance: Tolerance, unit: float
) -> tuple[Array, Array] | None:
    """A large output's sums and margins, computed quickly in its own dtype. None for extreme values."""
    are_floats = {actual.dtype, expected.dtype} <= FLOATS.keys()
    if not (actual.data.size > CHUNK and are_floats and 1e-6 < unit < SQUARABLE[1]):
        return None
    wanted = expected.narrow(start, start + CHUNK)
    with np.errstate(all="ignore"):
        errors = actual.narrow(start, start + CHUNK) - wanted
        size = np.abs(wanted, dtype=errors.dtype)
        sums, limits = _sums(errors, wanted), tolerance.limits(size, start)
        if not (np.isfinite(sums).all() and size.max() <= unit * 2.0**20 and limits.min() >= SQUARABLE[0]):
            return None
        margins = np.abs(np.divide(errors, limits, out=errors), out=errors)
    return sums / [1, unit, unit**2, unit**2, unit**2], margins


def difference(actual: Tensor, expected: Tensor, comparison: Comparison, tolerance: Tolerance) -> Difference:
    """For tensors of one shape."""
    unit = (tolerance.scale if isinstance(tolerance, Fixed) else 0) or rms_of(expected, actual.dtype) or 1.0
    sums, inliers = np.zeros(5), Rms()
    first, last = np.array(actual.data.shape), np.full(actual.data.ndim, -1)
    masked_error, misplaced, picture = 0.0, 0, _Picture(actual.data.shape)
    for start in range(0, actual.data.size, CHUNK):
        if ordinary := _ordinary_chunk(start, actual, expected, tolerance, unit):
            own_sums, margins = ordinary
            sums += own_sums
        else:
            _, found, wanted, _, _, margins = chunk_at(start, actual, expected, tolerance)
            with np.errstate(all="ignore"):
                finite = np.isfinite(found) & np.isfinite(wanted)
                unmasked = finite & (np.abs(wanted) <= unit * 2.0**20)  # not a mask's -1e9
                w = wanted[unmasked] / unit
                sums += _sums(found[unmasked] / unit - w, w)
                if (masked := finite & ~unmasked & (margins > 1)).any():
                    masked_error = max(masked_error, float(np.abs(found[masked] / wanted[masked] - 1).max()))
            misplaced += int(((margins > 1) & ~finite).sum())
        past = margins > 1
        picture.add(start, margins)
        within = margins[~past] if past.any() else margins
        inliers.add_ordinary(len(within), float(within @ within))
        if past.any() and actual.data.ndim:
            places = np.array(np.unravel_index(start + np.flatnonzero(past), actual.data.shape))
            first, last = np.minimum(first, places.min(1)), np.maximum(last, places.max(1))

    count, total, along, energy, squares = map(float, sums)
    relative = math.sqrt(squares / energy) if energy else math.inf if squares else 0.0
    relative = max(relative, masked_error)
    spans = [(int(a), int(b)) for a, b in zip(first, last, strict=True)] if comparison.past else []
    result = Difference(kind="rounding", shape=list(actual.data.shape), spans=spans, relative=relative)
    result.histogram, result.map = picture.histogram.tolist(), picture.map()
    boxed = math.prod(b - a + 1 for a, b in spans) <= actual.data.size / 2
    isolated = inliers.value <= tolerance.rms_share and (boxed or comparison.past <= actual.data.size / 10)
    fitted = count >= _FEWEST_ELEMENTS_TO_FIT and actual.dtype in FLOATS and squares > 0
    by_scale = along * along / (energy or math.inf) / squares if fitted else 0
    by_offset = total * total / count / squares if fitted else 0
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
