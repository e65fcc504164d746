"""What every runtime does: start the worker, watch it, and leave nothing of it behind."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from filelock import FileLock, Timeout

from goldmatrix.results import Image

Say = Callable[[str], None]
"""Tells the user what is taking the time."""

Poll = Callable[[], int | None]
"""The worker's exit code, or None while it runs. A signal is negative."""

STOP_GRACE_SECONDS = 2


@dataclass(frozen=True)
class Launch:
    arguments: Sequence[str]  # for the stack's Python
    workdir: Path
    log: Path
    environment: Mapping[str, str] = field(default_factory=dict)
    gpus: Sequence[str] = ()  # UUIDs; the worker must see no other
    writable: Sequence[Path] = ()
    readable: Sequence[Path] = ()
    network: bool = False

    @property
    def variables(self) -> dict[str, str]:
        return {**self.environment, **({"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)} if self.gpus else {})}

    @property
    def mounts(self) -> dict[Path, bool]:
        """Whether each is read-only. A folder comes before those inside it."""
        return dict(
            sorted((dict.fromkeys(self.readable, True) | dict.fromkeys(self.writable, False)).items())
        )


class Runtime(Protocol):
    @property
    def name(self) -> str:
        """Names the installed stack, so two runtimes with one name run the same software."""

    @property
    def image(self) -> Image | None: ...

    def start(self, launch: Launch) -> AbstractContextManager[Poll]:
        """Leaving the context stops the worker and its children, and completes the log."""


def short_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def alone(lock: Path, what: str, say: Say) -> AbstractContextManager[object]:
    """Of two jobs that need the same thing, one makes it and the other finds it made."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(lock).acquire(timeout=0)
    except Timeout:
        say(f"waiting for another job that is getting {what}")
        return FileLock(lock).acquire()


def last_lines(log: Path, count: int = 8) -> str:
    """The end of the last command's output, and the log's path, to follow a sentence."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 8192))
        output = re.split(r"(?m)^\$ .*", file.read().decode(errors="replace"))[-1]
    lines = [line[:300] for line in re.sub(r"\x1b\[[\d;]*m", "", output).splitlines() if line.strip()]
    return "".join(f"\n  | {line}" for line in lines[-count:]) + f"\n  Log: {log}"
