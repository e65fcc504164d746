"""The decisions at which a result jumps: which side of a ReLU's zero, which value of a max-pool's window.

Rounding flips a few of them, and each flip moves a gradient far more than rounding does.
"""

from __future__ import annotations

import math
import re
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from goldmatrix.worker.modes import Call, OperatorMode, has_memory, in_backward_pass
from goldmatrix.worker.reference.operators import name_of

# The values, or the arguments that hold them, at which an operator or its slope jumps.
_KINKS: dict[str, tuple[float | str, ...]] = {
    **dict.fromkeys(["abs", "elu", "leaky_relu", "_prelu_kernel", "relu"], (0.0,)),
    **dict.fromkeys(["clamp", "clamp_max", "clamp_min"], ("min", "max")),
    **dict.fromkeys(["hardsigmoid", "hardswish"], (-3.0, 3.0)),
    "hardtanh": ("min_val", "max_val"),
    "threshold": ("threshold",),
}
# Standard deviations of its own rounding by which a value may miss a tie, and still flip.
_DEVIATIONS = 10
_POOL = re.compile(r"(?:adaptive_)?max_pool(\d)d(?:_with_indices)?")
# What these choose is used as such, for instance to route a token, so the forward pass jumps too.
_ROUTERS = ("argmax", "argmin", "sort", "topk")
# These give an index beside each value, if they are given a dimension.
_SELECTORS = ("cummax", "cummin", "kthvalue", "max", "median", "min", "nanmedian")


