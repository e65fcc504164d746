"""Checks --suite and -k against the cases that a worker found, and finds recorded cases that are gone."""

from collections.abc import Collection, Sequence

from goldmatrix.core.errors import UsageError
from goldmatrix.portable.protocol import CaseInfo, Ready, suite_of
from goldmatrix.run.context import RunContext
from goldmatrix.run.evidence import EvidenceLoader


def check_selection(context: RunContext, ready: Ready) -> None:
    """A selection that quietly left out a suite could pass with that suite broken."""
    options, ids = context.options, [case.id for case in ready.cases]
    loaded = set(map(suite_of, ids))
    if empty := [path for name, path in context.suites.items() if name not in {*loaded, *ready.unloadable}]:
        raise UsageError(f"{empty[0]} has no cases. Decorate a function with @goldmatrix.case.")
    if ids and not ready.unloadable:
        options.require_keywords(ids, f"case's id. An id looks like {ids[0]}")
    matching = {suite_of(case_id) for case_id in ids if options.matches(case_id)}
    if options.suite and (idle := sorted(loaded - matching - ready.unloadable.keys())):
        raise UsageError(f"-k selects no case of the suite {idle[0]}. Drop it from --suite.")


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
