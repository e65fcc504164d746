"""Runs float64 code with the rounding errors that a narrower dtype could honestly make."""

from __future__ import annotations

import contextlib
import math
import random
from typing import Any, Iterator

import torch
from torch.overrides import TorchFunctionMode

from goldmatrix.portable.envelope import Arithmetic
from goldmatrix.portable.tensors import FLOATS, FloatFormat
from goldmatrix.worker.modes import Call, OperatorMode, in_backward_pass, map_tensors, tensors_in
from goldmatrix.worker.reference.branches import Branches
from goldmatrix.worker.reference.operators import (
    RECURRENT_LAYERS,
    Kind,
    cancelled_term,
    equal_terms,
    is_componentwise,
    is_plain_sum,
    is_softmax,
    is_solver,
    kind_of,
    narrow_depth,
    narrow_depth_on_gpu,
    product_depth,
    repeated_lookups,
    sum_depth,
    transform_depth,
)

# Float64 can't imitate its own last bits, so its cases are given three fewer.
_FORMATS = {**FLOATS, "float64": FLOATS["float64"]._replace(bits=50)}
# Uniform noise of this many roundoffs is as large as one rounding.
_UNIFORM = 0.75


def _format_of(dtype: torch.dtype) -> FloatFormat:
    name = str(dtype).replace("torch.", "").replace("complex128", "float64").replace("complex64", "float32")
    return _FORMATS.get(name, _FORMATS["bfloat16"])


