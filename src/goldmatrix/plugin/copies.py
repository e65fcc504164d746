"""Copies a function with its arguments, so that calling the copy changes nothing of the test's."""

import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from goldmatrix.portable.tensors import DTYPES
from goldmatrix.worker.tree import named_leaves


class Held(NamedTuple):
    """A tensor or an array that the call can reach."""

    original: Any
    is_state: bool  # of a module or an optimiser, or else an argument


class Copies:
    """It takes the first copy when it is made, since the function may change its arguments."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        # A function may also use modules and tensors by name, as a lambda does.
        used = inspect.getclosurevars(function) if isinstance(function, types.FunctionType) else None
        outer = {**used.globals, **used.nonlocals} if used else {}
        parts = function, args, kwargs, {name: value for name, value in outer.items() if any(_held_in(value))}
        self.held = list({id(held.original): held for held in _held_in(parts)}.values())
        # The values of each, and then the gradients that some have.
        self.values = [
            torch.from_numpy(x.copy()) if isinstance(x, np.ndarray) else x.detach().clone()
            for x, _ in self.held
        ]
        self._gradients: dict[int, int] = {}
        for number, (x, is_state) in enumerate(list(self.held)):
            if isinstance(x, torch.Tensor) and x.is_leaf and x.grad is not None:
                self._gradients[number] = len(self.values)
                self.values.append(x.grad.detach().clone())
                self.held.append(Held(x.grad, is_state))
        self._first = self._filled(self.values)
        self._parts = copy.deepcopy(
            parts, {id(h.original): x for h, x in zip(self.held, self._first, strict=True)}
        )

    def with_values(self, values: Sequence[torch.Tensor]) -> Callable[[], Any]:
        """The call, on a copy that owns these tensors in the place of ``self.values``."""
        memo = {id(first): x for first, x in zip(self._first, self._filled(values), strict=True)}
        function, args, kwargs, named = copy.deepcopy(self._parts, memo)
        return functools.partial(_seeing(function, named) if named else function, *args, **kwargs)

    def _filled(self, values: Sequence[torch.Tensor]) -> list[Any]:
        filled = [_like(held.original, x) for held, x in zip(self.held, values, strict=True)]
        for number, gradient in self._gradients.items():
            filled[number].grad = filled[gradient]
        return filled


def _like(original: Any, values: torch.Tensor) -> Any:
    if isinstance(original, np.ndarray):
        return values.numpy()
    if isinstance(original, nn.Parameter):
        return nn.Parameter(values, original.requires_grad)
    with torch.enable_grad():
        leaf = values.detach().requires_grad_(original.requires_grad)
        return leaf if original.is_leaf else leaf.clone()  # only the latter may be changed in place


def _seeing(function: Any, named: dict[str, object]) -> types.FunctionType:
    """The function, with other values for some of the names that it uses."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(types.CellType(named[name]) if name in named else cell for name, cell in cells)
    other = types.FunctionType(
        function.__code__, function.__globals__ | named, None, function.__defaults__, closure
    )
    other.__kwdefaults__ = function.__kwdefaults__
    return other


def _held_in(tree: object, is_state: bool = False) -> Iterator[Held]:
    for _, leaf in named_leaves(tree):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            yield Held(leaf, is_state or isinstance(leaf, nn.Parameter))
        elif isinstance(leaf, np.ndarray) and leaf.dtype.name in DTYPES:
            yield Held(leaf, is_state)
        elif isinstance(leaf, nn.Module):
            own = [x for part in leaf.modules() for x in vars(part).values() if isinstance(x, torch.Tensor)]
            yield from _held_in([*leaf.parameters(), *leaf.buffers(), *own], True)
        elif isinstance(leaf, torch.optim.Optimizer):
            yield from _held_in([leaf.param_groups, list(leaf.state.values())], True)
        elif isinstance(leaf, functools.partial):
            yield from _held_in([leaf.func, leaf.args, leaf.keywords])
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from _held_in([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
        elif isinstance(
            owner := getattr(leaf, "__self__", None), nn.Module | torch.optim.Optimizer | torch.Tensor
        ):
            yield from _held_in(owner)
