"""``golden diff``: finds what changed in the goldens between two git revisions, by how much, and why."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from goldmatrix.core.cell import Changes, Target, changes
from goldmatrix.core.errors import UnavailableError, UsageError
from goldmatrix.core.results import Comparison
from goldmatrix.goldens.listing import chosen_names
from goldmatrix.goldens.options import DiffOptions
from goldmatrix.judge import Judge, envelope_among
from goldmatrix.portable.envelope import Envelope
from goldmatrix.project.project import Project
from goldmatrix.store import REFERENCE, Entry, GitHistory, Golden, Locks, Reference, Stored

# A reference belongs to no target. It is measured by the limits of plain IEEE arithmetic.
_STRICTEST = Target("x86-generic", "strict")


Revision = Literal["replaced", "removed", "added", "accepted", "annotated"]


@dataclass
class Revised:
    """How one line of a lock has changed."""

    target: str
    case: str
    action: Revision
    edit: str = ""  # inputs or source, if the case has changed
    changed: Changes = field(default_factory=dict)
    by: str = ""
    why: str = ""
    outputs: Sequence[Comparison] = ()  # the new tensors against the old
    fault: str = ""  # why those could not be compared

    @property
    def margin(self) -> float:
        return max((c.severity for c in self.outputs), default=0.0)


def diff(project: Project, options: DiffOptions) -> list[Revised]:
    history = GitHistory(project.golden)
    with tempfile.TemporaryDirectory(prefix="goldmatrix-") as scratch:
        folders = [Path(scratch, "old"), Path(scratch, "new")]
        revisions = _revisions(history, options)
        for revision, folder in zip(revisions, folders, strict=False):
            history.copy_locks(revision, folder)
        old, new = Locks(folders[0]), Locks(folders[1] if len(revisions) == 2 else project.golden)
        try:
            return _between(project, options, old, new)
        except UsageError as error:
            text = str(error)
            for revision, folder in zip(revisions, folders, strict=False):
                text = text.replace(str(folder), f"{revision}:{project.golden}")
            raise UsageError(text) from None


def _revisions(history: GitHistory, options: DiffOptions) -> list[str]:
    """Reads the revisions as git diff does. If there is only one, the other side is the work tree."""
    given = list(options.revisions) or ["HEAD"]
    if len(given) == 1 and ".." in given[0]:
        first, second = (part or "HEAD" for part in given[0].replace("...", "..").split("..", 1))
        return [history.merge_base(first, second) if "..." in given[0] else first, second]
    if len(given) > 2:
        raise UsageError("diff takes at most two revisions, such as main HEAD.")
    return given


def _between(project: Project, options: DiffOptions, old: Locks, new: Locks) -> list[Revised]:
    if not (names := list(dict.fromkeys([*new.names(), *old.names()]))):
        raise UsageError(f"{project.golden} holds no lock on either side. Check --golden.")
    found, replaced, chosen = [], [], chosen_names(names, options)
    ids = [case for locks in (old, new) for name in chosen for case in locks.lock(*name).entries]
    options.require_keywords(ids, "recorded case's id")
    for target, suite in chosen:
        before, after = (locks.lock(target, suite).entries for locks in (old, new))
        for case in filter(options.matches, sorted(before.keys() | after.keys())):
            if before.get(case) != after.get(case):
                found.append(_classify(target, before.get(case), after.get(case)))
                if found[-1].action == "replaced" and found[-1].edit != "inputs":
                    references = [locks.references(suite).get(case) for locks in (old, new)]
                    envelope = _envelope(project, target, before[case], references)
                    replaced.append((found[-1], [before[case].tensors, after[case].tensors, envelope]))
    project.archive.prefetch(stored for _, needed in replaced for stored in needed if stored)
    for revised, needed in replaced:
        try:
            _measure(project, revised, needed)
        except UnavailableError as error:
            revised.fault = str(error)
    return found


def _classify(target: str, old: Entry | None, new: Entry | None) -> Revised:
    if old and new:
        edit = "inputs" if old.inputs != new.inputs else "source" if old.source != new.source else ""
        revised, stamp = Revised(target, new.case, "replaced", edit), new.recorded
        if (old.inputs, old.tensors.digest) == (new.inputs, new.tensors.digest):
            known = old.accepted if isinstance(old, Golden) else ()
            gained = [a for a in new.accepted if a not in known] if isinstance(new, Golden) else []
            if not gained:
                return Revised(target, new.case, "annotated", edit)
            revised.action, stamp = "accepted", gained[-1].recorded
        revised.changed = changes(old.recorded.stack, stamp.stack)
        revised.by, revised.why = stamp.by, stamp.why
        return revised
    if new:
        return Revised(target, new.case, "added", by=new.recorded.by, why=new.recorded.why)
    assert old is not None
    return Revised(target, old.case, "removed")


def _target(name: str) -> Target:
    return _STRICTEST if name == REFERENCE else Target.parse(name)


def _envelope(project: Project, target: str, old: Entry, references: list[Reference | None]) -> Stored | None:
    fitting = (reference for reference in references if reference and reference.inputs == old.inputs)
    arithmetic = project.policy.arithmetic_of(_target(target))
    return next(
        filter(None, (envelope_among(reference.envelopes, arithmetic) for reference in fitting)), None
    )


def _measure(project: Project, revised: Revised, needed: list[Stored | None]) -> None:
    old, new, envelope = (project.archive.load(stored) if stored else {} for stored in needed)
    dtype = revised.case.partition("[")[2].rstrip("]").partition(",")[0]
    judge = Judge(
        project.policy, _target(revised.target), revised.case, dtype, Envelope.from_tensors(envelope)
    )
    revised.outputs = judge.compare(new, old, "golden")
    for comparison in revised.outputs:
        comparison.difference = judge.difference(new, old, comparison)
