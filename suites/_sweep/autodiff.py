"""Reverse-mode differentiation of plain NumPy code, so that a formula also gives gradients without torch."""

from __future__ import annotations

import itertools
import math
from typing import Any, Callable, Sequence

import numpy as np

Array = Any  # an ndarray, or a Traced one
_serial = itertools.count()


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    """An array that remembers how to send a gradient back to what it was computed from."""

    def __init__(self, value: Array, sources: Sequence[tuple[Any, Callable[[Array], Array]]] = ()) -> None:
        self.value = np.asarray(value)
        self.shape, self.ndim, self.size = self.value.shape, self.value.ndim, self.value.size
        self.sources = [(source, back) for source, back in sources if isinstance(source, Traced)]
        self.serial = next(_serial)

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, key: Any) -> Array:
        return _moved(lambda x: x[key], self)

    def reshape(self, *shape: Any) -> Array:
        return Traced(self.value.reshape(*shape), [(self, lambda g: g.reshape(self.shape))])

    def swapaxes(self, a: int, b: int) -> Array:
        return Traced(self.value.swapaxes(a, b), [(self, lambda g: g.swapaxes(a, b))])

    def sum(self, axis: Any = None, keepdims: bool = False) -> Array:
        kept = self.value.sum(axis, keepdims=True).shape
        total = self.value.sum(axis, keepdims=keepdims)
        return Traced(total, [(self, lambda g: np.broadcast_to(g.reshape(kept), self.shape))])

    def mean(self, axis: Any = None, keepdims: bool = False) -> Array:
        total = self.sum(axis, keepdims)
        return total / np.float64(self.size / max(1, total.size))

    def cumsum(self, axis: int) -> Array:
        return Traced(
            self.value.cumsum(axis), [(self, lambda g: np.flip(np.flip(g, axis).cumsum(axis), axis))]
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **_: Any) -> Array:
        values = [plain(operand) for operand in operands]
        result = ufunc(*values)
        if ufunc in _STEPS:
            return result

        def back(place: int) -> Callable[[Array], Array]:
            rule = _RULES[ufunc][place]
            return lambda g: _summed_to(rule(g, result, *values), np.shape(values[place]))

        return Traced(result, [(operand, back(place)) for place, operand in enumerate(operands)])

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Array:
        if function is np.where:
            return _moved(lambda a, b: np.where(args[0], a, b), *args[1:])
        if function in (np.concatenate, np.stack):
            return _moved(lambda *parts: function(parts, *args[1:], **kwargs), *args[0])
        if function in _MOVERS:
            return _moved(lambda x: function(x, *args[1:], **kwargs), args[0])
        return NotImplemented


def plain(x: Array) -> Array:
    """The values alone: no gradient flows through them."""
    return x.value if isinstance(x, Traced) else x


def primitive(x: Array, value: Array, back: Callable[[Array], Array]) -> Array:
    """``value``, computed from ``x`` by code that can't be traced, with its own gradient."""
    return Traced(value, [(x, back)]) if isinstance(x, Traced) else value


def gradients(y: Array, incoming: Array, leaves: Sequence[Traced]) -> list[Array]:
    waiting = {y.serial: (y, incoming)} if isinstance(y, Traced) else {}
    found = {}
    while waiting:
        node, gradient = waiting.pop(max(waiting))  # every node that used it is newer, and so already done
        found[node.serial] = None if node.sources else gradient
        for source, back in node.sources:
            waiting[source.serial] = source, back(gradient) + waiting.get(source.serial, (source, 0))[1]
    return [found.get(leaf.serial, np.zeros(leaf.shape)) for leaf in leaves]


def scatter_sum(values: Array, places: Array, shape: Sequence[int]) -> Array:
    """Zeros of ``shape``, with each value added at its flat place."""
    total = np.zeros(math.prod(shape), plain(values).dtype)
    np.add.at(total, places.ravel(), plain(values).ravel())
    return primitive(values, total.reshape(shape), lambda g: g.ravel()[places])


