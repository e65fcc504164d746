"""Complex dtypes. Each operand is given as its real and its imaginary part, and so is the result."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import torch

from _sweep.autodiff import Array
from _sweep.operands import Operand, Source, nonzero
from _sweep.table import SINGLE, Operator
from _sweep.tables.common import ROWS, without

SIZES = {**without(ROWS, "empty"), "tail": (3, 67, 3), "block": (4, 96, 96)}
SQUARES = {"one": (1, 1, 1), "short": (2, 3, 3), "tail": (2, 19, 19), "block": (2, 72, 72)}
SPREAD = ("normal", "far", "huge")


def part(*shape: int) -> Operand:
    """Far from zero, the formulas for the inverse functions cancel. Both signs reach all four quadrants."""

    def make(source: Source, count: int) -> Array:
        values = nonzero().make(source, count)
        return values * (source.integers(0, 2, count) * 20 - 10) if source.kind == "far" else values

    return Operand(shape, make, False)


def in_complex(
    name: str,
    formula: Callable[..., Array],
    call: Callable[..., Any] | None = None,
    count: int = 1,
    **own: Any,
) -> Operator:
    """``count`` is the number of complex operands."""

    def by_formula(*parts: Array) -> Array:
        z = formula(*(real + 1j * imaginary for real, imaginary in zip(parts[::2], parts[1::2])))
        return np.stack([z.real, z.imag], -1) if np.iscomplexobj(z) else z

    def by_torch(*parts: torch.Tensor) -> torch.Tensor:
        z: torch.Tensor = (call or getattr(torch, name))(*map(torch.complex, parts[::2], parts[1::2]))
        return torch.stack([z.real, z.imag], -1) if z.is_complex() else z

    names = [f"{letter}_{which}" for letter in "ab"[:count] for which in ("real", "imaginary")]
    shared = {"sizes": SIZES, "values": ["normal"], "forms": "", "elementwise": True, "since": "1.8"}
    return Operator(
        f"complex_{name}",
        by_formula,
        lambda *shape: {name: part(*shape) for name in names},
        call=by_torch,
        dtypes=SINGLE,
        **{**shared, **own},
    )


def near_identity(a: Any, eye: Any) -> Any:
    return eye + a / (8 * a.shape[-1] ** 0.5)


OPERATORS = [
    in_complex("abs", np.abs, values=SPREAD, since="1.7"),
    in_complex("angle", np.angle, values=SPREAD, since="1.7"),
    in_complex("sgn", lambda z: z / abs(z), values=SPREAD),
    in_complex("conj", np.conj, lambda z: z.conj().clone()),
    in_complex("reciprocal", np.reciprocal, values=SPREAD),
    in_complex("sqrt", np.sqrt, values=SPREAD),
    in_complex("exp", np.exp),
    in_complex("log", np.log, values=SPREAD),
    in_complex("sin", np.sin),
    in_complex("cos", np.cos),
    in_complex("tanh", np.tanh, values=("normal", "far")),
    in_complex("asin", np.arcsin, values=("normal", "far"), since="1.7"),
    in_complex("acos", np.arccos, values=("normal", "far"), since="1.7"),
    in_complex("atan", np.arctan, values=("normal", "far"), since="1.7"),
    in_complex("asinh", np.arcsinh, values=("normal", "far")),
    in_complex("mul", np.multiply, count=2, values=SPREAD),
    in_complex("div", np.true_divide, count=2, values=SPREAD),
    in_complex("sum", lambda z: z.sum(1), lambda z: z.sum(1)),
    in_complex("cumsum", lambda z: z.cumsum(1), lambda z: z.cumsum(1)),
    in_complex("matmul", lambda a, b: a @ b.conj(), lambda a, b: a @ b.conj(), count=2, sizes=SQUARES),
    # A BLAS returns a complex dot product in one of two ways, and a build has to guess which.
    in_complex("dot", lambda a, b: (a * b).sum(), lambda a, b: a.flatten().dot(b.flatten()), count=2),
    in_complex(
        "vdot", lambda a, b: (a.conj() * b).sum(), lambda a, b: a.flatten().vdot(b.flatten()), count=2
    ),
    in_complex(
        "inverse",
        lambda a: np.linalg.inv(near_identity(a, np.eye(a.shape[-1]))),
        lambda a: near_identity(a, torch.eye(a.shape[-1], dtype=a.real.dtype, device=a.device)).inverse(),
        sizes=SQUARES,
    ),
]
