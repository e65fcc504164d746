"""Second opinions that share no kernel with the operator: NumPy, decompositions and finite differences."""

from __future__ import annotations

import functools
import importlib
from typing import Any, Callable

import torch
from torch.autograd.gradcheck import GradcheckError

from _opinfo.forms import call
from _opinfo.values import arguments, described, is_dense, is_inexact, leaves, require_same
from goldmatrix import invariants
from goldmatrix.worker.modes import Call, OperatorMode


def numpy(operator: Any, sample: Any, dtype: torch.dtype) -> None:
    found, given = call(operator, sample), sample.numpy()
    keywords = given.kwargs
    if type(operator).__name__ == "UnaryUfuncInfo":  # NumPy has other names for some of its keywords
        own, keywords = operator.sample_kwargs(sample.input.device.type, dtype, sample.input)
        found = operator(sample.input.clone(), **own)
    try:
        wanted = operator.ref(given.input, *given.args, **keywords)
    except Exception:  # many of these functions take only some of the samples
        return
    require_same(found, wanted, dtype, "against NumPy, it", sample)


class _Decomposing(OperatorMode):
    """Runs each operator that has a decomposition both ways. torch.compile uses those in place of kernels."""

    def __init__(self, sample: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self._sample, self._dtype = sample, dtype

    def on_call(self, call: Call) -> Any:
        decompose = _decompositions().get(call.operator)
        result = call.run()
        if decompose is None or call.written or call.is_seeded or "empty" in call.name:
            return result
        try:
            wanted = call.run(function=decompose)
        except Exception:
            return result
        if wanted is not NotImplemented:
            # Further results may be left over for the backward pass, and differ between implementations.
            what = f"against its decomposition, {call.name}"
            require_same(leaves(result)[:1], leaves(wanted)[:1], self._dtype, what, self._sample)
        return result


@functools.lru_cache(maxsize=None)
def _decompositions() -> Any:
    return importlib.import_module("torch._decomp").decomposition_table


def decomposition(operator: Any, sample: Any, dtype: torch.dtype) -> None:
    args, keywords = arguments(sample)
    with _Decomposing(sample, dtype):
        operator(*args, **keywords)


def _of_learned(operator: Any, sample: Any) -> tuple[Callable[..., Any], list[torch.Tensor]]:
    """The operator as a function of the tensors that get gradients, and those tensors."""
    learned = [
        x for x in leaves([sample.input, sample.args, sample.kwargs]) if is_inexact(x) and x.requires_grad
    ]

    def function(*values: torch.Tensor) -> Any:
        left = iter(values)
        args, keywords = arguments(sample, lambda x: next(left) if x.requires_grad else x.clone())
        result = operator.gradcheck_wrapper(operator.get_op(), *args, **keywords)
        return tuple(y for y in leaves(sample.output_process_fn_grad(result)) if is_inexact(y))

    return function, [x.detach().clone().requires_grad_() for x in learned]


def _differences(check: Callable[..., Any], what: str, operator: Any, sample: Any, **options: Any) -> None:
    function, learned = _of_learned(operator, sample)
    given = leaves([sample.input, sample.args])
    if not learned or any(isinstance(x, torch.Tensor) and not is_dense(x) for x in given):
        return
    shared = {
        "fast_mode": True,
        "check_undefined_grad": False,
        "nondet_tol": 1e-8,
        "atol": 1e-5,
        "rtol": 1e-3,
    }
    try:
        check(function, learned, **shared, **options)
    except GradcheckError:
        # At a kink, such as a tie, no derivative is right. Then the differences change with their step.
        if _is_smooth(function, learned):
            invariants.require(
                False, f"its {what} disagrees with finite differences, for ({described(sample)})"
            )
    except (RuntimeError, NotImplementedError):  # it has no such derivative for these arguments
        return
    else:
        invariants.require(True, "")


def _is_smooth(function: Callable[..., Any], learned: list[torch.Tensor]) -> bool:
    directions = [torch.randn_like(x) for x in learned]

    def at(step: float) -> torch.Tensor:
        with torch.no_grad():
            results = function(*(x + step * d for x, d in zip(learned, directions)))
        return torch.cat([y.reshape(-1).to(torch.complex128) for y in results])

    slopes = [(at(step) - at(0)) / step for step in (1e-6, -1e-6, 1e-4, -1e-4)]
    return all(torch.allclose(slope, slopes[0], 1e-2, 1e-3) for slope in slopes)


def gradient(operator: Any, sample: Any, dtype: torch.dtype) -> None:
    _differences(torch.autograd.gradcheck, "gradient", operator, sample)


def second_derivative(operator: Any, sample: Any, dtype: torch.dtype) -> None:
    _differences(torch.autograd.gradgradcheck, "second derivative", operator, sample)


def forward_mode(operator: Any, sample: Any, dtype: torch.dtype) -> None:
    options = {"check_forward_ad": True, "check_backward_ad": False}
    _differences(torch.autograd.gradcheck, "derivative in forward mode", operator, sample, **options)