def _moved(move: Callable[..., Array], *operands: Array) -> Array:
    """A function that only moves values shows where they go when it is run on their serial numbers."""

    def back(place: int) -> Callable[[Array], Array]:
        def send(g: Array) -> Array:
            own = operands[place]
            numbers = [np.zeros(np.shape(plain(operand)), np.int64) for operand in operands]
            numbers[place] = np.arange(1, own.size + 1).reshape(own.shape)
            origins = np.ravel(move(*numbers))
            return np.bincount(origins, np.ravel(g), own.size + 1)[1:].reshape(own.shape)

        return send

    return Traced(move(*map(plain, operands)), [(x, back(place)) for place, x in enumerate(operands)])


def _summed_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting."""
    gradient = np.sum(gradient, tuple(range(np.ndim(gradient) - len(shape))))
    return np.sum(gradient, tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


_MOVERS = {np.broadcast_to, np.diagonal, np.flip, np.moveaxis, np.pad, np.repeat, np.roll, np.take}
_MOVERS |= {np.take_along_axis, np.tile, np.transpose, np.tril, np.triu}
_STEPS = {np.ceil, np.equal, np.floor, np.greater, np.greater_equal, np.isnan, np.less, np.less_equal}
_STEPS |= {np.not_equal, np.rint, np.sign, np.signbit, np.trunc}

# For each operand: its gradient, from the incoming one, the result and the operands.
_RULES: dict[Any, tuple[Callable[..., Array], ...]] = {
    np.absolute: (lambda g, y, x: g * np.sign(x),),
    np.add: (lambda g, y, a, b: g, lambda g, y, a, b: g),
    np.arccos: (lambda g, y, x: -g / np.sqrt(1 - x * x),),
    np.arccosh: (lambda g, y, x: g / np.sqrt(x * x - 1),),
    np.arcsin: (lambda g, y, x: g / np.sqrt(1 - x * x),),
    np.arcsinh: (lambda g, y, x: g / np.sqrt(x * x + 1),),
    np.arctan: (lambda g, y, x: g / (1 + x * x),),
    np.arctan2: (lambda g, y, a, b: g * b / (a * a + b * b), lambda g, y, a, b: -g * a / (a * a + b * b)),
    np.arctanh: (lambda g, y, x: g / (1 - x * x),),
    np.cos: (lambda g, y, x: -g * np.sin(x),),
    np.cosh: (lambda g, y, x: g * np.sinh(x),),
    np.exp: (lambda g, y, x: g * y,),
    np.exp2: (lambda g, y, x: g * y * math.log(2),),
    np.expm1: (lambda g, y, x: g * np.exp(x),),
    np.hypot: (lambda g, y, a, b: g * a / y, lambda g, y, a, b: g * b / y),
    np.log: (lambda g, y, x: g / x,),
    np.log1p: (lambda g, y, x: g / (1 + x),),
    np.logaddexp: (lambda g, y, a, b: g * np.exp(a - y), lambda g, y, a, b: g * np.exp(b - y)),
    np.matmul: (lambda g, y, a, b: g @ b.swapaxes(-1, -2), lambda g, y, a, b: a.swapaxes(-1, -2) @ g),
    np.maximum: (lambda g, y, a, b: g * (a > b), lambda g, y, a, b: g * (a <= b)),
    np.minimum: (lambda g, y, a, b: g * (a < b), lambda g, y, a, b: g * (a >= b)),
    np.multiply: (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    np.negative: (lambda g, y, x: -g,),
    np.power: (lambda g, y, a, b: g * b * a ** (b - 1), lambda g, y, a, b: g * y * np.log(a)),
    np.sin: (lambda g, y, x: g * np.cos(x),),
    np.sinh: (lambda g, y, x: g * np.cosh(x),),
    np.sqrt: (lambda g, y, x: g / (2 * y),),
    np.subtract: (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    np.tanh: (lambda g, y, x: g / np.cosh(x) ** 2,),
    np.true_divide: (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
}
