"""Decides whether the known issues of a cell cover a failure. One may have expired, or be too wide."""

import datetime
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from goldmatrix.core.results import CaseResult
from goldmatrix.judge.known_issues_yaml import KnownIssue
from goldmatrix.judge.upstream import UpstreamFault
from goldmatrix.judge.wildcards import matches, matches_case
from goldmatrix.portable.protocol import suite_of

# One pattern may match a family, such as ops::attention_*, but not most of a suite.
_MOST_FUNCTIONS = 10


class Failure(NamedTuple):
    kind: str
    output: str = ""
    message: str = ""
    error: float = 0.0  # of the finite values: its norm, over that of the output


class Cover(NamedTuple):
    """How far the known issues explain one case's failures."""

    expecting: list[str]  # the file and line of each entry that expects one of the failures
    reason: str  # empty unless entries that apply cover every failure
    notes: list[str]


class CellIssues:
    def __init__(
        self,
        issues: Mapping[str, KnownIssue] | None = None,
        today: datetime.date = datetime.date.min,
        case_ids: Callable[[], Collection[str]] = tuple,
    ) -> None:
        """``issues`` are keyed by file and line. ``case_ids`` shows how much of a suite a pattern matches."""
        self._issues, self._today, self._case_ids = issues or {}, today, case_ids
        self._by_suite: dict[str, dict[str, KnownIssue]] = {}
        self._excess: dict[str, str] = {}

    def naming(self, case_id: str) -> dict[str, KnownIssue]:
        suite = suite_of(case_id)
        if suite not in self._by_suite:
            self._by_suite[suite] = {p: issue for p, issue in self._issues.items() if issue.may_name(suite)}
        return {place: issue for place, issue in self._by_suite[suite].items() if issue.names(case_id)}

    def cover(self, case_id: str, failures: Sequence[Failure]) -> Cover:
        expecting, notes, reasons, covered = [], [], dict[str, str](), set[Failure]()
        for place, issue in self.naming(case_id).items():
            if not (expected := [failure for failure in failures if _expects(issue, failure)]):
                continue
            expecting.append(place)
            # Written with "not", so that an error of NaN counts as too large.
            larger = [failure.error for failure in expected if not failure.error <= issue.up_to]
            if issue.expires < self._today:
                notes.append(f"The known issue at {place} expired on {issue.expires}.")
            elif excess := self._too_wide(issue, case_id):
                notes.append(
                    f"The known issue at {place} doesn't apply, since {excess}. "
                    f"Name each function, as in {case_id.partition('[')[0]}."
                )
            else:
                covered.update(failure for failure in expected if failure.error <= issue.up_to)
                reasons.setdefault(issue.reason, place)
                if larger:
                    notes.append(
                        f"The known issue at {place} covers an error of up to {issue.up_to:g} times the "
                        f"output (its up_to), but this one is {max(larger):.3g} times."
                    )
        if not (failures and covered.issuperset(failures)):
            return Cover(expecting, "", notes)
        return Cover(expecting, "; ".join(f"{reason} ({place})" for reason, place in reasons.items()), [])

    def unneeded(self, cases: Sequence[CaseResult], whole_suites: Collection[str]) -> Iterator[str]:
        """A note on each entry that these results show to be of no use."""
        named = [(case, place) for case in cases for place in self.naming(case.id)]
        passed = {place for case, place in named if case.evidence}
        passed -= {place for case in cases for place in case.known_issues}
        unnamed = self._issues.keys() - {place for _, place in named}
        for place, issue in self._issues.items():
            if isinstance(issue, UpstreamFault):
                continue
            if place in passed:
                yield f"The known issue at {place} no longer fails here. Remove it, or narrow its cell."
            elif place in unnamed and all(suite_of(pattern) in whole_suites for pattern in issue.case):
                yield f"The known issue at {place} names no case. Remove it, or correct its id."

    def _too_wide(self, issue: KnownIssue, case_id: str) -> str:
        """Why no pattern of the entry that matches this case is narrow enough; empty if one is."""
        patterns = [pattern for pattern in issue.case if matches_case([pattern], case_id)]
        return min(self._excess_of(pattern, case_id) for pattern in patterns)

    def _excess_of(self, pattern: str, case_id: str) -> str:
        _, bracket, variant = case_id.partition("[")
        if matches_case([pattern], f"{suite_of(case_id)}::\0{bracket}{variant}"):
            return f"'{pattern}' matches a case whatever its function is called"
        if pattern not in self._excess:
            case_ids = self._case_ids()
            matched = _functions([other for other in case_ids if matches_case([pattern], other)])
            suites = set(map(suite_of, matched))
            among = _functions([other for other in case_ids if suite_of(other) in suites])
            is_wide = len(matched) > max(1, min(_MOST_FUNCTIONS, len(among) // 2))
            self._excess[pattern] = (
                f"'{pattern}' matches {len(matched):,} of {len(among):,} functions" if is_wide else ""
            )
        return self._excess[pattern]


def _expects(issue: KnownIssue, failure: Failure) -> bool:
    named = matches(issue.output, failure.output) and issue.message in failure.message
    return named and failure.kind in issue.kind


def _functions(case_ids: Sequence[str]) -> set[str]:
    return {case_id.partition("[")[0] for case_id in case_ids}
