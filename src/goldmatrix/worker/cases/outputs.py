"""Turns what a case returns into named tensors."""

from __future__ import annotations

import math
from typing import Iterator

import numpy as np
import torch

from goldmatrix.portable.secrets import encodable, without_logins
from goldmatrix.portable.tensors import DTYPES, Tensor, Tensors
from goldmatrix.worker.cases.decorator import DefinitionError
from goldmatrix.worker.tree import named_leaves


def capture(returned: object) -> dict[str, Tensor]:
    outputs: dict[str, Tensor] = {}
    for name, value in flatten(returned):
        if name in outputs or name == "__metadata__":
            raise DefinitionError(f"the output name {name!r} is taken: rename one output")
        outputs[name] = _tensor(name, value)
    if not outputs:
        raise DefinitionError("the case returned nothing: return a tensor, or a dict, list or tuple of them")
    return outputs


def flatten(returned: object) -> Iterator[tuple[str, object]]:
    for name, value in named_leaves(returned):
        if name or value is not None:
            yield without_logins(encodable(name)) or "output", value


def _tensor(name: str, value: object) -> Tensor:
    if isinstance(value, torch.Tensor):
        value = value.detach()
        if value.layout != torch.strided:
            value = value.to_dense()
        if value.is_quantized:
            value = value.dequantize()
        if hasattr(value, "resolve_conj"):
            value = value.resolve_conj().resolve_neg()
        value = value.cpu()
        if value.dtype == torch.bfloat16:
            return Tensor.from_values(value.float().numpy(), "bfloat16")
        if str(value.dtype).startswith("torch.float8"):
            value = value.float()
        value = value.numpy()
    if not isinstance(value, (np.ndarray, np.generic, int, float)):
        hint = " Did backward() reach it?" if value is None else ""
        raise DefinitionError(f"the output {name!r} is {type(value).__name__}, not a tensor.{hint}")
    array = np.asarray(value)
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if array.dtype.name not in DTYPES:
        raise DefinitionError(f"the output {name!r} is {array.dtype}: convert it to one of {DTYPES}")
    return Tensor.from_values(array, array.dtype.name)


def difference(first: Tensors, second: Tensors) -> tuple[float, float]:
    """The largest absolute difference, and the largest relative one by norm. Only finite values count."""
    if {n: t.data.shape for n, t in first.items()} != {n: t.data.shape for n, t in second.items()}:
        return math.inf, math.inf
    largest = relative = 0.0
    for name in first:
        a, b = (outputs[name].values().astype(np.float64) for outputs in (first, second))
        finite = np.isfinite(a) & np.isfinite(b)
        a, b = a[finite], b[finite]
        if (a != b).any():
            unit = max(np.abs(a).max(), np.abs(b).max())
            largest = max(largest, float(np.abs(a - b).max()))
            norms = [float(np.linalg.norm(values / unit)) for values in (a - b, a, b)]
            relative = max(relative, norms[0] / max(norms[1:]))
    return largest, relative
