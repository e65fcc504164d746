"""Builds the two stages of source.Dockerfile: the libraries that torch runs on, and the compilers."""

import json
import shutil
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.files import scratch_folder, shipped
from goldmatrix.core.results import Image
from goldmatrix.runtimes.base import short_digest
from goldmatrix.runtimes.engines.base import Build, Builder
from goldmatrix.runtimes.engines.names import NO_REGISTRY
from goldmatrix.runtimes.images.pip_recipe import base_labels, machine, steps_digest
from goldmatrix.runtimes.images.provider import ImageProvider
from goldmatrix.runtimes.packages import Index, pip_download

_STEPS = ("source.Dockerfile", "install_packages.sh", "pin_libraries.py")


class AptRepository(NamedTuple):
    url: str
    key: str | Path


@dataclass(frozen=True)
class Toolchain:
    base: str
    python: str  # such as 3.8
    cuda: str
    cudnn: str
    nccl: str
    repositories: Sequence[AptRepository]

    @property
    def ingredients(self) -> Mapping[str, Any]:
        apt = [
            [url, key if isinstance(key, str) else short_digest(key.read_bytes())]
            for url, key in self.repositories
        ]
        return {
            **{name: getattr(self, name) for name in ("base", "python", "cuda", "cudnn", "nccl")},
            "apt": apt,
            "machine": machine(),
            "steps": steps_digest(*_STEPS),
        }

    def stage(self, stage: str, provider: ImageProvider, index: Index) -> Image:
        engine = provider.engine
        assert isinstance(engine, Builder)
        base = provider.base(self.base, "Set images.source_base")
        name = f"{NO_REGISTRY}/{stage}:{short_digest([self.ingredients, base.id])}"
        with provider.locked(name):
            if found := engine.find(name):
                return found
            provider.say(f"installing the {stage} on {self.base}")
            with scratch_folder(provider.cache, ".partial-") as context:
                self._write_context(context, index, provider.log)
                build = Build(name, context, {"BASE": base.id}, base_labels(base), stage, network=True)
                provider.require(engine.build(build, provider.log), f"the build of the {stage} failed")
        return provider.ready(name)

    def _write_context(self, context: Path, index: Index, log: Path) -> None:
        recipe = context / "recipe"
        (recipe / "apt").mkdir(parents=True)
        shutil.copyfile(shipped("images") / _STEPS[0], context / "Dockerfile")
        for name in _STEPS[1:]:
            shutil.copyfile(shipped("images") / name, recipe / name)
        (recipe / "python").write_text(self.python)
        pins = {"cuda": self.cuda, "cudnn": self.cudnn, "nccl": self.nccl}
        (recipe / "pins.json").write_text(json.dumps(pins))
        lines = []
        for number, (url, key) in enumerate(self.repositories):
            content = key.read_bytes() if isinstance(key, Path) else _download(key)
            file = f"apt/{number}.{'asc' if b'-----BEGIN' in content else 'gpg'}"
            (recipe / file).write_bytes(content)
            lines.append(f"deb [signed-by=/opt/recipe/{file}] {url} ./\n")
        (recipe / "apt" / "goldmatrix.list").write_text("".join(lines))
        # An old distribution's own pip can't install today's wheels.
        index.require([*pip_download(recipe, self.python), "pip"], f"pip for Python {self.python}", log)
        for path in (recipe, *recipe.rglob("*")):
            path.chmod(0o755)  # apt reads its keys as an unprivileged user


def _download(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=60) as answer:
            return bytes(answer.read(1 << 20))
    except OSError as error:
        raise UnavailableError(f"can't get the apt key {url}: {error}. Or give the key as a file") from None
