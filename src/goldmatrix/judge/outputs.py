"""Compares all the outputs of one case with a golden or a reference, each under its own tolerance."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from goldmatrix.core.cell import Target
from goldmatrix.core.results import Against, Comparison, Difference
from goldmatrix.judge.compare import compare, mismatch
from goldmatrix.judge.difference import difference
from goldmatrix.judge.narrowing import narrowed
from goldmatrix.judge.tolerance import Derived, Fixed, Tolerance, rms_of
from goldmatrix.judge.tolerances_yaml import Policy, Rule
from goldmatrix.portable.envelope import Envelope
from goldmatrix.portable.tensors import FLOATS, Tensor, Tensors


@dataclass(frozen=True)
class Judge:
    """The policy, as it applies to one case on one target."""

    policy: Policy
    target: Target
    case_id: str
    dtype: str
    envelope: Envelope  # empty if there is none
    shifts: Tensors = field(default_factory=dict)  # from a branch replay
    golden: Tensors = field(default_factory=dict)  # its errors narrow the limits of the reference

    def compare(self, outputs: Tensors, expected: Tensors, against: Against) -> list[Comparison]:
        comparisons = [
            Comparison(output=n, against=against, fault="missing") for n in expected if n not in outputs
        ]
        for name, actual in outputs.items():
            if name not in expected:
                comparisons.append(Comparison(output=name, against=against, fault="extra"))
            elif different := mismatch(name, actual, expected[name], against):
                comparisons.append(different)
            else:
                wanted = self._expected(name, expected[name])
                weakest = self.policy.limits.inconclusive
                each = [
                    compare(name, actual, wanted, against, tolerance, weakest)
                    for tolerance in self._tolerances(name, actual, wanted, against)
                ]
                comparisons.append(next((c for c in each if c.fault), each[0]))
        for c in comparisons:
            # Where rounding can change the shape, elements of the same index need not belong together.
            if c.fault in ("values", "shape") and c.output in self.envelope.reshaped:
                c.fault, c.is_unchecked = None, True
        return sorted(comparisons, key=lambda comparison: comparison.output)

    def difference(self, outputs: Tensors, expected: Tensors, comparison: Comparison) -> Difference:
        """The kind of difference behind one of the comparisons that ``compare`` gave."""
        if comparison.found or comparison.fault not in (None, "values", "nonfinite"):
            return Difference(kind="structure")
        name, actual = comparison.output, outputs[comparison.output]
        wanted = self._expected(name, expected[name])
        tolerances = self._tolerances(name, actual, wanted, comparison.against)
        used = next(t for t in tolerances if t.name == comparison.tolerance)
        return difference(actual, wanted, comparison, used)

    def _expected(self, name: str, recorded: Tensor) -> Tensor:
        """After a branch replay: the reference as it would be with the run's own decisions."""
        shift = self.shifts.get(name)
        if shift is None or shift.data.shape != recorded.data.shape:
            return recorded
        return Tensor.from_values((recorded.values() + shift.values()).reshape(shift.data.shape), shift.dtype)

    def _tolerances(
        self, name: str, actual: Tensor, expected: Tensor, against: Against
    ) -> Iterator[Tolerance]:
        """There are two only where a stored rough envelope caps a computed one."""
        if rule := self.policy.override_for(self.target, self.case_id, name, actual.dtype):
            yield Fixed(rule, actual.dtype, rms_of(expected, actual.dtype) if rule.rms else 0.0, "override")
            return
        widening = math.sqrt(2) if against == "golden" else 1.0
        spread, rough = self.envelope.spreads.get(name), self.envelope.rough.get(name)
        if spread and spread.sigma.data.shape != actual.data.shape:
            spread = None
        moved = rough.moved if rough and rough.moved.data.shape == actual.data.shape else None
        if spread:
            derived = Derived(spread, actual.dtype, self.dtype, self.policy.limits, widening)
            golden = self.golden.get(name)
            if golden and actual.dtype in FLOATS and not mismatch(name, actual, golden, "golden"):
                derived = narrowed(derived, actual, golden, expected, self.policy.arithmetic_of(self.target))
            yield derived
        elif actual.dtype not in FLOATS:
            yield Fixed(Rule(), actual.dtype, 0.0, "exact")
        if actual.dtype in FLOATS and (moved or not spread):
            has_products = rough is None or rough.bits is None or rough.bits < FLOATS["float32"].bits
            rule, bias = self.policy.fixed_for(
                self.target, self.dtype, actual.dtype, has_products=has_products
            )
            scale, factor = rms_of(expected, actual.dtype), self.policy.limits.element * widening
            yield Fixed(rule, actual.dtype, scale, "fixed", moved=moved, moved_factor=factor, bias=bias)


def sensitivity_of(comparisons: Sequence[Comparison]) -> float | None:
    """The smallest relative error that would fail in whichever output it arose."""
    best: dict[str, float] = {}
    for c in comparisons:
        if c.sensitivity is not None:
            best[c.output] = min(c.sensitivity, best.get(c.output, math.inf))
    return max(best.values(), default=None)
