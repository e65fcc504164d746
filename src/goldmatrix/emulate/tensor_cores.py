"""The dot product of a tensor core, bit for bit.

The parameters are those that Khattak and Mikaitis measured (arXiv:2512.07004).
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Mapping, NamedTuple

import numpy as np

from goldmatrix.portable.tensors import Array

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class _Core(NamedTuple):
    fraction_bits: int  # how many bits below the largest term's leading bit each term keeps
    lowest_exponent: int  # terms are never aligned to a lower exponent
    block: Mapping[str, int]  # how many products are added in one step, by format


_NO_EXPONENT = -500
_TILE = 8192  # results that are computed at once, so that their terms stay in the cache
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

# The GPU that stands for each architecture.
MODELS = {"sm70": "v100", "sm80": "a100", "sm86": "a2", "sm89": "l40s", "sm90": "h100", "sm100": "b200"}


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
    left, right, total = (np.asarray(x) for x in (a, b, c))
    if left.ndim != 2 or right.shape != left.shape or total.shape != left.shape[:1]:
        shapes = ", ".join(str(list(x.shape)) for x in (left, right, total))
        raise ValueError(f"a, b and c must have the shapes [n, k], [n, k] and [n], not {shapes}.")
    chain = _Chain(gpu, fmt, truncate)
    with np.errstate(all="ignore"):
        start = total.astype(np.float32).astype(np.float64)
        return chain.run(chain.operand(left.T), chain.operand(right.T), start).astype(np.float32)


def matmul(a: Array, b: Array, gpu: str, fmt: str) -> Array:
    """``a[g, m, k] @ b[g, k, n]`` in float32. Each element is one ``dot`` that starts from zero."""
    chain = _Chain(gpu, fmt, truncate=False)
    (count, height, _), width = a.shape, b.shape[2]
    result = np.empty((count, height, width), np.float32)
    rows = max(1, _TILE // max(1, width))
    batch = max(1, rows // max(1, height))
    with np.errstate(all="ignore"):
        for first in range(0, count, batch):
            these = slice(first, first + batch)
            right = chain.operand(b[these].transpose(1, 0, 2)[:, :, None, :])
            for top in range(0, height, rows):
                tile = these, slice(top, top + rows)
                left = chain.operand(a[tile].transpose(2, 0, 1)[..., None])
                result[tile] = chain.run(left, right, np.zeros(result[tile].shape))
    return result


def formats_of(gpu: str) -> list[str]:
    return list(_CORES[gpu].block)


class _Operand(NamedTuple):
    """The sum runs along the first axis. Float64 holds every step exactly."""

    values: Array
    exponents: Array


class _Chain:
    """Instructions that each add a block of products to the result of the one before."""

    def __init__(self, gpu: str, fmt: str, truncate: bool) -> None:
        core, fmt = _CORES.get(gpu.lower()), fmt.lower()
        if core is None:
            raise ValueError(f"there is no model of the GPU '{gpu}'. Choose from: {', '.join(_CORES)}.")
        if fmt not in core.block:
            raise ValueError(
                f"the tensor cores of the {gpu} don't take '{fmt}', only {', '.join(core.block)}."
            )
        self._core, self._block, self._form = core, core.block[fmt], _FORMATS[fmt]
        self._rounding = np.trunc if truncate else _ties_away if fmt == "tf32" else np.rint

    def operand(self, x: Array) -> _Operand:
        values = _converted(x.astype(np.float32).astype(np.float64, order="C"), self._form, self._rounding)
        return _Operand(values, _leading(values, self._form))

    def run(self, left: _Operand, right: _Operand, total: Array) -> Array:
        for start in range(0, len(left.values), self._block):
            block = slice(start, start + self._block)
            largest = (left.exponents[block] + right.exponents[block]).max(0)
            largest = np.maximum(np.maximum(largest, _leading(total, _FLOAT32)), self._core.lowest_exponent)
            scale = np.ldexp(1.0, self._core.fraction_bits - largest)
            terms = left.values[block] * right.values[block]
            terms *= scale
            units = np.trunc(terms, out=terms).sum(0) + np.trunc(total * scale)
            total = _converted(units / scale + 0.0, _FLOAT32, np.trunc)  # adding zero turns -0 into +0
        return total


def _leading(x: Array, form: _Format) -> Array:
    """The exponents by which terms are aligned. A zero doesn't affect the alignment."""
    return np.where(x == 0, _NO_EXPONENT, _exponents(x, form)).astype(np.int16)


def _exponents(x: Array, form: _Format) -> Array:
    return np.asarray(np.maximum(np.frexp(x)[1] - 1, form.lowest_exponent))


def _converted(x: Array, form: _Format, rounding: Callable[[Array], Array]) -> Array:
    unit = np.ldexp(1.0, _exponents(x, form) - form.fraction_bits)
    x = rounding(x / unit) * unit
    return np.asarray(np.where(np.abs(x) >= 2.0 ** (form.highest_exponent + 1), x * np.inf, x))


def _ties_away(x: Array) -> Array:
    return np.asarray(np.trunc(x + np.copysign(0.5, x)))
