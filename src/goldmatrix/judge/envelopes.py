"""Chooses the envelope that judges a case, so that today's code never widens a stored limit.

Envelopes come in mappings by their keys, and may be loaded only when they are looked up.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from goldmatrix.portable.arithmetic import Arithmetic
from goldmatrix.portable.envelope import Envelope, Replay, RoughSpread, Spread
from goldmatrix.portable.tensors import FLOATS, Array, Tensor

Envelopes = Mapping[str, Envelope]
Item = TypeVar("Item")

# Two measurements of the same code, on any two releases, lie within this factor of each other.
SAME_NOISE = 2.5
# An integer's sigma is at most this many times a correct result's error, or that of rare single steps.
_MOST_OVER_GOLDEN, _RARE_STEPS = 5, 0.25
# A sigma above this share of its output can make the output inconclusive.
_MOST_OF_OUTPUT = 1 / 30
# The noise of an output with fewer elements may grow by this further factor, from other random values alone.
_ENOUGH_ELEMENTS, _CHANCE_OF_FEW = 16, 3


def envelope_among(envelopes: Mapping[str, Item], arithmetic: Arithmetic) -> Item | None:
    return _first(envelopes, [*arithmetic.keys, *arithmetic.rough_keys])


def is_complete(envelope: Envelope) -> bool:
    """Method 1 stored nothing for a branch replay, and no limit for an integer that rounding can change."""
    unbounded = (np.isinf(spread.sigma.data).any() for spread in envelope.spreads.values())
    return envelope.reach is not None or not (envelope.flips is not None or any(unbounded))


def chosen(
    arithmetic: Arithmetic, stored: Envelopes, computed: Envelopes, may_limit: Callable[[str, Tensor], bool]
) -> Envelope:
    """The stored envelope. A computed one supplies only what that lacks. Empty if there is neither.

    ``may_limit`` says whether a computed sigma may stand in where an output has no stored limit.
    """
    kept = _first(stored, arithmetic.keys)
    if kept is not None and (arithmetic.key in stored or is_complete(kept)):
        return kept
    fresh = _first(computed, arithmetic.keys)
    if fresh is None and not stored and arithmetic.bound_key in computed:
        return computed[arithmetic.bound_key]
    if fresh is None:
        found = envelope_among(stored, arithmetic)
        return found if found is not None else _first(computed, arithmetic.rough_keys) or Envelope()
    fresh = _shrunk(fresh, growth(stored, computed))
    if kept is not None:
        return _completed(kept, fresh, may_limit)
    rough = _first(stored, arithmetic.rough_keys) or Envelope()
    return replace(fresh, rough=rough.rough | fresh.rough)


def for_other_draws(arithmetic: Arithmetic, stored: Envelopes, computed: Envelopes) -> Envelope:
    """A stored envelope doesn't fit other random values, but it shows if the code has become noisier."""
    long = _long(computed)
    factors = {
        n: factor / (1 if n in long else _CHANCE_OF_FEW) for n, factor in growth(stored, computed).items()
    }
    grown = {name: factor for name, factor in factors.items() if factor > SAME_NOISE}
    return _shrunk(chosen(arithmetic, {}, computed, lambda *_: False), grown)


def between_runs(arithmetic: Arithmetic, first: Envelopes, second: Envelopes) -> Envelope:
    """For two runs that have only computed envelopes: the narrower one, so neither sets its own limit."""
    sides = [_first(side, [*arithmetic.keys, arithmetic.sketch_key]) for side in (first, second)]
    whole = [side for side, own in zip(sides, (first, second), strict=True) if own.keys() & arithmetic.keys]
    if sides[0] and sides[1]:
        a, b = ({arithmetic.key: side} for side in (sides[0], sides[1]))
        for narrow, wide in ((a, b), (b, a)):
            if growth(narrow, wide).keys() & (
                narrow[arithmetic.key].spreads if len(whole) == 2 else _long(a)
            ):
                return narrow[arithmetic.key]
        return next(filter(None, whole), None) or _wider(sides[0], sides[1])
    found = sides[0] or sides[1] or envelope_among(first, arithmetic) or envelope_among(second, arithmetic)
    if found and any(
        arithmetic.bound_key in own and not side for side, own in zip(sides, (first, second), strict=True)
    ):
        # One run was right to its last digits, with no noisy run. Then the fixed rule holds for both.
        still = {name: _with_sigma(s, np.zeros(s.sigma.data.size)).sigma for name, s in found.spreads.items()}
        return replace(
            found, rough={name: RoughSpread(moved, None) for name, moved in still.items()} | found.rough
        )
    return found or Envelope()


def _long(envelopes: Envelopes) -> set[str]:
    """The outputs that have enough elements for their noise to be the same in any two measurements."""
    spreads = (item for key in envelopes for item in envelopes[key].spreads.items())
    return {name for name, spread in spreads if spread.sigma.data.size >= _ENOUGH_ELEMENTS}


def _wider(first: Envelope, second: Envelope) -> Envelope:
    shared = {
        n: s
        for n, s in second.spreads.items()
        if n in first.spreads and _fit(s.sigma, first.spreads[n].sigma)
    }
    sigmas = {n: np.maximum(s.sigma.values(), first.spreads[n].sigma.values()) for n, s in shared.items()}
    return Envelope(
        first.spreads | {name: _with_sigma(shared[name], sigma) for name, sigma in sigmas.items()}
    )