class Branches:
    """Follows the decisions of one run, and makes the ``imposed`` ones in their place."""

    def __init__(self, imposed: Sequence[Tensor] | None = None, *, is_measured: bool = False) -> None:
        """``is_measured`` if noisy runs will follow this one."""
        self._is_measured = is_measured
        self.decisions: list[Tensor] = []  # that the run's own values lead to
        self.matter = False  # a flip could move an output
        self.flips = 0  # of the noisy runs that follow this one, at any gain
        self.has_choices = False  # some decision gives an index
        self._imposed = imposed
        self._gaps: list[Tensor] = []  # how far from a tie, where another decision was imposed
        self._moves: list[list[Tensor]] = []  # of those gaps, in each noisy run
        self._watched: list[Tensor] = []  # the values on which each decision turns
        self._drifts: list[list[float]] = []  # their largest move, in each noisy run
        self._centre, self._gain, self._site = self, 1.0, 0

    def follower(self, gain: float) -> Branches:
        """For a noisy run of the same case. What it sees is added to this one."""
        other = Branches(self._imposed)
        other._centre, other._gain = self, gain
        return other

    def around(self, call: Call, run: Callable[[], Any]) -> Any:
        name, x = name_of(call.operator), call.arguments.get("self")
        self.matter |= self._site > 0 and in_backward_pass()
        if not (isinstance(x, Tensor) and x.is_floating_point() and has_memory(x) and x.numel()):
            return run()
        for kink in _KINKS.get(name, ()):
            at = call.arguments.get(kink) if isinstance(kink, str) else kink
            if isinstance(at, (int, float)) and 0 not in x.stride():
                # Its kernels compare halves in float32. The others round the kink to the half dtype.
                self._cross(x, at, x.float() if name == "hardtanh" and x.element_size() < 4 else x)
        result = run()
        if pool := _POOL.fullmatch(name):
            rank = int(pool[1])
            self._select(x.flatten(-rank), -1, *result)
        elif name in _ROUTERS or (name in _SELECTORS and isinstance(result, tuple)):
            self.matter |= name in _ROUTERS
            dim, results = (
                call.with_defaults()["dim"],
                result if isinstance(result, tuple) else (None, result),
            )
            self._select(x.flatten() if dim is None or not x.dim() else x, dim or 0, *results)
        return result

    def _cross(self, x: Tensor, kink: float, compared: Tensor) -> None:
        """The backward pass reads the operand again, so the operand itself is put on the imposed side."""
        own = (compared - kink).sign().nan_to_num().to(torch.int8)
        sides = self._decide(own, lambda _: x, lambda *_: x - kink)
        if sides is not None:
            step = max(1e-30, torch.finfo(x.dtype).tiny, abs(kink) * torch.finfo(x.dtype).eps)
            x.copy_(torch.where(own == sides, x, kink + step * sides.to(x.dtype)))

    def _select(self, x: Tensor, dim: int, values: Tensor | None, indices: Tensor) -> None:
        shape = list(x.shape)
        shape[dim] = -1
        self.has_choices = True
        chosen = self._decide(
            indices.reshape(shape).clone(),
            lambda picked: x.gather(dim, picked),
            lambda a, b: x.gather(dim, a) - x.gather(dim, b),
        )
        if chosen is not None:
            indices.copy_(chosen.view(indices.shape))
            if values is not None:
                values.copy_(x.gather(dim, chosen).view(values.shape))

    def _decide(
        self, own: Tensor, watched: Callable[[Tensor], Tensor], gap: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor | None:
        """The decisions to make instead, if any.

        ``watched`` gives the values behind a set of decisions, and ``gap`` how far apart two sets lie.
        """
        site, centre = self._site, self._centre
        self._site += 1
        if centre is self:
            self.decisions.append(own.cpu())
            if self._is_measured:
                self._watched.append(watched(own).clone())
                self._drifts.append([])
        elif site < len(centre.decisions) and centre.decisions[site].shape == own.shape:
            centre.flips += int((centre.decisions[site] != own).sum())
            drift = (watched(centre.decisions[site]) - centre._watched[site]).abs()
            centre._drifts[site].append(
                float(drift.nan_to_num(0, 0).max()) / self._gain if drift.numel() else 0.0
            )
        else:
            centre.flips += 1
        if self._imposed is None:
            return None
        imposed, natural = self._imposed[site], centre.decisions[site]
        gaps = gap(natural, imposed)[natural != imposed].double()
        if centre is self:
            self._gaps.append(gaps)
            self._moves.append([])
        else:
            centre._moves[site].append((gaps - centre._gaps[site]) / self._gain)
        return None if own.equal(imposed) else imposed

    def take_reach(self) -> list[float]:
        """For each decision, the widest gap to a tie that rounding can bridge. The count starts anew."""
        reach = [_DEVIATIONS * math.hypot(*drifts) / math.sqrt(len(drifts) or 1) for drifts in self._drifts]
        self.flips, self._drifts = 0, [[] for _ in self._drifts]
        return reach

    def honest(self, reach: Sequence[float]) -> list[Tensor]:
        """The imposed decisions, less the flips whose gap rounding can't bridge.

        ``reach`` is from the recorded code. The noise of these runs may only narrow it.
        """
        assert self._imposed is not None
        if len(reach) != len(self.decisions):  # imported code makes other calls now
            reach = [max(reach)] * len(self.decisions)
        kept = []
        for own, imposed, gaps, moves, most in zip(
            self.decisions, self._imposed, self._gaps, self._moves, reach
        ):
            variance = torch.stack(moves or [gaps * 0]).square().mean(0)
            # So few runs can miss the noise of one gap. The mean would lend it that of a mask's -1e9.
            known = variance[variance > 0]
            floor = known.kthvalue(1 + len(known) // 10).values if len(known) else 0.0
            within = gaps.abs() < (_DEVIATIONS * variance.clamp_min(floor).sqrt()).clamp_max(most)
            flipped = own != imposed
            kept.append(own.masked_scatter(flipped, torch.where(within, imposed[flipped], own[flipped])))
        return kept


class Following(OperatorMode):
    """Lets ``jumps`` see a run that is otherwise left alone."""

    def __init__(self, jumps: Branches) -> None:
        super().__init__()
        self._jumps = jumps

    def on_call(self, call: Call) -> Any:
        return self._jumps.around(call, call.run)
