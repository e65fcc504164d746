"""Plain formulas for the operators that have no float64 kernel, or that hide a branch point inside."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import torch
from torch import Tensor

from goldmatrix.worker.modes import Call

SCALED_PRODUCT = "_scaled_mm"


def formula_of(call: Call) -> Callable[[], Any] | None:
    """Call it inside the mode, which then sees the operators that it consists of."""
    if call.name == SCALED_PRODUCT:
        return lambda: _scaled_product(call.with_defaults())
    if is_fake_quantisation(call):
        return lambda: _fake_quantised(call.arguments)
    return None


def is_fake_quantisation(call: Call) -> bool:
    return "fake_quantize_per" in call.name and "cachemask" in call.name and "backward" not in call.name


def _scaled_product(given: Mapping[str, Any]) -> Tensor:
    """The product of two float8 matrices, each with a scale for the whole or for each row."""
    a, b = given["self"].double(), given["mat2"].double()
    product = a @ b * given["scale_a"].double() * given["scale_b"].double()
    if given["bias"] is not None:
        product = product + given["bias"].double()
    result: Tensor = product.to(given["out_dtype"] or given["self"].dtype)
    return result


def _fake_quantised(given: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """The values, and the mask of those that were not clamped."""
    x = given["self"]
    if given.get("fake_quant_enabled", 1) < 1:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    working = torch.promote_types(x.dtype, torch.float32)
    shape = [-1 if side == given.get("axis") else 1 for side in range(x.dim())]
    scale, zero = (
        (value if isinstance(value, Tensor) else x.new_full([], value, dtype=working))
        .to(working)
        .reshape(shape)
        for value in (given["scale"], given["zero_point"])
    )
    steps = (x.to(working) * scale.reciprocal()).round()
    # Not clamp, which would be another branch point, with many values exactly at its tie.
    kept = steps.maximum(given["quant_min"] - zero).minimum(given["quant_max"] - zero)
    return (kept * scale).to(x.dtype), kept == steps
