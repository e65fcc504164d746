"""Says what a history shows: what fails and since when, what was fixed, and what is flaky."""

import datetime
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from goldmatrix.core.findings import Failure, Findings, Fix, Flaky
from goldmatrix.core.results import now
from goldmatrix.history.flaky import is_flaky, last_streak
from goldmatrix.history.nodes import bad_nodes, failures_of_nodes
from goldmatrix.history.series import RECENT_RUNS, CaseIndex, Outcome, Series, by_cell, series_of
from goldmatrix.history.summary import FAILURES, KNOWN, Entry, Run, Summary

IDLE_DAYS = 60
"""A case that no run has judged for this long has left the matrix."""
_RUNS_SINCE_FIX = 7


def findings_of(summaries: Sequence[Summary], index: CaseIndex) -> Findings:
    """``summaries`` are in order. It doesn't look at margins."""
    newest = datetime.datetime.fromisoformat(min(summaries[-1].run.started, now()))  # a clock may be wrong
    oldest = (newest - datetime.timedelta(IDLE_DAYS)).isoformat()
    return _findings(summaries, index, lambda run: run.started >= oldest, _RUNS_SINCE_FIX)


def news_of(summaries: Sequence[Summary]) -> Findings:
    """Only what concerns the last run: each case that failed in it, and each that it fixed."""
    last = summaries[-1].run
    found = _findings(summaries, CaseIndex(), lambda run: run is last, 1)
    found.flaky = [flaky for flaky in found.flaky if flaky.last_bad.id == last.id]
    found.bad_nodes = [node for node in found.bad_nodes if node.last_bad.id == last.id]
    found.not_run_lately = {}
    return found


def _findings(
    summaries: Sequence[Summary],
    index: CaseIndex,
    is_current: Callable[[Run], bool],
    fixed_within: int,
) -> Findings:
    all_series = [series for entries in by_cell(summaries).values() for series in series_of(entries, index)]
    blamed, idle = failures_of_nodes(all_series), Counter[str]()
    found = Findings(runs=len(summaries), first=summaries[0].run.started, last=summaries[-1].run.started)
    for series in all_series:
        line = list(_line(series, blamed.get(series, set())))
        if not (line and is_current(line[-1].entry.run)):
            if line and line[-1].is_bad:
                idle[series.cell] += len(series.cases)
        elif is_flaky(line):
            found.flaky.append(_flaky(series, line[-RECENT_RUNS:]))
        elif line[-1].is_bad:
            found.failing.append(_failure(series, line))
        elif bad := [n for n in range(max(0, len(line) - fixed_within - 1), len(line)) if line[n].is_bad]:
            found.fixed.append(_fix(series, line[: bad[-1] + 2]))
    current = {series: own for series, own in blamed.items() if is_current(series.runs[-1][0].entry.run)}
    found.bad_nodes, found.not_run_lately = list(bad_nodes(current)), dict(idle)
    found.failing.sort(key=lambda failure: failure.first_bad.started, reverse=True)
    found.flaky.sort(key=lambda flaky: flaky.bad_runs / flaky.runs, reverse=True)
    return found


def _line(series: Series, blamed: set[Entry]) -> Iterator[Outcome]:
    """Each run's worst outcome, without the failures that a node is to blame for."""
    for run in series.runs:
        if len(run) == 1 and not blamed:
            yield run[0]
        elif own := [seen for seen in run if seen.entry not in blamed]:
            yield max(own, key=lambda seen: (seen.is_bad, seen.letter == KNOWN))


def _failure(series: Series, line: Sequence[Outcome]) -> Failure:
    streak = last_streak(line)
    first, last = line[-streak].entry, line[-1]
    good = next((seen.entry for seen in reversed(line) if not seen.is_bad), None)
    return Failure(
        cell=series.cell,
        cases=series.cases,
        verdict=FAILURES[last.letter],
        reason=last.entry.reasons.get(series.cases[0], ""),
        last_good=good.place if good else None,
        first_bad=first.place,
        last_bad=last.entry.place,
        bad_runs=streak,
        changed=good.changes_to(first) if good else {},
        is_new=streak == 1 or is_flaky(line[:-1]),
    )


def _fix(series: Series, line: Sequence[Outcome]) -> Fix:
    bad, good = line[-2:]
    return Fix(
        failure=_failure(series, line[:-1]),
        first_good=good.entry.place,
        changed=bad.entry.changes_to(good.entry),
        is_known=good.letter == KNOWN,
    )


def _flaky(series: Series, line: Sequence[Outcome]) -> Flaky:
    bad = [seen.entry for seen in line if seen.is_bad]
    has_moved = len({seen.entry.node for run in series.runs[-RECENT_RUNS:] for seen in run}) > 1
    return Flaky(
        cell=series.cell,
        cases=series.cases,
        bad_runs=len(bad),
        runs=len(line),
        last_bad=bad[-1].place,
        nodes=sorted({entry.node for entry in bad if entry.node}) if has_moved else [],
    )
