"""Lets the built-in suites skip what a release doesn't have yet."""

from __future__ import annotations

import functools
import re

import torch

from goldmatrix import skip


@functools.lru_cache(maxsize=None)
def is_before(release: str) -> bool:
    ours, theirs = ([int(n) for n in re.findall(r"\d+", text)[:2]] for text in (torch.__version__, release))
    return ours < theirs


def needs(release: str, what: str) -> None:
    if is_before(release):
        skip(f"{what} needs torch {release}")
