"""The ways that a tensor can lie in memory."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from _sweep.autodiff import Array

_PERMUTED = ("transposed", "permuted", "channels_last")
_GAPPED = ("sliced", "strided")
REPEATING = ("expanded", "broadcast", "overlapping")
# Smaller tensors, which the operator itself broadcasts.
SHRUNK = ("column", "scalar")

_FEWEST_DIMENSIONS = {"sliced": 1, "expanded": 1, "permuted": 3, "channels_last": 4}


def layouts_for(dimensions: int, repeating: bool) -> tuple[str, ...]:
    """The layouts, other than contiguous, that a tensor with this many dimensions can have."""
    names = _PERMUTED + _GAPPED + REPEATING * repeating
    return tuple(name for name in names if dimensions >= _FEWEST_DIMENSIONS.get(name, 2))


class Laid(NamedTuple):
    """Flat memory, and the view of it that is the tensor."""

    memory: Array
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def view_of(self, memory: Array) -> Array:
        strides = [stride * memory.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(memory[self.offset :], self.shape, strides)

    def values(self) -> Array:
        return self.view_of(self.memory).copy()

    def gaps(self) -> Array:
        unused = np.ones(len(self.memory), bool)
        self.view_of(unused)[...] = False
        return unused


def laid_out(values: Array, layout: str) -> Laid:
    """Gaps hold NaN, to expose a kernel that reads them. A repeating layout keeps only some values."""
    if layout in SHRUNK:
        values = values[..., :1] if layout == "column" else values.ravel()[:1].reshape(())
    shape = values.shape
    if not values.size or layout not in layouts_for(len(shape), True):
        return Laid(values.ravel(), shape, _strides(shape, range(len(shape))), 0)
    if layout == "overlapping":  # sliding windows, as unfold gives
        return Laid(values.ravel()[: sum(shape) - len(shape) + 1], shape, (1,) * len(shape), 0)
    layout = "strided" if layout == "sliced" and len(shape) == 1 else layout
    order, outer, offset = list(range(len(shape))), list(shape), 0
    if layout == "transposed":
        order[-2:] = order[-1], order[-2]
    elif layout == "permuted":
        order[:2] = 1, 0
    elif layout == "channels_last":
        order.append(order.pop(1))
    elif layout == "sliced":
        outer, offset = [shape[0], *(size + 1 for size in shape[1:])], 1  # and so not aligned
    elif layout == "strided":
        outer[-1] *= 2
    else:
        repeated = 0 if layout == "expanded" else len(shape) - 1
        outer[repeated] = 1
    strides = list(_strides(outer, order))
    if layout == "strided":
        strides[-1] = 2
    elif layout in REPEATING:
        strides[repeated] = 0
        return Laid(values.take([0], repeated).ravel(), shape, tuple(strides), 0)
    laid = Laid(blank([offset + int(np.prod(outer))], values.dtype), shape, tuple(strides), offset)
    laid.view_of(laid.memory)[...] = values
    return laid


def blank(shape: Sequence[int], dtype: Array) -> Array:
    return np.full(shape, np.nan if np.dtype(dtype).kind == "f" else 101, dtype)


def _strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(1, shape[axis])
    return tuple(strides)
