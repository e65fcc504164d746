"""Notices a process of the program that uses torch without the audit, as after PYTHONPATH was replaced."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

# torch.compile starts these itself, and they compute nothing for the program.
_OF_COMPILER = (b"_inductor", b"cdll.LoadLibrary")


class Unwatched:
    """Each Python that the audit has entered holds ``marker`` open. Without Linux's /proc, it finds none."""

    def __init__(self, root: int, marker: Path) -> None:
        self._root, self._marker = Path(f"/proc/{root}"), marker.resolve()
        self._suspects: set[Path] = set()
        self.commands: dict[tuple[str, ...], None] = {}

    def look(self) -> None:
        suspects = set()
        for process in _with_descendants(self._root):
            with contextlib.suppress(OSError):  # it has just ended
                if self._has_marker(process) or b"/libtorch" not in (process / "maps").read_bytes():
                    continue
                command = (process / "cmdline").read_bytes()
                if command and not any(word in command for word in _OF_COMPILER):
                    suspects.add(process)
                    if process in self._suspects:  # between fork and exec, any child looks like this
                        self.commands[tuple(command.decode(errors="replace").split("\0")[:-1])] = None
        self._suspects = suspects

    def _has_marker(self, process: Path) -> bool:
        for link in (process / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if link.readlink() == self._marker:
                    return True
        return False


def _with_descendants(process: Path) -> Iterator[Path]:
    yield process
    with contextlib.suppress(OSError):
        for children in process.glob("task/*/children"):
            for child in children.read_text().split():
                yield from _with_descendants(process.with_name(child))
