"""Checks each operator, forward and backward. It needs torch 2.0."""

from __future__ import annotations

import re
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from goldmatrix.worker.modes import Call, OperatorMode, in_backward_pass
from goldmatrix.worker.progress import PROGRESS
from goldmatrix.worker.trace.places import Place
from goldmatrix.worker.trace.script import Script, literal
from goldmatrix.worker.trace.step_checker import StepCall, StepChecker, Widen, without_indices
from goldmatrix.worker.tree import leaves, map_leaves

_UNDEFINED = re.compile("empty|^resize|^set$|^record_stream")
_ATTENTION = re.compile("_scaled_dot_product_(flash|efficient|cudnn)_attention")
# The outputs that can be checked. The others have several right answers, as a factor's sign or pivots do.
_DEFINED: dict[str, Sequence[int]] = {
    **dict.fromkeys(["argmax", "argmin"], (0,)),
    **dict.fromkeys(["_linalg_det", "_linalg_eigh", "_linalg_solve_ex", "linalg_lstsq"], (0,)),
    **dict.fromkeys(["geqrf", "linalg_qr", "_linalg_eigvals", "linalg_eig"], ()),
    **dict.fromkeys(["linalg_ldl_factor_ex", "linalg_lu", "linalg_lu_factor_ex"], ()),
    "_linalg_slogdet": (0, 1),
    "_linalg_svd": (1,),
}


class CountingOperators(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.total = 0

    def on_call(self, call: Call) -> Any:
        self.total += _work(call)
        return call.run()


class CheckingOperators(OperatorMode):
    def __init__(self, checker: StepChecker, total: int) -> None:
        """``total`` comes from ``CountingOperators``, for the estimate of the time that is left."""
        super().__init__()
        self._checker, self._total, self._done = checker, total, 0
        self._made_at: dict[int, Place] = {}  # by the number of an autograd node

    def on_call(self, call: Call) -> Any:
        PROGRESS.report(self._done / max(self._total, self._done + 1))
        self._done += _work(call)
        place, name = self._place(), call.name
        is_random = call.is_seeded and not _ATTENTION.match(name)
        if call.operator.namespace == "c10d" or is_random or _UNDEFINED.search(name):
            return call.run()
        given = {**call.arguments, **map_leaves(_copy, call.written, Tensor)}
        result = call.run()

        def repeat(widen: Widen) -> list[Tensor]:
            wide = {key: _on_cpu(value) for key, value in map_leaves(widen, given, Tensor).items()}
            if _ATTENTION.match(name):
                return _attention(wide)
            return leaves([call.run(wide), *(wide[key] for key in call.written)], Tensor)

        outputs = leaves([result, call.written], Tensor)
        if _ATTENTION.match(name):
            outputs = outputs[: 3 if name.endswith("backward") else 1]
        inputs = leaves(given, Tensor)
        defined = _DEFINED.get(name, without_indices(inputs, outputs))
        # Comparisons and casts to integers are too many to list as unchecked.
        if inputs and (defined or name in _DEFINED):
            title = f"{call.operator.namespace}.{call.operator.overloadpacket.__name__}"
            self._checker.check(
                StepCall(title, place, inputs, outputs, defined, repeat, lambda: _script(call, given))
            )
        return result

    def _place(self) -> Place:
        """A backward operator is attributed to the place of its forward operator."""
        if not hasattr(torch.autograd, "_get_sequence_nr"):
            return self._checker.places.here()._replace(backward=in_backward_pass())
        if node := torch._C._current_autograd_node():
            return self._made_at.get(node._sequence_nr(), Place(None, ""))._replace(backward=True)
        place = self._checker.places.here()
        self._made_at.setdefault(torch.autograd._get_sequence_nr() - 1, place)
        return place


def _work(call: Call) -> int:
    """A call costs as much as this many values do."""
    return 10_000 + sum(x.numel() for x in leaves(call.read, Tensor))


def _copy(x: Tensor) -> Tensor:
    """The copy keeps the strides, because the bug may depend on them."""
    if x.layout != torch.strided or 0 in x.stride():
        return x.clone()
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x)


def _on_cpu(value: object) -> object:
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _attention(given: Mapping[str, Any]) -> list[Tensor]:
    """Computes attention unfused, since a GPU's fused kernels have no float64 form."""
    q, k, v = (given[name].requires_grad_() for name in ("query", "key", "value"))
    options = {name: given[name] for name in ("dropout_p", "is_causal", "scale") if name in given}
    with torch.enable_grad():
        shared = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        mask = given.get("attn_mask", given.get("attn_bias"))
        y = torch.nn.functional.scaled_dot_product_attention(q, next(shared), next(shared), mask, **options)
    incoming = given.get("grad_out", given.get("grad_out_"))
    return [y] if incoming is None else list(torch.autograd.grad(y, (q, k, v), incoming))


def _script(call: Call, given: Mapping[str, Any]) -> Script:
    inputs: list[Tensor] = []
    texts = {key: literal(value, inputs) for key, value in given.items()}
    by_name = {argument.name for argument in call.operator._schema.arguments if argument.kwarg_only}
    arguments = ", ".join(f"{key}={text}" if key in by_name else text for key, text in texts.items())
    text = ", ".join([f"torch.ops.{call.operator}({arguments})", *(texts[key] for key in call.written)])
    converts = any(isinstance(value, (torch.dtype, torch.device)) for value in given.values())
    repeatable = not (converts or _ATTENTION.match(call.name))
    return Script(str(call.operator), text, inputs, has_float64_form=repeatable)
