"""Runs operators of the table through torch.compile, many to a graph, since each graph takes seconds."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import torch

from _sweep.inputs import Row, incoming_gradient, inputs_of
from _sweep.run import learned_in, named
from goldmatrix import Context

Compile = Callable[..., Any]


def _function(row: Row, is_view: bool) -> Callable[..., Any]:
    operator, keywords = row.operator.function("forward"), dict(row.operator.options[row.option])

    def function(first: torch.Tensor, *others: torch.Tensor) -> Any:
        if is_view:  # the compiler must then follow a write, and the strides of a tensor that it never stores
            first = first.clone().neg_().transpose(0, -1)
        return named(operator(first, *others, **keywords))

    return function


def _operands(row: Row, is_view: bool, t: Context) -> list[torch.Tensor]:
    found = {name: t.tensor(laid.values()) for name, laid in inputs_of(row).items()}
    first, *others = (x.requires_grad_(name in learned_in(row)) for name, x in found.items())
    return [-first.transpose(0, -1).contiguous() if is_view else first, *others]


def _run(rows: Sequence[Row], is_view: bool, t: Context, compiler: Compile) -> list[dict[str, Any]]:
    functions, operands = [_function(row, is_view) for row in rows], [_operands(r, is_view, t) for r in rows]

    def graph(operands: Sequence[Sequence[torch.Tensor]]) -> list[dict[str, Any]]:
        return [function(*own) for function, own in zip(functions, operands)]

    torch._dynamo.reset()
    # fullgraph, or what the compiler can't handle would run eagerly, and pass.
    outputs: list[dict[str, Any]] = compiler(graph, fullgraph=True, dynamic=False)(operands)
    learning = [n for n, row in enumerate(rows) if learned_in(row)]
    if learning:
        ys = [outputs[n]["y"] for n in learning]
        incoming = [
            t.tensor(incoming_gradient(rows[n], tuple(y.shape)).values()) for n, y in zip(learning, ys)
        ]
        leaves = [x for n in learning for x in operands[n] if x.requires_grad]
        gradients = iter(torch.autograd.grad(ys, leaves, incoming))
        for n in learning:
            outputs[n].update({f"d{name}": next(gradients) for name in learned_in(rows[n])})
    return outputs


def _scratch(device: str) -> Context:
    """For inputs that are not the running case's own."""
    return Context("", "float32", device)


@functools.lru_cache(maxsize=None)
def obstacle(row: Row, is_view: bool, device: str) -> str:
    """Why it can't be one graph, as when its result's shape depends on the values. It builds no kernel."""
    try:
        _run([row], is_view, _scratch(device), functools.partial(torch.compile, backend="eager"))
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0]:.100}"
    return ""


@functools.lru_cache(maxsize=1)
def _together(rows: tuple[Row, ...], is_view: bool, device: str) -> dict[Row, dict[str, Any]]:
    """If the compiler raises, the rows are halved, until the one to blame is left out."""
    try:
        return dict(zip(rows, _run(rows, is_view, _scratch(device), torch.compile))) if len(rows) > 1 else {}
    except Exception:
        halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        return {row: y for half in halves for row, y in _together.__wrapped__(half, is_view, device).items()}


def compiled(row: Row, group: Sequence[Row], is_view: bool, t: Context) -> dict[str, Any]:
    """The outputs of ``row``. The first case of a group compiles all of it."""
    device = str(t.device)
    able = tuple(other for other in group if not obstacle(other, is_view, device))
    outputs = _together(able, is_view, device).get(row)
    if outputs is None:
        return _run([row], is_view, t, torch.compile)[0]
    _operands(row, is_view, t)  # so that they count as this case's inputs
    if learned_in(row):
        t.tensor(incoming_gradient(row, tuple(outputs["y"].shape)).values())
    return outputs
