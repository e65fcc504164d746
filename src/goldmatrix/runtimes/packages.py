"""Gets a cell's packages with pip, which keeps the user's own indexes, proxies and certificates."""

import hashlib
import json
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from goldmatrix.cell import Wheel, numbers
from goldmatrix.errors import UnavailableError
from goldmatrix.runtimes.base import last_lines
from goldmatrix.runtimes.interpreter import environment, process_group, without_logins

_TORCH_INDEX = "https://download.pytorch.org/whl"
_NO_SUCH_TORCH = re.compile(r"No matching distribution found for torch==")


def run_logged(command: Sequence[str], log: Path) -> tuple[bool, str]:
    """Whether the command worked, and what it printed."""
    lines = []
    with (
        log.open("a", encoding="utf-8", buffering=1) as file,
        process_group(command, env=environment(isolated=True), stdout=subprocess.PIPE) as process,
    ):
        file.write(f"$ {without_logins(shlex.join(command))}\n")
        assert process.stdout is not None
        with process.stdout:
            for line in process.stdout:
                lines.append(without_logins(line.decode(errors="replace")))
                file.write(lines[-1])
        return process.wait() == 0, "".join(lines)


@dataclass(frozen=True)
class Packages:
    wheel: Wheel
    requirements: tuple[str, ...] = ()
    folder: Path | None = None  # take everything from here, with no index

    def label(self, *also: str) -> str:
        """A name that changes whenever anything that goes into the installation does."""
        wheels = (
            [(path.name, _contents(path)) for path in sorted(self.folder.glob("*.whl"))]
            if self.folder
            else []
        )
        recipe = [
            self.wheel.torch,
            self.wheel.variant,
            self.wheel.swaps,
            sorted(self.requirements),
            wheels,
            also,
        ]
        digest = hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:12]
        return f"torch{self.wheel.torch}-{self.wheel.variant}-{digest}"

    def fetch(self, pip: Sequence[str], system: str, machine: str, log: Path) -> None:
        """``pip`` is a command that ends in ``install`` or ``download`` and their options."""
        pip = [*pip, "--no-input", "--progress-bar", "off"]
        if self.folder:
            pip += ["--no-index", "--find-links", str(self.folder)]
        # Wheels built before NumPy 2 can't use it.
        others = ["numpy<2" if numbers(self.wheel.torch) < (2, 3, 1) else "numpy", *self.requirements]
        for attempt in self._attempts(system, machine):
            worked, output = run_logged([*pip, *attempt, *others], log)
            if worked:
                break
            if not _NO_SUCH_TORCH.search(output):
                raise UnavailableError(f"pip failed while it got {self.wheel}:{last_lines(log)}")
        else:
            where = f"in {self.folder}" if self.folder else "on its own indexes or on PyTorch's"
            raise UnavailableError(
                f"pip can't find {self.wheel} {where}. Check the version and the Python, put the wheel in "
                f"images.wheels, or judge an installed torch with --python:{last_lines(log, 3)}"
            )
        if self.wheel.swaps and not run_logged([*pip, "--no-deps", *self.wheel.swaps], log)[0]:
            raise UnavailableError(f"pip can't get {' and '.join(self.wheel.swaps)}:{last_lines(log)}")

    def _attempts(self, system: str, machine: str) -> list[list[str]]:
        version, variant = self.wheel.torch, self.wheel.variant
        exact = f"torch=={version}+{variant}"
        # Three equals signs, since two would also match every +variant.
        plain = f"torch==={version + '.0' * (3 - len(version.split('.')))}"
        if system == "Darwin":
            return [[f"torch=={version}"]]
        if variant == "cpu":
            plain_is_right = machine != "x86_64" and numbers(version) < (2, 11)
        else:
            plain_is_right = machine == "x86_64" and self.wheel.on_pypi
        attempts = [[exact], [plain]] if plain_is_right else [[exact]]
        if self.folder:
            return attempts
        index = (os.environ.get("GOLDMATRIX_TORCH_INDEX") or _TORCH_INDEX).rstrip("/")
        if numbers(version) < (1, 10):
            return [*attempts, [exact, "--find-links", f"{index}/torch_stable.html"]]
        return [*attempts, [exact, "--extra-index-url", f"{index}/{variant}"]]


def _contents(wheel: Path) -> str:
    """A zip file ends in the checksums of its members, so its end stands for all of it."""
    with wheel.open("rb") as file:
        file.seek(max(0, wheel.stat().st_size - (4 << 20)))
        return hashlib.sha256(file.read()).hexdigest()
