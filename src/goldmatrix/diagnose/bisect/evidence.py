"""What the runs so far say: which cases differ between two builds, and whether chance could explain that."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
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
_CHANCE_TO_MISS, _MOST_PASSES = 0.0005, 1000


class Trial(NamedTuple):
    """One run of one build."""

    states: Mapping[str, State]  # by case
    problem: str = ""  # why it lacks some


class Change(NamedTuple):
    cases: tuple[str, ...]
    before: State
    after: State
    is_steady: bool  # the bad end showed it in every run. If not, it has one case

    @property
    def bad(self) -> State:
        return min(self.before, self.after, key=_WORST_FIRST.index)

    @property
    def good(self) -> State:
        return self.after if self.bad == self.before else self.before

    def bad_and_good(self, before: int, after: int) -> tuple[int, int]:
        return (before, after) if self.bad == self.before else (after, before)

    def shows_in(self, trial: Trial) -> list[str]:
        """The cases that are in the bad state."""
        return [case for case in self.cases if trial.states.get(case) == self.bad]


def tally(trials: Sequence[Trial]) -> dict[str, Counter[State]]:
    counts = defaultdict[str, Counter[State]](Counter)
    for trial in trials:
        for case, state in trial.states.items():
            counts[case][state] += 1
    return dict(counts)


def worst(counts: Counter[State]) -> State:
    return min(counts, key=_WORST_FIRST.index)


def varying(trials: Sequence[Trial]) -> set[str]:
    return {case for case, counts in tally(trials).items() if len(counts) > 1}


def changes_between(first: Sequence[Trial], last: Sequence[Trial]) -> list[Change]:
    """The one to follow comes first."""
    before, after = tally(first), tally(last)
    steady, flaky = defaultdict(list), []
    for case in sorted(before.keys() & after.keys()):
        ends = before[case], after[case]
        for pair in _CHANGES:
            change = Change((case,), *pair, is_steady=False)
            bad, good = ends if change.bad == change.before else ends[::-1]
            failures = bad[change.bad]
            # A lone failure on the good end, as from a full GPU, must not hide a steady change.
            if failures == bad.total() and good[change.good] > good.total() / 2:
                steady[pair].append(case)
            elif failures and good[change.good] == good.total():
                flaky.append((-failures / bad.total(), change))
    groups = [Change(tuple(steady[pair]), *pair, is_steady=True) for pair in _CHANGES if pair in steady]
    return groups + [change for _, change in sorted(flaky)]


def passes_needed(counts: Counter[State], bad: State, candidates: int) -> int:
    """So many in a row that a build like the bad end would hardly ever give them, by Fisher's exact test.

    The case was picked from ``candidates`` that vary, so chance had that many tries.
    """
    runs, failures = counts.total(), counts[bad]
    for passes in range(1, _MOST_PASSES):
        if math.comb(runs, failures) / math.comb(runs + passes, failures) * candidates <= _CHANCE_TO_MISS:
            return passes
    return _MOST_PASSES
