"""What a run is doing now, on standard error: live lines in a terminal, plain lines in a log."""

import contextlib
import threading
import time
from collections.abc import Iterator

from rich.text import Text

from goldmatrix.core.console import Console
from goldmatrix.core.sentences import printable

_DRAW_EVERY_SECONDS, _LOG_EVERY_SECONDS = 0.1, 30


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
        self.show(title, "starting")
        try:
            yield CellProgress(self, title)
        finally:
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
    def __init__(self, progress: Progress, title: str) -> None:
        self._progress, self._title, self._said_at = progress, title, time.monotonic()
        self._next_advance = 0.0

    def say(self, text: str) -> None:
        self._progress.say(f"{self._title}: {text}")
        self._said_at = time.monotonic()

    def advance(self, what: str, done: int, total: int) -> None:
        if time.monotonic() < self._next_advance:  # drawing takes longer than a small case
            return
        text, self._next_advance = f"{done:,} of {total:,} {what}", time.monotonic() + _DRAW_EVERY_SECONDS
        if (
            not self._progress.show(self._title, text)
            and time.monotonic() - self._said_at > _LOG_EVERY_SECONDS
        ):
            self.say(text)
