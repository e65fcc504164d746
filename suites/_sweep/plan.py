"""Chooses the cases of an operator: every pair of its settings, and the triples that bugs tend to need."""

from __future__ import annotations

import functools
import itertools
from typing import Iterator, NamedTuple, Sequence

from _sweep.covering import Setting, cover
from _sweep.layouts import REPEATING, SHRUNK, layouts_for
from _sweep.table import FLOATS, Operator

FORM_OF = {"grad": "backward", "out": "out"}
_DEEP = ("tall", "long")  # the sizes that make long sums
# Results, and the operands of the one iterator behind all elementwise operators, get only these layouts.
_COMMON = ("transposed", "channels_last", "sliced", "expanded", *SHRUNK)
GENERAL = ("dtype", "option", "size", "values", "form")


class _Space(NamedTuple):
    """Everything that the choice of cases depends on. Operators with an equal one share their plan."""

    axes: tuple[tuple[str, tuple[str, ...]], ...]  # the general ones, then the layout of each tensor
    never: frozenset[tuple[Setting, ...]]  # pairs that this operator rules out
    elementwise: bool
    selects: bool

    def clash(self, a: Setting, b: Setting) -> bool:
        (axis, value), (other, its_value) = a, b
        if (a, b) in self.never:
            return True
        odd_layout = other not in GENERAL and its_value != "contiguous"
        if axis == "dtype" and value not in FLOATS:
            return b == ("form", "backward") or (other == "values" and its_value not in ("normal", "huge"))
        if a == ("size", "empty"):
            return odd_layout or (other == "values" and its_value != "normal")
        repeats_first = other == self.axes[len(GENERAL)][0] and its_value in REPEATING + SHRUNK
        if axis == "size":
            return value in _DEEP and repeats_first  # a long sum of one value drifts in any plain loop
        if axis != "form":
            return False
        if odd_layout and other in FORM_OF:
            return value != FORM_OF[other]
        # Where an intermediate overflows or is NaN, PyTorch doesn't define the gradient.
        if value == "backward" and other == "values":
            return its_value not in (("normal",) if self.selects else ("normal", "far"))
        return repeats_first and (value == "inplace" or (value == "backward" and self.selects))


def rows(operator: Operator) -> list[dict[str, str]]:
    return _rows(space_of(operator, sorted(operator.sizes, key=lambda size: size != "tail")))


def large_rows(operator: Operator) -> list[dict[str, str]]:
    """Each option, in each layout that has kernels of its own, on sums that grow; then the other settings."""
    space = space_of(operator, ["large"])
    axes = dict(space.axes)
    slots = list(axes)[len(GENERAL) :]
    dense = dense_layout(axes[slots[0]])
    layouts = [{slot: name for slot in slots if name in axes[slot]} for name in ("contiguous", dense)]
    layouts = [{slot: name for slot, name in layout.items() if slot not in FORM_OF} for layout in layouts]
    far = {"dtype": axes["dtype"][0], "values": "far" if "far" in axes["values"] else "normal"}
    needs = [{**layout, **far, "option": name} for name in axes["option"] for layout in layouts]
    needs += [{**layout, "dtype": name} for name in FLOATS[1:] for layout in layouts]
    needs += [
        {"form": "backward", "values": "normal", "dtype": name} for name in FLOATS[:2] * (not space.selects)
    ]
    return [labels(row) for row in cover(axes, needs, space.clash)]


