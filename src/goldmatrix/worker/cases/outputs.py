"""Turns what a case returns into named tensors, and saves them in the run's folder."""

from __future__ import annotations

import functools
import math
from typing import Any, Iterator, Mapping

import numpy as np
import torch

from goldmatrix.portable.secrets import encodable, without_logins
from goldmatrix.portable.tensors import DTYPES, Tensor, Tensors
from goldmatrix.worker.cases.decorator import DefinitionError


@functools.lru_cache(maxsize=None)
def dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy takes longer over this than over a small case."""
    return dtype.name


def capture(returned: object) -> dict[str, Tensor]:
    outputs: dict[str, Tensor] = {}
    for name, value in flatten(returned):
        if name in outputs or name == "__metadata__":
            raise DefinitionError(f"the output name {name!r} is taken: rename one output")
        outputs[name] = _tensor(name, value)
    if not outputs:
        raise DefinitionError("the case returned nothing: return a tensor, or a dict, list or tuple of them")
    return outputs


def from_numpy(returned: object) -> list[str]:
    return [name for name, value in flatten(returned) if isinstance(value, (np.ndarray, np.generic))]


def flatten(value: object, name: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from flatten(item, f"{name}.{key}" if name else str(key))
    elif name or value is not None:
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
    if dtype_name(array.dtype) not in DTYPES:
        raise DefinitionError(f"the output {name!r} is {array.dtype}: convert it to one of {DTYPES}")
    return Tensor.from_values(array, dtype_name(array.dtype))


def difference(first: Tensors, second: Tensors) -> tuple[float, float]:
    """Where both are finite: the largest difference, and the largest of an output relative to its norm."""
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
