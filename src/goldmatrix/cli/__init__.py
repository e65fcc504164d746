"""The ``goldmatrix`` command: parses arguments, calls one function, prints."""

import io
import os
import signal
import sys
from types import FrameType

from goldmatrix.cli.commands import app
from goldmatrix.core.errors import GoldmatrixError, HangUp, UnavailableError

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_TERMINALS = list(filter(os.isatty, (1, 2)))


def _interrupt(number: int, frame: FrameType | None) -> None:
    # A second Ctrl-C must not cut short the removal of workers and containers.
    for other in _STOP_SIGNALS:
        signal.signal(other, lambda *_: None)
    for descriptor in _TERMINALS if number == signal.SIGHUP else ():  # writing to them would now fail
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    raise HangUp if number == signal.SIGHUP else KeyboardInterrupt


def main() -> None:
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        app(prog_name="goldmatrix")
    except (GoldmatrixError, OSError) as error:
        from goldmatrix.core.console import show

        show(f"error: {error}", stderr=True)
        sys.exit(getattr(error, "exit_code", UnavailableError.exit_code))
