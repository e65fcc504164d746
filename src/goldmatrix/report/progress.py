"""What a run is doing now, on standard error: a live line in a terminal, plain lines in a log."""

import contextlib
import time
from collections.abc import Iterator

from rich.console import Console
from rich.status import Status
from rich.text import Text

from goldmatrix.report.terminal import tally
from goldmatrix.report.wording import printable
from goldmatrix.results import CellResult

_LOG_EVERY_SECONDS = 30


class Progress:
    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._status: Status | None = None
        self._prefix = ""
        self._said_at = 0.0

    @contextlib.contextmanager
    def cell(self, number: int, total: int, result: CellResult) -> Iterator[None]:
        self._prefix = f"[{number}/{total}] {result.id}: "
        self._said_at = time.monotonic()
        live = self._console.is_terminal
        with (
            self._console.status(self._line("starting")) if live else contextlib.nullcontext() as self._status
        ):
            yield
        counts = tally(result.counts())
        self.say(f"{counts} in {result.seconds:.1f} s" if counts else "not run")

    def say(self, text: str) -> None:
        self._console.print(self._line(text), soft_wrap=True)
        self._said_at = time.monotonic()

    def advance(self, what: str, done: int, total: int) -> None:
        text = f"{done:,} of {total:,} {what}"
        if self._status:
            self._status.update(self._line(text))
        elif time.monotonic() - self._said_at > _LOG_EVERY_SECONDS:
            self.say(text)

    def _line(self, text: str) -> Text:
        return Text(printable(self._prefix + text))
