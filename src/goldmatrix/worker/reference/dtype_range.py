"""Gives a reference the range of its case's dtype, where the case asks torch.finfo for it."""

from __future__ import annotations

import contextlib
import types
from typing import Any, Iterator

import torch

_FIELDS = ("bits", "dtype", "eps", "resolution", "smallest_normal", "tiny")


@contextlib.contextmanager
def range_of(dtype: torch.dtype) -> Iterator[None]:
    """Models mask attention with ``finfo(x.dtype).min``. That of float64 would overflow in a later cast."""
    real: Any = torch.finfo

    def finfo(*asked: Any) -> Any:
        found = real(*asked)
        if asked != (torch.float64,) or dtype == torch.float64 or not dtype.is_floating_point:
            return found
        fields = {name: getattr(found, name) for name in _FIELDS if hasattr(found, name)}
        return types.SimpleNamespace(**fields, min=real(dtype).min, max=real(dtype).max)

    vars(torch)["finfo"] = finfo
    try:
        yield
    finally:
        vars(torch)["finfo"] = real
