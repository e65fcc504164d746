"""Matches the patterns with * by which the YAML files name cases, outputs and cells."""

import functools
import re
from collections.abc import Sequence


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    # Brackets are part of a case's id, so only * is special. Atomic groups keep many stars fast.
    first, *rest = map(re.escape, pattern.split("*"))
    middle = "".join(f"(?>.*?{part})" for part in rest[:-1])
    return re.compile(first + middle + (f".*{rest[-1]}" if rest else ""), re.IGNORECASE | re.DOTALL)


def matches(patterns: Sequence[str], text: str) -> bool:
    """No pattern at all matches everything."""
    return not patterns or any(_compiled(pattern).fullmatch(text) for pattern in patterns)


def matches_case(patterns: Sequence[str], case_id: str) -> bool:
    """``suite::function`` stands for all of its variants."""
    return matches(patterns, case_id) or matches(patterns, case_id.partition("[")[0])
