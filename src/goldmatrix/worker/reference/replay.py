"""Runs a case in float64 with the decisions that the judged run made at its branch points."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

import numpy as np
import torch

from goldmatrix.portable.envelope import Arithmetic, Replay
from goldmatrix.portable.tensors import FLOATS, Tensor, Tensors
from goldmatrix.worker.cases.decorator import Skipped
from goldmatrix.worker.reference.branches import Branches
from goldmatrix.worker.reference.envelope import NoisyRuns, noiseless

if TYPE_CHECKING:
    from goldmatrix.worker.reference.envelope import Evaluate


def replayed(
    evaluate: Evaluate, dtype: str, arithmetic: Arithmetic, recorded: Tensors, reach: Sequence[float]
) -> Replay:
    decisions = [torch.from_numpy(recorded[str(site)].data.copy()) for site in range(len(recorded))]
    natural = Branches()
    plain = moved = noiseless(evaluate, dtype, natural)
    if [(d.dtype, d.shape) for d in decisions] != [(d.dtype, d.shape) for d in natural.decisions]:
        raise Skipped("it calls other operators in float64")

    flips = [0, 0]
    if _differences(decisions, natural.decisions):
        jumps = Branches(decisions, is_measured=True)
        NoisyRuns(evaluate, dtype, jumps).measure(arithmetic)
        honest = jumps.honest(reach)
        flips = [_differences(honest, jumps.decisions), _differences(honest, decisions)]
        moved = noiseless(evaluate, dtype, Branches(honest))
    return Replay({name: _shift(plain[name], moved[name]) for name in plain}, flips[0], flips[1], list(reach))


def _differences(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> int:
    return sum(int((a != b).sum()) for a, b in zip(first, second))


def _shift(before: Tensor, after: Tensor) -> Tensor:
    dtype = "float64" if before.dtype in FLOATS else "int64"
    with np.errstate(all="ignore"):
        shift = after.values().astype(dtype) - before.values().astype(dtype)
    return Tensor.from_values(np.where(np.isfinite(shift), shift, 0).reshape(before.data.shape), dtype)
