"""Turns what a case returns into named tensors."""

from __future__ import annotations

import dataclasses
import math
import sys
from itertools import zip_longest
from typing import Any, Iterable, Iterator, Mapping

import numpy as np
import torch

from goldmatrix.portable.secrets import encodable, without_logins
from goldmatrix.portable.tensors import DTYPES, Tensor, Tensors, dtype_name
from goldmatrix.worker.cases.decorator import DefinitionError
from goldmatrix.worker.dtypes import is_float8
from goldmatrix.worker.tree import named_leaves


def capture(returned: object) -> dict[str, Tensor]:
    return as_tensors(flatten(returned))


def as_tensors(named: Iterable[tuple[str, object]]) -> dict[str, Tensor]:
    outputs: dict[str, Tensor] = {}
    for name, value in named:
        if name in outputs or name == "__metadata__":
            raise DefinitionError(f"the output name {name!r} is taken: rename one output")
        if value is not None:
            outputs[name] = _tensor(name, value)
    if not outputs:
        raise DefinitionError(
            "the case returned nothing but None: return a tensor, or a dict, list or tuple of them. "
            "If it returns a gradient, check that backward() reaches it"
        )
    return outputs


def flatten(returned: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Each output with its name. Locks store these names: never change them."""
    for name, value in named_leaves(returned, prefix):
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            yield from flatten({f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, name)
        elif _is_cache(value):
            yield from (output for output in flatten(_cache_layers(value), name) if output[1] is not None)
        else:
            yield without_logins(encodable(name)) or "output", value


def names_of_ways(returned: object, ways: Mapping[str, object]) -> list[str]:
    """Where the results of one t.alike are among the outputs. Empty if the case took them apart."""

    def holds_them(part: object) -> bool:
        return isinstance(part, Mapping) and all(part.get(way) is value for way, value in ways.items())

    places = (name for name, part in named_leaves(returned, is_leaf=holds_them) if holds_them(part))
    return next(([f"{name}.{way}" if name else way for way in ways] for name in places), [])


def _is_cache(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def _cache_layers(cache: Any) -> list[list[object]]:
    """A KV cache of transformers, as the nested tuples that its older releases return.

    So the outputs keep their names across releases: 3.0 is the keys of layer 3, and 3.1 its values.
    """
    if hasattr(cache, "cross_attention_cache"):
        own, cross = _cache_layers(cache.self_attention_cache), _cache_layers(cache.cross_attention_cache)
        return [
            [*first[:2], *second[:2]] for first, second in zip_longest(own, cross, fillvalue=[None, None])
        ]
    if hasattr(cache, "layers"):  # in its newer releases
        parts = ("keys", "values", "conv_states", "recurrent_states")
        return [[getattr(layer, part, None) for part in parts] for layer in cache.layers]
    return [list(pair) for pair in zip(cache.key_cache, cache.value_cache)]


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
        if is_float8(value.dtype):
            value = value.float()
        value = value.numpy()
    if not isinstance(value, (np.ndarray, np.generic, int, float)):
        raise DefinitionError(f"the output {name!r} is {type(value).__name__}, not a tensor. Leave it out")
    array = np.asarray(value)
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if dtype_name(array.dtype) not in DTYPES:
        raise DefinitionError(f"the output {name!r} is {array.dtype}: convert it to one of {DTYPES}")
    return Tensor.from_values(array, dtype_name(array.dtype))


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
