"""The dot product of a tensor core, bit for bit.

The parameters are those that Khattak and Mikaitis measured (arXiv:2512.07004).
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Mapping, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from goldmatrix.tensors import Array


class _Core(NamedTuple):
    fraction_bits: int  # kept of each term, below the largest one's leading bit
    lowest_exponent: int  # to which terms are ever aligned
    block: Mapping[str, int]  # products that are added in one step, by format


_NO_EXPONENT = -1000
_VOLTA = _Core(23, _NO_EXPONENT, {"fp16": 4})
_AMPERE = _Core(24, -132, {"tf32": 4, "fp16": 8, "bf16": 8})
_HOPPER = _Core(25, -133, {"tf32": 8, "fp16": 16, "bf16": 16})
_CORES = {
    "v100": _VOLTA,
    **dict.fromkeys(
        ["a100", "a30", "a2", "a40", "a6000", "rtx3090", "ada", "l4", "l40s", "rtx4090"], _AMPERE
    ),
    **dict.fromkeys(["h100", "h200", "gh200", "b200"], _HOPPER),
}


class _Format(NamedTuple):
    fraction_bits: int
    lowest_exponent: int
    highest_exponent: int


_FORMATS = {"tf32": _Format(10, -126, 127), "fp16": _Format(10, -14, 15), "bf16": _Format(7, -126, 127)}
_FLOAT32 = _Format(23, -126, 127)


def dot(
    a: ArrayLike, b: ArrayLike, c: ArrayLike, gpu: str = "a100", fmt: str = "tf32", *, truncate: bool = False
) -> Array:
    """``d[n] = c[n] + a[n, :] · b[n, :]`` in float32, as ``gpu`` computes it from operands in ``fmt``.

    Operands are first rounded to ``fmt``: ties go away from zero for tf32, and to even for fp16 and bf16.
    ``truncate`` drops their low bits instead, as the tf32 instruction does when no library has rounded them.
    """
    core, fmt = _CORES.get(gpu.lower()), fmt.lower()
    if core is None:
        raise ValueError(f"there is no model of the GPU '{gpu}'. Choose from: {', '.join(_CORES)}.")
    if fmt not in core.block:
        raise ValueError(f"the tensor cores of the {gpu} don't take '{fmt}', only {', '.join(core.block)}.")
    with np.errstate(all="ignore"):
        left, right, total = (np.asarray(x, np.float32).astype(np.float64) for x in (a, b, c))
        if left.ndim != 2 or right.shape != left.shape or total.shape != left.shape[:1]:
            shapes = ", ".join(str(list(x.shape)) for x in (left, right, total))
            raise ValueError(f"a, b and c must have the shapes [n, k], [n, k] and [n], not {shapes}.")
        form = _FORMATS[fmt]
        rounding = np.trunc if truncate else _ties_away if fmt == "tf32" else np.rint
        left, right = (_converted(x, form, rounding) for x in (left, right))
        # Float64 holds every step from here on exactly.
        products = left * right
        exponents = np.where(products == 0, _NO_EXPONENT, _exponents(left, form) + _exponents(right, form))
        for start in range(0, products.shape[1], core.block[fmt]):
            block = slice(start, start + core.block[fmt])
            total = _accumulated(total, products[:, block], exponents[:, block], core)
        return np.asarray(total, np.float32)


def _accumulated(total: Array, products: Array, exponents: Array, core: _Core) -> Array:
    own = np.where(total == 0, _NO_EXPONENT, _exponents(total, _FLOAT32))
    largest = np.maximum(own, exponents.max(1)).clip(min=core.lowest_exponent)
    unit = np.ldexp(1.0, largest - core.fraction_bits)
    units = np.trunc(total / unit) + np.trunc(products / unit[:, None]).sum(1)
    return _converted(units * unit + 0.0, _FLOAT32, np.trunc)  # adding zero turns -0 into +0


def _exponents(x: Array, form: _Format) -> Array:
    return np.asarray(np.maximum(np.frexp(x)[1] - 1, form.lowest_exponent))


def _converted(x: Array, form: _Format, rounding: Callable[[Array], Array]) -> Array:
    unit = np.ldexp(1.0, _exponents(x, form) - form.fraction_bits)
    x = rounding(x / unit) * unit
    return np.asarray(np.where(np.abs(x) >= 2.0 ** (form.highest_exponent + 1), x * np.inf, x))


def _ties_away(x: Array) -> Array:
    return np.asarray(np.trunc(x + np.copysign(0.5, x)))
