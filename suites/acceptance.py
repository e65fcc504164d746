"""What ``validate`` runs by default: a few cases for every kernel. Its references ship with goldmatrix."""

from __future__ import annotations

import functools
import importlib.util
from pathlib import Path
from typing import Any

import _networks
from _optimisers import OPTIMISERS, Optimiser
from _samplers import SAMPLERS, Sampler
from _sweep import by_formula, by_torch
from _sweep.acceptance import OPERATORS, rows
from _sweep.summary import BRIEF
from _sweep.table import Operator
from torch import nn

from goldmatrix import Context, case


def built_in(suite: str) -> Any:
    """By its path, since a stack may have a package of the same name, such as Dask's distributed."""
    spec: Any = importlib.util.spec_from_file_location(f"_{suite}", Path(__file__).with_name(f"{suite}.py"))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


distributed, models = built_in("distributed"), built_in("models")

for operator in OPERATORS:
    formula = functools.partial(by_formula, operator, summary=BRIEF)
    answer: dict[str, Any] = {} if operator.formula is NotImplemented else {"reference": formula}

    @case(name=operator.name, variants=rows(operator), **answer)
    def swept(t: Context, operator: Operator = operator, **settings: str) -> object:
        return by_torch(operator, t, BRIEF, **settings)


for optimiser in OPTIMISERS:
    # Each option in float32, and the first one in the other dtypes.
    first = next(iter(optimiser.options))
    chosen = [row for row in optimiser.rows() if row["dtype"] == "float32" or row["option"] == first]

    @case(name=optimiser.name, variants=chosen, reference=optimiser.by_formula)
    def steps(t: Context, option: str, way: str, optimiser: Optimiser = optimiser) -> object:
        return optimiser.by_torch(t, option, way)


for sampler in SAMPLERS:

    @case(name=sampler.name, dtypes=sampler.dtypes[:2], reference=None)
    def draws(t: Context, sampler: Sampler = sampler) -> None:
        sampler.check(t)


def brief(t: Context, outputs: Any) -> dict[str, Any]:
    t.allow("empty")
    dtype = str(t.nominal_dtype).replace("torch.", "")
    return {n: kept for name, y in outputs.items() for n, kept in BRIEF.of(name, y, dtype).items()}


@case(dtypes=["float32", "bfloat16"])
def gpt_block(t: Context) -> object:
    net = t.module(_networks.gpt_block())
    return brief(t, _networks.gradients(net(t.randn(2, 40, 64)), t.randn(2, 40, 64), net))


@case(params={"layer": [nn.LSTM, nn.GRU]})
def recurrent(t: Context, layer: Any) -> object:
    net = t.module(layer(16, 24))
    return brief(t, _networks.gradients(net(t.randn(12, 3, 16))[0], t.randn(12, 3, 24), net))


@case(params={"activation": ["relu"], "mask": ["padding"]})
def encoder_layer_inference(t: Context, activation: str, mask: str) -> object:
    return models.encoder_layer_inference(t, activation, mask)


# Over gloo, ranks can share one GPU. With the device's own backend, each needs a GPU of its own.
for backend, suffix in (("", ""), ("gloo", "_over_gloo")):
    TWO_RANKS: dict[str, Any] = {"ranks": 2, "start": "fork", "backend": backend}

    @case(
        name=f"all_reduce{suffix}", dtypes=["float32", "int64"], params={"size": [67, 300_007]}, **TWO_RANKS
    )
    def all_reduce(t: Context, size: int) -> object:
        return distributed.all_reduce(t, size)

    @case(name=f"ddp{suffix}", **TWO_RANKS)
    def ddp(t: Context) -> object:
        return distributed.ddp(t, "unequal", False)


for name in ("all_reduce_max", "reduce_then_broadcast", "all_gather", "reduce_scatter", "all_to_all"):

    @case(name=name, ranks=2, start="fork")
    def collective(t: Context, name: str = name) -> object:
        return getattr(distributed, name)(t)
