"""Chooses what a case's outputs are compared with, and under which limits."""

import dataclasses
from typing import NamedTuple

from goldmatrix.core.results import Against, CaseResult, Comparison, Produced
from goldmatrix.judge import envelopes
from goldmatrix.judge.evidence import Ending, Evidence, Expected
from goldmatrix.judge.outputs import Judge
from goldmatrix.portable.arithmetic import Arithmetic
from goldmatrix.portable.envelope import Envelope, Replay
from goldmatrix.portable.tensors import Tensor, Tensors


class Check(NamedTuple):
    """The comparison of the outputs with one golden or reference."""

    against: Against
    expected: Expected
    judge: Judge
    comparisons: list[Comparison]
    is_outdated: bool  # it was recorded for another form of the case

    @property
    def fails(self) -> bool:
        return any(comparison.fault for comparison in self.comparisons)


def envelope_of(evidence: Evidence, arithmetic: Arithmetic | None = None) -> Envelope:
    """For the cell's own arithmetic, unless another is given."""
    arithmetic = arithmetic or evidence.setting.policy.arithmetic_of(evidence.setting.target)

    if evidence.has_other_draws:
        return envelopes.for_other_draws(arithmetic, evidence.stored_envelopes, evidence.computed_envelopes)

    def is_credible(name: str, sigma: Tensor) -> bool:
        sides = (evidence.stored, evidence.computed, evidence.golden)
        stored, computed, golden = (side.tensors.get(name) if side else None for side in sides)
        return bool(stored and computed and envelopes.is_credible(sigma, stored, computed, golden))

    return envelopes.chosen(arithmetic, evidence.stored_envelopes, evidence.computed_envelopes, is_credible)


def replay_reach(evidence: Evidence, result: CaseResult) -> list[float]:
    """The gap to a tie that a branch replay may accept at each branch point; empty if none is needed.

    A replay is needed if flips made the limits wide, or if a flip that they don't allow for may be the fault.
    """
    run = evidence.run
    if isinstance(run, Ending) or run.second_look_fault:
        return []
    if replay := evidence.load_replay():
        return (replay.reach or []) if replay.is_trial and _passes_trial(evidence, run, replay) else []
    if "reference" not in result.evidence or result.verdict == "identical":
        return []
    if evidence.computed and not (evidence.stored and evidence.stored.is_current(run)):
        evidence = evidence.without_records()
    envelope = envelope_of(evidence)
    is_doubtful = bool(envelope.steady) or any(
        c.fault == "values" or c.is_unchecked for c in result.comparisons
    )
    return (envelope.reach or []) if is_doubtful else []


def _passes_trial(evidence: Evidence, run: Produced, replay: Replay) -> bool:
    trusting = dataclasses.replace(evidence, load_replay=lambda: dataclasses.replace(replay, is_trial=False))
    return not all(check.fails for check in checks_of(trusting, run) if check.against == "reference")


def changed_in_float64(evidence: Evidence, run: Produced) -> Check | None:
    """With other draws only today's reference can judge, so that must be the recorded one for its draws."""
    if not (evidence.has_other_draws and evidence.stored and evidence.control):
        return None
    setting, kept = evidence.setting, evidence.stored_envelopes
    envelope = envelopes.envelope_among(kept, setting.policy.arithmetic_of(setting.target))
    envelope = envelope or next((kept[key] for key in kept if Arithmetic.of_key(key)), Envelope())
    judge = Judge(setting.policy, setting.target, evidence.case_id, run.dtype, envelope)
    comparisons = judge.compare(evidence.control, evidence.stored.tensors, "reference")
    check = Check("reference", evidence.stored, judge, comparisons, not evidence.stored.is_current(run))
    return check if check.fails else None


def checks_of(evidence: Evidence, run: Produced) -> list[Check]:
    """Against the golden, and then against the one reference that decides."""
    golden, stored, computed = evidence.golden, evidence.stored, evidence.computed
    if evidence.has_other_draws and computed:
        return [_check(evidence, run, "reference", computed)]
    if evidence.golden_has_other_draws:
        golden = None
    reference = None
    # An edit may have changed the right answer, so today's reference can fail the case. It can't pass it.
    if computed and not (stored and stored.is_current(run)):
        reference = _check(evidence.without_records(), run, "reference", computed)
    if stored and not (reference and reference.fails):
        reference = _check(evidence, run, "reference", stored)
    if golden is None:
        return [reference] if reference else []
    if stored is None and not evidence.stored_envelopes:
        # No envelope is stored, and today's code must not set its own limits, so the fixed rule applies.
        check = _check(
            dataclasses.replace(evidence, computed_envelopes={}, load_replay=lambda: None),
            run,
            "golden",
            golden,
        )
        check = check._replace(is_outdated=check.is_outdated or run.has_reference)
    else:
        # A replay corrects the reference for the branches that the cell took. Without one, the golden.
        check = _check(
            dataclasses.replace(evidence, load_replay=lambda: None) if reference else evidence,
            run,
            "golden",
            golden,
        )
    is_shifted = reference and reference.judge.shifts and reference.expected is stored
    if is_shifted and stored and stored.digest == golden.reference:
        # Only the reference judges the values now, since the golden's run may have made other decisions.
        check = check._replace(comparisons=[c for c in check.comparisons if c.fault not in (None, "values")])
    return [check, reference] if reference else [check]


def _narrowing_golden(evidence: Evidence, run: Produced) -> Expected | None:
    """The golden, if its errors are those of the stored reference's case, and the run has other bits."""
    golden, stored = evidence.golden, evidence.stored
    if not (golden and stored and golden.reference == stored.digest):
        return None
    return None if golden.knows(run) or evidence.golden_has_other_draws else golden


def _check(evidence: Evidence, run: Produced, against: Against, expected: Expected) -> Check:
    setting, replay = evidence.setting, evidence.load_replay()
    narrowing = _narrowing_golden(evidence, run) if expected is evidence.stored else None

    def under(envelope: Envelope, shifts: Tensors, outputs: Tensors) -> Check:
        judge = Judge(setting.policy, setting.target, evidence.case_id, run.dtype, envelope, shifts)
        # Limits that flips have widened stay wide: a golden that had no flip says nothing about them.
        if narrowing and (shifts or not envelope.steady):
            judge = dataclasses.replace(judge, golden=narrowing.tensors)
        comparisons = judge.compare(outputs, expected.tensors, against)
        return Check(against, expected, judge, comparisons, not expected.is_current(run))

    envelope, rerun = envelope_of(evidence), evidence.rerun_outputs
    if replay and (tighter := envelopes.after_replay(envelope, replay)) is not None:
        check = under(tighter, replay.shifts, evidence.outputs)
        if replay.is_trial and not check.fails:
            return under(envelope, {}, evidence.outputs)
        # If the rerun passes and the first run fails, the rerun may have taken other branches.
        if not (check.fails and rerun is not None and not under(tighter, replay.shifts, rerun).fails):
            return check
    return under(envelope, {}, evidence.outputs)
