"""What a verdict adds to its reason, such as that a failure looks like TF32."""

import dataclasses
from collections.abc import Sequence

from goldmatrix.core import sentences
from goldmatrix.core.cell import numbers
from goldmatrix.core.results import CaseResult, Produced
from goldmatrix.judge import reasons
from goldmatrix.judge.checks import Check, envelope_of
from goldmatrix.judge.evidence import Evidence, Stack


def notes_on(evidence: Evidence, run: Produced, checks: Sequence[Check], result: CaseResult) -> list[str]:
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
        if all(() < release_of(older) < release_of(stack) for older in recorded):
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


def _passes_unnarrowed(evidence: Evidence, check: Check) -> bool:
    judge = dataclasses.replace(check.judge, golden={})
    return not any(c.fault for c in judge.compare(evidence.outputs, check.expected.tensors, "reference"))


def blame_tf32(result: CaseResult, evidence: Evidence, check: Check) -> None:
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


def release_of(stack: Stack) -> tuple[int, ...]:
    return numbers(stack.get("torch", ""))
