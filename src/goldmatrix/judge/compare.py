"""Compares one output with its expected values, a chunk at a time, so that memory stays small."""

from typing import NamedTuple

import numpy as np

from goldmatrix.core.results import Against, Comparison, Element
from goldmatrix.judge.bias import bias_margin
from goldmatrix.judge.tolerance import CHUNK, Fixed, Rms, Tolerance
from goldmatrix.portable.limits import SQUARABLE, absolute_errors
from goldmatrix.portable.tensors import FLOATS, Array, Tensor


def mismatch(name: str, actual: Tensor, expected: Tensor, against: Against) -> Comparison | None:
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
    found: Array
    wanted: Array
    size: Array  # of each wanted value; zero if it is not finite
    limits: Array
    margins: Array


def chunk_at(start: int, actual: Tensor, expected: Tensor, tolerance: Tolerance) -> Chunk:
    found, wanted = actual.values(start, start + CHUNK), expected.values(start, start + CHUNK)
    with np.errstate(all="ignore"):
        size = np.abs(np.where(np.isfinite(wanted), wanted, 0).astype(np.float64))
        limits = tolerance.limits(size, start)
        errors = absolute_errors(found, wanted, actual.dtype)
        margins = np.where((errors == 0) | ~np.isfinite(limits), 0.0, errors / limits)
    return Chunk(start, found, wanted, size, limits, margins)


class _Tally:
    def __init__(self) -> None:
        # A leverage is the margin that an error of 100% would have.
        self.margins, self.sizes, self.limits, self.leverages = Rms(), Rms(), Rms(), Rms()
        self.largest_margin = self.largest_leverage = 0.0
        # An unchecked element is an index that differs, where only a branch replay could prove a near tie.
        self.past = self.unbounded = self.unchecked = self.misplaced = self.worst_start = 0

    def add(self, chunk: Chunk) -> None:
        start, found, wanted, size, limits, margins = chunk
        bounded, past = np.isfinite(limits), margins > 1
        with np.errstate(all="ignore"):
            leverages = np.where(size == 0, 0.0, size / limits)[bounded]
        self.misplaced += int((past & ~(np.isfinite(found) & np.isfinite(wanted))).sum())
        self.unbounded += int((~bounded).sum())
        if found.dtype.kind != "f":
            self.unchecked += int((~bounded & (found != wanted)).sum())
        self.margins.add(margins[bounded])
        self.leverages.add(leverages)
        self.sizes.add(size[bounded])
        self.limits.add(limits[bounded])
        self._note(start, int(past.sum()), float(margins.max()), float(leverages.max(initial=0)))

    def add_quickly(self, start: int, actual: Tensor, expected: Tensor, tolerance: Tolerance) -> bool:
        """Five times as fast, in the tensors' own dtype. It returns False if the chunk has extreme values."""
        found, wanted = actual.narrow(start, start + CHUNK), expected.narrow(start, start + CHUNK)
        margins = found - wanted
        size = np.abs(wanted, dtype=margins.dtype)
        limits = tolerance.limits(size, start)
        squares = [float(size @ size), float(limits @ limits)]
        np.abs(np.divide(margins, limits, out=margins), out=margins)
        leverages = np.divide(size, limits, out=size)
        squares += [float(margins @ margins), float(leverages @ leverages)]
        if not (limits.min() >= SQUARABLE[0] and sum(squares) <= SQUARABLE[1] ** 2):
            return False
        for rms, total in zip((self.sizes, self.limits, self.margins, self.leverages), squares, strict=True):
            rms.add_ordinary(len(size), total)
        largest = float(margins.max())
        self._note(
            start, int(np.count_nonzero(margins > 1)) if largest > 1 else 0, largest, float(leverages.max())
        )
        return True

    def _note(self, start: int, past: int, margin: float, leverage: float) -> None:
        self.past, self.largest_leverage = self.past + past, max(self.largest_leverage, leverage)
        if margin > self.largest_margin:
            self.largest_margin, self.worst_start = margin, start


def compare(
    name: str, actual: Tensor, expected: Tensor, against: Against, tolerance: Tolerance, weakest: float
) -> Comparison:
    """``weakest`` is the share of the output's RMS that its RMS limit may reach and still prove something."""
    tally, chunk = _Tally(), None
    is_large = actual.data.size > CHUNK and {actual.dtype, expected.dtype} <= FLOATS.keys()
    if is_large:
        # Once it has freed a block this large, glibc reuses each chunk's memory: twice as fast.
        np.empty(16 << 20, np.uint8)
    with np.errstate(all="ignore"):
        for start in range(0, actual.data.size, CHUNK):
            if not (is_large and tally.add_quickly(start, actual, expected, tolerance)):
                tally.add(chunk := chunk_at(start, actual, expected, tolerance))

    result = Comparison(
        output=name, against=against, tolerance=tolerance.name, elements=actual.data.size, past=tally.past
    )
    result.misplaced = tally.misplaced
    result.is_unchecked = tally.unchecked > 0 or 0 < tally.unbounded == actual.data.size
    if tally.largest_margin:
        if chunk is None or chunk.start != tally.worst_start:
            chunk = chunk_at(tally.worst_start, actual, expected, tolerance)
        worst = int(chunk.margins.argmax())
        index = [int(i) for i in np.unravel_index(chunk.start + worst, actual.data.shape)]
        values = {"actual": chunk.found[worst].item() + 0, "expected": chunk.wanted[worst].item() + 0}
        result.worst = Element(index=index, limit=float(chunk.limits[worst]), **values)
    result.rms_margin = tally.margins.value / tolerance.rms_share
    if isinstance(tolerance, Fixed) and tolerance.bias and 0 < tally.largest_margin <= 1:
        result.bias_margin = bias_margin(actual, expected, tolerance)
    result.margin = max(tally.largest_margin, result.rms_margin, result.bias_margin)
    if tally.largest_leverage:
        result.sensitivity = 1 / max(tally.largest_leverage, tally.leverages.value / tolerance.rms_share)
    size, limit = tally.sizes.value, tally.limits.value
    result.noise = limit * tolerance.sigma_share / size if size else 0.0
    if result.margin > 1:
        result.fault = "nonfinite" if tally.misplaced else "values"
    elif tolerance.name != "override":
        vague = limit * tolerance.rms_share > max(weakest * size, _negligible(tolerance.working_dtype))
        result.inconclusive = vague or tally.unbounded > weakest * actual.data.size
    return result


def _negligible(dtype: str) -> float:
    """Even exact zeros get a limit this large, for underflow. That must not make them inconclusive."""
    if dtype not in FLOATS:
        return 0.0
    return FLOATS[dtype].smallest_normal * (32 * FLOATS[dtype].roundoff if dtype == "float16" else 2)