def growth(stored: Envelopes, computed: Envelopes) -> dict[str, float]:
    """The outputs that today's code makes noisier than the recorded code did, each with the factor."""
    found: dict[str, float] = {}
    for arithmetic in filter(None, map(Arithmetic.of_key, computed)):
        kept, fresh = _first(stored, arithmetic.keys), _first(computed, arithmetic.keys)
        if kept is None or fresh is None:
            continue
        for name, (then, *_) in kept.spreads.items():
            now = fresh.spreads.get(name)
            factor = _ratio(now.sigma.values(), then.values()) if now and _fit(now.sigma, then) else 0.0
            if factor > SAME_NOISE:
                found[name] = max(factor, found.get(name, 0.0))
    return found


def is_credible(sigma: Tensor, stored: Tensor, computed: Tensor, golden: Tensor | None) -> bool:
    """Whether today's ``sigma`` may limit an output that has no stored limit."""
    if not (_fit(stored, computed) and _fit(stored, sigma)):
        return False
    right, spread = stored.values().astype(np.float64), sigma.values()
    if np.isclose(right, computed.values(), 1e-5, 0, equal_nan=True).mean() < 0.95:
        return False
    bounded = np.isfinite(spread)
    if stored.dtype in FLOATS or not bounded.any():
        return True
    # The golden's own error shows how noisy the recorded code was.
    has_golden = golden is not None and _fit(golden, stored)
    most = (golden.values() - right) * _MOST_OVER_GOLDEN if golden and has_golden else right * _MOST_OF_OUTPUT
    return bool(np.square(spread[bounded]).mean() <= max(np.square(most[bounded]).mean(), _RARE_STEPS**2))


def after_replay(envelope: Envelope, replay: Replay) -> Envelope | None:
    """The limits that leave no room for flips. None if the replay was allowed wider gaps than these."""
    if max(replay.reach or [0]) > SAME_NOISE * max(envelope.reach or [0]):
        return None
    if envelope.reach is not None and replay.reach is None:
        return None
    return replace(envelope, spreads=envelope.spreads | envelope.steady)


def _first(envelopes: Mapping[str, Item], keys: list[str]) -> Item | None:
    return next((envelopes[key] for key in keys if key in envelopes), None)


def _fit(first: Tensor, second: Tensor) -> bool:
    return first.data.shape == second.data.shape


def _ratio(now: Array, then: Array) -> float:
    both = (now > 0) & (then > 0) & np.isfinite(now) & np.isfinite(then)
    # For integers, and for an output that was exact, the measure is how many elements can move at all.
    moving = np.count_nonzero(now) / (np.count_nonzero(then) + 1)
    if not both.any():
        return float(moving)
    unit = then[both].max()
    with np.errstate(over="ignore"):
        overall = np.linalg.norm(now[both] / unit) / np.linalg.norm(then[both] / unit)
        # The median too, because in the norm the noise of a mask's -1e9 hides that of the other elements.
        return float(max(moving, overall, np.median(now[both] / then[both])))


def _shrunk(fresh: Envelope, grown: Mapping[str, float]) -> Envelope:
    """Takes out the noise that the recorded code didn't have. Code with such noise is allowed no flips."""

    def narrowed(spreads: dict[str, Spread]) -> dict[str, Spread]:
        sigmas = {n: np.nan_to_num(spreads[n].sigma.values(), posinf=0) for n in spreads.keys() & grown}
        return spreads | {n: _with_sigma(spreads[n], sigma / grown[n]) for n, sigma in sigmas.items()}

    reach = [0.0] * len(fresh.reach) if grown and fresh.reach else fresh.reach
    return replace(fresh, spreads=narrowed(fresh.spreads), steady=narrowed(fresh.steady), reach=reach)


def _completed(kept: Envelope, fresh: Envelope, may_limit: Callable[[str, Tensor], bool]) -> Envelope:
    """An envelope of method 1, with what it lacks taken from ``fresh``. No limit becomes wider."""
    spreads, steady, reshaped = dict(kept.spreads), {}, kept.reshaped
    for name, then in kept.spreads.items():
        now = fresh.spreads.get(name)
        if not (now and _fit(now.sigma, then.sigma)):
            continue
        if (unbounded := np.isinf(then.sigma.values())).any():
            if not may_limit(name, now.sigma):
                continue
            reshaped |= fresh.reshaped & {name}
            filled = np.where(unbounded, now.sigma.values(), then.sigma.values())
            spreads[name] = _with_sigma(then, filled)._replace(freedom=now.freedom)
        if tight := fresh.steady.get(name):
            capped = np.minimum(tight.sigma.values(), spreads[name].sigma.values())
            steady[name] = _with_sigma(then, capped)._replace(freedom=tight.freedom)
    flips = fresh.flips if kept.flips is None else kept.flips
    return Envelope(spreads, kept.rough, reshaped, flips, fresh.reach, steady)


def _with_sigma(spread: Spread, values: Array) -> Spread:
    return spread._replace(
        sigma=Tensor.from_values(values.reshape(spread.sigma.data.shape), spread.sigma.dtype)
    )
