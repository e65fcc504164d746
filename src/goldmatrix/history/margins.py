"""Follows margins over time, and finds those that creep towards their limit."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from goldmatrix.core.findings import Creep
from goldmatrix.history.series import CURRENT_RUNS, CaseIndex, Positions, by_cell, is_failure
from goldmatrix.history.summary import PASSED, CaseList, Entry, Margins, Run, Summary
from goldmatrix.store import LostError

NEAR_LIMIT = 0.5
_LEAST_STEP, _LEAST_RISE, _RISE_OVER_NOISE = 0.04, 0.15, 5
_SPANS = (None, 90, 30, 9)  # of runs; None is all of them


@dataclass(frozen=True)
class Course:
    """The margins of some cases of one cell."""

    cases: list[str]
    runs: list[Run]
    margins: Margins  # a row for each run, and a column for each case
    failed: NDArray[np.bool_]  # likewise


class MarginReader:
    def __init__(self, summaries: Sequence[Summary]) -> None:
        self._summaries = summaries
        self.problems: set[str] = set()

    def _of_entries(self, summary: Summary) -> Iterator[tuple[Entry, Margins]]:
        try:
            margins = summary.margins()
        except (LostError, ValueError) as error:
            self.problems.add(f"The margins of run {summary.run.id} are left out: {error}.")
            return
        ends = list(itertools.accumulate(len(entry.outcomes) for entry in summary.entries))
        yield from zip(summary.entries, np.split(margins, ends[:-1]), strict=True)

    def near_limit(self) -> dict[str, dict[str, float]]:
        """By cell, the cases that passed with a margin of NEAR_LIMIT or more when they last ran."""
        # Cells may run other suites on other days, so the last run of each case list counts.
        last = {
            (e.cell, e.cases): e.run for own in by_cell(self._summaries).values() for e in own[-CURRENT_RUNS:]
        }
        runs, near = set(last.values()), defaultdict[str, dict[str, float]](dict)
        for summary in (summary for summary in self._summaries if summary.run in runs):
            for entry, margins in self._of_entries(summary):
                if last.get((entry.cell, entry.cases)) is summary.run:
                    passed = np.frombuffer(entry.outcomes, np.uint8) == ord(PASSED)
                    for i in np.flatnonzero(passed & (margins >= NEAR_LIMIT)).tolist():
                        near[entry.cell][entry.cases.ids[i]] = float(margins[i])
        return near

    def courses(self, wanted: Mapping[str, Collection[str]], index: CaseIndex) -> dict[str, Course]:
        """``wanted`` has the cases of each cell. A run on several nodes gives its largest margin."""
        cases = {cell: sorted(ids) for cell, ids in wanted.items() if ids}
        numbers = {cell: index.numbers(ids) for cell, ids in cases.items()}
        positions: dict[tuple[str, CaseList], Positions] = {}
        rows: dict[str, dict[Run, tuple[Margins, NDArray[np.bool_]]]] = defaultdict(dict)
        for summary in (s for s in self._summaries if any(entry.cell in cases for entry in s.entries)):
            for entry, margins in (pair for pair in self._of_entries(summary) if pair[0].cell in cases):
                if (key := (entry.cell, entry.cases)) not in positions:
                    positions[key] = index.positions(numbers[entry.cell], entry.cases)
                own = positions[key]
                row = np.where(own < 0, np.float32("nan"), margins[own])
                failed = (own >= 0) & is_failure(np.frombuffer(entry.outcomes, np.uint8)[own])
                other_row, other_failed = rows[entry.cell].get(entry.run, (row, failed))
                rows[entry.cell][entry.run] = np.fmax(row, other_row), failed | other_failed
        return {
            cell: Course(cases[cell], list(own), *map(np.stack, zip(*own.values(), strict=True)))
            for cell, own in rows.items()
        }


def creeping(cell: str, course: Course) -> Iterator[Creep]:
    # Few margins have moved at all, and testing the others one by one would take most of the time.
    within = np.where(course.margins <= 1, course.margins, np.float32("nan"))
    spread = np.fmax.reduce(within) - np.fmin.reduce(within)
    for column in np.flatnonzero(spread >= _LEAST_RISE).tolist():
        (rows,) = np.nonzero(within[:, column] >= 0)
        values = within[rows, column].tolist()
        if found := _rise(values):
            count, then, now = found
            since = course.runs[rows[-count]].started
            yield Creep(
                cell=cell,
                case=course.cases[column],
                since=since,
                margin_then=round(then, 2),
                margin=round(now, 2),
            )


def _rise(values: list[float]) -> tuple[int, float, float] | None:
    """The longest span of runs in which the margin rose from third to third, with its first and last level.

    One step, as after an upgrade, is no creep. Nor is a rise that the changes from run to run could give.
    """
    now = _median(values[-3:])
    if now < NEAR_LIMIT:
        return None
    for span in _SPANS:
        if (third := min(span or len(values), len(values)) // 3) < 2:
            continue
        own = values[-3 * third :]
        first, second, last = (_median(own[start : start + third]) for start in (0, third, 2 * third))
        if min(second - first, last - second, now - second) >= _LEAST_STEP and now - first >= _LEAST_RISE:
            noise = float(np.abs(np.diff(values[-max(len(own), CURRENT_RUNS) :])).mean())
            if now - first >= _RISE_OVER_NOISE * noise:
                return len(own), _median(own[:3]), now
    return None


def _median(values: list[float]) -> float:
    return sorted(values)[len(values) // 2]
