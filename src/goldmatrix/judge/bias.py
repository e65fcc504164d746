"""Finds an error that all elements of an output share. Rounding errors have no common sign."""

import math

import numpy as np

from goldmatrix.judge.tolerance import CHUNK, Fixed
from goldmatrix.portable.tensors import Tensor

_STANDARD_ERRORS = 5
# Where an output is ill-conditioned, its elements may share this many times their rough spread.
_SHARED_SPREADS = 3


def bias_margin(actual: Tensor, expected: Tensor, tolerance: Fixed) -> float:
    """The best fitting factor or offset, over what ``tolerance.bias`` and chance allow."""
    # Each element counts in units of its own limit, so that a few large ones don't decide the fit.
    along, energy, fourth = np.zeros((3, 2))
    squares = spread = 0.0
    for start in range(0, actual.data.size, CHUNK):
        found, wanted = actual.values(start, start + CHUNK), expected.values(start, start + CHUNK)
        with np.errstate(all="ignore"):
            ordinary = np.isfinite(found) & (np.abs(wanted) <= tolerance.scale * 2.0**20)  # not a mask's -1e9
            limits = tolerance.limits(np.where(ordinary, np.abs(wanted), 0.0), start)[ordinary]
            errors = (found - wanted)[ordinary] / limits
            shapes = np.stack([wanted[ordinary] / limits, tolerance.scale / limits])
        along += shapes @ errors
        energy += np.square(shapes).sum(1)
        fourth += (shapes**4).sum(1)
        squares += float(errors @ errors)
        if tolerance.moved is not None:
            spread += float(np.square(tolerance.moved.values(start, start + CHUNK)[ordinary] / limits).sum())

    margin = 0.0
    for own_along, own_energy, own_fourth in zip(along, energy, fourth, strict=True):
        if own_fourth > 0:
            effective_count = own_energy**2 / own_fourth  # of the elements that carry the fit
            unexplained = max(0.0, squares - own_along**2 / own_energy)
            chance = _STANDARD_ERRORS * math.sqrt(unexplained / own_energy / effective_count)
            # A few elements may all err one way by chance, so they get up to twice as much.
            allowed = tolerance.bias * (1 + 1 / effective_count)
            allowed += chance + _SHARED_SPREADS * math.sqrt(spread / own_energy)
            margin = max(margin, float(abs(own_along) / own_energy / allowed))
    return margin
