"""An envelope: how far rounding alone can move each element of a case's outputs.

The worker measures it in worker/reference, and the judge turns it into limits. Both exchange and store it as
named tensors. Locks pin the digests of those, so their names and dtypes must not change.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, Sequence

import numpy as np

from goldmatrix.portable.tensors import Tensor, Tensors


class Spread(NamedTuple):
    """How one output varied over float64 runs that imitate the rounding of the case's dtype."""

    # Each element's standard deviation. It is infinite where rounding can give any value, as at a near tie.
    sigma: Tensor
    freedom: float  # the number of independent errors in the output
    # How many times an element's usual limit a correct outlier may need. Zero if the errors are about normal,
    # which lets a golden narrow that limit.
    tails: float = 1.0


class RoughSpread(NamedTuple):
    """How one output varied when only the inputs were rounded. It stands in where there can be no Spread."""

    moved: Tensor
    bits: int | None  # of float32's significand, the fewest that the case's operators may keep


@dataclass(frozen=True)
class Envelope:
    """For one case under one arithmetic, by output. An empty one is false.

    The last three fields are for a case with branch points: operators such as ReLU, max or topk, at which a
    rounding error can flip a decision, and move an output much further than rounding does.
    """

    spreads: dict[str, Spread] = field(default_factory=dict)
    rough: dict[str, RoughSpread] = field(default_factory=dict)
    reshaped: frozenset[str] = frozenset()  # rounding can change their shapes, as that of x[x > 0]
    flips: int | None = None  # how many decisions the noisy runs flipped
    reach: list[float] | None = None  # for each branch point, the widest gap to a tie that rounding bridges
    steady: dict[str, Spread] = field(default_factory=dict)  # from runs without flips, where that is narrower

    def __bool__(self) -> bool:
        return bool(self.spreads or self.rough) or self.flips is not None

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = {f"reshaped/{name}": _tensor(True, "bool") for name in self.reshaped}
        for name, (sigma, freedom, tails) in self.spreads.items():
            if tails != 1:
                tensors[f"tails/{name}"] = _tensor(tails, "float32")
            tensors.update({f"sigma/{name}": sigma, f"freedom/{name}": _tensor(freedom, "float32")})
        for name, (sigma, freedom, _) in self.steady.items():
            tensors.update({f"steady/{name}": sigma, f"steady-freedom/{name}": _tensor(freedom, "float32")})
        for name, (moved, bits) in self.rough.items():
            tensors[f"moved/{name}"] = moved
            if bits is not None:
                tensors[f"bits/{name}"] = _tensor(bits, "int64")
        if self.flips is not None:
            tensors["jumps"] = _tensor(self.flips, "int64")
        if self.reach is not None:
            tensors["reach"] = _tensor(self.reach, "float64")
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Envelope:
        def spreads(sigma: str, freedom: str) -> dict[str, Spread]:
            parts = _by_output(tensors, sigma).items()
            return {
                n: Spread(part, float(tensors[f"{freedom}/{n}"].data), tails.get(n, 1.0)) for n, part in parts
            }

        tails = {name: float(part.data) for name, part in _by_output(tensors, "tails").items()}
        bits = {name: int(part.data) for name, part in _by_output(tensors, "bits").items()}
        return cls(
            spreads=spreads("sigma", "freedom"),
            rough={name: RoughSpread(m, bits.get(name)) for name, m in _by_output(tensors, "moved").items()},
            reshaped=frozenset(_by_output(tensors, "reshaped")),
            flips=int(tensors["jumps"].data) if "jumps" in tensors else None,
            reach=_reach(tensors),
            steady=spreads("steady", "steady-freedom"),
        )


@dataclass(frozen=True)
class Replay:
    """The result of a branch replay: the case in float64, with the decisions that the judged run made.

    It holds no limit, since the code under test must not set its own.
    """

    shifts: dict[str, Tensor]  # by output: how far the accepted flips move the reference
    accepted: int = 0  # flips that rounding can explain
    refused: int = 0
    reach: list[float] | None = None  # that it was allowed
    is_trial: bool = False  # it accepted flips by their reach alone, so it can only confirm a failure

    def to_tensors(self) -> dict[str, Tensor]:
        return {
            **{f"shift/{name}": shift for name, shift in self.shifts.items()},
            "flips": _tensor([self.accepted, self.refused], "int64"),
            "reach": _tensor(self.reach, "float64"),
            "trial": _tensor(self.is_trial, "bool"),
        }

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Replay:
        accepted, refused = tensors["flips"].data.tolist()
        is_trial = "trial" in tensors and bool(tensors["trial"].data)
        return cls(_by_output(tensors, "shift"), accepted, refused, _reach(tensors), is_trial)


def of_all_ranks(each: Sequence[Tensors]) -> dict[str, Tensor]:
    """Joins the ranks' envelopes, or their replays. An output ``y`` of rank 1 becomes ``rank1.y``."""
    joined = {
        name.replace("/", f"/rank{rank}.", 1): tensor
        for rank, tensors in enumerate(each)
        for name, tensor in tensors.items()
    }
    for name in joined.keys() & {"jumps", "flips"}:
        joined[name] = _tensor(sum(tensors[name].data for tensors in each), "int64")
    if "reach" in joined:
        reaches = [_reach(tensors) or [0.0] for tensors in each]
        are_alike = len(set(map(len, reaches))) == 1
        joined["reach"] = _tensor(np.max(reaches, 0) if are_alike else [max(map(max, reaches))], "float64")
    return joined


def _by_output(tensors: Tensors, kind: str) -> dict[str, Tensor]:
    return {key.partition("/")[2]: tensors[key] for key in tensors if key.startswith(f"{kind}/")}


def _reach(tensors: Tensors) -> list[float] | None:
    return tensors["reach"].values().tolist() if "reach" in tensors else None


def _tensor(value: object, dtype: str) -> Tensor:
    return Tensor.from_values(np.array(value), dtype)
