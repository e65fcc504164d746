"""The faults that goldmatrix reports as a sentence and an exit code, never as a traceback."""

import difflib
from collections.abc import Iterable
from typing import ClassVar

INTERRUPTED = 130  # the exit code


class GoldmatrixError(Exception):
    exit_code: ClassVar[int]


class UsageError(GoldmatrixError):
    """Wrong arguments or files, or a selection that matches nothing."""

    exit_code = 2


class UnavailableError(GoldmatrixError):
    """Something that was selected could not be run or judged."""

    exit_code = 3


class HangUp(KeyboardInterrupt):
    """The terminal is gone. Nobody asked to stop, so submitted jobs are left running."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the likeliest choice, or else all of them."""
    known = list(choices)
    if near := difflib.get_close_matches(word.lower(), known, n=1):
        return f"Did you mean '{near[0]}'?"
    return f"Choose from: {', '.join(known[:20])}{', ...' if len(known) > 20 else ''}."
