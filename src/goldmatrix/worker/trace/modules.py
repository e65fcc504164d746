"""Checks the forward pass of each module, innermost first. It works on every release."""

from __future__ import annotations

import contextlib
import io
import warnings
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn

from goldmatrix.worker.trace.script import Script
from goldmatrix.worker.trace.step_checker import Audit, Subject, Widen, leaves, mapped, without_indices


class CheckingModules:
    def __init__(self, audit: Audit) -> None:
        self._audit = audit

    def __call__(self, plain: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        given = mapped(lambda x: x.detach().clone(), (args, kwargs))
        buffers = {id(buffer): buffer.clone() for buffer in module.buffers()}  # the call may move them
        result = plain(module, *args, **kwargs)

        def repeat(widen: Widen) -> list[Tensor]:
            wide_args, wide_kwargs = mapped(widen, given)
            with _with_weights(module, lambda x: widen(buffers.get(id(x), x))):
                return leaves(module(*wide_args, **wide_kwargs))

        # Any other object, such as a cache, could be changed by a second call.
        if leaves(result) and _holds_only_values(given) and not self._audit.wrong:
            name, place, inputs, outputs = (
                type(module).__name__,
                self._audit.places.here(),
                leaves(given),
                leaves(result),
            )
            defined, dtype = (
                without_indices(inputs, outputs),
                "bfloat16" if _under_autocast() else self._audit.dtype,
            )
            self._audit.check(
                Subject(name, place, inputs, outputs, defined, repeat, lambda: _script(module, given), dtype)
            )
        return result


@contextlib.contextmanager
def _with_weights(module: nn.Module, widen: Widen) -> Iterator[None]:
    """In place, since hooks and closures would not follow a copy."""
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


def _holds_only_values(value: object) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return all(map(_holds_only_values, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (Tensor, int, float, str, type(None), torch.dtype))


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
        args, kwargs = mapped(lambda _: next(remaining).clone(), self._given)
        return tuple(leaves(self.module(*args, **kwargs)))


def _script(module: nn.Module, given: Any) -> Script:
    file = io.BytesIO()
    with torch.no_grad(), _with_weights(module, lambda x: x.detach().clone()):
        torch.jit.save(
            torch.jit.trace(_OnTensors(module, given), tuple(leaves(given)), check_trace=False), file
        )
    call = 'torch.jit.load(io.BytesIO(saved["module"].numpy()), DEVICE)(*x)'
    return Script(type(module).__name__, call, leaves(given), module=file.getvalue())
