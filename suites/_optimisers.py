"""Each optimiser's update as a NumPy formula, and the same steps in torch."""

from __future__ import annotations

import functools
import inspect
import math
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from _releases import needs

from goldmatrix import Context, skip

Array = Any
Formula = Callable[..., Array]  # takes the weights, their gradient at each step, and the optimiser's keywords
STEPS = 7  # RAdam changes its rule at the sixth
SHAPES = {"matrix": (3, 7), "vector": (67,)}
HALVES = ("bfloat16", "float16")


def sgd(
    w: Array,
    gradients: Sequence[Array],
    lr: float,
    momentum: float = 0,
    dampening: float = 0,
    nesterov: bool = False,
    weight_decay: float = 0,
) -> Array:
    speed = None
    for g in gradients:
        g = g + weight_decay * w
        speed = g if speed is None else momentum * speed + (1 - dampening) * g
        w = w - lr * (g + momentum * speed if nesterov else speed)
    return w


class _Moments:
    """The running means of the gradient and its square, which Adam and its kin keep."""

    def __init__(self, betas: tuple[float, float]) -> None:
        self.betas, self.steps, self.first, self.second = betas, 0, 0.0, 0.0

    def add(self, g: Array) -> tuple[float, float]:
        """Returns the two corrections of their bias."""
        (a, b), self.steps = self.betas, self.steps + 1
        self.first, self.second = a * self.first + (1 - a) * g, b * self.second + (1 - b) * g * g
        return 1 - a**self.steps, 1 - b**self.steps


def adam(
    w: Array,
    gradients: Sequence[Array],
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float = 0,
    amsgrad: bool = False,
    is_decoupled: bool = False,
) -> Array:
    moments, second = _Moments(betas), 0.0
    for g in gradients:
        w, g = (w * (1 - lr * weight_decay), g) if is_decoupled else (w, g + weight_decay * w)
        one, two = moments.add(g)
        second = np.maximum(second, moments.second) if amsgrad else moments.second
        w = w - lr * moments.first / one / (np.sqrt(second / two) + eps)
    return w


def adamax(w: Array, gradients: Sequence[Array], lr: float, betas: tuple[float, float], eps: float) -> Array:
    moments, largest = _Moments(betas), 0.0
    for g in gradients:
        one, _ = moments.add(g)
        largest = np.maximum(betas[1] * largest, abs(g) + eps)
        w = w - lr * moments.first / one / largest
    return w


def nadam(w: Array, gradients: Sequence[Array], lr: float, betas: tuple[float, float], eps: float) -> Array:
    moments, product = _Moments(betas), 1.0
    for step, g in enumerate(gradients, 1):
        now, following = (betas[0] * (1 - 0.5 * 0.96 ** (n * 0.004)) for n in (step, step + 1))
        product *= now
        _, two = moments.add(g)
        direction = following * moments.first / (1 - product * following) + (1 - now) * g / (1 - product)
        w = w - lr * direction / (np.sqrt(moments.second / two) + eps)
    return w


def radam(w: Array, gradients: Sequence[Array], lr: float, betas: tuple[float, float], eps: float) -> Array:
    moments, longest = _Moments(betas), 2 / (1 - betas[1]) - 1
    for step, g in enumerate(gradients, 1):
        one, two = moments.add(g)
        length, scale = longest - 2 * step * (1 - two) / two, 1.0
        if length > 5:
            rectified = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
            scale = math.sqrt(rectified * two) / (np.sqrt(moments.second) + eps)
        w = w - lr * moments.first / one * scale
    return w


def sparse_adam(
    w: Array, gradients: Sequence[Array], lr: float, betas: tuple[float, float], eps: float
) -> Array:
    moments = _Moments(betas)
    for g in gradients:
        one, two = moments.add(g)
        w = w - lr * math.sqrt(two) / one * moments.first / (np.sqrt(moments.second) + eps)
    return w


