"""Brings a case's outputs, golden, reference and envelope before the judge."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from goldmatrix import tensors
from goldmatrix.cell import Target, numbers
from goldmatrix.judge import Judge, decide
from goldmatrix.protocol import Arithmetic, Outcome
from goldmatrix.report import wording
from goldmatrix.results import CaseResult, CellResult, Comparison, Evidence, Produced
from goldmatrix.store import Golden, Locks, Reference, Stored, read_loose
from goldmatrix.tensors import Tensor
from goldmatrix.workflow.project import Project

# The parts of a fingerprint that can move bits. A lock keeps them.
_STACK = ("torch", "torch_commit", "threads")
_STACK_OF = {"cpu": ("cpu", "blas", "onednn"), "cuda": ("gpu", "driver", "cuda", "rocm", "cudnn", "nccl")}
_IMPLIED_BY_TARGET = ("ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS")


def stack_of(fingerprint: Mapping[str, Any]) -> dict[str, str]:
    keys = (*_STACK, *_STACK_OF[fingerprint["device"]])
    variables = {k: v for k, v in fingerprint["environment"].items() if k not in _IMPLIED_BY_TARGET}
    return {key: str(fingerprint[key]) for key in keys if fingerprint.get(key)} | variables


def is_current(entry: Golden | Reference | None, produced: Produced) -> bool:
    return entry is not None and (entry.inputs, entry.source) == (produced.inputs, produced.source)


class Examiner:
    """For the cases of one cell."""

    def __init__(self, project: Project, locks: Locks, cell: CellResult, folder: Path) -> None:
        self._project, self._locks, self._folder = project, locks, folder
        self.target = Target.parse(cell.target)
        self.stack = stack_of(cell.fingerprint)
        self.arithmetic = project.policy.arithmetic_of(self.target)
        # Where the hardware has TF32 and the cell forbids some of it, its envelope can name a failure.
        allowed = project.policy.arithmetic_of(self.target._replace(precision="tf32"))
        self.forbidden_tf32 = [allowed] if self.target.has_tf32 and allowed != self.arithmetic else []

    def golden(self, case_id: str) -> Golden | None:
        return self._locks.goldens(str(self.target), case_id.partition("::")[0]).get(case_id)

    def stored_reference(self, case_id: str, produced: Produced) -> Reference | None:
        return (
            self._locks.references(case_id.partition("::")[0]).get(case_id)
            if produced.has_reference
            else None
        )

    def has_known_bits(self, case_id: str, produced: Produced) -> bool:
        golden = self.golden(case_id)
        return golden is not None and golden.inputs == produced.inputs and golden.knows(produced.digest)

    def downloads(self, case_id: str, produced: Produced) -> Iterator[Stored]:
        if self.has_known_bits(case_id, produced):
            return
        for entry in (self.golden(case_id), self.stored_reference(case_id, produced)):
            if entry and entry.inputs == produced.inputs:
                yield entry.tensors
                if isinstance(entry, Reference) and self.arithmetic.key in entry.envelopes:
                    yield entry.envelopes[self.arithmetic.key]

    def load(self, what: Stored | str) -> dict[str, Tensor]:
        """A digest alone names tensors that this run made."""
        if isinstance(what, str):
            return read_loose(tensors.path_in(self._folder, what), what)
        return self._project.archive.load(what)

    def judge(self, case_id: str, produced: Produced, envelope: Stored | str | None) -> Judge:
        return Judge(
            self._project.policy,
            self.target,
            case_id,
            produced.dtype,
            self.load(envelope) if envelope else {},
        )

    def without_outputs(self, outcome: Outcome) -> CaseResult:
        golden = self.golden(outcome.case)
        result = CaseResult(id=outcome.case, verdict="error", reason=outcome.message, has_golden=bool(golden))
        if outcome.status == "skipped":
            result.verdict = "skipped"
        elif outcome.status == "no-kernel":
            recorded_with = golden.recorded.stack.get("torch", "") if golden else ""
            if recorded_with and numbers(recorded_with) <= numbers(self.stack["torch"]):
                result.notes.append(f"torch {recorded_with} had this kernel when it recorded the golden.")
            else:
                result.verdict = "skipped"
                result.reason = f"this build has no such kernel: {outcome.message.rpartition('Error: ')[2]}"
        if result.verdict == "error":
            result.ended = outcome.status.replace("no-kernel", "raised")
        return result

    def examine(self, case_id: str, produced: Produced) -> CaseResult:
        golden = self.golden(case_id)
        result = CaseResult(id=case_id, verdict="identical", has_golden=golden is not None, produced=produced)
        if self.has_known_bits(case_id, produced):
            result.evidence = ["golden"]
            return result
        stored = self.stored_reference(case_id, produced)
        if (first := golden or stored) and first.inputs != produced.inputs:
            result.verdict = "stale"
            result.reason = (
                f"its inputs have changed since its {'golden' if golden else 'reference'} was recorded"
            )
            return result
        stored = stored if stored and stored.inputs == produced.inputs else None
        expected: dict[Evidence, Stored | str] = {"golden": golden.tensors} if golden else {}
        if stored:
            expected["reference"] = stored.tensors
        elif produced.reference:
            expected["reference"] = produced.reference.digest
        if not expected:
            return _without_evidence(result, produced)

        outputs = self.load(produced.digest)
        judge = self.judge(case_id, produced, _envelope(self.arithmetic, stored, produced))
        result.evidence = list(expected)
        for against, what in expected.items():
            result.comparisons += judge.compare(outputs, self.load(what), against)
        entries: dict[Evidence, Golden | Reference | None] = {"golden": golden, "reference": stored}
        result.verdict = decide(
            result.comparisons, [k for k, e in entries.items() if e and not is_current(e, produced)]
        )
        result.reason = _reason(result)
        result.notes = list(self._notes(result, produced, stored))
        if golden and result.verdict == "failed":
            then = golden.recorded.stack
            moved = {key: (then.get(key, ""), self.stack.get(key, "")) for key in then | self.stack}
            result.changed = {key: pair for key, pair in moved.items() if pair[0] != pair[1]}
            if "torch" in result.changed:
                result.changed.pop("torch_commit", None)
        return result

    def _notes(self, result: CaseResult, produced: Produced, stored: Reference | None) -> Iterator[str]:
        golden = self.golden(result.id)
        if result.verdict == "failed" and self._looks_like_tf32(result, produced, stored):
            yield "The error is what 11 significand bits give: this looks like TF32, which this cell forbids."
        if golden and golden.was_recorded_on(self.stack) and is_current(golden, produced):
            if result.verdict == "failed":
                yield "This stack gave the golden. If imported code changed on purpose, see --new-reference."
            elif result.verdict == "close":
                yield "Other bits than this same stack gave when it was recorded."
        if "reference" not in result.evidence:
            why = (
                f"Its reference failed ({produced.reference_fault})"
                if produced.reference_fault
                else "No reference"
            )
            yield f"{why}, so only the golden judged it."
        elif stored is None:
            yield "No reference was stored, so the stack under test computed one on its CPU."
        if any(comparison.tolerance == "fixed" for comparison in result.comparisons):
            yield "No envelope, so the policy's fixed tolerance was used."

    def _looks_like_tf32(self, result: CaseResult, produced: Produced, stored: Reference | None) -> bool:
        envelope = next((_envelope(tf32, stored, produced) for tf32 in self.forbidden_tf32), None)
        reference = stored.tensors if stored else produced.reference.digest if produced.reference else None
        if not envelope or not reference:
            return False
        judge = self.judge(result.id, produced, envelope)
        under_tf32 = judge.compare(self.load(produced.digest), self.load(reference), "reference")
        return 0.01 < max(c.margin for c in under_tf32) <= 1 and not any(c.fault for c in under_tf32)


def _envelope(arithmetic: Arithmetic, stored: Reference | None, produced: Produced) -> Stored | str | None:
    kept = stored.envelopes.get(arithmetic.key) if stored else None
    fresh = produced.reference.envelopes.get(arithmetic.key) if produced.reference else None
    return kept or fresh if is_current(stored, produced) else fresh or kept


def _without_evidence(result: CaseResult, produced: Produced) -> CaseResult:
    if produced.has_reference:
        result.verdict = "error"
        result.reason = reference_failure(produced)
    else:
        result.verdict = "new"
        result.reason = "it has neither a golden nor a reference, so nothing was compared"
        result.notes = [
            "Nothing was compared: there is no reference, and no golden until update-golden records one."
        ]
    return result


def reference_failure(produced: Produced) -> str:
    return (
        f"its float64 reference failed: {produced.reference_fault}\n"
        "Make the case follow t.dtype, or give @case(reference=...) another function or None."
    )


def _reason(result: CaseResult) -> str:
    comparisons: Sequence[Comparison] = result.comparisons
    if result.verdict == "stale":
        return f"it was edited, and no longer gives what was recorded\n{wording.faults(comparisons)}"
    if result.verdict == "failed":
        return wording.faults(comparisons)
    return (
        wording.vagueness(comparisons) if result.verdict == "inconclusive" else wording.agreement(comparisons)
    )
