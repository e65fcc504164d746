"""Runs the audited program, with this command's terminal and environment."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from goldmatrix.audit.unwatched import Unwatched
from goldmatrix.core.errors import UsageError
from goldmatrix.core.files import PACKAGE
from goldmatrix.portable.audit import FOLDER_VARIABLE
from goldmatrix.portable.protocol import JOB_FILE

_LOOK_EVERY_SECONDS = 0.2  # importing torch takes several times as long
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PASSED_ON = (
    *_STOPPING,
    signal.SIGUSR1,
    signal.SIGUSR2,
)  # a scheduler asks for a checkpoint with the last two


class Exit(NamedTuple):
    code: int  # negative for a signal
    was_interrupted: bool
    unwatched: list[tuple[str, ...]]  # the commands that used torch without the audit


def run_program(command: Sequence[str], folder: Path, *, is_eager: bool) -> Exit:
    """After a signal it goes on waiting, since the program may want to save its work."""
    paths = [str(PACKAGE / "worker" / "audit" / "site"), os.environ.get("PYTHONPATH")]
    variables = {FOLDER_VARIABLE: str(folder), "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    variables |= {"TORCHDYNAMO_DISABLE": "1"} if is_eager else {}
    try:
        process = subprocess.Popen(command, env=os.environ | variables, close_fds=False)
    except OSError as error:
        raise UsageError(f"can't start '{command[0]}': {error.strerror}.") from None
    received = set()

    def pass_on(number: int, _: FrameType | None) -> None:
        received.add(number)
        if number != signal.SIGINT or not _is_in_foreground():  # there, Ctrl-C has reached it already
            process.send_signal(number)

    handlers = {n: signal.signal(n, pass_on) for n in _PASSED_ON if signal.getsignal(n) != signal.SIG_IGN}
    try:
        unwatched = Unwatched(process.pid, folder / JOB_FILE)
        while process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_LOOK_EVERY_SECONDS)
            unwatched.look()
        return Exit(process.returncode, not received.isdisjoint(_STOPPING), list(unwatched.commands))
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    terminals = (stream.fileno() for stream in (sys.stdin, sys.stderr) if stream and stream.isatty())
    try:
        return any(os.tcgetpgrp(terminal) == os.getpgrp() for terminal in terminals)
    except OSError:
        return False
