"""The one place that gives a verdict. A case passes only on evidence that a wrong result would contradict."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from goldmatrix.core import sentences
from goldmatrix.core.cell import changes, numbers
from goldmatrix.core.results import Against, CaseResult, Comparison, Produced, Verdict
from goldmatrix.judge import envelopes, reasons
from goldmatrix.judge.evidence import Ending, Evidence, Expected, Stack
from goldmatrix.judge.known_issues import Failure
from goldmatrix.judge.outputs import Judge, sensitivity_of
from goldmatrix.portable.arithmetic import Arithmetic
from goldmatrix.portable.envelope import Envelope, Replay
from goldmatrix.portable.protocol import INVARIANTS_OUTPUT
from goldmatrix.portable.tensors import Tensor, Tensors

_MOST_DESCRIBED = 3


class _Check(NamedTuple):
    """The comparison of the outputs with one golden or reference."""

    against: Against
    expected: Expected
    judge: Judge
    comparisons: list[Comparison]
    is_outdated: bool  # it was recorded for another form of the case

    @property
    def fails(self) -> bool:
        return any(comparison.fault for comparison in self.comparisons)


def verdict(evidence: Evidence, *, thorough: bool = False) -> CaseResult:
    """``thorough`` compares known bits too, and gives every comparison its kind of difference."""
    run = evidence.run
    if isinstance(run, Ending):
        result = _of_ending(evidence, run)
        failures = (
            [Failure(result.ended, message=run.message)] if result.verdict in ("error", "failed") else []
        )
    else:
        result = _of_outputs(evidence, run, thorough)
        failures = _failures(result.comparisons) if result.verdict == "failed" else []
    if failures:
        cover = evidence.setting.issues.cover(evidence.case_id, failures)
        result.known_issues = cover.expecting
        result.notes += cover.notes
        if cover.reason:
            result.notes.insert(0, result.reason)
            result.verdict, result.reason = "known", cover.reason
    return result


def verdict_of_odd_node(alone: CaseResult, node: str, peers: Sequence[str], runs: int) -> CaseResult:
    """For a case that passed by itself, on a node that never gives the bits of the nodes like it."""
    changed = {
        "verdict": "failed",
        "reason": f"in {runs} runs, {node} never gave the bits of {sentences.some(peers)}",
        "evidence": [*alone.evidence, "invariants"],
        "notes": [f"By itself it was {alone.verdict}: {alone.reason or 'its bits are known'}.", *alone.notes],
    }
    return alone.model_copy(update=changed)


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
    return not all(check.fails for check in _checks(trusting, run) if check.against == "reference")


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


def _of_ending(evidence: Evidence, ending: Ending) -> CaseResult:
    golden, stack = evidence.golden, evidence.setting.stack
    result = CaseResult(id=evidence.case_id, verdict="error", reason=ending.message, has_golden=bool(golden))
    result.ended = ending.status
    if ending.status == "invariant":
        result.verdict, result.evidence = "failed", ["invariants"]
    elif ending.status == "gone":
        recorded = golden or evidence.stored
        if recorded and _release(stack) < _release(recorded.stack):
            # A suite may declare a case only for the releases that can run it.
            result.verdict, result.ended = "skipped", ""
            result.reason = "it was recorded with a later torch, and its suite doesn't declare it on this one"
        else:
            result.verdict, result.reason = "stale", "it was recorded, but its suite no longer has it"
    elif ending.status == "no-kernel" and golden and () < _release(golden.stack) <= _release(stack):
        result.ended = "raised"
        result.notes.append(f"torch {golden.stack['torch']} had this kernel when it recorded the golden.")
    elif ending.status in ("skipped", "no-kernel"):
        if ending.status == "no-kernel":
            result.reason = f"this build has no such kernel: {ending.message.rpartition('Error: ')[2]}"
        if golden and stack and _software(stack) in map(_software, golden.stacks):
            result.verdict, result.ended = "stale", "skipped"
            result.reason = f"this stack ran it when it was recorded, and now skips it: {result.reason}"
        else:
            result.verdict, result.ended = "skipped", ""
    return result


def _of_outputs(evidence: Evidence, run: Produced, thorough: bool) -> CaseResult:
    golden = evidence.golden
    result = CaseResult(id=evidence.case_id, verdict="identical", has_golden=bool(golden), produced=run)
    if evidence.is_settled and not thorough:
        result.evidence, result.margin, result.sensitivity = ["golden"], 0.0, 0.0
    elif (recorded := golden or evidence.stored) and recorded.inputs != run.inputs:
        result.verdict = "stale"
        result.reason = (
            f"its inputs have changed since its {'golden' if golden else 'reference'} was recorded"
        )
        result.notes = [reasons.INPUTS_WITHOUT_EDIT] if recorded.source == run.source else []
    else:
        if evidence.stored and evidence.stored.inputs != run.inputs:  # another target has recorded an edit
            evidence = dataclasses.replace(evidence, stored=None, stored_envelopes={})
        if evidence.has_other_draws and not (evidence.control and evidence.computed):
            result.verdict, result.reason = "unproved", reasons.no_control(run)
        elif changed := _changed_in_float64(evidence, run):
            result.verdict = "stale" if changed.is_outdated else "failed"
            result.evidence, result.comparisons = ["reference"], changed.comparisons
            result.reason, result.notes = sentences.faults(changed.comparisons), [reasons.CHANGED_IN_FLOAT64]
            result.margin = max(comparison.severity for comparison in changed.comparisons)
        elif checks := _checks(evidence, run):
            _conclude(result, evidence, run, checks)
            _describe(evidence, checks, thorough)
        else:
            _without_comparison(result, evidence, run)
    if run.blank and result.verdict not in ("failed", "stale", "error"):
        result.verdict, result.reason, result.notes = "unproved", reasons.blank(run.blank), []
    return result


def _changed_in_float64(evidence: Evidence, run: Produced) -> _Check | None:
    """With other draws only today's reference can judge, so that must be the recorded one for its draws."""
    if not (evidence.has_other_draws and evidence.stored and evidence.control):
        return None
    setting, kept = evidence.setting, evidence.stored_envelopes
    envelope = envelopes.envelope_among(kept, setting.policy.arithmetic_of(setting.target))
    envelope = envelope or next((kept[key] for key in kept if Arithmetic.of_key(key)), Envelope())
    judge = Judge(setting.policy, setting.target, evidence.case_id, run.dtype, envelope)
    comparisons = judge.compare(evidence.control, evidence.stored.tensors, "reference")
    check = _Check("reference", evidence.stored, judge, comparisons, not evidence.stored.is_current(run))
    return check if check.fails else None


