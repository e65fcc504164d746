"""What a torch before 2.0, which has no dispatch modes, can do of widening.py: it widens float32 alone."""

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
            wide = (
                result.detach().double().requires_grad_() if kwargs.get("requires_grad") else result.double()
            )
            if jitter is None or not rounds or kwargs.get("requires_grad"):
                return wide
            return wide * torch.from_numpy(1 + (jitter.uniform(wide.numel()) * 2 - 1) * _JITTER).view(
                wide.shape
            )

        return call

    places = [(torch.Tensor, name) for name in _CASTS] + [
        (torch, n) for n in (*_EXACT_FACTORIES, *_FACTORIES)
    ]
    with contextlib.ExitStack() as stack:
        for owner, name in places:
            stack.enter_context(
                mock.patch.object(owner, name, widening(getattr(owner, name), name not in _EXACT_FACTORIES))
            )
        yield
