"""Tells the controller how far a slow order has come, so that it can estimate the rest."""

from __future__ import annotations

import time
from typing import Callable

_EVERY_SECONDS = 0.5


class Progress:
    def __init__(self) -> None:
        self._listener: Callable[[float], None] = lambda _: None
        self._next = 0.0

    def follow(self, listener: Callable[[float], None]) -> None:
        """From now on, ``listener`` gets the share of the order that is done."""
        self._listener, self._next = listener, time.monotonic() + _EVERY_SECONDS

    def report(self, share: float) -> None:
        if time.monotonic() > self._next:
            self._next = time.monotonic() + _EVERY_SECONDS
            self._listener(share)


PROGRESS = Progress()