class Noise(OperatorMode):
    """One noisy run. ``consulted`` ends up holding the parts of the arithmetic that mattered."""

    def __init__(self, dtype: str, arithmetic: Arithmetic, seed: int, gain: float, jumps: Branches) -> None:
        super().__init__()
        self.consulted: dict[str, Any] = {}
        self.values_read = 0  # by operators that round
        self.is_componentwise = True  # no operator spreads the error of large values over small ones
        self.nominal = self.format = _FORMATS.get(dtype, _FORMATS["float32"])
        self.recurrent = False
        self._arithmetic, self._random, self._gain = arithmetic, random.Random(seed), gain
        # The two passes need not truncate alike, and across a normalisation equal losses would cancel.
        self._backward_share = 0.5 if seed % 2 else 1.0
        self._generator, self._jumps = torch.Generator().manual_seed(seed), jumps

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with _Watcher(self), self:
            yield

    def _allows(self, name: str) -> Any:
        return self.consulted.setdefault(name, getattr(self._arithmetic, name))

    def on_call(self, call: Call) -> Any:
        return self._jumps.around(call, lambda: self._rounding(call))

    def _rounding(self, call: Call) -> Any:
        kind = kind_of(call.operator, call.arguments)
        operands = [t for t in tensors_in(list(call.arguments.values())) if _is_float(t)]
        if kind is Kind.EXACT:
            return call.run()
        result = self._noisy(call, kind, operands) if self._gain else call.run()
        if operands or _results(call, result):  # integer arithmetic is exact
            self.values_read += 1 + sum(operand.numel() for operand in operands)
            self.is_componentwise &= is_componentwise(call.operator, kind)
        return result

    def _noisy(self, call: Call, kind: Kind, operands: list[torch.Tensor]) -> Any:
        # Float64 stands for the case's dtype. Any other is what the case asked for.
        asked = (
            call.arguments["self"].dtype
            if {"self", "src"} <= call.arguments.keys()
            else call.arguments.get("dtype")
        )
        dtypes = [asked] if asked else [t.dtype for t in operands if t.dim()] or [t.dtype for t in operands]
        stand_ins = (torch.float64, torch.complex128)
        form = min(self.format if d in stand_ins else _format_of(d) for d in dtypes or [torch.float32])
        if kind is Kind.COLLECTIVE:
            return self._collective(call, form)
        if kind in (Kind.ROUNDED, Kind.FUNCTION, Kind.FORMULA):
            return self._elementwise(call, kind, form)
        return self._sum(call, form) if kind is Kind.SUM else self._product(call, kind, form)

    def _elementwise(self, call: Call, kind: Kind, form: FloatFormat) -> Any:
        replaced = {name: self._scalar(value, form) for name, value in call.read.items()}
        if kind is Kind.FORMULA:
            replaced = {
                name: self._operand(value, form, form.roundoff, 4) for name, value in replaced.items()
            }
        cancelled = cancelled_term(call.operator, call.arguments)
        result = call.run(replaced)
        # float32 is computed in float32. Halves are computed in float32 too, and rounded once.
        error = form.roundoff * (1 if kind is Kind.ROUNDED or form.bits < 24 else 2)
        for tensor in _results(call, result):
            self._round_result(tensor, form, error, spare_exact=kind is Kind.ROUNDED)
            self._cancel(tensor, cancelled, 2 * _working(form).roundoff)
        return result

    def _sum(self, call: Call, form: FloatFormat) -> Any:
        seeded = torch.Tag.nondeterministic_seeded in call.operator.tags  # must not draw twice
        sizes = list(call.written.values()) or ([] if seeded else call.run())
        depth = sum_depth(call.operator, call.arguments, list(tensors_in(sizes)))
        repeats = max(equal_terms(call.arguments, factors=1), repeated_lookups(call.operator, call.arguments))
        error = _sum_error(form, depth, repeats)
        if form.bits < 24:
            narrow = narrow_depth(call.operator, call.arguments)
            on_gpu = narrow_depth_on_gpu(call.operator, call.arguments, list(tensors_in(sizes)))
            if on_gpu > narrow and self._allows("half_reductions"):
                narrow = on_gpu
            # Terms that lie below the last place of their sum all round alike.
            error = max(error, form.roundoff * _roundings(narrow, max(repeats, 4 * narrow * form.roundoff)))
        cancelled = cancelled_term(call.operator, call.arguments)
        alike = _sum_error(_working(form), depth, repeats) if is_plain_sum(call.operator) else error
        # A softmax sums exponentials: only the shift by their largest rounds its operands.
        if is_softmax(call.operator):
            read = {n: self._operand(v, form, _working(form).roundoff, 4) for n, v in call.read.items()}
        else:
            read = {n: self._operand(v, form, alike, depth, total=error) for n, v in call.read.items()}
        result = call.run(read)
        for tensor in _results(call, result):
            self._round_result(tensor, form, error)
            self._cancel(tensor, cancelled, error)
        return result

    def _collective(self, call: Call, form: FloatFormat) -> Any:
        """Its results come later, so the roundings of its sum are put on what it sends."""
        sent = next(
            (v for name, v in call.arguments.items() if "input" in name), call.arguments.get("tensors")
        )
        for tensor in filter(_is_float, tensors_in(sent)):
            self._round_result(tensor, form, form.roundoff * math.sqrt(torch.distributed.get_world_size()))
        return call.run()

    def _cancel(self, tensor: torch.Tensor, term: torch.Tensor | float | None, error: float) -> None:
        """Leave behind the rounding of a term that the kernel adds and takes away again."""
        if term is not None and not tensor.is_complex():
            noise = torch.empty_like(tensor, dtype=torch.float64).uniform_(-1, 1, generator=self._generator)
            self._add(tensor, noise * term * (error * self._gain))

    def _product(self, call: Call, kind: Kind, form: FloatFormat) -> Any:
        depth = product_depth(call.operator, call.arguments)
        transformed = _sum_error(form, transform_depth(call.operator, call.arguments))
        repeats = equal_terms(call.arguments, factors=2)
        error = max(transformed, _sum_error(form, depth, repeats))
        if form.bits < 24 and self._allows("half_reductions"):
            error *= 2
        bits = self._operand_bits(kind, form)
        on_cores = bits < 24 and self._allows("tensor_cores")
        truncate = on_cores and bits < form.bits
        # Only a conversion rounds the operands themselves, and only a long sum rounds equal terms alike.
        alike = max(_sum_error(_working(form), depth, repeats), 2.0**-bits * (bits < form.bits))
        result = call.run(
            {n: self._operand(v, form, alike, depth, truncate, error) for n, v in call.read.items()}
        )
        longest = math.sqrt(depth) if is_solver(call.operator) else depth
        for tensor in _results(call, result):
            if on_cores:  # their sums truncate, so the loss grows with the depth instead of its root
                tensor.mul_(1 - longest * 2.0**-25 * self._gain)
            self._round_result(tensor, form, error)
        return result

    def _operand_bits(self, kind: Kind, form: FloatFormat) -> int:
        if form.bits != 24:
            return form.bits
        if kind is Kind.CONVOLUTION:
            return int(self._allows("convolution_bits"))
        # cuDNN runs recurrent layers, under its own switch.
        return int(
            min(self._allows("matmul_bits"), self._allows("convolution_bits") if self.recurrent else 24)
        )

    def _scalar(self, value: object, form: FloatFormat) -> object:
        if isinstance(value, float) and math.isfinite(value) and math.frexp(value)[0] * 2**form.bits % 1:
            return value * (1 + self._random.uniform(-1, 1) * form.roundoff * self._gain)
        return value

    def _operand(
        self,
        value: object,
        form: FloatFormat,
        error: float,
        depth: float,
        truncate: bool = False,
        total: float = 0.0,
    ) -> object:
        """Equal values get the same ``error``. What it lacks of ``total`` is drawn for each of them."""
        # Equal terms need not cancel: a kernel may fuse the rounding of one, and not of the other.
        unequal = _working(form).roundoff * _roundings(depth) / 2
        unequal = math.hypot(unequal, _UNIFORM * math.sqrt(max(0, total**2 - error**2))) * self._gain

        def perturbed(tensor: torch.Tensor) -> torch.Tensor:
            if not _is_float(tensor):
                return tensor
            copy = tensor.resolve_conj().clone()
            parts = _real(copy)
            values = parts.double()
            shares = torch.empty(values.shape, dtype=torch.float32).uniform_(
                -unequal, unequal, generator=self._generator
            )
            self._add(parts, self._rounding_error(values, error, truncate).addcmul_(values, shares))
            return copy

        return map_tensors(perturbed, value)

    def _round_result(
        self, tensor: torch.Tensor, form: FloatFormat, error: float, spare_exact: bool = False
    ) -> None:
        parts = _real(tensor)
        values = parts.double()
        # A tensor that the case cast is rounded already: small noise would only be rounded away again.
        cast = _format_of(parts.dtype).bits <= form.bits < 50
        noise = self._rounding_error(values, 2 * error if cast else error)
        if form is _FORMATS["float16"]:
            step = 2 * form.smallest_normal * form.roundoff / self._random.uniform(0.7, 1.4)
            underflow = (values / step).round() * step - values
            noise = torch.where(values.abs() < form.smallest_normal, underflow, noise)
        # A cast result looks exact by chance once in 16 times, and a few elements can't make up for that.
        if spare_exact and not (cast and values.numel() < 16):
            noise = noise * (_with_bits(values, form.bits - 4 * cast) != values)
        self._add(parts, noise)

    def _rounding_error(self, values: torch.Tensor, error: float, truncate: bool = False) -> torch.Tensor:
        """Rounding on a randomly scaled grid: unlike independent noise, equal values err alike."""
        error = min(error * self._gain, 0.25)
        bits = math.ceil(-math.log2(error))
        scale = self._random.uniform(0.5, 1)
        scaled = values * scale
        share = self._backward_share if truncate and in_backward_pass() else 1
        return (_with_bits(scaled, bits, truncate) - scaled) * (share * math.ldexp(error, bits) / scale)

    @staticmethod
    def _add(parts: torch.Tensor, noise: torch.Tensor) -> None:
        noisy = (parts + noise).to(parts.dtype)
        parts.copy_(torch.where(noisy.isfinite(), noisy, parts))


