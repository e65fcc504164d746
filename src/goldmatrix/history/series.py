"""Turns a cell's entries into one series of outcomes for each case that ever failed."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from goldmatrix.core.results import STACK_SUITE
from goldmatrix.history.summary import FAILURES, NO_VERDICT, PASSED, CaseList, Entry, Summary
from goldmatrix.portable.protocol import suite_of

RECENT_RUNS = 90
"""Flaky cases and bad nodes are looked for in this many of a case's last runs."""
CURRENT_RUNS = 30
"""They are named until this many runs have passed since their last failure."""

_GONE = "\0"
Positions = NDArray[np.intp]


class Outcome(NamedTuple):
    entry: Entry
    letter: str
    is_bad: bool

    @property
    def is_formal(self) -> bool:
        """It failed with no wrong result: the case was edited, or the run asked for more."""
        return self.letter in "SR"


@dataclass(eq=False)
class Series:
    """Cases of one cell that have the same outcomes in every run."""

    cell: str
    cases: list[str]
    runs: list[list[Outcome]]  # of each run that judged them, with an outcome for each node


def by_cell(summaries: Sequence[Summary]) -> dict[str, list[Entry]]:
    cells = defaultdict(list)
    for entry in (entry for summary in summaries for entry in summary.entries):
        cells[entry.cell].append(entry)
    return dict(cells)


class CaseIndex:
    """Finds cases in the case lists of a history, which may be many and long."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = defaultdict(itertools.count().__next__)
        self._numbered = functools.cache(lambda cases: self.numbers(cases.ids))

    def numbers(self, ids: Collection[str]) -> NDArray[np.int32]:
        return np.fromiter(map(self._numbers.__getitem__, ids), np.int32, len(ids))

    def positions(self, numbers: NDArray[np.int32], cases: CaseList) -> Positions:
        """-1 for a case that the list lacks."""
        own = self._numbered(cases)
        where = np.full(len(self._numbers), -1, np.intp)
        where[own] = np.arange(len(own))
        return where[numbers]


def is_failure(letters: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return (letters >= ord("A")) & (letters <= ord("Z"))


def failed_positions(outcomes: bytes) -> Positions:
    return np.flatnonzero(is_failure(np.frombuffer(outcomes, np.uint8)))


def series_of(entries: Sequence[Entry], index: CaseIndex) -> Iterator[Series]:
    """``entries`` are those of one cell, oldest first. A case that was since deleted has no series."""
    distinct = {(entry.cases, entry.outcomes) for entry in entries}
    ids = sorted({cases.ids[i] for cases, outcomes in distinct for i in failed_positions(outcomes).tolist()})
    numbers, suites = index.numbers(ids), np.array([suite_of(case) for case in ids], str)
    positions = {cases: index.positions(numbers, cases) for cases in {cases for cases, _ in distinct}}
    gone = {cases: (own < 0) & np.isin(suites, list(cases.suites)) for cases, own in positions.items()}
    of_stack = suites == STACK_SUITE
    table = np.empty((len(entries), len(ids)), np.uint8)
    for row, entry in zip(table, entries, strict=True):
        own = positions[entry.cases]
        row[:] = np.where(own < 0, ord(NO_VERDICT), np.frombuffer(entry.outcomes, np.uint8)[own])
        if entry.is_whole:
            row[gone[entry.cases]] = ord(_GONE)
            row[(own < 0) & of_stack] = ord(PASSED)  # a run lists a check of its stack only if that fails
    alike = defaultdict(list)
    for case, column in zip(ids, np.ascontiguousarray(table.T), strict=True):
        alike[column.tobytes().decode()].append(case)

    # Series share these objects, since a year of flaky cases would make millions.
    @functools.cache
    def outcome(entry: Entry, letter: str) -> Outcome:
        return Outcome(entry, letter, letter in FAILURES)

    for letters, cases in alike.items():
        if not letters.rstrip(NO_VERDICT).endswith(_GONE):
            pairs = zip(entries, letters, strict=True)
            judged = [outcome(entry, letter) for entry, letter in pairs if letter not in (NO_VERDICT, _GONE)]
            runs = [list(own) for _, own in itertools.groupby(judged, lambda seen: seen.entry.run)]
            yield Series(entries[0].cell, cases, runs)
