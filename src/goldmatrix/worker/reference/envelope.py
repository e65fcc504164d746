"""Measures an envelope: the spread of float64 runs that imitate the rounding of the case's dtype."""

from __future__ import annotations

import itertools
from typing import Any, Callable, ContextManager, Iterator

import numpy as np

from goldmatrix.portable import tensors
from goldmatrix.portable.arithmetic import Arithmetic
from goldmatrix.portable.envelope import Envelope
from goldmatrix.portable.tensors import Tensors
from goldmatrix.worker.lockstep import Anyone
from goldmatrix.worker.progress import PROGRESS
from goldmatrix.worker.reference.branches import Branches
from goldmatrix.worker.reference.cache import EnvelopeCache
from goldmatrix.worker.reference.deviations import RUNS, Deviations
from goldmatrix.worker.reference.noise import Noise
from goldmatrix.worker.reference.screening import Screen

Evaluate = Callable[[ContextManager[None]], Tensors]

# A case that reads this many values gets fewer runs. The mean over its many elements makes up for that.
_HEAVY_VALUES, _HEAVY_RUNS = 1 << 23, 6
# Normal noise seldom flips an integer output, so it also gets runs with noise as large as a float's limit.
_AMPLIFIED_RUNS, _AMPLIFIED_GAIN = 16, 10.0
_SKETCH_RUNS = 2
# The numbers of runs after which outputs are screened.
_SCREENED_AFTER = (1, 2, 3, 5, 8)


class NoisyRuns:
    """Noisy runs of one case. ``branches`` records their decisions, and may impose others."""

    def __init__(
        self,
        evaluate: Evaluate,
        dtype: str,
        branches: Branches,
        anyone: Anyone = bool,
        *,
        signed: bool = False,
    ) -> None:
        self.evaluate, self.dtype, self.branches, self.anyone = evaluate, dtype, branches, anyone
        self.consulted: dict[str, Any] = {}  # the last arithmetic's fields that the runs read
        self.tails = 0.0  # of the last run
        self._noiseless = Noise(dtype, Arithmetic(), seed=0, gain=0, branches=branches, signed=signed)
        self.baseline = evaluate(self._noiseless.applied())  # the same operators, without noise
        self.rounds = anyone(self._noiseless.values_read)  # a case that only moves values needs no run
        self.count = _HEAVY_RUNS if anyone(self._noiseless.values_read > _HEAVY_VALUES) else RUNS

    @property
    def signature(self) -> str:
        """The digest of all that the baseline computed, if it was ``signed``."""
        return f"{self.dtype} {self._noiseless.signature.hexdigest()} {tensors.digest(self.baseline)}"

    def measure(
        self, arithmetic: Arithmetic, on_run: Callable[[], None] = lambda: None
    ) -> dict[str, Deviations]:
        self.consulted, outputs = {}, self.no_deviations()
        if not self.rounds:
            return outputs
        integers = {name: output for name, output in outputs.items() if not output.is_float}
        if self.anyone(integers):
            for sample in itertools.islice(self.samples(arithmetic, _AMPLIFIED_GAIN), _AMPLIFIED_RUNS):
                for name, output in integers.items():
                    output.add_moves(sample.get(name))
        if self.anyone(any(output.is_float or output.is_moved_integer for output in outputs.values())):
            for _ in itertools.islice(self.adding_to(outputs, arithmetic), self.count):
                on_run()
        return outputs

    def no_deviations(self) -> dict[str, Deviations]:
        return {name: Deviations(y, self.dtype, self._noiseless.mixing) for name, y in self.baseline.items()}

    def adding_to(self, outputs: dict[str, Deviations], arithmetic: Arithmetic) -> Iterator[int]:
        """Makes one run for each step, and yields how many it has made."""
        for count, sample in enumerate(self.samples(arithmetic, 1.0), 1):
            for name, output in outputs.items():
                output.add(sample.get(name))
            yield count

    def samples(self, arithmetic: Arithmetic, gain: float) -> Iterator[Tensors]:
        for seed in itertools.count():
            noise = Noise(self.dtype, arithmetic, seed, gain, self.branches.for_noisy_run(gain))
            sample = self.evaluate(noise.applied())
            self.consulted.update(noise.consulted)
            self.tails = noise.tails
            yield sample


