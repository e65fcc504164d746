"""Records and imposes the decisions at branch points, such as the sign at a ReLU or a max-pool's index.

Rounding flips a few decisions, and each flip moves a gradient far more than rounding itself does.
"""

from __future__ import annotations

import contextlib
import math
import re
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from goldmatrix.worker.dtypes import is_float8
from goldmatrix.worker.modes import Call, OperatorMode, has_memory, in_backward_pass
from goldmatrix.worker.reference.formulas import formula_of, is_fake_quantisation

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
_COMPARISONS = ("ge", "gt", "le", "lt")
# For an operator that rounds to steps: the value at which it jumps between two of its results.
_EDGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **dict.fromkeys(["round", "_to_copy"], lambda a, b: (a + b) / 2),
    "floor": torch.maximum,
    "ceil": torch.minimum,
    "trunc": lambda a, b: torch.where(a.abs() > b.abs(), a, b),
}


class Branches:
    """Records the decisions of one run, and replaces them with the ``imposed`` ones, if given."""

    def __init__(
        self,
        imposed: Sequence[Tensor] | None = None,
        only: Sequence[Tensor] | None = None,
        *,
        is_measured: bool = False,
    ) -> None:
        """``only`` has a mask for each branch point, if not all of its decisions are to be imposed.

        Set ``is_measured`` if this run is the baseline that noisy runs will be compared with.
        """
        self._is_measured = is_measured
        self.decisions: list[Tensor] = []  # for each branch point, before any is imposed
        self.flips_matter = False  # whether a flip could move an output
        self.flips = 0  # in all the noisy runs together
        self.has_choices = False  # some decision gives an index
        self.lost_track = False  # a run met other branch points than those with imposed decisions
        self._imposed, self._only = imposed, only
        self._nearest: list[float] = []  # the least distance to a tie
        self._gaps: list[Tensor] = []  # the distance to a tie, where another decision was imposed
        self._moves: list[list[Tensor]] = []  # how those gaps changed in each noisy run
        self._watched: list[Tensor] = []  # the values that each decision depends on
        self._drifts: list[list[float]] = []  # their largest change in each noisy run
        self._baseline, self._gain, self._site = self, 1.0, 0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Inside it, noisy runs make this baseline's decisions."""
        self._imposed, self.lost_track = self.decisions, False
        try:
            yield
        finally:
            self._imposed = None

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
        is_cast = name == "_to_copy" and is_float8(call.arguments.get("dtype")) and not is_float8(x.dtype)
        if is_cast or (name in _EDGES and name != "_to_copy" and not call.arguments.get("decimals")):
            return self._step(x.double() if x.dtype != torch.float64 else x.clone(), _EDGES[name], run())
        result = run()
        if name in _COMPARISONS and not call.written and not is_float8(x.dtype):
            self._compare(x - call.arguments["other"], result)
        elif pool := _POOL.fullmatch(name):
            rank = int(pool[1])
            self._select(x.flatten(-rank), -1, *result)
        elif name in _ROUTERS or (name in _SELECTORS and isinstance(result, tuple)):
            self.flips_matter |= name in _ROUTERS
            dim = call.with_defaults()["dim"]
            results = result if isinstance(result, tuple) else (None, result)
            if name == "topk" and not call.arguments.get("sorted", True) and x.dim():
                self._select_in_any_order(x, dim, *result)
            else:
                self._select(x.flatten() if dim is None or not x.dim() else x, dim or 0, *results)
        return result

    def _cross(self, x: Tensor, kink: float, compared: Tensor) -> None:
        """The backward pass reads the operand again, so the operand itself is put on the imposed side."""
        own = (compared - kink).sign().nan_to_num().to(torch.int8)
        sides = self._decide(own, lambda _: x, lambda *_: x - kink, lambda: x - kink)
        if sides is not None:
            step = max(1e-30, torch.finfo(x.dtype).tiny, abs(kink) * torch.finfo(x.dtype).eps)
            x.copy_(torch.where(own == sides, x, kink + step * sides.to(x.dtype)))

    def _compare(self, gaps: Tensor, result: Tensor) -> None:
        """A comparison decides a mask, such as that of torch.where."""
        self.flips_matter = True
        chosen = self._decide(result.clone(), lambda _: gaps, lambda *_: gaps, lambda: gaps)
        if chosen is not None:
            result.copy_(chosen)

    def _step(self, x: Tensor, edge: Callable[[Tensor, Tensor], Tensor], result: Tensor) -> Tensor:
        self.flips_matter = True
        own = result.double().nan_to_num()
        chosen = self._decide(own, lambda _: x, lambda a, b: x - edge(a, b))
        return result if chosen is None else result.copy_(torch.where(chosen == own, result.double(), chosen))

    def _select_in_any_order(self, x: Tensor, dim: int, values: Tensor, indices: Tensor) -> None:
        """Each kernel has an order of its own, so the decisions are those in the order of the values."""
        order = values.argsort(dim=dim, stable=True)
        own, chosen = values.gather(dim, order), indices.gather(dim, order)
        self._select(x, dim, own, chosen)
        values.scatter_(dim, order, own)
        indices.scatter_(dim, order, chosen)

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
        self,
        own: Tensor,
        watched: Callable[[Tensor], Tensor],
        gap: Callable[[Tensor, Tensor], Tensor],
        to_ties: Callable[[], Tensor] | None = None,
    ) -> Tensor | None:
        """The decisions to make instead, if any.

        ``watched`` gives the values behind a set of decisions, and ``gap`` how far apart two sets lie.
        ``to_ties`` gives each value's distance to its tie, where that is quick to find.
        """
        site, baseline = self._site, self._baseline
        self._site += 1
        if baseline is self:
            self.decisions.append(own.cpu())
            if self._is_measured:
                self._watched.append(watched(own).clone())
                self._drifts.append([])
                self._nearest.append(float(to_ties().abs().nan_to_num(math.inf).min()) if to_ties else 0.0)
        elif _has(baseline.decisions, site, own):
            baseline.flips += int((baseline.decisions[site] != own).sum())
            drift = (watched(baseline.decisions[site]) - baseline._watched[site]).abs()
            largest = float(drift.nan_to_num(0, 0).max()) if drift.numel() else 0.0
            baseline._drifts[site].append(largest / self._gain)
        else:
            baseline.flips += 1
        if self._imposed is None:
            return None
        if not (_has(self._imposed, site, own) and _has(baseline.decisions, site, own)):
            baseline.lost_track = True
            return None
        imposed, natural = self._imposed[site], baseline.decisions[site]
        if self._only is not None:
            imposed = torch.where(self._only[site], imposed, own)
        elif imposed is not natural:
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

    def is_near_tie(self, reach: Sequence[float]) -> bool:
        """If not, a replay could accept no flip."""
        return any(nearest < most for nearest, most in zip(self._nearest, reach))

    def explained(self, reach: Sequence[float], *, by_runs: bool) -> list[Tensor]:
        """For each branch point, a mask of the imposed flips that lie near enough to a tie for rounding.

        ``reach`` comes from the stored envelope. Today's noisy runs may narrow it, but never widen it.
        """
        assert self._imposed is not None
        if len(reach) != len(self.decisions):  # imported code makes other calls now
            reach = [max(reach)] * len(self.decisions)
        masks = []
        sites = zip(self.decisions, self._imposed, self._gaps, self._moves, reach)
        for own, imposed, gaps, moves, most in sites:
            within = gaps.abs() < most
            if by_runs:
                variance = torch.stack(moves or [gaps * 0]).square().mean(0)
                # Few runs can underestimate a gap's noise. A mask's -1e9 would skew a mean, but no quantile.
                known = variance[variance > 0]
                floor = known.kthvalue(1 + len(known) // 10).values if len(known) else 0.0
                within &= gaps.abs() < _DEVIATIONS * variance.clamp_min(floor).sqrt()
            flipped = own != imposed
            masks.append(flipped.masked_scatter(flipped, within))
        return masks


def _has(decisions: Sequence[Tensor], site: int, like: Tensor) -> bool:
    return site < len(decisions) and (decisions[site].shape, decisions[site].dtype) == (
        like.shape,
        like.dtype,
    )


class RecordingMode(OperatorMode):
    def __init__(self, branches: Branches) -> None:
        super().__init__()
        self._branches = branches

    def on_call(self, call: Call) -> Any:
        if is_fake_quantisation(call) and (formula := formula_of(call)):
            with self:  # this shows the kernel's decisions, but the case goes on with the kernel's own result
                formula()
        return self._branches.around(call, call.run)
