"""What the dispatch modes that watch a case share. Only torch 2.0 and later can import this."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from goldmatrix.worker.reference.operators import is_view, name_of, written_arguments

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, torch.Tensor) and has_memory(value):
        yield value


def has_memory(tensor: torch.Tensor) -> bool:
    """Of the usual kind. Forward-mode AD passes zeros that have none, and touching them ends the process."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    return is_dense and not tensor._is_zerotensor()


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


def _expanded_distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """What cdist does inside one operator. Near zero, its cancellation is all of the error."""
    squares = a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2)
    left, right = (m.reshape(-1, *m.shape[-2:]) for m in (a, b.transpose(-1, -2)))
    return (squares - 2 * torch.bmm(left, right).view(squares.shape)).abs().sqrt()
