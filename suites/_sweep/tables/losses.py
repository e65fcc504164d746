"""Loss functions."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import torch
from torch.nn import functional

from _sweep.autodiff import Array
from _sweep.operands import WITH_NAN, Operand, between, constant, data, indices, rigid, weights
from _sweep.table import SINGLE, each, family
from _sweep.tables.common import ROWS, length, log_softmax, softplus, without

REDUCTIONS = each("reduction", mean="mean", sum="sum", none="none")
# samples, classes
LOGITS = {
    "one": (1, 2),
    "short": (2, 3),
    "tail": (9, 67),
    "block": (256, 160),
    "tall": (8009, 5),
    "long": (2, 20011),
}
CLASS_OPTIONS = {
    **REDUCTIONS,
    "ignored": {"ignore_index": 1},
    "weighted": {"reduction": "mean", "ignore_index": -1},
}


def reduced(each_loss: Callable[..., Array]) -> Callable[..., Array]:
    def formula(*operands: Array, reduction: str = "mean", **keywords: Any) -> Array:
        losses = each_loss(*operands, **keywords)
        return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()

    return formula


def huber(x: Array, target: Array, delta: float) -> Array:
    distance = abs(x - target)
    return np.where(distance < delta, distance * distance / 2, delta * (distance - delta / 2))


def classified(
    samples: int, classes: int, *space: int, ignore_index: int = -100, **_: Any
) -> dict[str, Operand]:
    # Ignoring the only sample would give 0 / 0, on which releases differ.
    samples += 8 * (ignore_index >= 0 and samples < 8)
    found = {"x": rigid(data(samples, classes, *space)), "target": indices(samples, *space, below=classes)}
    if ignore_index >= 0:
        found["target"] = rigid(found["target"])
    return {**found, "weight": constant(weights(classes, mean=1, std=0.125))} if ignore_index == -1 else found


def nll(
    x: Array, target: Array, weight: Array = None, reduction: str = "mean", ignore_index: int = -100
) -> Array:
    counted = target != ignore_index
    shares = counted * (1.0 if weight is None else weight[target])
    losses = np.where(counted, -np.take_along_axis(x, target[:, None], 1)[:, 0] * shares, 0.0)
    return losses if reduction == "none" else losses.sum() / (shares.sum() if reduction == "mean" else 1)


def smoothed(x: Array, target: Array, label_smoothing: float) -> Array:
    logs = log_softmax(x, 1)
    return (1 - label_smoothing) * nll(logs, target) - label_smoothing * logs.mean()


def ctc(x: Array, labels: Array) -> Array:
    """The forward algorithm, over the labels with a blank around each."""
    states = np.zeros((len(labels), 2 * labels.shape[1] + 1), int)
    states[:, 1::2] = labels + 1
    may_jump = states != np.pad(states, [(0, 0), (2, 0)])[:, :-2]
    chances = np.exp(log_softmax(x))[:, np.arange(len(labels))[:, None], states]
    paths = chances[0] * (np.arange(states.shape[1]) < 2)
    for step in range(1, len(x)):
        before = np.pad(paths, [(0, 0), (2, 0)])
        paths = chances[step] * (paths + before[:, 1:-1] + before[:, :-2] * may_jump)
    return -np.log(paths[:, -2:].sum(1))


def call_ctc(x: Any, labels: Any) -> Any:
    steps, counts = (torch.full([len(labels)], n, dtype=torch.long) for n in (len(x), labels.shape[1]))
    return functional.ctc_loss(x.log_softmax(-1), labels + 1, steps, counts, reduction="none")


def against(target: Callable[..., Operand], x: Callable[..., Operand] = data) -> Any:
    return lambda *shape, **_: {"x": x(*shape), "target": target(*shape)}


def chance(*shape: int) -> Operand:
    return between(*shape, low=0.02, high=0.98)


def known_chance(*shape: int) -> Operand:
    return constant(chance(*shape))


loss = family(operands=against(data), sizes=without(ROWS, "empty"), options=REDUCTIONS, values=WITH_NAN)
# Their kernels share the elementwise iterator, and have kinks where an input meets its target.
PAIRED = {"elementwise": True}
CLASSES = {
    "operands": classified,
    "sizes": LOGITS,
    "options": CLASS_OPTIONS,
    "values": ("normal", "far", "huge"),
}
MAPS = {"one": (1, 2, 1, 1), "short": (2, 3, 2, 2), "tail": (2, 19, 5, 7), "block": (4, 8, 32, 40)}

OPERATORS = [
    loss(
        "mse_loss",
        reduced(lambda x, target: (x - target) ** 2),
        large=(64, 16, 2048),
        values=("normal", "far", "nan"),
        **PAIRED,
    ),
    loss("l1_loss", reduced(lambda x, target: abs(x - target)), **PAIRED),
    loss("smooth_l1_loss", reduced(lambda x, target: huber(x, target, 1.0)), **PAIRED),
    loss(
        "huber_loss",
        reduced(huber),
        options={name: {**o, "delta": 0.5} for name, o in REDUCTIONS.items()},
        since="1.9",
        **PAIRED,
    ),
    loss(
        "binary_cross_entropy",
        reduced(lambda x, target: -target * np.log(x) - (1 - target) * np.log1p(-x)),
        operands=against(known_chance, chance),
        values=["normal"],
        **PAIRED,
    ),
    loss(
        "binary_cross_entropy_with_logits",
        reduced(lambda x, target: target * softplus(-x) + (1 - target) * softplus(x)),
        operands=against(known_chance),
        **PAIRED,
    ),
    loss(
        "kl_div",
        reduced(lambda x, target: target * (np.log(target) - x)),
        operands=against(known_chance),
        options=without(REDUCTIONS, "mean"),
        values=("normal", "far"),
        **PAIRED,
    ),
    loss(
        "poisson_nll_loss",
        reduced(lambda x, target: np.exp(x) - target * x),
        operands=against(known_chance),
        values=("normal", "nan"),
        **PAIRED,
    ),
    loss("nll_loss", nll, **CLASSES),
    loss(
        "cross_entropy",
        lambda x, *rest, **keywords: nll(log_softmax(x, 1), *rest, **keywords),
        large=(64, 32000),
        **CLASSES,
    ),
    loss(
        "cross_entropy_2d",
        lambda x, *rest, **keywords: nll(log_softmax(x, 1), *rest, **keywords),
        call="cross_entropy",
        **{**CLASSES, "sizes": MAPS, "values": ["normal"]},
    ),
    loss(
        "cross_entropy_smoothed",
        smoothed,
        call="cross_entropy",
        since="1.10",
        never=[{"size": "long", "form": "backward"}],  # a long sum of one value
        **{**CLASSES, "options": {"": {"label_smoothing": 0.125}}},
    ),
    loss(
        "cross_entropy_soft",
        reduced(lambda x, target: -(log_softmax(x, 1) * target).sum(1)),
        call="cross_entropy",
        operands=against(known_chance),
        sizes=without(LOGITS, "tall", "long"),
        values=["normal"],
        since="1.10",
    ),
    loss(
        "triplet_margin_loss",
        reduced(lambda x, near, far, margin, eps: length(x - near, -1) - length(x - far, -1) + margin),
        operands=lambda *shape, **_: {"x": data(*shape), "near": weights(*shape), "far": weights(*shape)},
        sizes=without(LOGITS, "tall", "long"),
        # The margin is so wide that the hinge never closes.
        options={"": {"margin": 64.0, "eps": 0.0, "reduction": "none"}},
        values=["normal"],
    ),
    loss(
        "ctc_loss",
        ctc,
        call=call_ctc,
        operands=lambda steps, batch, classes, count: {
            "x": data(steps, batch, classes),
            "labels": indices(batch, count, below=classes - 1),
        },
        sizes={"one": (2, 1, 2, 1), "short": (5, 2, 3, 2), "tail": (19, 3, 11, 6), "block": (64, 8, 32, 16)},
        options={"": {}},
        dtypes=SINGLE,
        values=("normal", "far"),
    ),
]