def space_of(operator: Operator, sizes: Sequence[str]) -> _Space:
    by_option = {
        name: operator.operands(*operator.sizes["tail"], **keywords)
        for name, keywords in operator.options.items()
    }
    fitting = {
        (option, name): layouts_for(len(operand.shape), not operand.rigid) + operand.shrinks
        for option, found in by_option.items()
        for name, operand in found.items()
    }
    layouts: dict[str, tuple[str, ...]] = {}
    for (_, name), fits in fitting.items():
        layouts[name] = tuple(dict.fromkeys([*layouts.get(name, ()), *fits]))
    never = frozenset(tuple(pair.items()) for pair in operator.never) | frozenset(
        (("option", option), (name, layout))
        for option in by_option
        for name in layouts
        for layout in set(layouts[name]).difference(fitting.get((option, name), ()))
    )
    forms = ("forward", *operator.forms.split())
    dimensions = len(next(iter(next(iter(by_option.values())).values())).shape)
    layouts.update({s: layouts_for(dimensions, s == "grad") for s in FORM_OF if FORM_OF[s] in forms})
    for slot in layouts:
        if slot in FORM_OF or operator.elementwise:
            layouts[slot] = tuple(name for name in layouts[slot] if name in _COMMON)
    general = operator.dtypes, operator.options, sizes, operator.values, forms
    axes = [*zip(GENERAL, map(tuple, general)), *((s, ("contiguous", *odd)) for s, odd in layouts.items())]
    return _Space(tuple(axes), never, operator.elementwise, operator.selects)


@functools.lru_cache(maxsize=None)
def _rows(space: _Space) -> list[dict[str, str]]:
    def implied(need: dict[str, str]) -> dict[str, str]:
        forms = [FORM_OF[slot] for slot in FORM_OF if need.get(slot, "contiguous") != "contiguous"]
        return {"form": forms[0], **need} if forms else need

    return [labels(row) for row in cover(dict(space.axes), map(implied, _needs(space)), space.clash)]


def _needs(space: _Space) -> Iterator[dict[str, str]]:
    axes = dict(space.axes)
    slots = list(axes)[len(GENERAL) :]
    # Fast paths want everything else plain, and a half dtype's limits would hide a small error.
    plain, exact = dict.fromkeys(slots, "contiguous"), {"dtype": axes["dtype"][0]}

    def crossed(*names: str, **pinned: str) -> Iterator[dict[str, str]]:
        for values in itertools.product(*(axes[name] for name in names)):
            yield {**pinned, **dict(zip(names, values))}

    yield from crossed("dtype", "values", size="tail", **plain)
    yield from crossed("dtype", size="tail", form="backward", values="normal", **plain)
    if not space.elementwise:
        yield from crossed("option", "size", values="normal", **plain, **exact)
        yield from crossed("size", "values", **plain, **exact)
        # An option may have its own kernel, whose scalar and vector loops each have to pass NaN on.
        for size, values in itertools.product(("short", "tail"), ("nan", "inf")):
            yield from crossed("option", size=size, values=values, **plain, **exact)
        for slot in slots:
            for layout in axes[slot][1:]:
                alone = {**plain, **exact, slot: layout}
                yield {**alone, "size": "tail"}
                if slot != "out" and "transposed" in axes[slot]:  # not for a vector, such as a bias
                    yield from crossed("option", size="tail", **alone) if slot != "grad" else ()
                    yield from crossed("size", **alone) if layout == dense_layout(axes[slot]) else ()
        if together := {
            slot: "channels_last" for slot in slots if "channels_last" in axes[slot] and slot != "out"
        }:
            yield from crossed("dtype", "size", **together)
        for size, layout in itertools.product(_DEEP, ("contiguous", "sliced")):
            yield from crossed("option", dtype="bfloat16", size=size, **{slots[0]: layout})
    # A long sum stops growing in bfloat16, and overflows in float16.
    for size in (*_DEEP, "block") if len(axes["option"]) > 1 or not space.elementwise else ():
        yield from crossed("option", dtype="float16", size=size, **plain)
    for a, b in itertools.combinations(axes, 2):
        if a in GENERAL:
            yield from crossed(a, b)
        elif not space.elementwise:
            yield from (need for need in crossed(a, b) if need[a] == need[b])


def dense_layout(layouts: Sequence[str]) -> str:
    """The layout that is most likely to have a kernel of its own."""
    return "channels_last" if "channels_last" in layouts else "transposed"


def labels(row: dict[str, str]) -> dict[str, str]:
    """The settings that appear in the case's id."""
    return {axis: value for axis, value in row.items() if value not in ("", "contiguous")}
