"""Tells a case that fails by chance from one that broke, was mended, and broke again."""

import itertools
from collections.abc import Sequence

from goldmatrix.history.series import CURRENT_RUNS, RECENT_RUNS, Outcome

_UNLIKELY = 0.002  # a site has many flaky cases, and each that passes for broken raises an alarm


def last_streak(line: Sequence[Outcome]) -> int:
    """The number of failures with which ``line`` ends. A wrong result doesn't continue a stale one."""
    is_formal = bool(line) and line[-1].is_formal
    alike = itertools.takewhile(lambda seen: seen.is_bad and seen.is_formal == is_formal, reversed(line))
    return sum(1 for _ in alike)


def is_flaky(line: Sequence[Outcome]) -> bool:
    """``line`` has one outcome for each run. A flaky case that now fails every time is no longer flaky."""
    if line[-1].is_formal or not any(seen.is_bad for seen in line[-CURRENT_RUNS:]):
        return False
    streak = last_streak(line)
    earlier = [seen for seen in line[: len(line) - streak][-RECENT_RUNS:] if not seen.is_formal]
    spells = [len(list(own)) for is_bad, own in itertools.groupby(seen.is_bad for seen in earlier) if is_bad]
    # The chance that a run fails. It is taken from how often spells begin, since an outage is long.
    rate = min(0.9, (len(spells) + 1) / (len(earlier) - sum(spells) + 2))
    blips = sum(rate**length >= _UNLIKELY for length in spells)
    if blips < 2 or rate**streak < _UNLIKELY or _follows_stack(earlier, len(spells)):
        return False
    return not (streak and _is_upgraded(earlier, line[-streak]))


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


def _is_upgraded(earlier: Sequence[Outcome], failure: Outcome) -> bool:
    """Whether it failed on the first run with a new driver, library or the like."""
    stack = failure.entry.stack
    known = {name: {seen.entry.stack.get(name) for seen in earlier} for name in stack.keys() - {"commit"}}
    return any(
        stack[name] not in values and len(values) <= len(earlier) / 2 for name, values in known.items()
    )
