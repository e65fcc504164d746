"""What a run is doing now, on standard error: live lines in a terminal, plain lines in a log."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from rich.text import Text

from goldmatrix.core.console import Console
from goldmatrix.core.sentences import printable

_DRAW_EVERY_SECONDS, _SLOW_SECONDS, _LOG_EVERY_SECONDS = 0.2, 2, 30


class Progress:
    """Several threads may share one."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(quiet=True, force_terminal=False) if quiet else Console(stderr=True)
        self._status = self._console.status("")
        self._lines: dict[str, str] = {}
        self._lock = threading.Lock()

    def say(self, text: str) -> None:
        self._console.print(Text(printable(text)), soft_wrap=True)

    @contextlib.contextmanager
    def working_on(self, title: str) -> Iterator["CellProgress"]:
        line, ended = CellProgress(self, title), threading.Event()

        def keep_drawing() -> None:
            while not ended.wait(_DRAW_EVERY_SECONDS):
                line.draw()

        line.draw()
        (thread := threading.Thread(target=keep_drawing, daemon=True)).start()
        try:
            yield line
        finally:
            ended.set()
            thread.join()
            self.show(title, "")

    def show(self, title: str, state: str) -> bool:
        """Sets a title's live line, or removes it if ``state`` is empty. Returns False in a log."""
        if not self._console.is_terminal:
            return False
        with self._lock:
            self._lines = {t: s for t, s in (self._lines | {title: state}).items() if s}
            self._status.update(Text(printable("\n".join(f"{t}: {s}" for t, s in self._lines.items()))))
            (self._status.start if self._lines else self._status.stop)()
        return True


class CellProgress:
    """The progress of one cell, in stages. A stage that takes long shows how long the rest may take."""

    def __init__(self, progress: Progress, title: str) -> None:
        self._progress, self._title = progress, title
        self.begin("starting")

    def say(self, text: str) -> None:
        self._progress.say(f"{self._title}: {text}")

    def begin(self, what: str, total: int = 0, *, is_timed: bool = True) -> None:
        """With a ``total``, ``what`` is a plural such as "cases"."""
        self._stage = _Stage(what, total, time.monotonic() if is_timed else math.inf)
        self._next_line = self._stage.start + _SLOW_SECONDS

    def advance(self, item: str = "") -> None:
        self._stage.note(self._stage.done + 1, {k: v for k, v in self._stage.shares.items() if k != item})

    def partly(self, item: str, share: float) -> None:
        self._stage.note(self._stage.done, self._stage.shares | {item: share})

    def draw(self) -> None:
        text, now = self._stage.describe(), time.monotonic()
        if not self._progress.show(self._title, text) and now > self._next_line:
            # A log gets ever fewer lines.
            self._next_line = now + min(now - self._stage.start, _LOG_EVERY_SECONDS)
            self.say(text)


@dataclass
class _Stage:
    what: str
    total: int
    start: float
    done: int = 0
    shares: dict[str, float] = field(default_factory=dict)  # of the items that are under way
    # When it first and last advanced, and how far it had come. A worker's start says nothing of its pace.
    first: tuple[float, float] | None = None
    last: tuple[float, float] | None = None

    def note(self, done: int, shares: dict[str, float]) -> None:
        self.done, self.shares, self.last = done, shares, (time.monotonic(), done + sum(shares.values()))
        self.first = self.first or self.last

    def describe(self) -> str:
        text = f"{self.done:,} of {self.total:,} {self.what}" if self.total > 1 else self.what
        now = time.monotonic()
        if now - self.start < _SLOW_SECONDS:
            return text
        if self.first and self.last and self.last[1] > self.first[1]:
            pace = (self.last[0] - self.first[0]) / (self.last[1] - self.first[1])
            if (left := (max(self.total, 1) - self.last[1]) * pace - (now - self.last[0])) > 0:
                return f"{text}, about {_duration(left)} left"
        return f"{text}, {_duration(now - self.start)} so far"


def _duration(seconds: float) -> str:
    return f"{math.ceil(seconds)} s" if seconds < 100 else f"{seconds / 60:.0f} min"
