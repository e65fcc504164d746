"""Widening for torch before 2.0, which has no dispatch modes. It patches functions that return float32."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator
from unittest import mock

import torch

from goldmatrix.worker.cases.random_stream import Stream

_CASTS = ("float", "to", "type")
_EXACT_FACTORIES = ("as_tensor", "eye", "full", "ones", "tensor", "zeros")
_FACTORIES = ("arange", "linspace", "logspace")
# A value may have been through a few roundings in float32 by the time that it is used.
_JITTER = 2.0**-22


@contextlib.contextmanager
def without_float32(jitter: Stream | None) -> Iterator[None]:
    """With ``jitter``, the widened values move as float32 rounds them, for a rough envelope."""

    def widening(function: Callable[..., Any], rounds: bool) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if getattr(result, "dtype", None) != torch.float32:
                return result
            if kwargs.get("requires_grad"):
                return result.detach().double().requires_grad_()
            if jitter is None or not rounds:
                return result.double()
            factors = 1 + (jitter.uniform(result.numel()) * 2 - 1) * _JITTER
            return result.double() * torch.from_numpy(factors).view(result.shape)

        return call

    with contextlib.ExitStack() as stack:
        for name in (*_CASTS, *_EXACT_FACTORIES, *_FACTORIES):
            owner = torch.Tensor if name in _CASTS else torch
            patched = widening(getattr(owner, name), rounds=name not in _EXACT_FACTORIES)
            stack.enter_context(mock.patch.object(owner, name, patched))
        yield
