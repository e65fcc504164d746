"""Checks what a sampler draws against its distribution: support, quantiles, moments and independence."""

from __future__ import annotations

import math
from statistics import NormalDist
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import torch

from goldmatrix import Context, invariants
from goldmatrix.portable.tensors import FLOATS

DRAWS = 1 << 20
# By Chernoff's bound, a count is this surprising with a chance below exp(-32), about 1e-14.
_MOST_SURPRISE = 32
_MOST_STANDARD_ERRORS = 9
_LAGS = (1, 8, 16, DRAWS // 2)  # a vector's halves, the next vector, and another thread
ALL_FLOATS = ("float32", "bfloat16", "float16", "float64")


class Sampler(NamedTuple):
    name: str
    draw: Callable[[torch.Tensor], torch.Tensor]  # gets an empty tensor of the size, dtype and device
    cdf: Callable[[float], float]
    points: Sequence[float]  # at which it is checked. They reach from one tail to the other.
    support: tuple[float, float] = (-math.inf, math.inf)
    moments: tuple[float, ...] = ()  # the means of x and of x²
    dtypes: Sequence[str] = ALL_FLOATS
    is_discrete: bool = False
    grid: float = 0.0  # if it draws on an even grid over a range, the width of that range

    def check(self, t: Context) -> None:
        dtype = str(t.dtype).replace("torch.", "")
        drawn = self.draw(torch.empty(DRAWS, dtype=t.dtype, device=t.device))
        x = drawn.cpu().double().numpy().ravel()
        step = 0.0 if self.is_discrete else 2 * FLOATS[dtype].roundoff
        outside = ~((x >= self.support[0]) & (x <= self.support[1]))
        invariants.require(not outside.any(), f"it drew {x[outside][:1]}, outside of {self.support}")
        invariants.require(not self.is_discrete or (x == np.floor(x)).all(), "it drew a fraction")
        for point in self.points:
            blur, count = step * max(abs(point), self.grid), int((x <= point).sum())
            least, most = self.cdf(point - blur), self.cdf(point + blur)
            is_low = count < len(x) / 2
            found, wanted = (n if is_low else len(x) - n for n in (count, round(len(x) * self.cdf(point))))
            invariants.require(
                _surprise(count, len(x), least, most) < _MOST_SURPRISE,
                f"its {'tail' if wanted < len(x) / 100 else 'distribution'} is wrong: {found:,} of "
                f"{len(x):,} draws lie {'up to' if is_low else 'above'} {point:g}, "
                f"where about {wanted:,} should",
            )
        for power, wanted_mean in enumerate(self.moments, 1):
            y = x**power
            rounding = power * step * max(float(np.abs(y).mean()), self.grid**power)
            invariants.require(
                abs(y.mean() - wanted_mean) <= _MOST_STANDARD_ERRORS * y.std() / math.sqrt(len(y)) + rounding,
                f"its moment {power} is {y.mean():.6g}, and should be {wanted_mean:.6g}",
            )
        above = (x > self.points[len(self.points) // 2]) * 1.0
        above = (above - above.mean()) / above.std()
        for lag in _LAGS:
            products = above[lag:] * above[:-lag]
            invariants.require(
                abs(products.mean()) * math.sqrt(len(products)) <= _MOST_STANDARD_ERRORS,
                f"draws that are {lag:,} apart have a correlation of {products.mean():.2g}",
            )


def _surprise(count: int, total: int, least: float, most: float) -> float:
    """How unlikely the count is for the nearest chance in the range: its Kullback-Leibler divergence."""
    share = count / total
    chance = min(max(share, least), most)
    pairs = [(a, b) for a, b in ((share, chance), (1 - share, 1 - chance)) if a]
    return total * sum(a * math.log(a / b) if b else math.inf for a, b in pairs)


def _by_mass(mass: Callable[[int], float]) -> Callable[[float], float]:
    return lambda x: min(1.0, sum(map(mass, range(math.floor(x) + 1))))


def _poisson(name: str, rate: float, points: Sequence[int]) -> Sampler:
    cdf = _by_mass(lambda k: math.exp(k * math.log(rate) - rate - math.lgamma(k + 1)))
    moments = rate, rate + rate**2
    return Sampler(
        name, lambda x: torch.poisson(x.fill_(rate)), cdf, points, (0, math.inf), moments, is_discrete=True
    )


def _two_classes_of_many(x: Any) -> Any:
    """Without replacement it takes another algorithm. The first of two draws follows the weights."""
    weights = torch.arange(1, 5, device=x.device).to(x.dtype).expand(len(x), 4).contiguous()
    return torch.multinomial(weights, 2)[:, 0]


def _uniform(low: float, high: float) -> Callable[[float], float]:
    return lambda x: min(1.0, max(0.0, (x - low) / (high - low)))


_SIGMAS = (-3.6, -2.5, -1, 0, 1, 2.5, 3.6)
_SHARES = (0.001, 0.1, 0.5, 0.9, 0.999)
_POSITIVE = (0, math.inf)
_WIDE = ("float32", "float64")
_CLASSES: dict[str, Any] = {
    "cdf": _by_mass(lambda k: (k + 1) / 10),
    "points": (0, 1, 2),
    "support": (0, 3),
    "moments": (2, 5),
    "is_discrete": True,
}
_COIN: dict[str, Any] = {"points": [0], "support": (0, 1), "is_discrete": True}

SAMPLERS = [
    Sampler("randn", torch.randn_like, NormalDist().cdf, _SIGMAS, moments=(0, 1)),
    Sampler(
        "normal_strided",  # a tensor with gaps takes a scalar kernel
        lambda x: x.new_empty(len(x), 2)[:, 0].normal_(1, 2),
        NormalDist(1, 2).cdf,
        [1 + 2 * sigmas for sigmas in _SIGMAS],
        moments=(1, 5),
    ),
    Sampler(
        "normal_of_tensors",
        lambda x: torch.normal(torch.zeros_like(x), x.fill_(2)),
        NormalDist(0, 2).cdf,
        [2 * sigmas for sigmas in _SIGMAS],
        moments=(0, 4),
    ),
    Sampler("rand", torch.rand_like, _uniform(0, 1), _SHARES, (0, 1 - 2.0**-53), (1 / 2, 1 / 3), grid=1),
    Sampler(
        "uniform",
        lambda x: x.uniform_(-2, 2),
        _uniform(-2, 2),
        [4 * share - 2 for share in _SHARES],
        (-2, 2),
        (0, 4 / 3),
        grid=4,
    ),
    Sampler(
        "exponential",
        lambda x: x.exponential_(2),
        lambda x: -math.expm1(-2 * x),
        (0.0002, 0.05, 0.35, 2, 4.2),
        _POSITIVE,
        (1 / 2, 1 / 2),
    ),
    Sampler(
        "log_normal",
        lambda x: x.log_normal_(0, 0.5),
        lambda x: NormalDist(0, 0.5).cdf(math.log(x)),
        [math.exp(sigmas / 2) for sigmas in _SIGMAS],
        _POSITIVE,
        (math.exp(1 / 8),),
    ),
    Sampler("cauchy", lambda x: x.cauchy_(), lambda x: 0.5 + math.atan(x) / math.pi, (-1000, -3, 0, 3, 1000)),
    Sampler(
        "gamma",
        lambda x: torch._standard_gamma(x.fill_(2)),
        lambda x: 1 - (1 + x) * math.exp(-x),
        (0.03, 0.5, 1.7, 5, 11),
        _POSITIVE,
        (2, 6),
        _WIDE,
    ),
    Sampler(
        "dirichlet",
        lambda x: torch._sample_dirichlet(x.new_full([len(x), 2], 2))[:, 0],
        lambda x: x * x * (3 - 2 * x),
        (0.01, 0.2, 0.5, 0.8, 0.99),
        (0, 1),
        (0.5, 0.3),
        _WIDE,
    ),
    Sampler("bernoulli", lambda x: x.bernoulli_(0.3), lambda _: 0.7, **_COIN),
    Sampler("bernoulli_rare", lambda x: torch.bernoulli(x.fill_(2.0**-11)), lambda _: 1 - 2.0**-11, **_COIN),
    Sampler("dropout", lambda x: torch.nn.functional.dropout(x.fill_(0.5), 0.5), lambda _: 0.5, **_COIN),
    Sampler(
        "geometric",
        lambda x: x.geometric_(0.25),
        lambda x: 1 - 0.75 ** math.floor(x),
        (1, 2, 3, 10, 29),
        (1, math.inf),
        (4, 28),
        is_discrete=True,
    ),
    _poisson("poisson", 3, (0, 1, 3, 6, 10)),
    _poisson("poisson_large", 40, (20, 32, 40, 48, 63)),  # from a rate of 10 on, it takes another algorithm
    Sampler(
        "binomial",
        lambda x: torch.binomial(torch.full_like(x, 100), x.fill_(0.25)),
        _by_mass(lambda k: math.comb(100, k) * 0.25**k * 0.75 ** (100 - k)),
        (11, 20, 25, 30, 41),
        (0, 100),
        (25, 643.75),
        _WIDE,
        is_discrete=True,
    ),
    Sampler(
        "randint",
        lambda x: torch.randint_like(x, 100),
        lambda x: (x + 1) / 100,
        (0, 27, 49, 63, 98),
        (0, 99),
        (49.5, 3283.5),
        ("int64", "int32", "uint8", "float32", "bfloat16"),
        is_discrete=True,
    ),
    Sampler(
        "randperm",
        # The classes in a shuffled list are independent enough, and their counts are exact.
        lambda x: torch.randperm(len(x), dtype=x.dtype, device=x.device) >> 18,
        lambda x: (x + 1) / 4,
        (0, 1, 2),
        (0, 3),
        dtypes=["int64"],
        is_discrete=True,
    ),
    Sampler(
        "multinomial",
        lambda x: torch.multinomial(torch.arange(1, 5, device=x.device).to(x.dtype), len(x), True),
        dtypes=_WIDE,
        **_CLASSES,
    ),
    Sampler("multinomial_distinct", _two_classes_of_many, dtypes=_WIDE, **_CLASSES),
]
