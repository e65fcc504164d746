"""Records and imposes the decisions at branch points, such as the sign at a ReLU or a max-pool's index.

Rounding flips a few decisions, and each flip moves a gradient far more than rounding itself does.
"""

from __future__ import annotations

import math
import re
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from goldmatrix.worker.modes import Call, OperatorMode, has_memory, in_backward_pass

# Where an operator or its slope is discontinuous: a value, or the name of the argument that holds it.
_KINKS: dict[str, tuple[float | str, ...]] = {
    **dict.fromkeys(["abs", "elu", "leaky_relu", "_prelu_kernel", "relu"], (0.0,)),
    **dict.fromkeys(["clamp", "clamp_max", "clamp_min"], ("min", "max")),
    **dict.fromkeys(["hardsigmoid", "hardswish"], (-3.0, 3.0)),
    "hardtanh": ("min_val", "max_val"),
    "threshold": ("threshold",),
}
# A decision may flip if its value is within this many standard deviations of a tie.
_DEVIATIONS = 10
_POOL = re.compile(r"(?:adaptive_)?max_pool(\d)d(?:_with_indices)?")
# Their indices are used, for instance to route a token, so a flip changes the forward pass too.
_ROUTERS = ("argmax", "argmin", "sort", "topk")
# These give an index beside each value, if they are given a dimension.
_SELECTORS = ("cummax", "cummin", "kthvalue", "max", "median", "min", "nanmedian")


class Branches:
    """Records the decisions of one run, and replaces them with the ``imposed`` ones, if given."""

    def __init__(self, imposed: Sequence[Tensor] | None = None, *, is_measured: bool = False) -> None:
        """Set ``is_measured`` if this run is the baseline that noisy runs will be compared with."""
        self._is_measured = is_measured
        self.decisions: list[Tensor] = []  # for each branch point, before any is imposed
        self.flips_matter = False  # whether a flip could move an output
        self.flips = 0  # in all the noisy runs together
        self.has_choices = False  # some decision gives an index
        self._imposed = imposed
        self._gaps: list[Tensor] = []  # the distance to a tie, where another decision was imposed
        self._moves: list[list[Tensor]] = []  # how those gaps changed in each noisy run
        self._watched: list[Tensor] = []  # the values that each decision depends on
        self._drifts: list[list[float]] = []  # their largest change in each noisy run
        self._baseline, self._gain, self._site = self, 1.0, 0

    def for_noisy_run(self, gain: float) -> Branches:
        """A recorder that adds what it sees in a noisy run to this baseline."""
        other = Branches(self._imposed)
        other._baseline, other._gain = self, gain
        return other

    def around(self, call: Call, run: Callable[[], Any]) -> Any:
        name, x = call.name, call.arguments.get("self")
        self.flips_matter |= self._site > 0 and in_backward_pass()
        if not (isinstance(x, Tensor) and x.is_floating_point() and has_memory(x) and x.numel()):
            return run()
        for kink in _KINKS.get(name, ()):
            at = call.arguments.get(kink) if isinstance(kink, str) else kink
            if isinstance(at, (int, float)) and 0 not in x.stride():
                # hardtanh compares half-precision values in float32. The others round the kink instead.
                self._cross(x, at, x.float() if name == "hardtanh" and x.element_size() < 4 else x)
        result = run()
        if pool := _POOL.fullmatch(name):
            rank = int(pool[1])
            self._select(x.flatten(-rank), -1, *result)
        elif name in _ROUTERS or (name in _SELECTORS and isinstance(result, tuple)):
            self.flips_matter |= name in _ROUTERS
            dim = call.with_defaults()["dim"]
            results = result if isinstance(result, tuple) else (None, result)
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
        site, baseline = self._site, self._baseline
        self._site += 1
        if baseline is self:
            self.decisions.append(own.cpu())
            if self._is_measured:
                self._watched.append(watched(own).clone())
                self._drifts.append([])
        elif site < len(baseline.decisions) and baseline.decisions[site].shape == own.shape:
            baseline.flips += int((baseline.decisions[site] != own).sum())
            drift = (watched(baseline.decisions[site]) - baseline._watched[site]).abs()
            largest = float(drift.nan_to_num(0, 0).max()) if drift.numel() else 0.0
            baseline._drifts[site].append(largest / self._gain)
        else:
            baseline.flips += 1
        if self._imposed is None:
            return None
        imposed, natural = self._imposed[site], baseline.decisions[site]
        gaps = gap(natural, imposed)[natural != imposed].double()
        if baseline is self:
            self._gaps.append(gaps)
            self._moves.append([])
        else:
            baseline._moves[site].append((gaps - baseline._gaps[site]) / self._gain)
        return None if own.equal(imposed) else imposed

    def take_reach(self) -> list[float]:
        """For each branch point, how far from a tie rounding can still flip it. Resets the statistics."""
        reach = [_DEVIATIONS * math.hypot(*drifts) / math.sqrt(len(drifts) or 1) for drifts in self._drifts]
        self.flips, self._drifts = 0, [[] for _ in self._drifts]
        return reach

    def accepted(self, reach: Sequence[float]) -> list[Tensor]:
        """The imposed decisions, without the flips that are too far from a tie for rounding to explain.

        ``reach`` comes from the stored envelope. Today's noisy runs may narrow it, but never widen it.
        """
        assert self._imposed is not None
        if len(reach) != len(self.decisions):  # imported code makes other calls now
            reach = [max(reach)] * len(self.decisions)
        kept = []
        sites = zip(self.decisions, self._imposed, self._gaps, self._moves, reach)
        for own, imposed, gaps, moves, most in sites:
            variance = torch.stack(moves or [gaps * 0]).square().mean(0)
            # Few runs can underestimate a gap's noise. The floor is a quantile: a mask's -1e9 skews a mean.
            known = variance[variance > 0]
            floor = known.kthvalue(1 + len(known) // 10).values if len(known) else 0.0
            within = gaps.abs() < (_DEVIATIONS * variance.clamp_min(floor).sqrt()).clamp_max(most)
            flipped = own != imposed
            kept.append(own.masked_scatter(flipped, torch.where(within, imposed[flipped], own[flipped])))
        return kept


class RecordingMode(OperatorMode):
    def __init__(self, branches: Branches) -> None:
        super().__init__()
        self._branches = branches

    def on_call(self, call: Call) -> Any:
        return self._branches.around(call, call.run)
