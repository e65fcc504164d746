"""The search itself. It sees only what each run of a build gave, so it does no I/O."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal

from goldmatrix.diagnose.bisect.evidence import (
    WORDS,
    Change,
    State,
    Trial,
    changes_between,
    passes_needed,
    tally,
    varying,
    worst,
)

# A case that fails at random must not pass for a change, so these builds are run several times.
_RUNS_OF_ENDS, _RUNS_OF_NEIGHBOURS = 3, 5
_RUNS_FOR_RATE, _MOST_RUNS = 15, 60
_SPARE_RUNS = 2  # for those that give no verdict
_MOST_MOVES_OF_AN_END = 4


@dataclass
class Answer:
    """Builds are given by their place in the row."""

    kind: Literal["found", "widened", "no change", "ends unjudged", "too rare"]
    before: int
    after: int
    change: Change | None = None
    others: list[Change] = field(default_factory=list)  # between the ends, and not followed
    skipped: dict[int, str] = field(default_factory=dict)
    runs_to_pass: int = 1  # more if the case is flaky


class Search:
    def __init__(self, count: int, run: Callable[[int, int], Trial], fewest_runs: int = 1) -> None:
        """``run`` takes a build, and the number of its earlier runs."""
        self._last, self._run, self._fewest_runs = count - 1, run, fewest_runs
        self.trials: dict[int, list[Trial]] = defaultdict(list)
        self._unjudged: dict[int, str] = {}  # the builds that can't serve as an end, with the reason

    def answer(self) -> Answer:
        low, high = 0, self._last
        if any([self._judges(low), self._judges(high)]):
            low = self._judged_end(low, high)
            high = self._judged_end(high, low)
        if {low, high} & self._unjudged.keys():
            return Answer("ends unjudged", low, high, skipped=self._unjudged)
        answer = self._settled(low, high)
        if answer.kind == "no change":
            # A case that fails on one end says nothing until another build has judged it too.
            low = self._judged_end(low, high, self._failing_alone(high, low))
            high = self._judged_end(high, low, self._failing_alone(low, high))
            answer = self._settled(low, high)
        if answer.kind == "no change" and (self._unjudged or not self._shared(low, high)):
            answer.kind = "ends unjudged"
        return answer

    def _settled(self, low: int, high: int) -> Answer:
        """Each run may show that a case is flaky. Then the search starts again, with all that it has seen."""
        for end in (low, high):
            self._repeat(end, max(_RUNS_OF_ENDS, self._fewest_runs))
        while True:
            seen = sum(map(len, self.trials.values()))
            answer = self._between(low, high)
            if sum(map(len, self.trials.values())) == seen:
                return answer

    def _between(self, low: int, high: int) -> Answer:
        def changes() -> list[Change]:
            return changes_between(self.trials[low], self.trials[high])

        answer = Answer("no change", low, high, skipped=dict(self._unjudged), runs_to_pass=self._fewest_runs)
        flaky = set[str]().union(*map(varying, self.trials.values()))
        if not (found := changes()):
            for end in (low, high) if flaky else ():  # three runs can't tell a rare failure from a usual one
                self._repeat(end, _RUNS_FOR_RATE)
            return answer
        change, *others = found
        answer.change, answer.others = change, [other for other in others if other.is_steady]
        bad_end, good_end = change.bad_and_good(low, high)
        if flaky.intersection(change.cases):
            self._repeat(bad_end, _RUNS_FOR_RATE)
        if not change.is_steady:
            answer.runs_to_pass = self._runs_to_pass(bad_end, change, len(flaky))
            if answer.runs_to_pass > max(_MOST_RUNS, self._fewest_runs):
                answer.kind = "too rare"
                return answer
        if self._side(good_end, change, answer.runs_to_pass) != change.good:
            answer.kind, answer.skipped[good_end] = "ends unjudged", self._why_neither(good_end, change)
            return answer
        while (middle := _next(answer)) is not None and changes()[:1] == [change]:
            side = self._side(middle, change, answer.runs_to_pass)
            if side == change.before:
                answer.before = middle
            elif side == change.after:
                answer.after = middle
            else:
                answer.skipped[middle] = self._why_neither(middle, change)
        for neighbour in (answer.before, answer.after) if middle is None else ():
            self._repeat(neighbour, _RUNS_OF_NEIGHBOURS)
        answer.kind = "found" if answer.after == answer.before + 1 else "widened"
        return answer

    def _repeat(self, build: int, runs: int) -> None:
        while len(self.trials[build]) < runs:
            self.trials[build].append(self._run(build, len(self.trials[build])))

    def _judges(self, build: int, cases: Collection[str] = ()) -> bool:
        """Whether it gives any verdict, or with ``cases``, one for any of those."""
        self._repeat(build, 1)
        judged = tally(self.trials[build]).keys()
        if not (judged & set(cases) if cases else judged):
            problem = self.trials[build][0].problem
            self._unjudged[build] = problem or f"{min(cases, default='each case')} got no verdict that counts"
        return build not in self._unjudged

    def _judged_end(self, end: int, other: int, cases: Collection[str] = ()) -> int:
        """It moves in by ever larger steps, since builds that can't run come in stretches."""
        for power in itertools.count():
            if self._judges(end, cases) or abs(other - end) < 2 or power == _MOST_MOVES_OF_AN_END:
                break
            end += min(2**power, abs(other - end) // 2) * (1 if other > end else -1)
        return end

    def _shared(self, first: int, second: int) -> set[str]:
        return tally(self.trials[first]).keys() & tally(self.trials[second]).keys()

    def _failing_alone(self, build: int, other: int) -> set[str]:
        failing = {case for case, counts in tally(self.trials[build]).items() if worst(counts) != "passed"}
        return failing - self._shared(build, other)

    def _runs_to_pass(self, bad_end: int, change: Change, candidates: int) -> int:
        """The better the rate is known, the fewer runs each other build needs."""
        while True:
            runs = len(trials := self.trials[bad_end])
            needed = passes_needed(tally(trials)[change.cases[0]], change.bad, candidates)
            if needed <= max(runs, self._fewest_runs) or runs >= _MOST_RUNS:
                return max(needed, self._fewest_runs)
            self._repeat(bad_end, runs + _RUNS_FOR_RATE)

    def _side(self, build: int, change: Change, runs_to_pass: int) -> State | None:
        """None if it is like neither end."""
        for runs in itertools.count(1):
            self._repeat(build, runs)
            trials = self.trials[build]
            counts = tally(trials)
            failures = max(counts.get(case, Counter())[change.bad] for case in change.cases)
            passes = min(counts.get(case, Counter())[change.good] for case in change.cases)
            if not change.is_steady:
                # One failure may have another cause, so it only doubles the runs.
                is_bad, is_good = failures > 1, passes >= runs_to_pass * (1 + failures)
            elif failures and len(trials) < _RUNS_FOR_RATE and varying(trials).intersection(change.cases):
                continue
            else:  # a build that fails now and then is more like the good end than the bad one
                is_bad, is_good = failures > passes, passes > 0 and passes + failures >= runs_to_pass
            if is_bad or is_good:
                return change.bad if is_bad else change.good
            if not (passes or failures) or len(trials) - passes - failures > _SPARE_RUNS:
                break
        return None

    def _why_neither(self, build: int, change: Change) -> str:
        for trial, case in itertools.product(self.trials[build], change.cases):
            if case not in trial.states:
                return trial.problem or f"{case} got no verdict that counts"
            if trial.states[case] not in (change.before, change.after):
                return f"{case} {WORDS[trial.states[case]]} there, which is like neither end"
        return "its verdicts vary"


def _next(answer: Answer) -> int | None:
    """The middle of the longest stretch of builds that are still untried."""
    skipped = (build for build in answer.skipped if answer.before < build < answer.after)
    start, end = max(
        itertools.pairwise(sorted({answer.before, answer.after, *skipped})), key=lambda p: p[1] - p[0]
    )
    return (start + end) // 2 if end - start > 1 else None
