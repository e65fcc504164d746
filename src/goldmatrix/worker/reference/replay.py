"""Runs a case in float64 with the decisions that the judged run made at its branch points."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch

from goldmatrix.portable.arithmetic import Arithmetic
from goldmatrix.portable.envelope import Replay
from goldmatrix.portable.tensors import FLOATS, Tensor, Tensors
from goldmatrix.worker.cases.decorator import Skipped
from goldmatrix.worker.lockstep import Anyone
from goldmatrix.worker.reference.branches import Branches
from goldmatrix.worker.reference.envelope import Evaluate, NoisyRuns


def replayed(
    evaluate: Evaluate,
    dtype: str,
    arithmetic: Arithmetic,
    recorded: Tensors,
    reach: Sequence[float],
    anyone: Anyone = bool,
    *,
    is_trial: bool = False,
) -> Replay:
    """A trial follows every flip within ``reach``, and makes no noisy run. It can only confirm a failure."""
    decisions = [torch.from_numpy(recorded[str(site)].data.copy()) for site in range(len(recorded))]
    natural = Branches()
    plain = moved = NoisyRuns(evaluate, dtype, natural).baseline
    if anyone([(d.dtype, d.shape) for d in decisions] != [(d.dtype, d.shape) for d in natural.decisions]):
        raise Skipped("it calls different operators in float64")

    accepted = refused = 0
    is_final = True
    if anyone(_differences(decisions, natural.decisions)):
        branches = Branches(decisions, is_measured=True)
        runs = NoisyRuns(evaluate, dtype, branches, anyone)
        if anyone(branches.lost_track):
            raise Skipped("its decisions lead to different operators in float64")
        masks = branches.explained(reach, by_runs=False)
        if anyone(any(mask.any() for mask in masks)):
            is_final = not is_trial
            if is_final:
                runs.measure(arithmetic)
                masks = branches.explained(reach, by_runs=True)
            moved = NoisyRuns(evaluate, dtype, Branches(decisions, masks)).baseline
        accepted = sum(int(mask.sum()) for mask in masks)
        refused = _differences(decisions, branches.decisions) - accepted
    shifts = {name: _shift(y, moved[name]) for name, y in plain.items() if _are_alike(y, moved.get(name))}
    return Replay(shifts, accepted, refused, list(reach), is_trial=not is_final)


def _are_alike(first: Tensor, second: Tensor | None) -> bool:
    return second is not None and first.data.shape == second.data.shape


def _differences(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> int:
    return sum(int((a != b).sum()) for a, b in zip(first, second))


def _shift(before: Tensor, after: Tensor) -> Tensor:
    dtype = "float64" if before.dtype in FLOATS else "int64"
    with np.errstate(all="ignore"):
        shift = after.values().astype(dtype) - before.values().astype(dtype)
    return Tensor.from_values(np.where(np.isfinite(shift), shift, 0).reshape(before.data.shape), dtype)
