"""The image of a pip stack: the local one, else the registry's, else a new build."""

import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from goldmatrix.cell import numbers, version_matches
from goldmatrix.errors import UnavailableError
from goldmatrix.files import shipped
from goldmatrix.runtimes.base import Say, last_lines
from goldmatrix.runtimes.docker_engine import Docker, container, engine_faults
from goldmatrix.runtimes.packages import Packages

if TYPE_CHECKING:
    from docker import DockerClient

_DEFAULT_PYTHON = "3.11"
_DESCRIBE = (
    "import json, platform as p; print(json.dumps([p.python_version(), p.machine(), p.libc_ver()[1]]))"
)


@dataclass(frozen=True)
class ImageBuilder:
    client: "DockerClient"
    registry: str
    cache: Path
    log: Path
    say: Say

    def prepare(self, packages: Packages, base: str) -> Docker:
        base = base.replace("{python}", next(iter(packages.wheel.pythons), _DEFAULT_PYTHON))
        recipe = shipped("images") / "pip.Dockerfile"
        label = packages.label(base, recipe.read_text(encoding="utf-8"))
        tag = f"{self.registry.rstrip('/') or 'goldmatrix'}/pip:{label}"
        (self.cache / "images").mkdir(parents=True, exist_ok=True)
        with engine_faults(f"Docker can't prepare {tag}"), FileLock(self.cache / "images" / f"{label}.lock"):
            if not self._has(tag) and not (self.registry and self._pull(tag)):
                self._build(tag, recipe, packages, base)
            return Docker(self.client, tag, str(self.client.images.get(tag).id))

    def _has(self, name: str) -> bool:
        from docker.errors import ImageNotFound

        try:
            self.client.images.get(name)
        except ImageNotFound:
            return False
        return True

    def _pull(self, name: str) -> bool:
        from docker.errors import APIError

        self.say(f"pulling {name}")
        try:
            return self._follow(self.client.api.pull(name, stream=True, decode=True))
        except APIError as error:
            return self._follow([{"error": error.explanation}])

    def _follow(self, events: Iterable[dict[str, Any]]) -> bool:
        """Log a pull or a build. The engine reports a failure inside the stream, not by raising."""
        with self.log.open("a", encoding="utf-8", buffering=1) as log:
            for event in events:
                text = str(event.get("error") or event.get("stream") or event.get("status") or "").rstrip()
                if text and not event.get("progress"):
                    log.write(f"{text}\n")
                if "error" in event:
                    return False
        return True

    def _build(self, tag: str, recipe: Path, packages: Packages, base: str) -> None:
        if not self._has(base) and not self._pull(base):
            raise UnavailableError(
                f"can't pull the base image {base}. Set images.base, or use --runtime venv:"
                + last_lines(self.log, 2)
            )
        with tempfile.TemporaryDirectory(dir=self.cache / "images") as context:
            self.say(f"getting the wheels of {packages.wheel}")
            self._download(packages, base, Path(context, "wheels"))
            shutil.copyfile(recipe, Path(context, "Dockerfile"))
            self.say(f"building {tag}, which later runs reuse")
            events = self.client.api.build(
                path=context,
                tag=tag,
                buildargs={"BASE": base},
                network_mode="none",
                rm=True,
                forcerm=True,
                decode=True,
                use_config_proxy=False,
            )
            if not self._follow(events):
                raise UnavailableError(f"the build of {tag} failed:{last_lines(self.log)}")

    def _download(self, packages: Packages, base: str, folder: Path) -> None:
        python, machine, glibc = self._describe(base)
        if packages.wheel.pythons and not any(version_matches(p, python) for p in packages.wheel.pythons):
            raise UnavailableError(
                f"{base} has Python {python}, but this cell needs {' or '.join(packages.wheel.pythons)}. "
                "Change images.base; {python} in it stands for the version"
            )
        systems = [f"manylinux_2_{minor}" for minor in range((*numbers(glibc), 2, 17)[1], 4, -1)]
        systems += ["manylinux2014", "manylinux2010", "manylinux1", "linux"]
        pip = [sys.executable, "-m", "pip", "download", "--dest", str(folder), "--only-binary", ":all:"]
        pip += ["--python-version", python, *(f"--platform={system}_{machine}" for system in systems)]
        # pip judges a dependency's markers by its own Python, and would miss that torch needs this from 3.12.
        pip += ["setuptools"] * (numbers(python) >= (3, 12))
        packages.fetch(pip, "Linux", machine, self.log)
        for swap in packages.wheel.swaps:
            name, _, version = swap.partition("==")
            for wheel in folder.glob(re.sub(r"[-.]", "_", name) + "-*.whl"):
                if not version_matches(version, wheel.name.split("-")[1]):
                    wheel.unlink()

    def _describe(self, base: str) -> list[str]:
        options = {"entrypoint": ["python3"], "command": ["-c", _DESCRIBE], "network_mode": "none"}
        with (
            engine_faults(f"the base image {base} can't run python3"),
            container(self.client, base, log_config={"type": "json-file"}, **options) as running,
        ):
            if running.wait()["StatusCode"]:
                raise UnavailableError(f"python3 fails in the base image {base}. Change images.base")
            found: list[str] = json.loads(running.logs(stderr=False))
            return found
