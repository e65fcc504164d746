"""Wheels on a base image. The controller's pip gets them, so the build needs no network and no password."""

import hashlib
import json
import platform
import re
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from goldmatrix.cell import numbers, version_matches
from goldmatrix.errors import UnavailableError
from goldmatrix.files import shipped
from goldmatrix.results import Image
from goldmatrix.runtimes.base import Launch, last_lines
from goldmatrix.runtimes.engines.base import Container
from goldmatrix.runtimes.images.workshop import Workshop
from goldmatrix.runtimes.packages import Packages

_DESCRIBE = (
    "import json, platform as p; print(json.dumps([p.python_version(), p.machine(), p.libc_ver()[1]]))"
)


class System(NamedTuple):
    """What decides the wheels that an image can use."""

    python: str
    machine: str
    glibc: str

    @classmethod
    def of(cls, image: Image, workshop: Workshop) -> "System":
        launch = Launch(["-c", _DESCRIBE], Path("/"), workshop.log)
        worked = Container(workshop.engine, image).run(launch)
        answers = re.findall(r'(?m)^\[".*"\]$', workshop.log.read_text(errors="replace"))
        if not (worked and answers):
            raise UnavailableError(
                f"python3 fails in the base image {image.name}:{last_lines(workshop.log, 3)}"
            )
        return cls(*json.loads(answers[-1]))

    def download(self, folder: Path) -> list[str]:
        """The start of a command that gets wheels for it."""
        systems = [f"manylinux_2_{minor}" for minor in range((*numbers(self.glibc), 2, 17)[1], 4, -1)]
        systems += ["manylinux2014", "manylinux2010", "manylinux1", "linux"]
        pip = [sys.executable, "-m", "pip", "download", "--dest", str(folder), "--only-binary", ":all:"]
        return [*pip, "--python-version", self.python, *(f"--platform={s}_{self.machine}" for s in systems)]


@dataclass(frozen=True)
class PipRecipe:
    packages: Packages
    base: str

    @property
    def title(self) -> str:
        return f"pip:{self.packages.title}"

    @property
    def ingredients(self) -> Mapping[str, Any]:
        steps = steps_digest("pip.Dockerfile")
        return {**self.packages.ingredients, "base": self.base, "machine": machine(), "steps": steps}

    def build(self, workshop: Workshop, name: str, labels: Mapping[str, str]) -> None:
        base = workshop.ready(self.base, "the base image", "Set images.base, or use --runtime venv")
        install(self.packages, base, workshop, name, {**labels, **base_labels(base)})


def install(
    packages: Packages, base: Image, workshop: Workshop, name: str, labels: Mapping[str, str]
) -> None:
    system, pythons = System.of(base, workshop), packages.wheel.pythons
    if pythons and not any(version_matches(wanted, system.python) for wanted in pythons):
        raise UnavailableError(
            f"{base.name} has Python {system.python}, but this cell needs {' or '.join(pythons)}. "
            "Change images.base; {python} in it stands for the version"
        )
    with tempfile.TemporaryDirectory(dir=workshop.cache, prefix=".partial-") as context:
        workshop.say(f"getting the wheels of {packages.wheel}")
        _download(packages, system, Path(context, "wheels"), workshop.log)
        workshop.say(f"building {name}, which later runs reuse")
        built = workshop.engine.add_wheels(base, Path(context), name, labels, workshop.log)
        workshop.require(built, f"the build of {name} failed")


def _download(packages: Packages, system: System, folder: Path, log: Path) -> None:
    # pip judges a dependency's markers by its own Python, and would miss that torch needs this from 3.12.
    also = ["setuptools"] * (numbers(system.python) >= (3, 12))
    packages.fetch([*system.download(folder), *also], "Linux", system.machine, log)
    for swap in packages.wheel.swaps:
        name, _, version = swap.partition("==")
        for wheel in folder.glob(re.sub(r"[-.]", "_", name) + "-*.whl"):
            if not version_matches(version, wheel.name.split("-")[1]):
                wheel.unlink()


def base_labels(base: Image) -> dict[str, str]:
    """A tag can move, so these say what it was."""
    return {
        "org.opencontainers.image.base.name": base.name,
        "org.opencontainers.image.base.digest": base.digest or base.id,
    }


def machine() -> str:
    return platform.machine().lower().replace("arm64", "aarch64").replace("amd64", "x86_64")


def steps_digest(*names: str) -> str:
    texts = "".join((shipped("images") / name).read_text(encoding="utf-8") for name in names)
    return hashlib.sha256(texts.encode()).hexdigest()[:12]
