"""The inputs of one case of the sweep, as NumPy arrays."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from _sweep.layouts import Laid, laid_out
from _sweep.operands import Operand, Source
from _sweep.table import Operator
from goldmatrix.worker.cases.random_stream import seed_of


class Row(NamedTuple):
    operator: Operator
    dtype: str
    option: str
    size: str
    values: str
    form: str
    layouts: tuple[tuple[str, str], ...]

    def layout_of(self, name: str) -> str:
        return dict(self.layouts).get(name, "contiguous")

    def source(self, name: str, kind: str) -> Source:
        # Cases that differ only in layout or form get the same values, which makes them easy to compare.
        return Source(seed_of(f"{self.operator.name} {self.option} {self.size} {name}"), self.dtype, kind)

    def operands(self) -> dict[str, Operand]:
        numbers = self.operator.large if self.size == "large" else self.operator.sizes[self.size]
        return dict(self.operator.operands(*numbers, **self.operator.options[self.option]))


# A reference and its envelope ask for the same inputs about twenty times.
@functools.lru_cache(maxsize=1)
def inputs_of(row: Row) -> dict[str, Laid]:
    inputs: dict[str, Laid] = {}
    for name, operand in row.operands().items():
        is_first, count = not inputs, math.prod(operand.shape)
        source = row.source(name, "normal" if row.values in ("nan", "inf") and not is_first else row.values)
        if row.form == "backward" and row.operator.selects and is_first:
            values = source.untied(count)
        else:
            values = operand.make(source, count)
            if row.form == "backward" and row.operator.elementwise and values.dtype.kind == "f":
                values = source.off_ties(values, is_first)
        inputs[name] = laid_out(np.reshape(values, operand.shape), row.layout_of(name))
    return inputs


@functools.lru_cache(maxsize=1)
def incoming_gradient(row: Row, shape: tuple[int, ...]) -> Laid:
    values = row.source("grad", "normal").normal(math.prod(shape))
    return laid_out(values.reshape(shape), row.layout_of("grad"))
