"""A rough envelope, for where there can be no real one: how far each output moves when its inputs do."""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING, Callable

import numpy as np
import torch

from goldmatrix.portable.envelope import Arithmetic, Envelope, RoughSpread
from goldmatrix.portable.tensors import FLOATS, Array, Tensor, Tensors
from goldmatrix.worker.cases.random_stream import Stream

if TYPE_CHECKING:
    Jitter = Callable[[Array], Array]

# Each run rounds on a grid with another scale, so that equal values err alike.
_SCALES = (0.5377, 0.6123, 0.7019, 0.7873, 0.8691, 0.9533)


# Operators that may take TF32, under the switch of cuDNN and that of cuBLAS.
_CONVOLUTIONS = re.compile("conv|lstm|gru|rnn")
_PRODUCTS = re.compile(
    r"mm_?$|mv_?$|dot|addr|matmul|matrix|linear$|attention|dist|linalg|solve|inverse|cholesky|svd|qr|eig|_lu|det$|lstsq"
)


def bits_allowed(run: Callable[[], object], arithmetic: Arithmetic) -> int:
    """Or TF32 would excuse an error of 1% in a case that has no product at all."""
    allowed = {_CONVOLUTIONS: arithmetic.convolution_bits, _PRODUCTS: arithmetic.matmul_bits}
    if min(allowed.values()) >= 24:
        return 24
    try:
        with torch.autograd.profiler.profile() as profile:
            run()
    except Exception:  # it has no float64 form, so there is no telling
        return min(allowed.values())
    names = {event.name for event in profile.function_events}
    return min([24, *(bits for pattern, bits in allowed.items() if any(map(pattern.search, names)))])


def rough_envelope(evaluate: Callable[[Jitter], Tensors], centre: Tensors, dtype: str, kept: int) -> Envelope:
    if dtype not in FLOATS:
        return Envelope()
    # The inputs' noise stands in for the sums' too, so wide dtypes give up four bits.
    bits = FLOATS[dtype].bits - 4 * (FLOATS[dtype].bits >= 24)
    if dtype == "float32":
        bits = min(bits, kept)
    squares = {name: np.zeros(t.data.size) for name, t in centre.items() if t.dtype in FLOATS}
    with np.errstate(all="ignore"):
        for seed, scale in enumerate(_SCALES):
            outputs = evaluate(
                functools.partial(_rounded_on_grid, bits=bits, scale=scale, stream=Stream(seed))
            )
            for name, total in squares.items():
                if name in outputs and outputs[name].data.shape == centre[name].data.shape:
                    square = (outputs[name].values() - centre[name].values()) ** 2
                    total += np.where(np.isfinite(square), square, 0) / len(_SCALES)
    rough = {}
    for name, total in squares.items():
        # So few runs can miss the noise of one element, so it gets at least that of a typical one.
        moved = np.sqrt(np.maximum(total, np.median(total) if total.size else 0))
        rough[name] = RoughSpread(Tensor.from_values(moved.reshape(centre[name].data.shape), "float64"), kept)
    return Envelope(rough=rough)


def _rounded_on_grid(values: Array, bits: int, scale: float, stream: Stream) -> Array:
    fraction, exponent = np.frexp(values.astype(np.float64) * scale)
    # Equal values must still differ a little, since a kernel's sums need not cancel them exactly.
    apart = 1 + (stream.uniform(values.size).reshape(values.shape) - 0.5) * 2.0**-bits
    return np.asarray(np.ldexp(np.rint(np.ldexp(fraction, bits)), exponent - bits) / scale * apart)
