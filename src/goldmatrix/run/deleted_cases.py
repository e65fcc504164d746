"""Finds the cases that were recorded, and that their suite no longer has."""

from collections.abc import Collection, Sequence

from goldmatrix.portable.protocol import CaseInfo, suite_of
from goldmatrix.run.context import RunContext
from goldmatrix.run.evidence import EvidenceLoader


def gone_cases(
    context: RunContext, loader: EvidenceLoader, cases: Sequence[CaseInfo], suites: Collection[str]
) -> list[str]:
    """The recorded cases that the suites no longer declare, also those of a file that was renamed."""
    recorded = {suite: loader.recorded(suite) for suite in sorted(suites)}
    if not all(recorded.values()):
        unrecorded = {(c.id.partition("::")[2], c.source) for c in cases if not recorded[suite_of(c.id)]}
        beside = (file.stem for path in context.suites.values() for file in path.parent.glob("*.py"))
        present = {*beside, *context.project.named_suites()}
        for suite in sorted({suite for _, suite in context.locks.names()} - present):
            entries = loader.recorded(suite)
            if any((i.partition("::")[2], entry.source) in unrecorded for i, entry in entries.items()):
                recorded[suite] = entries
    return sorted({i for entries in recorded.values() for i in entries} - {case.id for case in cases})
