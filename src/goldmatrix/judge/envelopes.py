"""Chooses the envelope that judges a case, so that today's code never widens what was stored.

worker/envelope.py says what an envelope holds. Here, envelopes come in mappings by their keys.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from goldmatrix.protocol import Arithmetic
from goldmatrix.tensors import FLOATS, Tensor

if TYPE_CHECKING:
    from goldmatrix.tensors import Array, Tensors

    Envelopes = Mapping[str, Tensors]

Item = TypeVar("Item")

# Two measurements of the same code, on any two releases, lie within this factor of each other.
SAME_NOISE = 2.5
# An integer's sigma is at most this many times an honest result's error, or that of rare single steps.
_MOST_OVER_GOLDEN, _RARE_STEPS = 5, 0.25
# Past this share of an output, a sigma may make it inconclusive.
_MOST_OF_OUTPUT = 1 / 30


def envelope_among(envelopes: Mapping[str, Item], arithmetic: Arithmetic) -> Item | None:
    return _first(envelopes, [*arithmetic.keys, *arithmetic.rough_keys])


def is_complete(envelope: "Tensors") -> bool:
    """Method 1 kept nothing for the second look, and no limit for an integer that rounding can flip."""
    unbounded = (np.isinf(envelope[key].data).any() for key in envelope if key.startswith("sigma/"))
    return "reach" in envelope or not ("jumps" in envelope or any(unbounded))


def chosen(
    arithmetic: Arithmetic,
    stored: "Envelopes",
    computed: "Envelopes",
    may_limit: Callable[[str, Tensor], bool],
) -> "Tensors":
    """The stored envelope. A computed one supplies only what that lacks. Empty if there is neither.

    ``may_limit`` says whether a computed sigma may stand in where an output has no stored limit.
    """
    kept, fresh = _first(stored, arithmetic.keys), _first(computed, arithmetic.keys)
    if kept is not None and (fresh is None or arithmetic.key in stored or is_complete(kept)):
        return kept
    rough = _first(stored, arithmetic.rough_keys)
    if fresh is None:
        return rough if rough is not None else _first(computed, arithmetic.rough_keys) or {}
    fresh = _shrunk(fresh, growth(stored, computed))
    return {**(rough or {}), **fresh} if kept is None else _completed(kept, fresh, may_limit)


def growth(stored: "Envelopes", computed: "Envelopes") -> dict[str, float]:
    """The outputs that today's code makes noisier than the recorded code did, each with the factor."""
    found: dict[str, float] = {}
    for arithmetic in filter(None, map(Arithmetic.of_key, computed)):
        kept, fresh = _first(stored, arithmetic.keys), _first(computed, arithmetic.keys)
        if kept is None or fresh is None:
            continue
        for name, then in _parts(kept, "sigma").items():
            now = fresh.get(f"sigma/{name}")
            factor = _ratio(now.values(), then.values()) if now and _fit(now, then) else 0.0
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


def reach_of(envelope: "Tensors") -> list[float]:
    return envelope["reach"].values().tolist() if "reach" in envelope else []


def has_flips(envelope: "Tensors") -> bool:
    """Whether flips made its limits wider than those of a second look."""
    return bool(_parts(envelope, "steady"))


def after_second_look(envelope: "Tensors", look: "Tensors") -> "Tensors | None":
    """The limits without flips, and the look's shifts. None if the look accepted wider gaps than these."""
    if max(reach_of(look), default=0) > SAME_NOISE * max(reach_of(envelope), default=0):
        return None
    if "reach" in envelope and "reach" not in look:
        return None
    return {
        **envelope,
        **{f"sigma/{name}": part for name, part in _parts(envelope, "steady").items()},
        **{f"freedom/{name}": part for name, part in _parts(envelope, "steady-freedom").items()},
        **{f"shift/{name}": part for name, part in _parts(look, "shift").items()},
    }


def _first(envelopes: Mapping[str, Item], keys: list[str]) -> Item | None:
    return next((envelopes[key] for key in keys if key in envelopes), None)


def _parts(envelope: "Tensors", kind: str) -> dict[str, Tensor]:
    return {key.partition("/")[2]: envelope[key] for key in envelope if key.startswith(f"{kind}/")}


def _fit(first: Tensor, second: Tensor) -> bool:
    return first.data.shape == second.data.shape


def _ratio(now: "Array", then: "Array") -> float:
    both = (now > 0) & (then > 0) & np.isfinite(now) & np.isfinite(then)
    # Of integers, and of an output that was exact, what tells is how many elements can move at all.
    moving = np.count_nonzero(now) / (np.count_nonzero(then) + 1)
    if not both.any():
        return float(moving)
    unit = then[both].max()
    with np.errstate(over="ignore"):
        overall = np.linalg.norm(now[both] / unit) / np.linalg.norm(then[both] / unit)
        # The noise of a mask's -1e9 would hide the others' in the norm.
        return float(max(moving, overall, np.median(now[both] / then[both])))


def _shrunk(fresh: "Tensors", grown: Mapping[str, float]) -> "Tensors":
    """Without the noise that the recorded code didn't have. Code that has such noise may flip nothing."""
    shrunk = dict(fresh)
    for name, factor in grown.items():
        for key in {f"sigma/{name}", f"steady/{name}"} & fresh.keys():
            shrunk[key] = _like(fresh[key], np.nan_to_num(fresh[key].values(), posinf=0) / factor)
    if grown and "reach" in fresh:
        shrunk["reach"] = _like(fresh["reach"], np.zeros(fresh["reach"].data.size))
    return shrunk


def _completed(kept: "Tensors", fresh: "Tensors", may_limit: Callable[[str, Tensor], bool]) -> "Tensors":
    """No limit in it is wider than the one that ``kept`` has."""
    whole = {**{key: fresh[key] for key in ("jumps", "reach") if key in fresh}, **kept}
    for name, then in _parts(kept, "sigma").items():
        now = fresh.get(f"sigma/{name}")
        if not (now and _fit(now, then)):
            continue
        if (unbounded := np.isinf(then.values())).any():
            if not may_limit(name, now):
                continue
            if f"reshaped/{name}" in fresh:
                whole[f"reshaped/{name}"] = fresh[f"reshaped/{name}"]
            whole[f"sigma/{name}"] = _like(then, np.where(unbounded, now.values(), then.values()))
            whole[f"freedom/{name}"] = fresh[f"freedom/{name}"]
        if steady := fresh.get(f"steady/{name}"):
            whole[f"steady/{name}"] = _like(
                then, np.minimum(steady.values(), whole[f"sigma/{name}"].values())
            )
            whole[f"steady-freedom/{name}"] = fresh[f"steady-freedom/{name}"]
    return whole


def _like(model: Tensor, values: "Array") -> Tensor:
    return Tensor.from_values(values.reshape(model.data.shape), model.dtype)
