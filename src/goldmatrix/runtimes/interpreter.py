"""Runs the worker with a Python that is on this machine."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from goldmatrix.logins import without_secrets
from goldmatrix.runtimes.base import Launch, Poll
from goldmatrix.runtimes.process import environment, process_group


@dataclass(frozen=True)
class Interpreter:
    python: Path
    isolated: bool = False  # a site's module needs its PYTHONPATH; a venv must not get one
    image: None = None

    @classmethod
    def find(cls, given: str) -> "Interpreter | None":
        """``given`` is a path, a command on PATH, or the folder of an environment."""
        path = Path(given).expanduser()
        found = shutil.which(given) or shutil.which(path.absolute()) or shutil.which(path / "bin" / "python")
        # Not resolved: a venv's python is a link, and only its own path finds the venv.
        return cls(Path(found).absolute()) if found else None

    @property
    def name(self) -> str:
        return f"{'venv' if self.isolated else 'python'} {self.python}"

    @contextlib.contextmanager
    def start(self, launch: Launch) -> Iterator[Poll]:
        variables = without_secrets(environment(isolated=self.isolated)) | launch.variables
        command = [str(self.python), *launch.arguments]
        with (
            launch.log.open("ab") as log,
            process_group(command, env=variables, cwd=launch.workdir, stdout=log) as process,
        ):
            yield process.poll
