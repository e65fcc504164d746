"""Decides whether a baseline, which is another build that the user trusts, fails a case in the same way."""

import re

from goldmatrix.core.results import CaseResult, Comparison

# One fault gives errors within this factor of each other on two builds.
_SAME_SIZE = 2


def fails_alike(own: CaseResult, other: CaseResult) -> bool:
    """``own`` has failed. An error that is larger, or in another output, is another fault."""
    if other.verdict not in ("failed", "error", "known") or own.ended != other.ended:
        return False
    if own.ended:
        message = other.notes[0] if other.verdict == "known" and other.notes else other.reason
        return own.ended != "timeout" and _gist(own.reason) == _gist(message)
    if not (own.produced and other.produced and own.produced.inputs == other.produced.inputs):
        return False
    faults = [comparison for comparison in own.comparisons if comparison.fault]
    return bool(faults) and all(any(_is_within(c, theirs) for theirs in other.comparisons) for c in faults)


def _is_within(own: Comparison, other: Comparison) -> bool:
    if (own.output, own.fault, own.found) != (other.output, other.fault, other.found):
        return False
    sizes = ("margin", "rms_margin", "past", "misplaced")
    return all(getattr(own, size) <= _SAME_SIZE * max(1, getattr(other, size)) for size in sizes)


def _gist(message: str) -> str:
    """Without the paths, which differ between two installations."""
    return re.sub(r"\S*/\S+", "", message)
