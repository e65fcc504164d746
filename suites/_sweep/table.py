"""A row of the operator table."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable, Mapping, Sequence

import torch

from _sweep.operands import FINITE, Operand

FLOATS = ("float32", "bfloat16", "float16")
NUMBERS = (*FLOATS, "int64", "uint8")
SINGLE = ("float32",)


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    """``formula`` and ``call`` take the operands in order, then the option's keywords.

    Both return an array, or a dict of them whose ``y`` is the one to differentiate.
    """

    name: str
    formula: Callable[..., Any]
    # Makes the operands from a size's numbers and the option's keywords.
    operands: Callable[..., Mapping[str, Operand]]
    sizes: Mapping[str, Sequence[int]]
    # A function, or its path below torch. By default, the name in torch.nn.functional or else in torch.
    call: Callable[..., Any] | str = ""
    options: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=lambda: {"": {}})
    forms: str = "backward"  # any of backward, inplace and out, beside forward
    dtypes: Sequence[str] = FLOATS
    values: Sequence[str] = FINITE
    since: str = "1.7"
    large: Sequence[int] = ()  # its size in the large suite
    never: Sequence[Mapping[str, str]] = ()  # pairs of settings that would show nothing but rounding
    elementwise: bool = False  # one iterator serves all such operators, so they need fewer layouts
    has_float64: bool = True  # it has a float64 kernel, and that keeps all of float64's digits
    selects: bool = False  # its gradient goes to the element that won, so the values must not tie

    def function(self, form: str) -> Callable[..., Any]:
        """A function of the table's own gets ``inplace=True``, as those of torch.nn.functional do."""
        found: Any = self.call or self.name
        if isinstance(found, str):
            if form == "inplace" and hasattr(torch.Tensor, f"{found}_"):
                return functools.partial(getattr(torch.Tensor, f"{found}_"))
            in_functional = hasattr(torch.nn.functional, found) and found not in ("sigmoid", "tanh")
            found = functools.reduce(
                getattr, found.split("."), torch.nn.functional if in_functional else torch
            )
        return functools.partial(found, **{"inplace": True} if form == "inplace" else {})


def family(**shared: Any) -> Callable[..., Operator]:
    """Makes operators that share these fields, unless they give their own."""
    return lambda name, formula, **own: Operator(name, formula, **{**shared, **own})


def each(keyword: str, **values: Any) -> dict[str, dict[str, Any]]:
    """Options that set one keyword, such as ``each("dim", first=0, last=-1)``."""
    return {name: {keyword: value} for name, value in values.items()}
