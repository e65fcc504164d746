"""Tells a case that fails by chance from one that broke, was mended, and broke again."""

import itertools
from collections.abc import Sequence

from goldmatrix.history.series import CURRENT_RUNS, RECENT_RUNS, Outcome

_UNLIKELY = 0.002  # a site has many flaky cases, and each that passes for broken raises an alarm


def last_streak(line: Sequence[Outcome]) -> int:
    """The number of failures with which ``line`` ends."""
    return sum(1 for _ in itertools.takewhile(lambda seen: seen.is_bad, reversed(line)))


def is_flaky(line: Sequence[Outcome]) -> bool:
    """``line`` has one outcome for each run. A flaky case that now fails every time is no longer flaky."""
    streak = last_streak(line)
    earlier = line[: len(line) - streak][-RECENT_RUNS:]
    spells = sum(is_bad for is_bad, _ in itertools.groupby(seen.is_bad for seen in earlier))
    bad = [seen for seen in earlier if seen.is_bad]
    if spells < 2 or not any(seen.is_bad for seen in line[-CURRENT_RUNS:]):
        return False
    if all(seen.letter in "SR" for seen in bad):  # the case was edited, or the run asked for more
        return False
    rate = (len(bad) + 1) / (len(earlier) + 2)
    return rate**streak >= _UNLIKELY and not _follows_stack(earlier, spells)


def _follows_stack(line: Sequence[Outcome], spells: int) -> bool:
    """Whether it failed on some stacks or commits, and passed on others."""
    bad, good = ([seen.entry.stack for seen in line if seen.is_bad is side] for side in (True, False))
    if any(stack in good for stack in bad):
        return False
    # A part that is new nearly every night, such as a busy project's commit, would explain any failure.
    for name in {name for stack in (*bad, *good) for name in stack}:
        failing, passing = ({stack.get(name) for stack in side} for side in (bad, good))
        if failing.isdisjoint(passing) and len(failing | passing) <= len(line) / 2:
            return True
    return spells == 2
