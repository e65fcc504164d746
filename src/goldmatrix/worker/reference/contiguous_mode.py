"""The dispatch mode under which a reference runs. Only torch 2.0 and later can import this."""

from __future__ import annotations

from typing import Any

import torch

from goldmatrix.worker.cases.decorator import UNPORTABLE_DRAWS, DefinitionError
from goldmatrix.worker.modes import Call, OperatorMode, map_tensors, tensors_in
from goldmatrix.worker.reference.operators import name_of
from goldmatrix.worker.reference.widening import AsWritten

# Not the in-place ones that initialise a module, whose values t.module() replaces.
_DRAWS = ("rand", "rand_like", "randn", "randn_like", "bernoulli", "native_dropout")


class ReferenceMode(OperatorMode):
    """Takes each operator's values from contiguous inputs, since layout bugs are wrong in float64 too."""

    def __init__(self, as_written: AsWritten | None = None) -> None:
        super().__init__()
        self._as_written = as_written

    def on_call(self, call: Call) -> Any:
        result = call.run()
        if self._as_written:
            self._as_written.observe(call, result)
        if name_of(call.operator) in _DRAWS and any(t.dtype == torch.float64 for t in tensors_in(result)):
            raise DefinitionError(f"it draws from torch's generator. {UNPORTABLE_DRAWS}")
        plain = all(map(_has_plain_strides, tensors_in(list(call.read.values()))))
        if plain or call.written or torch.Tag.nondeterministic_seeded in call.operator.tags:
            return result
        if call.operator.namespace != "aten":
            return result
        # The first result stays, because the case may rely on its layout.
        again = call.run({name: map_tensors(_plain_copy, value) for name, value in call.read.items()})
        for kept, right in zip(tensors_in(result), tensors_in(again)):
            if 0 not in kept.stride() and not _shares_memory(kept, call):
                kept.copy_(right)
        return result


def _has_plain_strides(tensor: torch.Tensor) -> bool:
    # Not is_contiguous(), which ignores the stride of a dimension of size one. Kernels don't.
    expected = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride())):
        if stride != expected:
            return False
        expected *= max(size, 1)
    return True


def _plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


def _shares_memory(result: torch.Tensor, call: Call) -> bool:
    address = result.untyped_storage().data_ptr()
    return any(t.untyped_storage().data_ptr() == address for t in tensors_in(list(call.read.values())))
