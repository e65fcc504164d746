"""The two stages of source.Dockerfile: the libraries that a source build runs on, and its compilers."""

import hashlib
import json
import shutil
import tempfile
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.files import shipped
from goldmatrix.core.results import Image
from goldmatrix.runtimes.base import short_digest
from goldmatrix.runtimes.engines.base import Build, Builder
from goldmatrix.runtimes.engines.names import NO_REGISTRY
from goldmatrix.runtimes.images.pip_recipe import base_labels, machine, steps_digest
from goldmatrix.runtimes.images.provider import ImageProvider
from goldmatrix.runtimes.packages import Index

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
        return {
            **{name: getattr(self, name) for name in ("base", "python", "cuda", "cudnn", "nccl")},
            "apt": [[url, key if isinstance(key, str) else _digest(key)] for url, key in self.repositories],
            "machine": machine(),
            "steps": steps_digest(*_STEPS),
        }

    def stage(self, stage: str, provider: ImageProvider, index: Index) -> Image:
        engine = provider.engine
        assert isinstance(engine, Builder)
        base = provider.base(self.base, "Set images.source_base")
        name = f"{NO_REGISTRY}/{stage}:{short_digest([self.ingredients, base.id])}"
        with provider.alone(name):
            if found := engine.find(name):
                return found
            provider.say(f"installing the {stage} on {self.base}")
            with tempfile.TemporaryDirectory(dir=provider.cache, prefix=".partial-") as context:
                self._fill(Path(context), index, provider.log)
                build = Build(name, Path(context), {"BASE": base.id}, base_labels(base), stage, network=True)
                provider.require(engine.build(build, provider.log), f"the build of the {stage} failed")
        return provider.ready(name)

    def _fill(self, context: Path, index: Index, log: Path) -> None:
        recipe = context / "recipe"
        (recipe / "apt").mkdir(parents=True)
        shutil.copyfile(shipped("images") / _STEPS[0], context / "Dockerfile")
        for name in _STEPS[1:]:
            shutil.copyfile(shipped("images") / name, recipe / name)
        (recipe / "python").write_text(self.python)
        (recipe / "pins.json").write_text(
            json.dumps({"cuda": self.cuda, "cudnn": self.cudnn, "nccl": self.nccl})
        )
        lines = []
        for number, (url, key) in enumerate(self.repositories):
            content = key.read_bytes() if isinstance(key, Path) else _download(key)
            file = f"apt/{number}.{'asc' if b'-----BEGIN' in content else 'gpg'}"
            (recipe / file).write_bytes(content)
            lines.append(f"deb [signed-by=/opt/recipe/{file}] {url} ./\n")
        (recipe / "apt" / "goldmatrix.list").write_text("".join(lines))
        # An old distribution's own pip knows none of today's wheels.
        index.get_pip(self.python, recipe, log)
        for path in (recipe, *recipe.rglob("*")):
            path.chmod(0o755)  # apt reads its keys as nobody, whatever the caller's umask


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12]


def _download(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=60) as answer:
            return bytes(answer.read(1 << 20))
    except OSError as error:
        raise UnavailableError(f"can't get the apt key {url}: {error}. images.apt takes a file too") from None
