"""Runs one case of the sweep: in torch, or by its formula."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np
import torch

from _sweep.autodiff import Array, Traced, gradients, plain
from _sweep.inputs import Row, incoming_gradient, inputs_of
from _sweep.layouts import Laid, blank, laid_out
from _sweep.refusals import skip_if_refused, skip_if_too_old
from _sweep.summary import FULL, Summary, as_numpy
from _sweep.table import Operator
from goldmatrix import Context, invariants


def by_formula(operator: Operator, t: Context, summary: Any = FULL, **settings: str) -> dict[str, Any]:
    row = row_of(operator, t, **settings)
    arrays = {name: t.tensor(laid.values()).numpy() for name, laid in inputs_of(row).items()}
    leaves = {name: Traced(arrays[name]) for name in learned_in(row)}
    with np.errstate(all="ignore"):
        outputs = named(operator.formula(*{**arrays, **leaves}.values(), **operator.options[row.option]))
        if leaves:
            incoming = t.tensor(incoming_gradient(row, np.shape(plain(outputs["y"]))).values()).numpy()
            found = gradients(outputs["y"], incoming, list(leaves.values()))
            outputs.update({f"d{name}": gradient for name, gradient in zip(leaves, found)})
    arrays = {name: np.array(plain(output), order="C") for name, output in outputs.items()}
    arrays = {name: a.astype(np.int64) if a.dtype == np.uint64 else a for name, a in arrays.items()}
    return summarised(row, summary, {name: torch.from_numpy(array) for name, array in arrays.items()})


def by_torch(operator: Operator, t: Context, summary: Any = FULL, **settings: str) -> dict[str, Any]:
    skip_if_too_old(operator)
    row = row_of(operator, t, **settings)
    t.allow(*blanks_of(row))
    with skip_if_refused(row, t.device.type):
        return summarised(row, summary, plainly(row, t) if t.dtype == torch.float64 else _as_laid_out(row, t))


def row_of(
    operator: Operator, t: Context, size: str, values: str, form: str, option: str = "", **layouts: str
) -> Row:
    dtype = str(t.nominal_dtype).replace("torch.", "")
    return Row(operator, dtype, option, size, values, form, tuple(layouts.items()))


def blanks_of(row: Row) -> list[str]:
    """The shape of a summarised output is kept as an empty tensor, and a sum may overflow float16."""
    may_be_nonfinite = row.size == "empty" or row.values != "normal" or row.dtype == "float16"
    return ["empty", "nonfinite"] if may_be_nonfinite else ["empty"]


def plainly(row: Row, t: Context) -> dict[str, torch.Tensor]:
    """Runs the operator on contiguous inputs, because the envelope must not depend on the layout."""
    operands = {name: t.tensor(laid.values()) for name, laid in inputs_of(row).items()}
    outputs = _forward(row, operands, "forward")
    if row.form == "backward":
        incoming = t.tensor(incoming_gradient(row, tuple(outputs["y"].shape)).values())
        outputs.update(_backward(row, operands, outputs["y"], incoming))
    return outputs


def _as_laid_out(row: Row, t: Context) -> dict[str, torch.Tensor]:
    watched: dict[str, tuple[Laid, torch.Tensor, Array]] = {}

    def placed(name: str, laid: Laid, dtype: torch.dtype | None = None) -> torch.Tensor:
        memory = t.tensor(laid.memory).to(dtype)
        watched[name] = laid, memory, as_numpy(memory).copy()
        return memory.as_strided(laid.shape, laid.strides, laid.offset)

    operands = {name: placed(name, laid) for name, laid in inputs_of(row).items()}
    outputs = _forward(row, operands, "inplace" if row.form == "inplace" else "forward")
    y, written = outputs["y"], ""
    if row.form == "backward":
        outputs.update(_backward(row, operands, y, placed("grad", incoming_gradient(row, tuple(y.shape)))))
    elif row.form == "out":
        buffer = laid_out(blank(y.shape, float if y.is_floating_point() else int), row.layout_of("out"))
        written, outputs["y"] = "out", placed("out", buffer, y.dtype)
        _forward(row, operands, "out", out=outputs["y"])
    elif row.form == "inplace":
        written, outputs["y"] = next(iter(operands.items()))

    for name, (laid, memory, before) in watched.items():
        after = as_numpy(memory)
        changed = (after != before) & ((after == after) | (before == before))
        if name == written:
            invariants.require(not changed[laid.gaps()].any(), f"it wrote between the elements of {name}")
        else:
            invariants.require(not changed.any(), f"it changed its input {name}")
    return outputs


def _forward(row: Row, operands: Mapping[str, torch.Tensor], form: str, **more: Any) -> dict[str, Any]:
    for name in learned_in(row):
        operands[name].requires_grad_()
    keywords = {**row.operator.options[row.option], **more}
    return named(row.operator.function(form)(*operands.values(), **keywords))


def _backward(
    row: Row, operands: Mapping[str, torch.Tensor], y: torch.Tensor, incoming: torch.Tensor
) -> dict[str, torch.Tensor]:
    names = learned_in(row)
    found = torch.autograd.grad(y, [operands[name] for name in names], incoming)
    return {f"d{name}": gradient for name, gradient in zip(names, found)}


def learned_in(row: Row) -> list[str]:
    return (
        [name for name, operand in row.operands().items() if operand.learned]
        if row.form == "backward"
        else []
    )


def named(returned: Any) -> dict[str, Any]:
    return dict(returned) if isinstance(returned, dict) else {"y": returned}


def summarised(row: Row, summary: Summary, outputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    parts = (summary.of(name, output, row.dtype, row.values) for name, output in outputs.items())
    return {name: kept for part in parts for name, kept in part.items()}