class _Watcher(TorchFunctionMode):
    """Sees what never reaches a float64 operator. Being there also turns off torch.nn's fused paths."""

    def __init__(self, noise: Noise) -> None:
        super().__init__()
        self._noise = noise
        self._narrowest = noise.nominal

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        noise, name = self._noise, getattr(func, "__name__", "")
        noise.recurrent |= name in RECURRENT_LAYERS  # it lasts, because the backward pass inherits it
        autocast = _autocast_format()
        self._narrowest = min(self._narrowest, autocast)
        # What autocast made stays narrow through the loss and the backward pass, but an optimiser isn't.
        differentiating = torch.is_grad_enabled() or name in ("backward", "grad")
        noise.format = self._narrowest if differentiating else min(noise.nominal, autocast)
        return func(*args, **(kwargs or {}))


def _autocast_format() -> FloatFormat:
    if hasattr(torch, "get_autocast_dtype"):
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float64
    else:
        dtype = torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else torch.float64
    return _format_of(dtype)


def _with_bits(values: torch.Tensor, bits: int, truncate: bool = False) -> torch.Tensor:
    dropped = 53 - bits
    pattern = values.resolve_neg().view(torch.int64) + (0 if truncate else 1 << dropped >> 1)
    return (pattern & -(1 << dropped)).view(torch.float64)


def _working(form: FloatFormat) -> FloatFormat:
    """Kernels compute halves in float32."""
    return max(form, _FORMATS["float32"])


def _roundings(depth: float, repeats: float = 1) -> float:
    """The roundoffs that a plain loop loses. Equal terms round alike, so their errors add up."""
    return math.sqrt(depth * max(1, min(repeats, depth) / 4)) / 2


def _sum_error(form: FloatFormat, depth: float, repeats: float = 1) -> float:
    # K equal terms lose at most K/3 roundoffs. An error with such a bound needs no room for a tail.
    return max(form.roundoff, _working(form).roundoff * _roundings(depth, min(repeats, depth) / 3))


def _results(call: Call, result: Any) -> list[torch.Tensor]:
    found = {id(tensor): tensor for tensor in tensors_in([result, *call.written.values()])}
    return [tensor for tensor in found.values() if _is_float(tensor) and 0 not in tensor.stride()]


def _is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _real(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_complex():
        return tensor
    return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
