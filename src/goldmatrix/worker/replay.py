"""The second look at a case that jumps: float64 again, with the decisions that the judged run made.

It gives ``shift/<output>``, how far those decisions move the reference; ``flips``, how many of them differ
from float64's, the accepted ones and the refused ones; and the ``reach`` that it was given. It gives no
limit, since today's code must not set its own.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

import numpy as np
import torch

from goldmatrix.protocol import Arithmetic
from goldmatrix.tensors import FLOATS, Tensor
from goldmatrix.worker.api import Skipped
from goldmatrix.worker.envelope import NoisyRuns, noiseless
from goldmatrix.worker.jumps import Jumps

if TYPE_CHECKING:
    from goldmatrix.tensors import Tensors
    from goldmatrix.worker.envelope import Evaluate


def replayed(
    evaluate: Evaluate, dtype: str, arithmetic: Arithmetic, recorded: Tensors, reach: Sequence[float]
) -> Tensors:
    decisions = [torch.from_numpy(recorded[str(site)].data.copy()) for site in range(len(recorded))]
    natural = Jumps()
    plain = moved = noiseless(evaluate, dtype, natural)
    if [(d.dtype, d.shape) for d in decisions] != [(d.dtype, d.shape) for d in natural.decisions]:
        raise Skipped("it calls other operators in float64")

    flips = [0, 0]
    if _differences(decisions, natural.decisions):
        jumps = Jumps(decisions, is_measured=True)
        NoisyRuns(evaluate, dtype, jumps).measure(arithmetic)
        honest = jumps.honest(reach)
        flips = [_differences(honest, jumps.decisions), _differences(honest, decisions)]
        moved = noiseless(evaluate, dtype, Jumps(honest))
    return {
        **{f"shift/{name}": _shift(plain[name], moved[name]) for name in plain},
        "flips": Tensor.from_values(np.array(flips), "int64"),
        "reach": Tensor.from_values(np.array(reach), "float64"),
    }


def _differences(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> int:
    return sum(int((a != b).sum()) for a, b in zip(first, second))


def _shift(before: Tensor, after: Tensor) -> Tensor:
    dtype = "float64" if before.dtype in FLOATS else "int64"
    with np.errstate(all="ignore"):
        shift = after.values().astype(dtype) - before.values().astype(dtype)
    return Tensor.from_values(np.where(np.isfinite(shift), shift, 0).reshape(before.data.shape), dtype)