def _checks(evidence: Evidence, run: Produced) -> list[_Check]:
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


def _check(evidence: Evidence, run: Produced, against: Against, expected: Expected) -> _Check:
    setting, replay = evidence.setting, evidence.load_replay()
    narrowing = _narrowing_golden(evidence, run) if expected is evidence.stored else None

    def under(envelope: Envelope, shifts: Tensors, outputs: Tensors) -> _Check:
        judge = Judge(setting.policy, setting.target, evidence.case_id, run.dtype, envelope, shifts)
        # Limits that flips have widened stay wide: a golden that had no flip says nothing about them.
        if narrowing and (shifts or not envelope.steady):
            judge = dataclasses.replace(judge, golden=narrowing.tensors)
        comparisons = judge.compare(outputs, expected.tensors, against)
        return _Check(against, expected, judge, comparisons, not expected.is_current(run))

    envelope, rerun = envelope_of(evidence), evidence.rerun_outputs
    if replay and (tighter := envelopes.after_replay(envelope, replay)) is not None:
        check = under(tighter, replay.shifts, evidence.outputs)
        if replay.is_trial and not check.fails:
            return under(envelope, {}, evidence.outputs)
        # If the rerun passes and the first run fails, the rerun may have taken other branches.
        if not (check.fails and rerun is not None and not under(tighter, replay.shifts, rerun).fails):
            return check
    return under(envelope, {}, evidence.outputs)


