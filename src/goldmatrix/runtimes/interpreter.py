"""Runs the worker with a Python that is on this machine."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from goldmatrix.errors import UnavailableError
from goldmatrix.runtimes.base import STOP_GRACE_SECONDS, Launch, Poll

_SECRET_NAME = re.compile(
    r"^AWS_|^MINIO_|SECRET|PASSW|CREDENTIAL|(^|_)(TOKEN|KEY|JWT|AUTH|APIKEY|PASS|PAT)S?(_|$)|_PWD$", re.I
)
_URL_WITH_LOGIN = re.compile(r"://[^/\s]*@")


def without_logins(text: str) -> str:
    return _URL_WITH_LOGIN.sub("://***@", text)


def environment(*, isolated: bool) -> dict[str, str]:
    """This process's variables, and if ``isolated``, none that would make a venv another stack."""
    dropped = ("PYTHONPATH", "PYTHONHOME", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") if isolated else ()
    return {name: value for name, value in os.environ.items() if name not in dropped}


@contextlib.contextmanager
def process_group(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """A process that Ctrl-C doesn't reach, and that ends with all its children when the block does."""
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, start_new_session=True, **options
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(STOP_GRACE_SECONDS)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@dataclass(frozen=True)
class Interpreter:
    python: Path
    isolated: bool = False  # a site's module needs its PYTHONPATH; a venv must not get one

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
        variables = {
            name: value
            for name, value in environment(isolated=self.isolated).items()
            if not _SECRET_NAME.search(name) and not _URL_WITH_LOGIN.search(value)
        }
        variables |= launch.environment
        if launch.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(launch.gpus)
        with launch.log.open("ab") as log, contextlib.ExitStack() as stack:
            command = [str(self.python), *launch.arguments]
            try:
                process = stack.enter_context(
                    process_group(command, env=variables, cwd=launch.workdir, stdout=log)
                )
            except OSError as error:
                raise UnavailableError(f"can't start {self.python}: {error.strerror}") from None
            yield process.poll
