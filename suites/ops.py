"""Each operator of the table against its NumPy formula, over dtypes, forms, layouts, sizes and values."""

from __future__ import annotations

import functools

from _sweep import OPERATORS, by_formula, by_torch, rows
from _sweep.table import Operator

from goldmatrix import Context, case

for operator in OPERATORS:

    @case(name=operator.name, variants=rows(operator), reference=functools.partial(by_formula, operator))
    def swept(t: Context, operator: Operator = operator, **settings: str) -> object:
        return by_torch(operator, t, **settings)