def _conclude(result: CaseResult, evidence: Evidence, run: Produced, checks: Sequence[_Check]) -> None:
    result.evidence = [check.against for check in checks]
    result.comparisons = [comparison for check in checks for comparison in check.comparisons]
    result.margin = max(comparison.severity for comparison in result.comparisons)
    result.sensitivity = sensitivity_of(result.comparisons)
    result.verdict, result.reason = _decide(evidence, run, checks, result.comparisons)
    result.notes = _notes(evidence, run, checks, result)
    if checks[-1].against == "reference":
        _blame_tf32(result, evidence, checks[-1])
    if evidence.golden and result.verdict == "failed":
        result.changed = changes(evidence.golden.stack, evidence.setting.stack)


def _decide(
    evidence: Evidence, run: Produced, checks: Sequence[_Check], comparisons: Sequence[Comparison]
) -> tuple[Verdict, str]:
    if failing := [check for check in checks if check.fails]:
        if evidence.stored and evidence.stored.draws and not run.draws and run.reference_fault_is_ours:
            return "unproved", reasons.reference_failure(run)  # it may only have drawn other values
        if all(check.is_outdated for check in failing):
            return "stale", f"{reasons.outdated(evidence, run)}\n{sentences.faults(comparisons)}"
        return "failed", sentences.faults(comparisons)
    if evidence.golden and evidence.golden.knows(run):
        return "identical", reasons.agreement(comparisons)
    # The reference's limits are the tighter ones, so it decides how much was proved.
    last = checks[-1].comparisons
    if unchecked := [comparison.output for comparison in last if comparison.is_unchecked]:
        return "unproved", reasons.no_limit(unchecked)
    if run.returns_draws and checks[0].expected is evidence.computed:
        return "unproved", reasons.ONLY_DRAWS
    if run.has_samples and evidence.has_other_draws:
        return "unproved", reasons.OTHER_SAMPLES
    is_rerun = checks[0].expected is evidence.computed and run.reference and run.reference.is_rerun
    if is_rerun and evidence.setting.runs_cpu_kernels:
        return "unproved", reasons.SAME_KERNELS
    if any(comparison.inconclusive for comparison in last):
        return "inconclusive", reasons.vagueness(last, run.dtype)
    return "close" if evidence.golden else "new", reasons.agreement(comparisons, is_bound=run.is_screened)


def _without_comparison(result: CaseResult, evidence: Evidence, run: Produced) -> None:
    if run.has_reference:
        result.verdict = "unproved" if run.reference_fault_is_ours else "error"
        result.reason = reasons.reference_failure(run)
    elif run.invariants and all(name.rpartition(".")[2] == INVARIANTS_OUTPUT for name in evidence.outputs):
        result.verdict, result.evidence, result.reason = "new", ["invariants"], "its invariants hold"
    else:
        result.verdict, result.reason = "unproved", reasons.nothing_compared(evidence.setting.target)


def _notes(evidence: Evidence, run: Produced, checks: Sequence[_Check], result: CaseResult) -> list[str]:
    golden, last, notes = evidence.golden, checks[-1], list[str]()
    failed = result.verdict == "failed"
    if failed:
        notes += reasons.unlike_ways(run, result.comparisons)
    stack = evidence.setting.stack
    if failed and golden and golden.knows(run):
        notes.append("These bits were recorded, but the reference has changed since, and contradicts them.")
    elif (
        golden
        and stack in golden.stacks
        and stack
        and golden.is_current(run)
        and not evidence.golden_has_other_draws
    ):
        if failed:
            notes.append(reasons.SAME_STACK)
        elif result.verdict == "close":
            notes.append("Its bits differ from the golden's, though the hardware and software are the same.")
    if failed and last.expected is not evidence.computed and not (run.has_formula and evidence.stored):
        recorded = [check.expected.stack for check in checks if check.fails]
        if all(() < _release(older) < _release(stack) for older in recorded):
            notes.append(reasons.may_be_the_wrong_side(recorded[0]["torch"], checks[0].against))
    if failed and last.judge.shifts and (replay := evidence.load_replay()) and replay.refused:
        decisions = sentences.counted(replay.refused, "decision")
        notes.append(f"Rounding can't explain {decisions} at a ReLU, a max-pool or their like.")
    if evidence.has_other_draws or (evidence.golden_has_other_draws):
        notes.append(reasons.OTHER_DRAWS)
    if failed and last.judge.golden and not checks[0].fails and _passes_unnarrowed(evidence, last):
        notes.append(reasons.WORSE_THAN_GOLDEN)
    if run.absent:
        notes.append(f"These outputs are None, so they were not compared: {sentences.some(run.absent)}.")
    if run.second_look_fault:
        notes.append(
            "Rounding can flip its decisions at a ReLU, a max-pool or their like, "
            f"and those could not be checked in float64: {run.second_look_fault}."
        )
    if last.against != "reference":
        why = f"Its reference failed ({run.reference_fault})" if run.reference_fault else "No reference"
        notes.append(f"{why}, so only the golden judged it.")
    elif last.expected is evidence.computed and not (failed or golden or result.verdict == "unproved"):
        notes.append(reasons.OWN_FORMULA if run.has_formula else sentences.OWN_REFERENCE)
    if any(comparison.tolerance == "fixed" for comparison in result.comparisons):
        notes.append(reasons.FIXED_TOLERANCE)
    return notes


