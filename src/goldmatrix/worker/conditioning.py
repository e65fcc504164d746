"""A rough envelope, for where there can be no real one: how far each output moves when its inputs do.

It holds ``moved/<output>``, which widens the fixed tolerance of an ill-conditioned output.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Callable

import numpy as np

from goldmatrix.protocol import Arithmetic
from goldmatrix.tensors import FLOATS, Tensor

if TYPE_CHECKING:
    from goldmatrix.tensors import Array, Tensors

    Jitter = Callable[[Array], Array]

# Each run rounds on a grid with another scale. Equal values stay equal, so ties are kept.
_SCALES = (0.5377, 0.6123, 0.7019, 0.7873, 0.8691, 0.9533)


def rough_envelope(
    evaluate: Callable[[Jitter], Tensors], centre: Tensors, dtype: str, arithmetic: Arithmetic
) -> Tensors:
    if dtype not in FLOATS:
        return {}
    # The inputs' noise stands in for the sums' too, so wide dtypes give up four bits.
    bits = FLOATS[dtype].bits - 4 * (FLOATS[dtype].bits >= 24)
    if dtype == "float32":
        bits = min(bits, arithmetic.matmul_bits, arithmetic.convolution_bits)
    squares = {name: np.zeros(t.data.size) for name, t in centre.items() if t.dtype in FLOATS}
    with np.errstate(all="ignore"):
        for scale in _SCALES:
            outputs = evaluate(functools.partial(_rounded_on_grid, bits=bits, scale=scale))
            for name, total in squares.items():
                if name in outputs and outputs[name].data.shape == centre[name].data.shape:
                    square = (outputs[name].values() - centre[name].values()) ** 2
                    total += np.where(np.isfinite(square), square, 0) / len(_SCALES)
    # So few runs can miss the noise of one element, so it gets at least that of a typical one.
    return {
        f"moved/{name}": Tensor.from_values(
            np.sqrt(np.maximum(total, np.median(total) if total.size else 0)).reshape(
                centre[name].data.shape
            ),
            "float64",
        )
        for name, total in squares.items()
    }


def _rounded_on_grid(values: Array, bits: int, scale: float) -> Array:
    fraction, exponent = np.frexp(values.astype(np.float64) * scale)
    return np.asarray(np.ldexp(np.rint(np.ldexp(fraction, bits)), exponent - bits) / scale)
