"""Keeps a reference in float64, though its case calls ``x.float()`` or makes a tensor without ``t.dtype``.

Otherwise the reference would run the very kernels under test. A cast still rounds its values, since the case
asks for that, but they stay in float64. It needs torch 2.0.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterator
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from goldmatrix.worker.dtypes import is_float, wide_dtype
from goldmatrix.worker.modes import Call, OperatorMode, in_backward_pass, map_tensors, tensors_in
from goldmatrix.worker.reference.formulas import formula_of
from goldmatrix.worker.reference.operators import Kind, is_bookkeeping, kind_of

_EMPTY = ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided")
_FINFO = torch.finfo
_EPSILONS = {_FINFO(dtype).eps for dtype in (torch.float32, torch.float16, torch.bfloat16)}


class AsWritten:
    """Records the narrow dtypes of a run without widening, and the constants that depend on them."""

    def __init__(self) -> None:
        self.narrowest: torch.dtype | None = None  # None if it computed only in float64
        self.epsilon: float | None = None  # an operator's default eps, as in rms_norm
        self.clamped: torch.dtype | None = None  # the dtype whose largest value nan_to_num took
        self._asked: list[Any] = []  # the arguments of each call of torch.finfo

    def observe(self, call: Call, result: Any) -> None:
        # Initialising a module's weights doesn't count, since t.module replaces them.
        if is_bookkeeping(call) or call.name in (*_EMPTY, "fill", "zero") or _is_random(call):
            return
        made = [] if kind_of(call) is Kind.EXACT else [result]
        if narrow := list(filter(_is_narrow, tensors_in([call.arguments, made]))):
            met = [t.dtype for t in narrow if t.is_floating_point() and t.element_size() > 1]
            self.narrowest = max([self.narrowest or torch.float32, *met], key=lambda dtype: _FINFO(dtype).eps)
            scalars = (value for value in call.arguments.values() if isinstance(value, float))
            self.epsilon = next((value for value in scalars if value in _EPSILONS), self.epsilon)
            if call.name == "nan_to_num":
                self.clamped = narrow[0].dtype

    @contextlib.contextmanager
    def noting_finfo(self) -> Iterator[None]:
        outer = torch.finfo

        def finfo(*dtype: Any) -> Any:
            self._asked.append(dtype)
            return outer(*dtype)

        with mock.patch.object(torch, "finfo", finfo):
            yield

    @contextlib.contextmanager
    def repeating_finfo(self) -> Iterator[None]:
        """Makes ``torch.finfo(x.dtype)`` describe the dtype that ``x`` had before it was widened."""
        asked, outer = iter(self._asked), torch.finfo

        def finfo(*dtype: Any) -> Any:
            written = next(asked, dtype)
            return outer(*(written if dtype == (torch.float64,) else dtype))

        with mock.patch.object(torch, "finfo", finfo):
            yield


class Widening(OperatorMode):
    def __init__(self, as_written: AsWritten, *, rounds: bool = False) -> None:
        """``rounds`` rounds every result to the narrowest dtype, for a rough envelope."""
        super().__init__()
        self._as_written, self._rounding = as_written, as_written.narrowest if rounds else None
        self._by_size = {4: torch.float32, 2: torch.bfloat16}  # the dtypes that the case last asked for
        self._has_narrow_leaves = False
        self._empty: dict[StorageWeakRef, torch.dtype] = {}  # empty tensors' original dtypes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.lift_fresh.default:  # as from torch.tensor
            return _widened(args[0])
        if func is torch.ops.aten.view.dtype and args[0].dtype == torch.float64:
            # Code that reads a float's bits needs those of the dtype that it asked for.
            asked = self._by_size.get(torch.empty(0, dtype=args[1]).element_size())
            return func(args[0].to(asked), args[1])
        self._has_narrow_leaves |= any(t.requires_grad and _is_narrow(t) for t in tensors_in(args))
        return super().__torch_dispatch__(func, types, args, kwargs)

    def on_call(self, call: Call) -> Any:
        if formula := formula_of(call):
            with self:
                return formula()
        name, asked = call.name, call.arguments.get("dtype")
        if isinstance(asked, torch.dtype) and asked.is_floating_point and _FINFO(asked).bits < 32:
            self._by_size[_FINFO(asked).bits // 8] = asked
        # Autograd casts a gradient to the dtype of its leaf, and raises if it gets another.
        if is_bookkeeping(call) or (name == "_to_copy" and self._has_narrow_leaves and in_backward_pass()):
            return call.run()
        if name.startswith(("quantize_per", "_amp")):  # these need float32, except in tensor lists
            return _run_with(call, {n: v.float() for n, v in call.arguments.items() if is_float(v)})
        if _is_random(call) and call.written:
            return _run_with(call, {n: self._as_asked(v) for n, v in call.written.items() if is_float(v)})
        has_floats = any(map(is_float, tensors_in(call.arguments)))
        makes_constants = not has_floats and kind_of(call) is Kind.EXACT
        if name in ("_to_copy", *_EMPTY) or makes_constants or _is_random(call):
            result = call.run()
            wide = result if call.written else map_tensors(_widened, result)
            if name in _EMPTY and wide is not result:
                self._empty[_storage(wide)] = result.dtype
            return wide
        return self._in_float64(call)

    def _as_asked(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._empty.get(_storage(tensor), tensor.dtype))

    def _in_float64(self, call: Call) -> Any:
        wide = map_tensors(_widened, call.arguments)
        if isinstance(asked := wide.get("dtype"), torch.dtype):
            wide["dtype"] = wide_dtype(asked)
        if epsilon := self._as_written.epsilon:
            own = _FINFO(torch.float64).eps
            wide.update({n: epsilon for n, v in wide.items() if isinstance(v, float) and v == own})
        if call.name == "nan_to_num" and self._as_written.clamped:
            largest = _FINFO(self._as_written.clamped).max
            wide.update({n: v for n, v in (("posinf", largest), ("neginf", -largest)) if wide.get(n) is None})
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)  # for factories, and for arithmetic on integers
        try:
            result = _run_with(call, wide)
        finally:
            torch.set_default_dtype(default)
        if self._rounding and kind_of(call) is not Kind.EXACT:
            for tensor in (t for t in tensors_in(result) if t.is_floating_point() and 0 not in t.stride()):
                rounded = tensor.to(self._rounding)
                tensor.copy_(torch.where(rounded.isfinite(), rounded, tensor))
        return result


def _run_with(call: Call, converted: dict[str, Any]) -> Any:
    """Runs the call on converted arguments, and copies what it writes back into the originals."""
    result, originals = call.run(converted), {}
    for name, value in call.written.items():
        for original, copy in zip(tensors_in(value), tensors_in(converted.get(name))):
            if copy is not original:
                (original if original.shape == copy.shape else original.resize_(copy.shape)).copy_(copy)
                originals[id(copy)] = original
    return map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)


def _is_random(call: Call) -> bool:
    """Random operators keep their dtype, because one seed gives different values in each dtype."""
    return call.is_seeded and not any(word in call.name for word in ("attention", "rnn", "lstm"))


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _is_narrow(tensor: torch.Tensor) -> bool:
    return wide_dtype(tensor.dtype) != tensor.dtype


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(wide_dtype(tensor.dtype))