def _passes_unnarrowed(evidence: Evidence, check: _Check) -> bool:
    judge = dataclasses.replace(check.judge, golden={})
    return not any(c.fault for c in judge.compare(evidence.outputs, check.expected.tensors, "reference"))


def _blame_tf32(result: CaseResult, evidence: Evidence, check: _Check) -> None:
    """Compare again as if TF32 were allowed, or as if it were not."""
    policy, target = evidence.setting.policy, evidence.setting.target
    mode = {"failed": "tf32", "inconclusive": "strict"}.get(result.verdict)
    if mode is None:
        return
    other = policy.arithmetic_of(target._replace(precision=mode))
    if other == policy.arithmetic_of(target):
        return
    if check.expected is evidence.computed:
        evidence = evidence.without_records()
    sketches = (
        side.get(other.sketch_key) for side in (evidence.stored_envelopes, evidence.computed_envelopes)
    )
    if not (envelope := envelope_of(evidence, other) or next(filter(None, sketches), None)):
        return
    judge = dataclasses.replace(check.judge, envelope=envelope, shifts={}, golden={})
    otherwise = judge.compare(evidence.outputs, check.expected.tensors, "reference")
    if result.verdict == "inconclusive":
        result.reason += reasons.lost_to_tf32(check.comparisons, otherwise, target.precision)
    elif max(c.margin for c in otherwise) > 0.01 and not any(c.fault for c in otherwise):
        result.notes.insert(0, sentences.LOOKS_LIKE_TF32)


def _describe(evidence: Evidence, checks: Sequence[_Check], thorough: bool) -> None:
    """Find the kind of difference of the worst outputs, and of all that a known issue may cover."""
    chosen = [(check, c) for check in checks for c in check.comparisons if thorough or c.fault]
    if chosen and not (thorough or evidence.setting.issues.naming(evidence.case_id)):
        worst = sentences.worst_first([c for _, c in chosen])[:_MOST_DESCRIBED]
        chosen = [(check, c) for check, c in chosen if any(c is other for other in worst)]
    for check, comparison in chosen:
        comparison.difference = check.judge.difference(evidence.outputs, check.expected.tensors, comparison)


def _failures(comparisons: Sequence[Comparison]) -> list[Failure]:
    failures = []
    for c in comparisons:
        if c.fault and c.fault != "values":
            failures.append(Failure(c.fault, c.output))
        # A NaN must not hide that the other values are wrong too.
        if c.fault == "values" or (c.fault == "nonfinite" and c.past > c.misplaced):
            failures.append(Failure("values", c.output, error=c.difference.relative if c.difference else 0.0))
    return failures


def _software(stack: Stack) -> Stack:
    """The stack without the hardware and the threads, which are no reason for a case to skip."""
    return {key: value for key, value in stack.items() if key not in ("cpu", "gpu", "driver", "threads")}


def _release(stack: Stack) -> tuple[int, ...]:
    return numbers(stack.get("torch", ""))
