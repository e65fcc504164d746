"""Chooses the acceptance suite's cases from the table. benchmarks/mutations.py measures the choice."""

from __future__ import annotations

import dataclasses

from _sweep import tables
from _sweep.covering import Setting, cover
from _sweep.plan import FORM_OF, GENERAL, dense_layout, labels, space_of
from _sweep.table import Operator
from _sweep.tables import further

# In the table, the "block" of these has too few elements for their kernels to use threads.
_BLOCKS = {
    **dict.fromkeys(["det", "slogdet", "eigh", "svd", "lstsq", "qr", "solve_triangular"], (7, 72, 40)),
    **dict.fromkeys(["addbmm", "baddbmm"], (3, 64, 128, 96)),
    **dict.fromkeys(["embedding_bag", "embedding_bag_weighted"], (521, 64, 600)),
    **dict.fromkeys(["arange", "linspace", "logspace"], (40_001,)),
    "addr": (1, 200, 1, 170),
    "cross": (1, 100, 128, 1),
    "ctc_loss": (64, 17, 32, 16),
}
# Rounding leaves little of the result with both of these settings.
_HALF_BLOCK, _SPECIAL = {("dtype", "bfloat16"), ("size", "block")}, {("size", "tail"), ("values", "special")}
_VAGUE: dict[str, tuple[set[Setting], ...]] = {
    **dict.fromkeys(["erfinv", "prod", "cumprod", "cummax", "binary_cross_entropy"], (_HALF_BLOCK,)),
    **dict.fromkeys(["xlogy", "addcdiv"], (_SPECIAL,)),
    "logit": (_HALF_BLOCK, _SPECIAL),
}

# An option of pooling. Old releases then write past a tensor, and a later case would get the blame.
_CORRUPTS_MEMORY = "gapped"

OPERATORS = [
    dataclasses.replace(o, sizes={**o.sizes, "block": _BLOCKS[o.name]}) if o.name in _BLOCKS else o
    for o in (*tables.OPERATORS, *further.OPERATORS)
]


def rows(operator: Operator) -> list[dict[str, str]]:
    """The fewest cases that reach each of its kernels, and each way in which a build tends to break one."""
    sizes = sorted(operator.sizes, key=lambda size: size != "tail")
    space = space_of(operator, [*sizes, "large"] if operator.large else sizes)
    axes = dict(space.axes)
    slots, dtypes, values, forms = list(axes)[len(GENERAL) :], axes["dtype"], axes["values"], axes["form"]
    if "float32" in dtypes and operator.has_float64:
        axes["dtype"] = (*dtypes, "float64")

    def clash(a: Setting, b: Setting) -> bool:
        is_vague = {a, b} in _VAGUE.get(operator.name, ())
        return is_vague or space.clash(("dtype", "float32") if a == ("dtype", "float64") else a, b)

    plain = {**dict.fromkeys(slots, "contiguous"), "dtype": dtypes[0], "size": "tail", "values": "normal"}
    both_ways = {**plain, "form": "backward" if "backward" in forms else "forward"}
    threaded = {**both_ways, "size": next(size for size in ("block", "long", "tail") if size in sizes)}
    needs = [{**threaded, "dtype": dtype} for dtype in axes["dtype"] if dtype not in ("int32", "int8")]
    if operator in further.OPERATORS:
        return [labels(row) for row in cover(axes, needs, clash)]
    needs += [{**both_ways, "option": option} for option in axes["option"] if option != _CORRUPTS_MEMORY]
    if operator.elementwise:  # a strided operand takes the scalar loop, and "wide" has every exponent
        odd_values = next(kind for kind in ("wide", "far", "normal") if kind in values)
        needs.append({**plain, slots[0]: "sliced", "form": "forward"})
    else:  # sums that are kept in half precision, and variances that cancel, show in these
        odd_values = "far" if "far" in values else "normal"
        dense = dense_layout(axes[slots[0]])
        needs.append({**threaded, **{s: dense for s in slots if dense in axes[s] and s not in FORM_OF}})
        needs.append({**plain, "dtype": "bfloat16", "size": "long", "form": "forward"})
    with_nan = next(kind for kind in ("special", "nan", "normal") if kind in values)
    for kind, form in ((odd_values, "inplace"), (with_nan, "out")):
        if kind != "normal" or form in forms:
            needs.append({**plain, "values": kind, "form": form if form in forms else "forward"})
    needs.append({**plain, "size": "large", "form": "forward" if operator.selects else both_ways["form"]})
    if operator.name in ("gather", "scatter_add"):  # they have a fast path for an index with a stride of 0
        needs.append({**plain, "index": "overlapping", "form": "forward"})

    return [labels(row) for row in cover(axes, needs, clash)]
