"""What every runtime does: start the worker, watch it, and leave nothing of it behind."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

Say = Callable[[str], None]
"""Tells the user what is taking the time."""

Poll = Callable[[], int | None]
"""The worker's exit code, or None while it runs. A signal is negative."""

STOP_GRACE_SECONDS = 2


@dataclass(frozen=True)
class Launch:
    arguments: Sequence[str]  # for the stack's Python
    environment: Mapping[str, str]
    gpus: Sequence[str]  # UUIDs; the worker must see no other
    workdir: Path
    writable: Path
    readable: Sequence[Path]
    network: bool
    log: Path


class Runtime(Protocol):
    @property
    def name(self) -> str:
        """Names the installed stack, so two runtimes with one name run the same software."""

    def start(self, launch: Launch) -> AbstractContextManager[Poll]:
        """Leaving the context stops the worker and its children, and completes the log."""


def last_lines(log: Path, count: int = 8) -> str:
    """The end of a log and its path, to follow a sentence."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 8192))
        lines = [line[:300] for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    return "".join(f"\n  | {line}" for line in lines[-count:]) + f"\n  Log: {log}"
