"""Gets a cell's packages with pip, so that the user's own indexes, proxies and certificates apply."""

import hashlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from goldmatrix.core.cell import Wheel, in_full, numbers
from goldmatrix.core.errors import UnavailableError
from goldmatrix.portable.secrets import without_logins
from goldmatrix.runtimes.base import last_lines, short_digest
from goldmatrix.runtimes.process import Ran, run_logged

_TORCH_INDEX = "https://download.pytorch.org/whl"
# Where the user's constraints name torch, pip reports a missing wheel as a conflict with them.
_NO_SUCH_TORCH = re.compile(
    r"No matching distribution found for torch==|requested \(constraint\) torch[<=>!~]"
)


@dataclass(frozen=True)
class Index:
    """Where wheels come from. An empty field leaves the choice to pip's own settings."""

    url: str = ""
    torch: str = ""  # a mirror of PyTorch's
    folder: Path | None = None  # take everything from here, with no index
    cpu_from_pypi: bool = False  # a wheel for CUDA may stand in for one that is only for the CPU

    @property
    def ingredients(self) -> Mapping[str, str]:
        if self.folder:
            wheels = sorted(self.folder.glob("*.whl"))
            return {"wheels": short_digest([(wheel.name, _archive_digest(wheel)) for wheel in wheels])}
        urls = {"index": self.url, "torch_index": self.torch}
        return {key: without_logins(url).replace("***@", "") for key, url in urls.items() if url}

    def run(self, pip: Sequence[str], log: Path) -> Ran:
        """``pip`` is a command that installs or downloads."""
        options = ["--no-input", "--progress-bar", "off"]
        if self.folder:
            # pip's own settings could name more folders, whose wheels the image's tag would not cover.
            options += ["--isolated", "--no-index", "--find-links", str(self.folder)]
            return run_logged([*pip, *options], log, PIP_CONFIG_FILE=os.devnull)
        if self.url:
            options += ["--index-url", self.url]
        return run_logged([*pip, *options], log)

    def require(self, pip: Sequence[str], what: str, log: Path) -> None:
        if not self.run(pip, log).worked:
            raise UnavailableError(f"pip can't get {what}:{last_lines(log)}")


@dataclass(frozen=True)
class Packages:
    wheel: Wheel
    requirements: tuple[str, ...] = ()
    index: Index = Index()
    built: Path | None = None  # the wheel of a source build

    @property
    def title(self) -> str:
        return f"torch{self.wheel.torch}-{self.wheel.variant}"

    @property
    def ingredients(self) -> Mapping[str, Any]:
        return {
            "torch": f"{self.wheel.torch}+{self.wheel.variant}",
            "swaps": self.wheel.swaps,
            "requirements": describe_requirements(self.requirements),
            **self.index.ingredients,
            **({"or": "the plain version"} if self._may_take_plain else {}),
        }

    def fetch(self, pip: Sequence[str], system: str, machine: str, log: Path) -> None:
        """``pip`` is a command that ends in ``install`` or ``download`` and their options."""
        for attempt in self._attempts(system, machine):
            worked, output = self.index.run([*pip, *attempt, numpy_for(self.wheel), *self.requirements], log)
            if worked:
                break
            if not _NO_SUCH_TORCH.search(output):
                raise UnavailableError(f"pip failed while it got {self.wheel}:{last_lines(log)}")
        else:
            where = f"in {self.index.folder}" if self.index.folder else "on its own indexes or on PyTorch's"
            raise UnavailableError(
                f"pip can't find {self.wheel} {where}. Check the version and the Python, put the wheel in "
                f"images.wheels, or judge an installed torch with --python:{last_lines(log, 3)}"
            )
        if self.wheel.swaps:
            self.index.require([*pip, "--no-deps", *self.wheel.swaps], " and ".join(self.wheel.swaps), log)

    def _attempts(self, system: str, machine: str) -> list[list[str]]:
        if self.built:
            return [[str(self.built)]]
        version, variant = self.wheel.torch, self.wheel.variant
        exact = f"torch=={version}+{variant}"
        # Three equals signs, since two would also match every +variant.
        plain = f"torch==={in_full(version)}"
        if system == "Darwin":
            return [[f"torch=={version}"]]
        if variant == "cpu":
            plain_is_right = machine != "x86_64" and numbers(version) < (2, 11)
        else:
            plain_is_right = self.wheel.on_pypi and (machine == "x86_64" or numbers(version) >= (2, 11))
        attempts = [[exact], [plain]] if plain_is_right else [[exact]]
        if not self.index.folder:
            attempts.append([exact, *self.torch_index])
        return [*attempts, [plain]] if self._may_take_plain and not plain_is_right else attempts

    @property
    def _may_take_plain(self) -> bool:
        return self.index.cpu_from_pypi and self.wheel.variant == "cpu" and not self.built

    @property
    def torch_index(self) -> list[str]:
        """pip's options for also searching PyTorch's index."""
        if self.index.folder:
            return []
        index = (os.environ.get("GOLDMATRIX_TORCH_INDEX") or self.index.torch or _TORCH_INDEX).rstrip("/")
        if numbers(self.wheel.torch) < (1, 10):
            return ["--find-links", f"{index}/torch_stable.html"]
        return ["--extra-index-url", f"{index}/{self.wheel.variant}"]


def pip_download(folder: Path, python: str) -> list[str]:
    """The start of a command that gets wheels for another Python than the controller's."""
    pip = [sys.executable, "-m", "pip", "download", "--dest", str(folder), "--only-binary", ":all:"]
    return [*pip, "--python-version", python]


def describe_requirements(requirements: Sequence[str]) -> list[str]:
    """The requirements as they go into a digest or an image's label, without secrets."""
    return sorted(map(_describe, requirements))


def _describe(requirement: str) -> str:
    text = without_logins(requirement)
    # A URL's query may hold a token, or choose the file, so only its digest stays.
    if query := requirement.partition("?")[2]:
        text += short_digest(query)
    # A file on this machine can be built again under the same name.
    local = re.search(r"file://[^/]*([^\s#]+)|^([^\s\[;@]+\.(?:whl|zip|tar\.gz))", requirement)
    if local and (path := Path(local[2] or unquote(local[1]))).is_file():
        text += f" {_archive_digest(path)[:12]}"
    return text


def numpy_for(wheel: Wheel) -> str:
    """Releases of torch before 2.3.1 don't work with NumPy 2."""
    return "numpy<2" if numbers(wheel.torch) < (2, 3, 1) else "numpy"


def _archive_digest(wheel: Path) -> str:
    """Hashes only the last 4 MiB: a zip or gzip file ends in the checksums of all its contents."""
    with wheel.open("rb") as file:
        file.seek(max(0, wheel.stat().st_size - (4 << 20)))
        return hashlib.sha256(file.read()).hexdigest()
