"""The rules of an update: whether each case is added, accepted, replaced or refused. It also stores them."""

import dataclasses
from pathlib import Path
from typing import Literal

from goldmatrix.core import sentences
from goldmatrix.core.results import STACK_SUITE, CaseResult, CellResult, Produced
from goldmatrix.judge import Ending, Evidence, envelope_of, growth, verdict
from goldmatrix.portable import tensors
from goldmatrix.portable.arithmetic import Arithmetic
from goldmatrix.portable.protocol import suite_of
from goldmatrix.project.project import Project
from goldmatrix.run.evidence import NOT_PACKED, EvidenceLoader, is_current
from goldmatrix.store import Accepted, Golden, Locks, Provenance, Reference, Stored

_OTHER_INPUTS = "its inputs have changed"


Action = Literal["added", "accepted", "replaced", "dropped", "unchanged", "skipped", "known", "refused"]


@dataclasses.dataclass(frozen=True)
class Change:
    """What an update does with one case of one cell."""

    cell: str
    target: str
    case: str
    action: Action
    reason: str = ""
    is_self_judged: bool = False  # the stack under test also computed the reference


class _RefusedError(Exception):
    pass


class Recorder:
    """Changes the locks in memory. Nothing is written until ``publish``."""

    def __init__(self, project: Project, folder: Path, stamp: Provenance, new_reference: bool) -> None:
        self._project, self._folder, self._stamp, self._new_reference = project, folder, stamp, new_reference
        self.locks = Locks(project.golden)
        self._known: set[str] = set()
        self._renewed: set[str] = set()  # cases whose reference an earlier cell of this update settled
        self._settled: set[tuple[str, str]] = set()  # the same for goldens, by target and case

    def record(self, cell: CellResult) -> list[Change]:
        self._loader = EvidenceLoader(
            self._project, self.locks, cell, self._folder, [c.id for c in cell.cases]
        )
        broken = [case for case in cell.cases if case.suite == STACK_SUITE and case.verdict == "failed"]
        changes = []
        for case in broken or cell.cases:  # nothing is recorded from a stack that failed its own checks
            try:
                action, reason = (
                    self._record_outputs(case, case.produced) if case.produced else self._ended(case)
                )
            except _RefusedError as refusal:
                action, reason = "refused", str(refusal)
            if action == "known":
                self._known.add(case.id)
            is_self_judged = action in ("added", "replaced") and sentences.OWN_REFERENCE in case.notes
            changes.append(Change(cell.title, cell.target, case.id, action, reason, is_self_judged))
        return changes

    def publish(self) -> None:
        """Packs are uploaded first and locks are replaced last, so a kill at any moment loses nothing."""
        changed, packs = self.locks.changed(), dict[str, str]()
        # Every run reads the reference of a known issue, so those share their packs with no others.
        groups = [
            [e for e in lock.entries.values() if (e.case in self._known) == apart]
            for apart in (True, False)
            for lock in changed
        ]
        for entries in groups:
            waiting = [s.digest for entry in entries for s in entry.stored() if s.pack == NOT_PACKED]
            files = {
                digest: tensors.path_in(self._folder, digest) for digest in waiting if digest not in packs
            }
            packs |= self._project.archive.publish(files)
        for lock in changed:
            lock.repoint(
                lambda s: Stored(digest=s.digest, pack=packs[s.digest]) if s.pack == NOT_PACKED else s
            )
            lock.save()

    def _ended(self, case: CaseResult) -> tuple[Action, str]:
        """Handles a case that gave no outputs."""
        if case.verdict == "stale":
            return self._drop(case)
        if case.verdict in ("error", "failed") and case.ended:  # its known issue may be newer than the run
            case = verdict(self._loader.evidence(case.id, Ending(case.ended, case.reason)))
        if case.verdict not in ("known", "skipped"):
            raise _RefusedError(case.reason)
        return "known" if case.verdict == "known" else "skipped", case.reason

    def _drop(self, case: CaseResult) -> tuple[Action, str]:
        """A case that is gone leaves every lock. One that skips leaves only this target's."""
        target = str(self._loader.target)
        if (target, case.id) in self._settled or (case.ended == "gone" and case.id in self._renewed):
            raise _RefusedError(f"{case.reason}, though another cell of this update ran it")
        if not self._stamp.why:
            raise _RefusedError(f"{case.reason}\nDropping what was recorded needs --reason TEXT.")
        everywhere = [name for name, suite in self.locks.names() if suite == case.suite]
        for name in everywhere if case.ended == "gone" else [target]:
            self.locks.lock(name, case.suite).entries.pop(case.id, None)
        return "dropped", case.reason

    def _record_outputs(self, case: CaseResult, produced: Produced) -> tuple[Action, str]:
        evidence = self._loader.evidence(case.id, produced)
        stored = self._loader.stored_reference(case.id, produced)
        is_asked = self._new_reference and case.id not in self._renewed
        renews = produced.has_reference and (is_asked or not is_current(stored, produced))
        if renews and produced.reference is None:
            if produced.reference_fault:
                raise _RefusedError(verdict(evidence.without_records()).reason)
            raise _RefusedError("the run computed no reference for it. Record it without --from")
        if evidence.is_settled and not renews:
            checked = verdict(evidence)
        elif case.verdict == "identical" and not tensors.path_in(self._folder, produced.digest).exists():
            raise _RefusedError("it gave the bits of a golden that has been replaced since. Run it again")
        else:
            checked = verdict(evidence.without_records() if renews else evidence.without_golden())
        if checked.verdict == "known":
            self._keep_reference_of_known(evidence, produced, stored, renews)
            return "known", checked.reason
        if checked.verdict == "failed":
            lines = ["it fails its reference", checked.reason, *checked.notes]
            if not (renews or self._new_reference):
                lines.append("If imported code changed on purpose, add --new-reference and --reason.")
            raise _RefusedError("\n".join(lines))
        if produced.blank or (
            evidence.has_other_draws and not (renews or evidence.control or evidence.is_settled)
        ):
            raise _RefusedError(checked.reason)

        reference, moved = self._reference(evidence, produced, stored, renews)
        action, reason = self._record_golden(evidence, produced, reference, moved)
        if action == "known":
            return action, reason
        if reference:
            self.locks.references(case.suite)[case.id] = reference
            self._renewed.add(case.id)
        self._settled.add((str(self._loader.target), case.id))
        if action != "unchanged" and checked.verdict == "inconclusive":
            reason = f"{reason}\n{checked.reason}".strip()
        return action, reason

    def _reference(
        self, evidence: Evidence, produced: Produced, stored: Reference | None, renews: bool
    ) -> tuple[Reference | None, str]:
        """Returns the reference to keep, and how the outputs disagree with the one that it replaces."""
        if stored is None:
            return self._computed(evidence, produced) if produced.has_reference else None, ""
        if not renews:
            self._require_sound(evidence)
            return self._completed(stored, evidence, produced), ""
        moved = _OTHER_INPUTS
        if stored.inputs == produced.inputs:
            computed = evidence.computed if evidence.has_other_draws else None
            judged = verdict(dataclasses.replace(evidence, golden=None, computed=computed))
            moved = sentences.faults(judged.comparisons)
            if evidence.has_other_draws and not evidence.control:
                moved = "it draws random values in another way"
        self._require_reason(moved, "reference")
        if not (moved or self._new_reference):
            # Both agree with the outputs. The old one stays, since a better stack may have made it.
            return self._completed(stored, evidence, produced), ""
        if not moved and (grown := growth(evidence.stored_envelopes, evidence.computed_envelopes)):
            self._require_reason(f"its limits would be {max(grown.values()):.3g} times as wide", "reference")
        fresh = self._computed(evidence, produced, stored)
        unchanged = (fresh.tensors, fresh.draws) == (stored.tensors, stored.draws) and all(
            stored.envelopes.get(key) == place for key, place in fresh.envelopes.items()
        )
        return stored if unchanged and is_current(stored, produced) else fresh, moved

    def _require_sound(self, evidence: Evidence) -> None:
        """An earlier release may have stored a reference that the kernel under test computed."""
        stored, computed = evidence.stored, evidence.computed
        if not (stored and computed) or stored.digest == computed.digest or evidence.has_other_draws:
            return
        as_outputs = dataclasses.replace(
            evidence.without_records(), outputs=stored.tensors, load_replay=lambda: None
        )
        if (judged := verdict(as_outputs)).verdict == "failed":
            raise _RefusedError(
                f"its stored reference disagrees with the one that this stack computes\n{judged.reason}\n"
                "To replace the stored one, add --new-reference and --reason."
            )

    def _computed(self, evidence: Evidence, produced: Produced, stored: Reference | None = None) -> Reference:
        computed = produced.reference
        assert computed is not None
        return Reference(
            case=evidence.case_id,
            inputs=produced.inputs,
            source=produced.source,
            tensors=_place(computed.digest, stored),
            envelopes={key: _place(digest, stored) for key, digest in computed.envelopes.items()},
            recorded=self._stamp.model_copy(update={"stack": computed.stack}),
            draws=_place(produced.draws, stored) if produced.draws else None,
        )

    def _completed(self, stored: Reference, evidence: Evidence, produced: Produced) -> Reference:
        """Adds the envelopes that ``stored`` lacks, in the form in which the judge used them."""
        envelopes = dict(stored.envelopes)
        for key in () if evidence.has_other_draws else evidence.computed_envelopes.keys() - envelopes.keys():
            arithmetic = Arithmetic.of_key(key)
            if arithmetic is None or (key in arithmetic.rough_keys and envelopes.keys() & arithmetic.keys):
                continue
            envelope = envelope_of(evidence, arithmetic).to_tensors()
            place = _place(tensors.digest(envelope), stored)
            if place.pack == NOT_PACKED and not tensors.path_in(self._folder, place.digest).exists():
                tensors.save(self._folder, envelope)
            for replaced in (*arithmetic.keys, *arithmetic.rough_keys):
                envelopes.pop(replaced, None)
            envelopes[key] = place
        return stored.model_copy(update={"source": produced.source, "envelopes": envelopes})

    def _keep_reference_of_known(
        self, evidence: Evidence, produced: Produced, stored: Reference | None, renews: bool
    ) -> None:
        """Outputs that fail their reference are never recorded, but a known issue's reference is."""
        case_id, references = evidence.case_id, self.locks.references(suite_of(evidence.case_id))
        if any(entry and entry.inputs != produced.inputs for entry in (evidence.golden, stored)):
            self._require_reason(_OTHER_INPUTS, "reference")
            self._goldens(case_id).pop(case_id, None)
        if stored and not renews:
            references[case_id] = self._completed(stored, evidence, produced)
        elif stored is None or self._stamp.why:
            references[case_id] = self._computed(evidence, produced, stored)

    def _record_golden(
        self, evidence: Evidence, produced: Produced, reference: Reference | None, moved: str
    ) -> tuple[Action, str]:
        case_id, stack = evidence.case_id, self._loader.stack
        goldens, stamp = self._goldens(case_id), self._stamp.model_copy(update={"stack": stack})
        checked = {"source": produced.source, "reference": reference.tensors.digest if reference else ""}
        golden = goldens.get(case_id)
        difference = _OTHER_INPUTS if golden else ""
        if golden and golden.inputs == produced.inputs:
            # Bits that were accepted under another reference must be checked against this one.
            accepted = golden.accepted if golden.reference == checked["reference"] else ()
            golden = golden.model_copy(update={"accepted": accepted})
            if golden.knows(produced.digest):
                goldens[case_id] = golden.model_copy(update=checked)
                return "unchanged", ""
            judged = verdict(evidence)
            if judged.verdict == "known" and not moved:
                return "known", judged.reason
            if not (difference := sentences.faults(judged.comparisons)):
                # Accepted bits are `identical` from then on, so a comparison or a --reason must back them.
                if judged.verdict == "inconclusive" and not self._stamp.why:
                    goldens[case_id] = golden.model_copy(update=checked)
                    return "unchanged", ""
                if judged.verdict == "unproved" and not self._stamp.why:
                    raise _RefusedError(f"{judged.reason}\nAccepting these bits needs --reason TEXT.")
                # Each stack keeps one digest, or the line of a case whose bits vary would grow for ever.
                others = [other for other in accepted if other.recorded.stack != stack]
                accepted = (*others, Accepted(digest=produced.digest, recorded=stamp))
                goldens[case_id] = golden.model_copy(update={**checked, "accepted": accepted})
                return "accepted", ""
        if (str(self._loader.target), case_id) in self._settled:
            raise _RefusedError(f"it disagrees with another cell of this update\n{difference}")
        self._require_reason(difference, "golden")
        outputs = _place(produced.digest)
        goldens[case_id] = Golden(
            case=case_id,
            inputs=produced.inputs,
            tensors=outputs,
            recorded=stamp,
            draws=produced.draws,
            **checked,
        )
        return "replaced" if golden else "added", difference

    def _goldens(self, case_id: str) -> dict[str, Golden]:
        return self.locks.goldens(str(self._loader.target), suite_of(case_id))

    def _require_reason(self, difference: str, what: str) -> None:
        if difference and not self._stamp.why:
            raise _RefusedError(f"{difference}\nReplacing its {what} needs --reason TEXT.")


def _place(digest: str, stored: Reference | None = None) -> Stored:
    """Where the tensors are: in a pack of ``stored`` if one has them, or else not yet packed."""
    packed = (place for place in (stored.stored() if stored else ()) if place.digest == digest)
    return next(packed, Stored(digest=digest, pack=NOT_PACKED))
