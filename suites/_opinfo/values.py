"""Copies a sample's tensors, and compares two results."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import torch
from torch.utils import _pytree

from goldmatrix import invariants

# Of the largest value. These checks look for wrong logic, so they leave rounding a wide berth.
_LIMITS = {torch.float64: 1e-6, torch.complex128: 1e-6}
_LIMIT_OF_FLOAT32 = 2e-3


def leaves(value: Any) -> list[Any]:
    return list(_pytree.tree_flatten(value)[0])


def is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized


def is_inexact(value: Any) -> bool:
    return is_dense(value) and (value.is_floating_point() or value.is_complex())


def as_it_lies(x: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and offset."""
    count = x.untyped_storage().nbytes() // x.element_size()
    if x.is_conj() or x.is_neg():
        return x.clone()
    return x.detach().as_strided([count], [1], 0).clone().as_strided(x.shape, x.stride(), x.storage_offset())


def arguments(
    sample: Any, copy: Callable[[torch.Tensor], Any] = as_it_lies
) -> tuple[list[Any], dict[str, Any]]:
    """The sample's arguments and keywords, with a copy of each tensor."""

    def copied(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(copied, value))
        return copy(value) if is_dense(value) else value

    return copied([sample.input, *sample.args]), {name: copied(v) for name, v in sample.kwargs.items()}


def described(sample: Any) -> str:
    args, keywords = arguments(sample, lambda x: f"<{'x'.join(map(str, x.shape))}>")
    words = [*map(str, args), *(f"{name}={value}" for name, value in keywords.items())]
    return " ".join(", ".join(words).split())[:300]


def difference(found: Any, wanted: Any, dtype: torch.dtype) -> str:
    """How two results differ; empty if they don't. ``dtype`` is the narrowest that either was computed in."""
    ours, theirs = ([_array(leaf) for leaf in leaves(side) if leaf is not None] for side in (found, wanted))
    if len(ours) != len(theirs):
        return f"{len(ours)} outputs, not {len(theirs)}"
    for (a, kind), (b, other_kind) in zip(ours, theirs):
        if a.shape != b.shape:
            return f"the shape {a.shape}, not {b.shape}"
        limit = max(_LIMITS.get(d, _LIMIT_OF_FLOAT32) for d in (dtype, kind, other_kind))
        with np.errstate(all="ignore"):
            scale = max(1.0, float(np.median(abs(b[np.isfinite(b)]))) if np.isfinite(b).any() else 1.0)
            agrees = (a == b) | (np.isnan(a) & np.isnan(b)) | (abs(a - b) <= limit * (abs(b) + scale))
            agrees &= (a == b) | ~np.isinf(b)
        if not agrees.all():
            return f"{a[~agrees][0]:.7g}, not {b[~agrees][0]:.7g}, in {(~agrees).sum()} of {a.size} elements"
    return ""


def require_same(found: Any, wanted: Any, dtype: torch.dtype, what: str, sample: Any) -> None:
    wrong = difference(found, wanted, dtype)
    invariants.require(not wrong, f"{what} gives {wrong}, for ({described(sample)})" if wrong else "")


def _array(leaf: Any) -> tuple[Any, torch.dtype]:
    """The values, and the dtype whose rounding they show."""
    if not isinstance(leaf, torch.Tensor):
        array = np.asarray(leaf)
        is_narrow = array.dtype.name in ("float16", "float32", "complex64")
        return array.astype(complex if array.dtype.kind == "c" else float), (
            torch.float32 if is_narrow else torch.float64
        )
    dense = leaf.detach().to_dense().cpu().resolve_conj().resolve_neg()
    wide = dense.to(torch.complex128 if dense.is_complex() else torch.float64)
    return wide.numpy(), dense.dtype if is_inexact(dense) else torch.float64