def adagrad(w: Array, gradients: Sequence[Array], lr: float, eps: float, lr_decay: float = 0) -> Array:
    total = 0.0
    for step, g in enumerate(gradients):
        total = total + g * g
        w = w - lr / (1 + step * lr_decay) * g / (np.sqrt(total) + eps)
    return w


def adadelta(w: Array, gradients: Sequence[Array], lr: float, eps: float, rho: float) -> Array:
    squares = moves = 0.0
    for g in gradients:
        squares = rho * squares + (1 - rho) * g * g
        move = np.sqrt((moves + eps) / (squares + eps)) * g
        moves, w = rho * moves + (1 - rho) * move * move, w - lr * move
    return w


def rmsprop(
    w: Array,
    gradients: Sequence[Array],
    lr: float,
    eps: float,
    alpha: float,
    momentum: float = 0,
    centered: bool = False,
) -> Array:
    moments, speed = _Moments((alpha, alpha)), 0.0
    for g in gradients:
        moments.add(g)
        speed = momentum * speed + g / (np.sqrt(moments.second - centered * moments.first**2) + eps)
        w = w - lr * speed
    return w


def rprop(w: Array, gradients: Sequence[Array], lr: float, etas: tuple[float, float]) -> Array:
    size, previous = lr, 0.0
    for g in gradients:
        turn = np.sign(g * previous)
        size = size * np.select([turn < 0, turn > 0], etas, 1)
        previous = g * (turn >= 0)
        w = w - size * np.sign(previous)
    return w


def asgd(w: Array, gradients: Sequence[Array], lr: float, lambd: float) -> Array:
    for step, g in enumerate(gradients):
        rate = lr / (1 + lambd * lr * step) ** 0.75
        w = w * (1 - lambd * rate) - rate * g
    return w


def adafactor(w: Array, gradients: Sequence[Array], lr: float, eps: tuple[float, float]) -> Array:
    means: Array = [0.0, 0.0]
    for step, g in enumerate(gradients, 1):
        fresh = [(g * g).mean(side, keepdims=True) for side in (1, 0)] if w.ndim > 1 else [g * g]
        means = [old + step**-0.8 * (new - old) for old, new in zip(means, fresh)]
        spread = np.sqrt(means[0] * means[1] / means[0].mean() if w.ndim > 1 else means[0])
        move = g / np.maximum(spread, eps[0])
        w = w - lr * math.sqrt((w * w).mean()) * move / max(1, math.sqrt((move * move).mean()))
    return w


class Optimiser(NamedTuple):
    name: str  # in torch.optim
    formula: Formula
    options: Mapping[str, Mapping[str, Any]]
    since: Mapping[str, str]  # the first release of each implementation that has kernels for a CPU
    dtypes: Sequence[str] = ("float32", *HALVES, "float64")

    def rows(self) -> Iterator[dict[str, str]]:
        for dtype in self.dtypes:
            yield from ({"dtype": dtype, "option": o, "way": way} for o in self.options for way in self.since)

    def by_formula(self, t: Context, option: str, way: str) -> dict[str, Any]:
        keywords = dict(self.options[option])
        sign, outputs = -1 if keywords.pop("maximize", False) else 1, {}
        for name, (w, *gradients) in _inputs(t).items():
            found = self.formula(w.numpy(), [sign * g.numpy() for g in gradients], **keywords)
            outputs[name] = torch.from_numpy(found)
        return outputs

    def by_torch(self, t: Context, option: str, way: str) -> dict[str, Any]:
        needs(self.since[way], f"this implementation of {self.name}")
        kind, keywords, inputs = getattr(torch.optim, self.name), dict(self.options[option]), _inputs(t)
        accepted = inspect.signature(kind).parameters
        if lacking := keywords.keys() - accepted.keys():
            skip(f"this release's {self.name} has no {min(lacking)}")
        if (self.name, way) == ("Adagrad", "fused") and t.device.type != "cpu":
            needs("2.13", "fused Adagrad on a GPU")
        # The envelope comes from the plain loop, which rounds most often.
        if way == "fused" and t.dtype == t.nominal_dtype:
            keywords["fused"] = True
        elif "foreach" in accepted:
            keywords["foreach"] = way == "foreach" and t.dtype == t.nominal_dtype
        weights = {name: values[0].clone().requires_grad_() for name, values in inputs.items()}
        optimiser = kind(list(weights.values()), **keywords)
        for step in range(1, STEPS + 1):
            for name, weight in weights.items():
                gradient = inputs[name][step].clone()
                weight.grad = gradient.to_sparse() if self.name == "SparseAdam" else gradient
            optimiser.step()
        return weights


