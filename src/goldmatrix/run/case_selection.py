"""Checks --suite and -k against the cases that a worker found."""

from goldmatrix.core.errors import UsageError
from goldmatrix.portable.protocol import Ready, suite_of
from goldmatrix.run.context import RunContext


def check_selection(context: RunContext, ready: Ready) -> None:
    """Refuses a selection that leaves out a whole suite, since the run could pass with that suite broken."""
    options, ids = context.options, [case.id for case in ready.cases]
    loaded = set(map(suite_of, ids))
    if empty := [path for name, path in context.suites.items() if name not in {*loaded, *ready.unloadable}]:
        raise UsageError(f"{empty[0]} has no cases. Decorate a function with @goldmatrix.case.")
    if ids and not ready.unloadable:
        options.require_keywords(ids, f"case's id. An id looks like {ids[0]}")
    matching = {suite_of(case_id) for case_id in ids if options.matches(case_id)}
    if options.suite and (idle := sorted(loaded - matching - ready.unloadable.keys())):
        raise UsageError(f"-k selects no case of the suite {idle[0]}. Drop it from --suite.")
