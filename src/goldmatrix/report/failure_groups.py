"""Groups the failures of an operator in the built-in suites, and finds the settings that they share."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from goldmatrix.core.results import SWEEP_SUITES, CaseResult, CellResult, Results
from goldmatrix.core.sentences import counted

_GROUPED_SUITES = (*SWEEP_SUITES, "optimisers", "samplers", "compiled", "opinfo")
# Any other setting is the layout of an operand.
_NAMED = (
    "option",
    "size",
    "values",
    "form",
    "way",
    "check",
    "mode",
    "fed",
    "layer",
    "ranks",
    "start",
    "mask",
)
_MOST_CONDITIONS = 3


class FailureGroup(NamedTuple):
    cell: CellResult
    worst: CaseResult
    sentence: str = ""  # empty if the case stands alone


def function_of(case: CaseResult) -> str:
    return case.id.partition("::")[2].partition("[")[0]


def failure_groups(results: Results) -> list[FailureGroup]:
    """With a history, the new ones come first, since a report shows only so many."""
    failing = results.history.failing if results.history else ()
    new = {case for failure in failing if failure.is_new for case in failure.cases}
    groups = [group for cell in results.cells for group in _of_cell(results, cell)]
    return sorted(groups, key=lambda group: group.worst.id not in new)


def _of_cell(results: Results, cell: CellResult) -> list[FailureGroup]:
    if cell.audit:
        return _of_audit(results, cell)
    families: dict[str, list[CaseResult]] = {}
    for case in cell.cases:
        is_grouped = case.suite in _GROUPED_SUITES and results.suites.get(case.suite) == case.suite
        families.setdefault(case.id.partition("[")[0] if is_grouped else case.id, []).append(case)
    groups = []
    for cases in families.values():
        failed = [case for case in cases if results.gates.fail(case)]
        if len(failed) == 1:
            groups.append(FailureGroup(cell, failed[0]))
        elif failed:
            passed = [c for c in cases if c.evidence and c.verdict != "known" and not results.gates.fail(c)]
            shared = _shared_settings(list(map(_settings, failed)), list(map(_settings, passed)))
            where = f", only with {' and '.join(shared)}" if shared else ""
            sentence = f"{function_of(failed[0])}{where}: {counted(len(failed), 'case')}"
            sentence += "" if shared else f" of {len(failed) + len(passed):,}"
            groups.append(FailureGroup(cell, max(failed, key=lambda case: case.margin or 0), sentence))
    return groups


def _of_audit(results: Results, cell: CellResult) -> list[FailureGroup]:
    """One wrong kernel fails in every layer that calls it."""
    families: dict[str, list[CaseResult]] = {}
    for case in filter(results.gates.fail, cell.cases):
        families.setdefault(function_of(case) if case.comparisons else case.id, []).append(case)
    return [
        FailureGroup(cell, first, f"{name}: {counted(1 + len(others), 'place')}" if others else "")
        for name, (first, *others) in families.items()
    ]


def _settings(case: CaseResult) -> dict[str, str]:
    dtype, *rest = case.id.partition("[")[2].removesuffix("]").split(",")
    return {"dtype": dtype} | {name: value for name, _, value in (part.partition("=") for part in rest)}


def _shared_settings(failed: Sequence[Mapping[str, str]], passed: Sequence[Mapping[str, str]]) -> list[str]:
    """The fewest conditions that all failures meet, and that rule out the most of the cases that passed."""
    conditions = {
        name: {case[name] for case in failed} for name in failed[0] if all(name in c for c in failed)
    }
    conditions = {n: v for n, v in conditions.items() if len(v) <= 2 or n not in ("dtype", *_NAMED)}
    chosen: list[str] = []
    while conditions and len(chosen) < _MOST_CONDITIONS:
        left = {n: [case for case in passed if case.get(n) in values] for n, values in conditions.items()}
        name = min(left, key=lambda n: (len(left[n]), len(conditions[n]), n != "form"))
        if len(left[name]) >= len(passed):
            break
        chosen.append(_worded(name, sorted(conditions.pop(name))))
        passed = left[name]
    return chosen


def _worded(name: str, values: Sequence[str]) -> str:
    either = " or ".join(values)
    if name == "dtype":
        return either
    if name in _NAMED:
        return f"{name}={either}"
    layout = either if len(values) == 1 else "strided"
    return f"{'an' if layout[0] in 'aeiou' else 'a'} {layout} {name}{'=' if name == 'out' else ''}"