class Measurement:
    """The envelopes of one case. Arithmetics that treat it alike share one."""

    def __init__(
        self, evaluate: Evaluate, dtype: str, anyone: Anyone = bool, cache: EnvelopeCache | None = None
    ) -> None:
        self._runs = NoisyRuns(evaluate, dtype, Branches(is_measured=True), anyone, signed=bool(cache))
        self.baseline, self._anyone, self._cache = self._runs.baseline, anyone, cache
        self._measured: list[tuple[dict[str, Any], Envelope]] = []
        self.planned, self._made = 0, 0  # the envelopes to expect, if progress is reported, and their runs

    def envelope(self, arithmetic: Arithmetic) -> Envelope:
        return self._once(arithmetic.key, arithmetic, self._envelope)

    def sketch(self, arithmetic: Arithmetic) -> Envelope:
        """A guess at the envelope. It tells what another arithmetic would do, and gives no verdict."""
        return self._once(arithmetic.sketch_key, arithmetic, self._sketch)

    def bound(self, arithmetic: Arithmetic, screen: Screen) -> dict[str, Envelope]:
        """Limits that the envelope's can only exceed, and that the screened outputs pass, with a sketch.

        It is empty if a few runs leave them in doubt.
        """
        runs, outputs = self._runs, self._runs.no_deviations()
        if not runs.rounds:
            return {}
        if self._anyone(not all(output.is_float for output in outputs.values())):
            return {}  # an integer needs all of its runs to show whether it moves
        with runs.branches.held():
            for count in itertools.islice(runs.adding_to(outputs, arithmetic), min(runs.count, 8)):
                self._advance()
                if count not in _SCREENED_AFTER:
                    continue
                sketch = {name: output.sketch() for name, output in outputs.items()}
                bound = {name: output.bound(runs.count) for name, output in outputs.items()}
                is_vague = any(o.is_reshaped for o in outputs.values()) or screen.is_vague(sketch)
                if self._anyone(is_vague):
                    break
                if not self._anyone(not screen.passes(bound)):
                    return {arithmetic.bound_key: Envelope(bound), arithmetic.sketch_key: Envelope(sketch)}
                if count > 1 and self._anyone(not screen.passes(sketch)):
                    break  # more runs would hardly help
        return {}

    def _once(self, key: str, arithmetic: Arithmetic, measure: Callable[[Arithmetic], Envelope]) -> Envelope:
        envelope = next(
            (e for used, e in self._measured if used.items() <= arithmetic._asdict().items()), None
        )
        cache = self._cache if self._runs.rounds else None
        key = f"{key} {self._runs.signature}" if cache else ""
        kept = cache.get(key) if cache else None
        if not self._anyone(kept is None) and kept is not None:
            return kept
        if self._anyone(envelope is None) or envelope is None:
            envelope = measure(arithmetic)
            self._measured.append((self._runs.consulted, envelope))
        if cache:
            cache.put(key, envelope)
        return envelope

    def _advance(self) -> None:
        self._made += 1
        if self.planned:
            PROGRESS.report(self._made / max(self._made + 1, self.planned * self._runs.count))

    def _sketch(self, arithmetic: Arithmetic) -> Envelope:
        self._runs.consulted, outputs = {}, self._runs.no_deviations()
        for _ in itertools.islice(self._runs.adding_to(outputs, arithmetic), _SKETCH_RUNS):
            self._advance()
        return Envelope({name: output.sketch() for name, output in outputs.items()})

    def _envelope(self, arithmetic: Arithmetic) -> Envelope:
        runs, branches, anyone = self._runs, self._runs.branches, self._anyone
        branches.take_reach()
        outputs = runs.measure(arithmetic, self._advance)
        flips, reach = branches.flips, branches.take_reach()
        may_choose = branches.has_choices and any(output.is_moved_integer for output in outputs.values())
        can_replay = anyone((branches.flips_matter or may_choose) and (flips or branches.is_near_tie(reach)))
        steady: dict[str, Deviations] = {}
        if anyone(flips) and can_replay:
            self.planned += bool(self.planned)
            with branches.held():
                steady = runs.measure(arithmetic, self._advance)
            # Rounding can change which operators the case calls, and then no decision can be imposed.
            if anyone(branches.lost_track):
                steady = {}
            else:
                reach = branches.take_reach()

        wide, narrow = {}, {}
        for name, output in outputs.items():
            wide[name] = output.summary()._replace(tails=runs.tails)
            sigma = wide[name].sigma.data
            if name in steady and (tight := steady[name].summary()).sigma.data.tobytes() != sigma.tobytes():
                narrow[name] = tight._replace(tails=runs.tails)
            if output.is_moved_integer and branches.has_choices and flips:
                # A nearby index is not a nearly right answer, so only a branch replay can judge these.
                is_index = output.moved & ~steady[name].moved if name in steady else output.moved
                sigma[is_index.reshape(sigma.shape)] = np.inf
        return Envelope(
            spreads=wide,
            reshaped=frozenset(name for name, output in outputs.items() if output.is_reshaped),
            flips=flips if can_replay else None,
            reach=reach if can_replay else None,
            steady=narrow,
        )
