"""The operators of ``ops`` at millions of elements, where sums lose digits and kernels split their work."""

from __future__ import annotations

import functools

from _sweep import OPERATORS, by_formula, by_torch, large_rows
from _sweep.table import Operator

from goldmatrix import Context, case

for operator in (operator for operator in OPERATORS if operator.large):

    @case(
        name=operator.name, variants=large_rows(operator), reference=functools.partial(by_formula, operator)
    )
    def swept(t: Context, operator: Operator = operator, **settings: str) -> object:
        return by_torch(operator, t, **settings)
