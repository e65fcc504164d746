"""Keeps the goldens of large outputs small, while every element still affects them."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from _sweep.autodiff import Array
from _sweep.operands import NONFINITE
from goldmatrix.portable.tensors import FLOATS
from goldmatrix.worker.cases.random_stream import Stream


class Summary(NamedTuple):
    whole: int  # an output of up to this many elements is kept whole
    sampled: int
    summed: int

    def of(self, name: str, output: torch.Tensor, dtype: str, values: str = "normal") -> dict[str, Any]:
        """``dtype`` is the case's, and ``values`` the kind of its inputs."""
        if output.numel() <= self.whole:
            return {name: output}
        flat = as_numpy(output).ravel()
        return {
            f"{name}.shape": torch.empty(0, *output.shape),
            f"{name}.sample": torch.from_numpy(flat[_plan(self, len(flat))[0]]).to(output.dtype),
            f"{name}.sums": torch.from_numpy(self.sums(flat, dtype, values)),
        }

    def sums(self, flat: Array, dtype: str, values: str) -> Array:
        """Each run of elements, summed with random signs, so that one wrong or misplaced element shows."""
        _, signs, starts = _plan(self, len(flat))
        if flat.dtype.kind != "f" or dtype not in FLOATS:
            return np.add.reduceat(flat.astype(np.int64) * signs, starts)
        if values in NONFINITE:
            # NaN and infinity would hide the rest of their run, so numbers stand in for them.
            flat = np.where(np.isnan(flat), 48, flat.clip(-64, 64))
        else:
            # What overflows is infinite here and finite in the reference. Clipped, both are the same.
            flat = flat.clip(-FLOATS[dtype].largest, FLOATS[dtype].largest)
        # The scale keeps a sum as large as its elements.
        return np.add.reduceat(flat.astype(np.float64) * signs, starts) / math.sqrt(len(flat) / self.summed)


FULL = Summary(600, 128, 64)
BRIEF = Summary(96, 32, 16)  # for references that ship in the package


def as_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


@functools.lru_cache(maxsize=8)
def _plan(summary: Summary, count: int) -> tuple[Array, Array, Array]:
    """The sample has both ends, where kernels have their special cases, and places in between."""
    stream, end = Stream(count), np.arange(summary.sampled // 4)
    between = np.sort(stream.integers(0, count, summary.sampled // 2))
    signs = (stream.integers(0, 2, count) * 2 - 1).astype(np.int8)
    starts = np.arange(summary.summed) * count // summary.summed
    return np.concatenate([end, between, count - len(end) + end]), signs, starts
