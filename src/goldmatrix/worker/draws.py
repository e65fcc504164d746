"""Records the values that a case draws from torch's generator, and gives them to its float64 runs.

One seed gives other values on another device, dtype or release, so a reference can't draw its own.
It needs torch 2.0.
"""

from __future__ import annotations

import collections
import math
from typing import Any, Callable, ContextManager, Iterable, NamedTuple, Sequence

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes

from goldmatrix.portable import tensors
from goldmatrix.portable.tensors import FLOATS, Tensor, Tensors
from goldmatrix.worker.cases.decorator import InvariantError
from goldmatrix.worker.cases.outputs import capture
from goldmatrix.worker.evaluation import UnsupportedError
from goldmatrix.worker.lockstep import Anyone
from goldmatrix.worker.modes import Call, OperatorMode, has_memory

_RRELU = "rrelu_with_noise"
_MASKS = ("bernoulli", "native_dropout")
# The odds of these are computed by the case.
_CHOICES = ("binomial", "multinomial", "poisson", "_sample_dirichlet", "_standard_gamma", _RRELU)
_DRAWS = (
    *("cauchy", "exponential", "geometric", "log_normal", "normal", "uniform", "random", "randperm"),
    *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", *_MASKS, *_CHOICES),
)
# The share of a mask's elements that are set must lie within this many standard deviations of its odds.
_DEVIATIONS = 8
_MANY = 256


class _Draws(OperatorMode):
    """Names each draw by its kind, shape and options, and by how many like it came before."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: collections.Counter[str] = collections.Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            return super().__torch_dispatch__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))

    def _name(self, call: Call, drawn: torch.Tensor) -> str:
        given = call.with_defaults()
        options = [_odds(call)] if call.name in _MASKS else given.values()
        numbers = [f"{value:.6f}" for value in options if type(value) in (int, float)]
        kind = f"{'mask' if call.name in _MASKS else call.name}({','.join(numbers)}){list(drawn.shape)}"
        self._counts[kind] += 1
        return f"{kind}#{self._counts[kind]}"


class Recording(_Draws):
    def __init__(self, *, draws_twice: bool = False) -> None:
        super().__init__()
        self._draws_twice = draws_twice
        self._values: dict[str, Tensor] = {}
        self._storages: dict[str, StorageWeakRef] = {}
        self.choices: set[str] = set()
        self.fillings: set[str] = set()  # the draws that may be a module's first weights
        self.hidden = ""  # an operator that draws inside a GPU's kernel

    def without(self, replaced: Iterable[torch.Tensor]) -> dict[str, Tensor]:
        """The draws so far, but for those that filled the weights that t.module threw away."""
        unused = {StorageWeakRef(tensor.untyped_storage()) for tensor in replaced if has_memory(tensor)}
        return {name: values for name, values in self._values.items() if self._storages[name] not in unused}

    def on_call(self, call: Call) -> Any:
        result = call.run()
        if (drawn := _drawn(call, result)) is None:
            drops = call.arguments.get("dropout_p") or (
                call.arguments.get("train") and call.arguments.get("dropout")
            )
            if drops:
                self.hidden = call.name
            return result
        if self._draws_twice:
            return call.run()
        name = self._name(call, drawn)
        with _disable_current_modes():
            values = drawn.detach().cpu()
            if _is_scaled(call):
                mean, deviation = (torch.as_tensor(call.with_defaults()[n]).cpu() for n in ("mean", "std"))
                values = ((values.double() - mean) / deviation).nan_to_num(0, 0, 0)
            if call.name in _MASKS:
                values = values != 0
                _require_fair(values, _odds(call))
            (self._values[name],) = capture(values).values()
        self._storages[name] = StorageWeakRef(drawn.untyped_storage())
        if call.name in ("normal", "uniform") and call.written:
            self.fillings.add(name)
        if call.name in _CHOICES or (call.name in _MASKS and _odds(call) is None):
            self.choices.add(name)
        return result


class Replaying(_Draws):
    """Enter it inside the other modes, so that it meets none of their own draws."""

    def __init__(self, recorded: Tensors) -> None:
        super().__init__()
        self._recorded = recorded
        self.unused = {name for name in recorded if "#" in name}

    def on_call(self, call: Call) -> Any:
        x = call.arguments["self"].clone() if call.name == _RRELU else None
        result = call.run()
        if (drawn := _drawn(call, result)) is None or (name := self._name(call, drawn)) not in self._recorded:
            return result
        self.unused.discard(name)
        with _disable_current_modes():
            parts = torch.view_as_real(drawn) if drawn.is_complex() else drawn
            parts.copy_(torch.from_numpy(self._recorded[name].values().copy()).view(parts.shape))
        if _is_scaled(call):
            return drawn.mul_(call.with_defaults()["std"]).add_(call.with_defaults()["mean"])
        if x is not None:
            return result.copy_(x * drawn)
        if call.name == "native_dropout":
            return call.arguments["input"] * drawn / (_odds(call) or 1), drawn
        return result


class Rerun(NamedTuple):
    """One more run of a case, from the generator's same state."""

    outputs: Tensors
    generators: list[torch.Tensor]  # their states at the end
    replaced: Iterable[torch.Tensor] = ()  # the weights that t.module threw away


