"""The search itself. It sees only what each run of a build gave, so it does no I/O."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

State = Literal["wrong", "error", "passed"]
WORDS: dict[State, str] = {"wrong": "fails", "error": "ends in an error", "passed": "passes"}
_WORST_FIRST = list(WORDS)
# Which change is followed, if the ends differ in several ways. On an old release, an error is often only a
# function that it lacks.
_CHANGES: tuple[tuple[State, State], ...] = (
    *(("passed", "wrong"), ("wrong", "passed"), ("passed", "error")),
    *(("error", "passed"), ("error", "wrong"), ("wrong", "error")),
)
# A case that fails at random must not pass for a change, so these builds are run several times.
_RUNS_OF_ENDS, _RUNS_OF_NEIGHBOURS = 3, 5
_RUNS_FOR_RATE, _MOST_RUNS, _CHANCE_TO_MISS = 15, 60, 0.002
_MOST_TRIES = 1000
_SPARE_RUNS = 2  # for those that give no verdict
_MOST_MOVES_OF_AN_END = 4


class Trial(NamedTuple):
    """One run of one build."""

    states: Mapping[str, State]  # by case
    problem: str = ""  # why it lacks some


class Change(NamedTuple):
    cases: tuple[str, ...]
    before: State
    after: State

    @property
    def bad(self) -> State:
        return min(self.before, self.after, key=_WORST_FIRST.index)

    def shows_in(self, trial: Trial) -> list[str]:
        """The cases that are in the bad state."""
        return [case for case in self.cases if trial.states.get(case) == self.bad]


@dataclass
class Answer:
    """Builds are given by their place in the row."""

    kind: Literal["found", "widened", "no change", "ends unjudged", "too rare"]
    before: int
    after: int
    change: Change | None = None
    others: list[Change] = field(default_factory=list)  # between the ends, and not followed
    skipped: dict[int, str] = field(default_factory=dict)
    runs_to_pass: int = 1  # more if the cases are flaky


class Search:
    def __init__(self, count: int, run: Callable[[int, int], Trial], fewest_runs: int = 1) -> None:
        """``run`` takes a build, and the number of its earlier runs."""
        self._count, self._run, self._fewest_runs = count, run, fewest_runs
        self.trials: dict[int, list[Trial]] = defaultdict(list)

    def answer(self) -> Answer:
        last = self._count - 1
        if not any([self._runs(0), self._runs(last)]):
            return Answer("ends unjudged", 0, last, skipped=self._unjudged())
        low = self._judged_end(0, last)
        high = self._judged_end(last, low)
        if low == high or not (self._runs(low) and self._runs(high)):
            return Answer("ends unjudged", low, high, skipped=self._unjudged())
        for end in (low, high):
            self._repeat(end, max(_RUNS_OF_ENDS, self._fewest_runs))
        # Each run may show that a case is flaky. Then the search starts again, with all that it has seen.
        while True:
            seen = sum(map(len, self.trials.values()))
            answer = self._between(low, high)
            if sum(map(len, self.trials.values())) == seen:
                return answer

    def _between(self, low: int, high: int) -> Answer:
        if not (changes := self._changes(low, high)):
            is_whole = (low, high) == (0, self._count - 1) and self._states(low).keys() & self._states(high)
            return Answer("no change" if is_whole else "ends unjudged", low, high, skipped=self._unjudged())
        change, *others = changes
        answer = Answer("too rare", low, high, change, others, self._unjudged(), self._fewest_runs)
        if self._flaky().issuperset(change.cases):
            for runs in (_RUNS_FOR_RATE, _MOST_RUNS):
                self._repeat(low if change.before == change.bad else high, runs)
                answer.runs_to_pass = max(self._fewest_runs, self._runs_to_pass(change))
                if answer.runs_to_pass <= max(_MOST_RUNS, self._fewest_runs):
                    break
            else:
                return answer
        for end, state in ((low, change.before), (high, change.after)):
            if self._side(end, change, answer.runs_to_pass) != state:
                answer.kind = "ends unjudged"
                answer.skipped[end] = self._why_neither(end, change)
                return answer
        while (middle := _next(answer)) is not None and self._changes(low, high)[:1] == [change]:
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

    def _runs(self, build: int) -> bool:
        self._repeat(build, 1)
        return any(trial.states for trial in self.trials[build])

    def _repeat(self, build: int, runs: int) -> None:
        while len(self.trials[build]) < runs:
            self.trials[build].append(self._run(build, len(self.trials[build])))

    def _judged_end(self, end: int, other: int) -> int:
        """It moves in by ever larger steps, since builds that can't run come in stretches."""
        for step in (2**power for power in range(_MOST_MOVES_OF_AN_END)):
            if self._runs(end) or abs(other - end) < 2:
                break
            end += min(step, abs(other - end) // 2) * (1 if other > end else -1)
        return end

    def _unjudged(self) -> dict[int, str]:
        return {b: own[0].problem for b, own in self.trials.items() if own and not any(t.states for t in own)}

    def _states(self, build: int) -> dict[str, State]:
        """A case's state on a build is its worst in any run."""
        return {
            case: state
            for state in reversed(_WORST_FIRST)
            for trial in self.trials[build]
            for case, own in trial.states.items()
            if own == state
        }

    def _flaky(self) -> set[str]:
        seen = {
            (b, *pair)
            for b, trials in self.trials.items()
            for trial in trials
            for pair in trial.states.items()
        }
        return {case for build, case, state in seen if state != "passed" and (build, case, "passed") in seen}

    def _changes(self, low: int, high: int) -> list[Change]:
        """Those of steady cases come first."""
        before, after, flaky = self._states(low), self._states(high), self._flaky()
        groups = defaultdict(list)
        for case in sorted(before.keys() & after.keys()):
            if before[case] != after[case]:
                groups[case in flaky, _CHANGES.index((before[case], after[case]))].append(case)
        return [Change(tuple(groups[key]), *_CHANGES[key[1]]) for key in sorted(groups)]

    def _runs_to_pass(self, change: Change) -> int:
        """So many passes in a row that a bad build would hardly ever give them."""
        bad = [[bool(change.shows_in(trial)) for trial in own] for own in self.trials.values()]
        # A build's first failure only shows that it is bad, so it doesn't count towards the rate.
        failures = sum(sum(own) - 1 for own in bad if any(own))
        runs = sum(len(own) - 1 for own in bad if any(own))
        passes, chance = 0, 1.0
        while chance > _CHANCE_TO_MISS and passes < _MOST_TRIES:
            chance *= (runs - failures + passes + 1) / (runs + passes + 2)  # Laplace's rule of succession
            passes += 1
        return passes

    def _side(self, build: int, change: Change, runs_to_pass: int) -> State | None:
        """A build is bad if any of the cases ever is. None if it is like neither end."""
        good = change.after if change.before == change.bad else change.before
        for runs in itertools.count(1):
            self._repeat(build, runs)
            trials = self.trials[build]
            if any(map(change.shows_in, trials)):
                return change.bad
            passes = sum(all(trial.states.get(case) == good for case in change.cases) for trial in trials)
            if passes >= runs_to_pass:
                return good
            if not passes or len(trials) - passes > _SPARE_RUNS:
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
    tried = sorted(
        {answer.before, answer.after, *(b for b in answer.skipped if answer.before < b < answer.after)}
    )
    start, end = max(itertools.pairwise(tried), key=lambda pair: pair[1] - pair[0])
    return (start + end) // 2 if end - start > 1 else None
