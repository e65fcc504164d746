"""The dispatch modes under which references run. Only torch 2.0 and later can import this."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from goldmatrix.worker.api import UNPORTABLE_DRAWS, DefinitionError
from goldmatrix.worker.operators import is_view, name_of, written_arguments

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# Not the in-place ones that initialise a module, whose values t.module() replaces.
_DRAWS = ("rand", "rand_like", "randn", "randn_like", "bernoulli", "native_dropout")


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        yield value


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: object) -> object:
    if isinstance(value, (list, tuple)):
        return [map_tensors(change, item) for item in value]
    return next(map(change, tensors_in(value)), value)


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


class Call:
    """One call of an operator, with its arguments by name."""

    def __init__(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.operator = operator
        self._positional = [argument.name for argument in operator._schema.arguments[: len(args)]]
        self.arguments = {**dict(zip(self._positional, args)), **kwargs}
        names = written_arguments(operator)
        self.written = {name: value for name, value in self.arguments.items() if name in names}
        self.read = {name: value for name, value in self.arguments.items() if name not in names}

    def with_defaults(self) -> dict[str, Any]:
        return {**{a.name: a.default_value for a in self.operator._schema.arguments}, **self.arguments}

    def run(self, replaced: Mapping[str, Any] | None = None) -> Any:
        arguments = {**self.arguments, **(replaced or {})}
        return self.operator(*[arguments.pop(name) for name in self._positional], **arguments)


class OperatorMode(TorchDispatchMode):
    """Sees every operator that computes, forward and backward."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def on_call(self, call: Call) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Under inference_mode, operators such as linear arrive whole instead of as their parts.
        if torch.is_inference_mode_enabled() and func.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if name_of(func) == "_euclidean_dist":
            with self:
                return _expanded_distance(*args)
        if is_view(func):
            return func(*args, **kwargs)
        return self.on_call(Call(func, args, kwargs))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it means importing it, which takes seconds


class ReferenceMode(OperatorMode):
    """Takes each operator's values from contiguous inputs, since layout bugs are wrong in float64 too."""

    def on_call(self, call: Call) -> Any:
        result = call.run()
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


def _expanded_distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """What cdist does inside one operator. Near zero, its cancellation is all of the error."""
    squares = a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2)
    left, right = (m.reshape(-1, *m.shape[-2:]) for m in (a, b.transpose(-1, -2)))
    return (squares - 2 * torch.bmm(left, right).view(squares.shape)).abs().sqrt()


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
