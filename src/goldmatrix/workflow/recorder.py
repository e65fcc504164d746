"""Decides what each case of a run does to the locks, and stores the tensors that they then name."""

from pathlib import Path

from goldmatrix import tensors
from goldmatrix.judge import Judge
from goldmatrix.report import Action, Change, wording
from goldmatrix.results import CaseResult, CellResult, Comparison, Evidence, Produced
from goldmatrix.store import Accepted, Golden, Locks, Provenance, Reference, Stored
from goldmatrix.workflow.evidence import Examiner, is_current, reference_failure
from goldmatrix.workflow.excuses import Excuses
from goldmatrix.workflow.project import Project

# The pack of tensors that are still only in the run's folder.
_NOT_PACKED = "0" * 64


class _RefusedError(Exception):
    pass


class Recorder:
    """Changes the locks in memory. Nothing is written until ``publish``."""

    def __init__(self, project: Project, folder: Path, stamp: Provenance, new_reference: bool) -> None:
        self._project, self._folder, self._stamp, self._new_reference = project, folder, stamp, new_reference
        self.locks = Locks(project.golden)
        self._renewed: set[str] = set()  # cases whose reference an earlier cell of this update settled
        self._settled: set[tuple[str, str]] = set()  # the same for goldens, by target and case

    def record(self, cell: CellResult) -> list[Change]:
        self._examiner = Examiner(self._project, self.locks, cell, self._folder)
        self._excuses = Excuses(self._project.known_issues, cell)
        changes = []
        for case in cell.cases:
            try:
                action, reason = self._record_case(case)
            except _RefusedError as refusal:
                action, reason = "refused", str(refusal)
            changes.append(Change(cell.id, cell.target, case.id, action, reason))
        return changes

    def publish(self) -> None:
        """Packs go up first and locks are replaced last, so a kill at any moment loses nothing."""
        changed, packs = self.locks.changed(), dict[str, str]()
        for lock in changed:
            waiting = [
                s.digest for entry in lock.entries.values() for s in entry.stored() if s.pack == _NOT_PACKED
            ]
            files = {
                digest: tensors.path_in(self._folder, digest) for digest in waiting if digest not in packs
            }
            packs |= self._project.archive.publish(files)
        for lock in changed:
            lock.repoint(
                lambda s: Stored(digest=s.digest, pack=packs[s.digest]) if s.pack == _NOT_PACKED else s
            )
            lock.save()

    def _record_case(self, case: CaseResult) -> tuple[Action, str]:
        produced, examiner = case.produced, self._examiner
        if produced is None:
            if case.verdict == "error":
                self._excuses.apply(case)  # its entry may be newer than the run
            if case.verdict == "error":
                raise _RefusedError(case.reason)
            return "known" if case.verdict == "known" else "skipped", case.reason
        stored = examiner.stored_reference(case.id, produced)
        reference = self._reference(case.id, produced, stored) if produced.has_reference else None
        renewed = reference is not None and (stored is None or reference.recorded is not stored.recorded)
        if examiner.has_known_bits(case.id, produced) and not renewed:
            action: Action = self._keep_golden(case.id, produced)
            reason = ""
        else:
            envelope = reference.envelopes.get(examiner.arithmetic.key) if reference else None
            judge = examiner.judge(case.id, produced, envelope and self._whereabouts(envelope))
            if reference and (excuse := self._check(judge, produced, reference)):
                self.locks.references(case.suite).setdefault(case.id, reference)
                return "known", excuse
            if stored and renewed:
                self._require_reason(self._disagreement(judge, produced, stored, "reference"), "reference")
            action, reason = self._record_golden(judge, produced)
        if reference:
            self.locks.references(case.suite)[case.id] = reference
            self._renewed.add(case.id)
        self._settled.add((str(examiner.target), case.id))
        return action, reason

    def _reference(self, case_id: str, produced: Produced, stored: Reference | None) -> Reference:
        """The stored one, with any envelopes that it lacked, or else the one that the run computed."""
        computed = produced.reference
        fresh = {key: _unpacked(digest) for key, digest in computed.envelopes.items()} if computed else {}
        if stored and is_current(stored, produced):
            same = computed is not None and computed.digest == stored.tensors.digest
            if not self._new_reference or case_id in self._renewed or same:
                return stored.model_copy(update={"envelopes": fresh | stored.envelopes})
        if computed is None:
            no_worker = "the run computed no reference for it. Record it without --from"
            raise _RefusedError(reference_failure(produced) if produced.reference_fault else no_worker)
        same = stored is not None and computed.digest == stored.tensors.digest
        return Reference(
            case=case_id,
            inputs=produced.inputs,
            source=produced.source,
            tensors=stored.tensors if stored and same else _unpacked(computed.digest),
            envelopes=stored.envelopes | fresh if stored and same else fresh,
            recorded=self._stamp.model_copy(update={"stack": computed.stack}),
        )

    def _check(self, judge: Judge, produced: Produced, reference: Reference) -> str:
        """Refuses outputs that fail their reference. Returns the reason if that is a known issue."""
        comparisons = self._compare(judge, produced, reference, "reference")
        case = CaseResult(id=judge.case_id, verdict="failed", comparisons=comparisons)
        case.reason = wording.faults(comparisons)
        if not case.reason:
            return ""
        self._excuses.apply(case)
        if case.verdict == "known":
            return case.reason
        kept = reference.tensors.pack != _NOT_PACKED and not self._new_reference
        hint = ["If imported code changed on purpose, add --new-reference and --reason."] * kept
        raise _RefusedError("\n".join(["it fails its reference", case.reason, *case.notes, *hint]))

    def _record_golden(self, judge: Judge, produced: Produced) -> tuple[Action, str]:
        examiner, case_id = self._examiner, judge.case_id
        if examiner.has_known_bits(case_id, produced):
            return self._keep_golden(case_id, produced), ""
        golden, stamp = examiner.golden(case_id), self._stamp.model_copy(update={"stack": examiner.stack})
        difference = self._disagreement(judge, produced, golden, "golden") if golden else ""
        if golden and not difference:
            # One digest for each stack, or a case that never repeats would grow its line for ever.
            others = tuple(other for other in golden.accepted if other.recorded.stack != examiner.stack)
            accepted = (*others, Accepted(digest=produced.digest, recorded=stamp))
            self._put(golden.model_copy(update={"accepted": accepted, "source": produced.source}))
            return "accepted", ""
        if (str(examiner.target), case_id) in self._settled:
            raise _RefusedError(f"it disagrees with another cell of this update\n{difference}")
        self._require_reason(difference, "golden")
        outputs = _unpacked(produced.digest)
        self._put(
            Golden(
                case=case_id, inputs=produced.inputs, source=produced.source, tensors=outputs, recorded=stamp
            )
        )
        return "replaced" if golden else "added", difference

    def _keep_golden(self, case_id: str, produced: Produced) -> Action:
        golden = self._examiner.golden(case_id)
        assert golden is not None
        self._put(golden.model_copy(update={"source": produced.source}))
        return "unchanged"

    def _put(self, golden: Golden) -> None:
        self.locks.goldens(str(self._examiner.target), golden.case.partition("::")[0])[golden.case] = golden

    def _require_reason(self, difference: str, what: Evidence) -> None:
        if difference and not self._stamp.why:
            raise _RefusedError(f"{difference}\nReplacing its {what} needs --reason TEXT.")

    def _disagreement(
        self, judge: Judge, produced: Produced, entry: Golden | Reference, against: Evidence
    ) -> str:
        if entry.inputs != produced.inputs:
            return "its inputs have changed"
        return wording.faults(self._compare(judge, produced, entry, against))

    def _compare(
        self, judge: Judge, produced: Produced, entry: Golden | Reference, against: Evidence
    ) -> list[Comparison]:
        expected = self._examiner.load(self._whereabouts(entry.tensors))
        return judge.compare(self._examiner.load(produced.digest), expected, against)

    @staticmethod
    def _whereabouts(stored: Stored) -> Stored | str:
        return stored.digest if stored.pack == _NOT_PACKED else stored


def _unpacked(digest: str) -> Stored:
    return Stored(digest=digest, pack=_NOT_PACKED)
