"""One form of an operator against another: other layouts, ``out=``, in place, and float64."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Sequence

import torch

from _opinfo.values import arguments, difference, is_dense, is_inexact, leaves, require_same
from goldmatrix.worker.modes import Call, OperatorMode

_SPARE_ELEMENTS = 1 << 16


def _reversed_memory(x: torch.Tensor) -> torch.Tensor:
    order = list(range(x.dim()))[::-1]
    return x.permute(order).clone(memory_format=torch.contiguous_format).permute(order)


def _with_gaps(x: torch.Tensor) -> torch.Tensor:
    filler = float("nan") if is_inexact(x) else 0
    return x.new_full([*x.shape, 2], filler)[..., 1].copy_(x)


def _channels_last(x: torch.Tensor) -> torch.Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return x.clone(memory_format=formats.get(x.dim(), torch.contiguous_format))


LAYOUTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "transposed": _reversed_memory,
    "strided": _with_gaps,
    "channels-last": _channels_last,
}


def call(operator: Callable[..., Any], sample: Any, *copy: Any, **more: Any) -> Any:
    args, keywords = arguments(sample, *copy)
    return operator(*args, **{**keywords, **more})


def _refusals() -> contextlib.suppress:
    """An operator may refuse a form. That is loud, and these checks look for what is silent."""
    return contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError)


class _Watching(OperatorMode):
    has_drawn: bool = False

    def on_call(self, call: Call) -> Any:
        self.has_drawn |= call.is_seeded
        return call.run()


def is_arbitrary(operator: Any, samples: Sequence[Any]) -> bool:
    if "empty" in operator.name or operator.name.startswith("resize"):
        return True
    with _Watching() as watching:
        for sample in samples[:: 1 + len(samples) // 3]:
            with _refusals():
                call(operator, sample)
    return bool(watching.has_drawn)


def layouts(operator: Any, sample: Any, dtype: torch.dtype) -> None:
    wanted = call(operator, sample)
    for name, lay_out in LAYOUTS.items():
        with _refusals():
            require_same(call(operator, sample, lay_out), wanted, dtype, f"a {name} input", sample)


def _with_room(x: torch.Tensor) -> torch.Tensor:
    """A kernel that misreads the strides then writes into spare memory, and doesn't crash a later case."""
    return x.new_empty(_SPARE_ELEMENTS + 2 * x.numel()).as_strided(x.shape, x.stride()).copy_(x)


def out(operator: Any, sample: Any, dtype: torch.dtype) -> None:
    wanted = call(operator, sample)
    if not (operator.supports_out and all(map(is_dense, leaves(wanted)))):
        return
    for name, lay_out in {"contiguous": torch.Tensor.contiguous, **LAYOUTS}.items():
        buffers = [_with_room(lay_out(torch.full_like(y, 101))) for y in leaves(wanted)]
        with _refusals():
            call(operator, sample, out=buffers[0] if is_dense(wanted) else tuple(buffers))
            require_same(buffers, leaves(wanted), dtype, f"a {name} out=", sample)


def inplace(operator: Any, sample: Any, dtype: torch.dtype) -> None:
    wanted = call(operator, sample)
    if not (is_dense(wanted) and is_dense(sample.input)) or wanted.dtype != sample.input.dtype:
        return
    for name, lay_out in {"contiguous": torch.clone, **LAYOUTS}.items():
        args, keywords = arguments(sample)
        args[0] = lay_out(args[0])
        with _refusals():
            operator.inplace_variant(*args, **keywords)
            require_same(args[0], wanted, dtype, f"in place, a {name} input", sample)


def float64(operator: Any, sample: Any, dtype: torch.dtype) -> None:
    """A sample is left out if a change in its last bits moves the result, as at a step or near a pole."""

    def widened(nudge: float) -> Any:
        def copy(x: torch.Tensor) -> torch.Tensor:
            if not is_inexact(x):
                return x.clone()
            signs = torch.arange(x.numel(), device=x.device).reshape(x.shape) * 7 // 3 % 2 * 2 - 1
            return x.to(torch.promote_types(x.dtype, torch.float64)) * (1 + signs.double() * nudge)

        return call(operator, sample, copy)

    found = call(operator, sample)
    with _refusals():
        wanted = widened(0)
        is_steady = not any(difference(widened(nudge), wanted, dtype) for nudge in (2e-5, -2e-5))
        if is_steady:
            # Only now, since a result that overflows in float32 is rightly infinite.
            wanted = [
                y.to(own.dtype) if is_inexact(y) else y for y, own in zip(leaves(wanted), leaves(found))
            ]
            require_same(found, wanted, dtype, "against float64, it", sample)
