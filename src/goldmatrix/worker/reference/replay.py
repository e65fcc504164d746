"""Runs a case in float64 with the decisions that the judged run made at its branch points."""

from typing import Sequence

import numpy as np
import torch

from goldmatrix.portable.arithmetic import Arithmetic
from goldmatrix.portable.envelope import Replay
from goldmatrix.portable.tensors import FLOATS, Tensor, Tensors
from goldmatrix.worker.cases.decorator import Skipped
from goldmatrix.worker.reference.branches import Branches
from goldmatrix.worker.reference.envelope import Evaluate, NoisyRuns


def replayed(
    evaluate: Evaluate, dtype: str, arithmetic: Arithmetic, recorded: Tensors, reach: Sequence[float]
) -> Replay:
    decisions = [torch.from_numpy(recorded[str(site)].data.copy()) for site in range(len(recorded))]
    natural = Branches()
    plain = moved = NoisyRuns(evaluate, dtype, natural).baseline
    if [(d.dtype, d.shape) for d in decisions] != [(d.dtype, d.shape) for d in natural.decisions]:
        raise Skipped("it calls different operators in float64")

    accepted = refused = 0
    if _differences(decisions, natural.decisions):
        branches = Branches(decisions, is_measured=True)
        NoisyRuns(evaluate, dtype, branches).measure(arithmetic)
        kept = branches.accepted(reach)
        accepted, refused = _differences(kept, branches.decisions), _differences(kept, decisions)
        moved = NoisyRuns(evaluate, dtype, Branches(kept)).baseline
    return Replay({name: _shift(plain[name], moved[name]) for name in plain}, accepted, refused, list(reach))


def _differences(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> int:
    return sum(int((a != b).sum()) for a, b in zip(first, second))


def _shift(before: Tensor, after: Tensor) -> Tensor:
    dtype = "float64" if before.dtype in FLOATS else "int64"
    with np.errstate(all="ignore"):
        shift = after.values().astype(dtype) - before.values().astype(dtype)
    return Tensor.from_values(np.where(np.isfinite(shift), shift, 0).reshape(before.data.shape), dtype)