class Recorded(NamedTuple):
    values: dict[str, Tensor]  # the draws that the outputs depend on
    generators: list[torch.Tensor]  # their states after the run that made them
    are_the_outputs: bool = False  # the outputs are nothing but those, or samples
    has_samples: bool = False  # some were drawn with odds that the case computed


def recorded(rerun: Callable[[ContextManager[Any]], Rerun], anyone: Anyone = bool) -> Recorded:
    recording = Recording()
    outputs, generators, replaced = rerun(recording)
    values = recording.without(replaced)
    if anyone(recording.hidden):
        raise UnsupportedError(
            f"it applies dropout inside the fused kernel {recording.hidden}, which doesn't show its mask"
        )
    if not anyone(values):
        return Recorded({}, generators)
    # A layer that was only copied leaves unused weights. A small mask may just come out the same twice.
    are_weights = values.keys() <= recording.fillings and sum(y.data.size for y in values.values()) >= _MANY
    if not anyone(values and not are_weights) and not anyone(
        tensors.digest(rerun(Recording(draws_twice=True)).outputs) != tensors.digest(outputs)
    ):
        return Recorded({}, generators)
    drawn = {value.data.tobytes() for value in values.values()}
    computed = [y for y in outputs.values() if y.data.tobytes() not in drawn]
    if has_samples := anyone(recording.choices & values.keys()):
        computed = [y for y in computed if y.dtype in FLOATS]
    return Recorded(values, generators, not anyone(computed), has_samples)


def are_equal(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    """For the states of generators."""
    return all(map(torch.equal, first, second))


def _drawn(call: Call, result: Any) -> torch.Tensor | None:
    if call.name not in _DRAWS or (call.name == "native_dropout" and call.arguments.get("train") is False):
        return None
    if call.name == _RRELU:
        return call.arguments["noise"] if call.arguments.get("training") else None
    drawn: torch.Tensor = result[1] if call.name == "native_dropout" else result
    return drawn if has_memory(drawn) and drawn.numel() else None


def _odds(call: Call) -> float | None:
    """The chance that an element of a mask is set. None if each element has its own."""
    odds = call.with_defaults().get("p")
    if not isinstance(odds, float):
        return None
    return 1 - odds if call.name == "native_dropout" else odds


def _is_scaled(call: Call) -> bool:
    """Whether computed tensors scale the draw. The reference must then use its own."""
    return call.name == "normal" and any(
        isinstance(call.arguments.get(n), torch.Tensor) for n in ("mean", "std")
    )


def _require_fair(mask: torch.Tensor, odds: float | None) -> None:
    """A reference that is given the mask can't notice that it drops too much."""
    count, kept = mask.numel(), int(mask.sum())
    if odds is not None:
        # The last term is for generators that compare in half precision.
        allowed = _DEVIATIONS * (math.sqrt(count * odds * (1 - odds)) + 1) + count * 2.0**-8
        if abs(kept - count * odds) > allowed:
            raise InvariantError(
                f"a random mask should keep {odds:.1%} of its elements, but kept {kept / count:.1%}"
            )
