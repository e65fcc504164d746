"""Operators that make a tensor from numbers. Their operand gives only the length, dtype and device."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import torch

from _sweep.autodiff import Array
from _sweep.operands import data
from _sweep.table import FLOATS, SINGLE, Operator, each

SIZES = {"short": (3,), "tail": (61,), "block": (200,), "long": (40_001,)}
INTEGERS = ("int32", "int64", "uint8", "int8")


def factory(name: str, formula: Callable[..., Array], make: Callable[..., Any], **own: Any) -> Operator:
    """``formula`` and ``make`` take the length, and ``make`` also the dtype and the device as keywords."""
    return Operator(
        name,
        lambda x, **option: formula(len(x), **option).astype(x.dtype),
        lambda length, **_: {"x": data(length)},
        call=lambda x, **option: make(len(x), dtype=x.dtype, device=x.device, **option),
        **{"sizes": SIZES, "forms": "", "values": ["normal"], "elementwise": True, **own},
    )


def window(name: str, formula: Callable[[int], Array], **own: Any) -> Operator:
    return factory(
        f"{name}_window",
        lambda n, periodic: formula(n + periodic)[:n],
        lambda n, **keywords: getattr(torch, f"{name}_window")(n, **keywords),
        options=each("periodic", periodic=True, symmetric=False),
        dtypes=SINGLE,
        **own,
    )


SHORT = {name: size for name, size in SIZES.items() if name != "long"}

OPERATORS = [
    # Only its ends are whole numbers, so no rounding decides what the others are cut to.
    factory(
        "linspace_integers",
        lambda n: np.arange(n) * 7 // (n - 1),
        lambda n, **keywords: torch.linspace(0, 7, n, **keywords),
        dtypes=INTEGERS,
        sizes=SHORT,
    ),
    factory(
        "arange_fraction",
        lambda n: np.arange(n) / 8 + 1,
        lambda n, **keywords: torch.arange(1, 1 + n / 8, 0.125, **keywords),
        dtypes=FLOATS,
    ),
    factory(
        "logspace",
        lambda n: 2 ** np.linspace(1, 3, n),
        lambda n, **keywords: torch.logspace(1, 3, n, 2, **keywords),
        dtypes=SINGLE,
    ),
    factory(
        "eye",
        lambda n: np.eye(n, n + 2),
        lambda n, **keywords: torch.eye(n, n + 2, **keywords),
        dtypes=(*FLOATS, *INTEGERS),
        sizes=SHORT,
    ),
    factory(
        "full",
        lambda n: np.full(n, 101),
        lambda n, **keywords: torch.full([n], 101, **keywords),
        dtypes=(*FLOATS, *INTEGERS),
    ),
    factory(
        "tril_indices",
        lambda n: np.array(np.tril_indices(n, -1, n + 3)),
        lambda n, **keywords: torch.tril_indices(n, n + 3, -1, **keywords),
        dtypes=INTEGERS[:2],
        sizes=SHORT,
    ),
    factory(
        "triu_indices",
        lambda n: np.array(np.triu_indices(n, 1, n + 3)),
        lambda n, **keywords: torch.triu_indices(n, n + 3, 1, **keywords),
        dtypes=INTEGERS[:2],
        sizes=SHORT,
    ),
    window("hann", np.hanning),
    window("hamming", np.hamming),
    window("blackman", np.blackman),
    window("bartlett", np.bartlett),
]
