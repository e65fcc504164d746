"""Checks the forward pass of each module, innermost first. It works on every release."""

from __future__ import annotations

import contextlib
import io
import warnings
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn

from goldmatrix.worker.trace.script import Script
from goldmatrix.worker.trace.step_checker import StepCall, StepChecker, Widen, without_indices
from goldmatrix.worker.tree import leaves, map_leaves, named_leaves

# A module that gets any other argument, such as a cache, is not checked: a second call could change it.
_VALUES = (Tensor, int, float, str, type(None), torch.dtype)


def check_module(
    checker: StepChecker, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any
) -> Any:
    given = map_leaves(lambda x: x.detach().clone(), (args, kwargs), Tensor)
    buffers = {id(buffer): buffer.clone() for buffer in module.buffers()}  # the call may update them
    result = call(module, *args, **kwargs)

    def repeat(widen: Widen) -> list[Tensor]:
        wide_args, wide_kwargs = map_leaves(widen, given, Tensor)
        with _with_weights(module, lambda x: widen(buffers.get(id(x), x))):
            return leaves(module(*wide_args, **wide_kwargs), Tensor)

    inputs, outputs = leaves(given, Tensor), leaves(result, Tensor)
    if outputs and not checker.wrong and all(isinstance(leaf, _VALUES) for _, leaf in named_leaves(given)):
        name, place, defined = type(module).__name__, checker.places.here(), without_indices(inputs, outputs)
        dtype = "bfloat16" if _under_autocast() else checker.dtype
        checker.check(
            StepCall(name, place, inputs, outputs, defined, repeat, lambda: _script(module, given), dtype)
        )
    return result


@contextlib.contextmanager
def _with_weights(module: nn.Module, widen: Widen) -> Iterator[None]:
    """Swaps the weights in place, because hooks and closures would not see a copy."""
    own = [
        (part, name, tensor)
        for part in module.modules()
        for name, tensor in (*part._parameters.items(), *part._buffers.items())
        if tensor is not None
    ]
    try:
        for part, name, tensor in own:
            wide = widen(tensor)
            setattr(part, name, nn.Parameter(wide, False) if isinstance(tensor, nn.Parameter) else wide)
        yield
    finally:
        for part, name, tensor in own:
            setattr(part, name, tensor)


def _under_autocast() -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return bool(torch.is_autocast_enabled() or getattr(torch, "is_autocast_cpu_enabled", bool)())


class _OnTensors(nn.Module):
    def __init__(self, module: nn.Module, given: Any) -> None:
        super().__init__()
        self.module, self._given = module, given

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        remaining = iter(inputs)
        args, kwargs = map_leaves(lambda _: next(remaining).clone(), self._given, Tensor)
        return tuple(leaves(self.module(*args, **kwargs), Tensor))


def _script(module: nn.Module, given: Any) -> Script:
    file, inputs = io.BytesIO(), leaves(given, Tensor)
    with torch.no_grad(), _with_weights(module, lambda x: x.detach().clone()):
        torch.jit.save(torch.jit.trace(_OnTensors(module, given), tuple(inputs), check_trace=False), file)
    call = 'torch.jit.load(io.BytesIO(saved["module"].numpy()), DEVICE)(*x)'
    return Script(type(module).__name__, call, inputs, module=file.getvalue())
