"""Keeps a reference in float64, though its case calls ``x.float()`` or makes a tensor without ``t.dtype``.

Otherwise the reference would run the very kernels under test. A cast still rounds its values, since the case
asks for that, but they stay in float64. Only torch 2.0 and later can import this.
"""

from __future__ import annotations

from typing import Any

import torch

from goldmatrix.worker.modes import Call, OperatorMode, in_backward_pass, map_tensors, tensors_in
from goldmatrix.worker.operators import Kind, kind_of, name_of

# Values in these are neither computed nor chosen: they hold a module's weights until t.module replaces them.
_STORING = ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided")
_FILLING = ("fill", "zero")


def computes_narrowly(call: Call, result: Any) -> bool:
    """Whether Widening would have changed what this call computes."""
    if _is_left_alone(call) or name_of(call.operator) in _FILLING or _is_random(call):
        return False
    made = [] if kind_of(call.operator, call.arguments) is Kind.EXACT else [result]
    return any(map(_is_narrow, tensors_in([*call.arguments.values(), *made])))


class Widening(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self._half = torch.bfloat16  # the last one that the case asked for

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.lift_fresh.default:  # as from torch.tensor
            return _widened(args[0])
        if func is torch.ops.aten.view.dtype and args[0].dtype == torch.float64:
            # Code that reads a float's bits needs those of the dtype that it asked for.
            asked = {4: torch.float32, 2: self._half}.get(torch.empty(0, dtype=args[1]).element_size())
            return func(args[0].to(asked), args[1])
        return super().__torch_dispatch__(func, types, args, kwargs)

    def on_call(self, call: Call) -> Any:
        name, asked = name_of(call.operator), call.arguments.get("dtype")
        if asked in (torch.float16, torch.bfloat16):
            self._half = asked
        # Autograd casts a gradient to the dtype of its leaf, and insists on that.
        if _is_left_alone(call) or (name == "_to_copy" and in_backward_pass()):
            return call.run()
        if name.startswith("quantize_per"):  # a cast that takes only float32
            return call.run({"self": call.arguments["self"].float()})
        has_floats = any(
            t.is_floating_point() or t.is_complex() for t in tensors_in([*call.arguments.values()])
        )
        makes_constants = not has_floats and kind_of(call.operator, call.arguments) is Kind.EXACT
        if name == "_to_copy" or makes_constants or _is_random(call):
            result = call.run()
            return result if call.written else _each(_widened, result)
        return self._in_float64(call)

    def _in_float64(self, call: Call) -> Any:
        wide = {name: _each(_widened, value) for name, value in call.arguments.items()}
        if isinstance(asked := wide.get("dtype"), torch.dtype):
            wide["dtype"] = _wide_dtype(asked)
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)  # for factories, and for arithmetic on integers
        try:
            result = call.run(wide)
        finally:
            torch.set_default_dtype(default)
        originals = {}
        for name, value in call.written.items():
            for original, copy in zip(tensors_in(value), tensors_in(wide[name])):
                if copy is not original:
                    (original if original.shape == copy.shape else original.resize_(copy.shape)).copy_(copy)
                    originals[id(copy)] = original
        return _each(lambda tensor: originals.get(id(tensor), tensor), result)


def _is_left_alone(call: Call) -> bool:
    return name_of(call.operator) in _STORING or call.operator.namespace in ("c10d", "prim", "profiler")


def _is_random(call: Call) -> bool:
    """It keeps the dtype that was asked for, since a seed gives other values in each."""
    is_seeded = torch.Tag.nondeterministic_seeded in call.operator.tags
    return is_seeded and not any(word in name_of(call.operator) for word in ("attention", "rnn", "lstm"))


def _each(change: Any, value: Any) -> Any:
    changed: Any = map_tensors(change, value)
    return tuple(changed) if isinstance(value, tuple) else changed


def _wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _is_narrow(tensor: torch.Tensor) -> bool:
    return _wide_dtype(tensor.dtype) != tensor.dtype


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(_wide_dtype(tensor.dtype))