def _inputs(t: Context) -> dict[str, list[torch.Tensor]]:
    """For each weight, its first value and then its gradients."""
    return {
        name: [t.randn(shape, std=0.25), *(t.randn(shape) for _ in range(STEPS))]
        for name, shape in SHAPES.items()
    }


# These are exact in every dtype. The steps are large, so that an error in one shows in the weights.
RATE = {"lr": 2.0**-3}
DAMPED = {**RATE, "eps": 2.0**-7}
ADAM = {**DAMPED, "betas": (0.875, 0.9375)}
ADAMS = {
    "decay": {**ADAM, "weight_decay": 0.25},
    "amsgrad": {**ADAM, "weight_decay": 0, "amsgrad": True},
    "maximize": {**ADAM, "weight_decay": 0.25, "maximize": True},
}
LISTS = {"loop": "1.7", "foreach": "1.12"}
FUSED = {**LISTS, "fused": "2.4"}
NO_FLOAT64 = ("float32", *HALVES)  # for those that keep a factor in float32

OPTIMISERS = [
    Optimiser(
        "SGD",
        sgd,
        {
            "momentum": {**RATE, "momentum": 0.875, "dampening": 0.25, "weight_decay": 0.25},
            "plain": RATE,
            "nesterov": {**RATE, "momentum": 0.875, "nesterov": True},
            "maximize": {**RATE, "momentum": 0.875, "maximize": True},
        },
        FUSED,
    ),
    Optimiser("Adam", adam, ADAMS, FUSED),
    Optimiser("AdamW", functools.partial(adam, is_decoupled=True), ADAMS, FUSED),
    Optimiser("Adamax", adamax, {"plain": ADAM}, LISTS),
    Optimiser("NAdam", nadam, {"plain": ADAM}, {**LISTS, "loop": "1.10"}, NO_FLOAT64),
    Optimiser("RAdam", radam, {"plain": ADAM}, {**LISTS, "loop": "1.10"}),
    Optimiser("SparseAdam", sparse_adam, {"plain": ADAM}, {"loop": "1.7"}, ("float32", "float64")),
    Optimiser("Adagrad", adagrad, {"decay": {**DAMPED, "lr_decay": 0.25}, "plain": DAMPED}, FUSED),
    Optimiser("Adadelta", adadelta, {"plain": {**DAMPED, "lr": 1.0, "rho": 0.875}}, LISTS),
    Optimiser(
        "RMSprop",
        rmsprop,
        {
            "centered": {**DAMPED, "alpha": 0.875, "momentum": 0.5, "centered": True},
            "plain": {**DAMPED, "alpha": 0.875},
        },
        LISTS,
    ),
    Optimiser("Rprop", rprop, {"plain": {**RATE, "etas": (0.5, 1.25)}}, LISTS),
    Optimiser("ASGD", asgd, {"plain": {**RATE, "lambd": 0.25}}, LISTS, NO_FLOAT64),
    Optimiser(
        "Adafactor", adafactor, {"plain": {**RATE, "eps": (2.0**-4, 0.0)}}, {"loop": "2.5", "foreach": "2.5"}
    ),
]
