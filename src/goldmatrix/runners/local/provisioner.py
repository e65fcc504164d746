"""Gives each cell its runtime, and installs its stack there."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from goldmatrix import runtimes
from goldmatrix.core.cell import DEFAULT_SOURCE, ENGINES, Cell, in_full, release_of
from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.files import cache_folder, within
from goldmatrix.core.results import Image
from goldmatrix.matrix import Images, Runner, Source, cuda_image
from goldmatrix.runtimes import Builder, Container, Engine, ImageProvider, Runtime, Say, Toolchain, is_sif

# A venv comes before the engines that are often installed, but not set up.
_BY_PREFERENCE = ("docker", "venv", "podman", "apptainer")
_DEFAULT_PYTHON = "3.11"
_CUDA_BASE = "nvidia/cuda:{cuda}-devel-ubuntu{ubuntu}"

Made = TypeVar("Made")


@dataclass
class Provisioner:
    root: Path  # what the paths in the settings are relative to
    images: Images
    sources: Mapping[str, Source]
    requirements: tuple[str, ...]
    staged: Image | None = None  # in a job: the image that was made ready for it
    _engines: dict[object, Engine | UnavailableError] = field(default_factory=dict)
    _checkouts: dict[tuple[str, str], runtimes.Checkout] = field(default_factory=dict)
    _base_contents: dict[tuple[str, str], str] = field(default_factory=dict)
    _prepared: dict[object, Runtime | UnavailableError] = field(default_factory=dict)

    def engine(self, name: str) -> Engine:
        makers: dict[str, Callable[[], Engine]] = {
            "docker": runtimes.Docker,
            "podman": runtimes.Podman,
            "apptainer": lambda: runtimes.Apptainer(cache_folder() / "sif"),
        }
        return _once(self._engines, name, makers[name])

    def runtime_for(self, cell: Cell, asked: str, choices: Sequence[str] = _BY_PREFERENCE) -> str:
        """The runtime that is asked for, or else the first that can run the cell here."""
        reasons = []
        for name in [asked] if asked else choices:
            try:
                self._check(cell, name)
            except UnavailableError as error:
                reasons.append(str(error))
            else:
                return name
        raise UnavailableError(
            f"{reasons[0]}. Choose another --runtime" if asked else "; ".join(dict.fromkeys(reasons))
        )

    def _check(self, cell: Cell, runtime: str) -> None:
        if is_sif(cell.image) and runtime != "apptainer":
            raise UnavailableError("only Apptainer runs a .sif file")
        if runtime != "venv":
            self.engine(runtime)
        elif cell.build == "pip" and cell.wheel:
            runtimes.find_python(cell.wheel)
        else:
            raise UnavailableError(f"a venv can't hold {'an image' if cell.image else 'a source build'}")

    def prepare(self, cell: Cell, runner: Runner, log: Path, say: Say) -> Runtime:
        """Installs the cell's stack if need be. A stack that failed is not tried again for the next cell."""
        key = (stack_key(cell), runner.runtime, runner.python, runner.module)
        return _once(self._prepared, key, lambda: self._install(cell, runner, log, say))

    def _install(self, cell: Cell, runner: Runner, log: Path, say: Say) -> Runtime:
        if runner.is_installed:
            modules = runtimes.Modules.load(runner.module) if runner.module else None
            names = [str(within(self.root, runner.python)), runner.python] if runner.python else [""]
            if found := next(
                filter(None, (runtimes.Interpreter.find(name, modules) for name in names)), None
            ):
                return found
            raise UnavailableError(
                f"{runner.python or 'python'} is not an interpreter{f' with {modules}' if modules else ''}"
            )
        runtime = self.runtime_for(cell, runner.runtime)
        if runtime == "venv":
            return runtimes.prepare_venv(self._packages(cell), cache_folder(), log, say)
        return self.container(cell, self.provider(runtime, log, say))

    def provider(self, runtime: str, log: Path, say: Say) -> ImageProvider:
        builders = self._builders(runtime)
        return ImageProvider(
            self.engine(runtime), builders, cache_folder(), log, say, base_contents=self._base_contents
        )

    def _builders(self, runtime: str) -> list[Builder]:
        """The engines that can build an image for the runtime."""
        builders = []
        for name in ENGINES:
            with contextlib.suppress(UnavailableError):
                if runtime in (name, "apptainer") and isinstance(engine := self.engine(name), Builder):
                    builders.append(engine)
        return builders

    def container(self, cell: Cell, provider: ImageProvider) -> Container:
        if cell.image:
            image = self.staged or provider.ready(self._located(cell.image))
            return runtimes.with_requirements(image, self.requirements, self._index(), provider)
        return Container(
            provider.engine, self.staged or provider.obtain(self.recipe(cell), self.images.registry)
        )

    def image_name(self, cell: Cell, provider: ImageProvider) -> str:
        """The name depends on the content of the base image. This asks the registry for that."""
        if cell.image:
            return self._located(cell.image)
        recipe = self.recipe(cell)
        return runtimes.image_name(recipe, self.images.registry, provider.base_content(recipe.base))

    def known_image_name(self, cell: Cell, runtime: str) -> str:
        """As ``image_name``, but for the base image as this machine last saw it."""
        if cell.image:
            return self._located(cell.image)
        recipe = self.recipe(cell)
        content = runtimes.known_content(recipe.base, self._builders(runtime), cache_folder())
        return runtimes.image_name(recipe, self.images.registry, content)

    def _located(self, image: str) -> str:
        return str(within(self.root, image)) if is_sif(image) else image

    def _packages(self, cell: Cell) -> runtimes.Packages:
        assert cell.wheel is not None
        return runtimes.Packages(cell.wheel, self.requirements, self._index())

    def _index(self) -> runtimes.Index:
        folder = within(self.root, self.images.wheels) if self.images.wheels else None
        return runtimes.Index(self.images.index, self.images.torch_index, folder, self.images.cpu_from_pypi)

    def recipe(self, cell: Cell) -> runtimes.Recipe:
        packages = self._packages(cell)
        python = next(iter(packages.wheel.pythons), _DEFAULT_PYTHON)
        base = self._located(self.images.gpu_base if cell.needs_gpu else self.images.base)
        base = base.replace("{python}", python)
        if cell.build == "pip":
            return runtimes.PipRecipe(packages, base)
        source = self.sources.get(cell.source or DEFAULT_SOURCE, Source())
        tools = self._cuda_toolchain(cell) if cell.gpu else Toolchain(base, _minor(python), "", "", "", ())
        return runtimes.SourceRecipe(
            packages, self._checkout(cell, source), tools, source.env, source.requirements
        )

    def _cuda_toolchain(self, cell: Cell) -> Toolchain:
        known = cuda_image(cell.cuda)
        python = _minor(cell.python or known.python)
        base = self.images.source_base or _CUDA_BASE
        for name, value in {"cuda": known.cuda, "ubuntu": known.ubuntu, "python": python}.items():
            base = base.replace(f"{{{name}}}", value)
        repositories = [
            runtimes.AptRepository(apt.url, apt.key if "://" in apt.key else within(self.root, apt.key))
            for apt in (*self.images.apt, *(() if self.images.source_base else known.apt))
        ]
        return Toolchain(base, python, cell.cuda, cell.cudnn, cell.nccl, repositories)

    def url_of(self, source: Source) -> str:
        return source.url if re.match(r"[^/]+:", source.url) else str(within(self.root, source.url))

    def _checkout(self, cell: Cell, source: Source) -> runtimes.Checkout:
        """Each ref is fetched once, so every cell gets the same commit even if a branch moves."""
        ref = source.ref.replace("{torch}", in_full(cell.torch))
        # A build is told the cell's version, so the proof can't see this.
        if re.fullmatch(r"v\d+\.\d+\.\d+", ref) and release_of(ref[1:]) != release_of(cell.torch):
            raise UnavailableError(f"the tag {ref} is not torch {cell.torch}. Change torch or ref")
        if (cell.source, ref) not in self._checkouts:
            patches = [within(self.root, name) for name in source.patches]
            self._checkouts[cell.source, ref] = runtimes.Checkout.of(
                self.url_of(source), ref, patches, cache_folder()
            )
        return self._checkouts[cell.source, ref]


def stack_key(cell: Cell) -> Cell:
    """Cells that differ only in hardware, precision or threads share a stack, and so this key."""
    if cell.image:
        return Cell("", image=cell.image)
    anywhere = replace(cell, gpu="", cpu="", gpu_name="", architecture="", partition="", emulated=False)
    return replace(anywhere, id="", precision="", threads="")


def _once(known: dict[object, Made | UnavailableError], key: object, make: Callable[[], Made]) -> Made:
    """Like functools.cache, but it remembers a failure too."""
    if key not in known:
        try:
            known[key] = make()
        except UnavailableError as error:
            known[key] = error
    found = known[key]
    if isinstance(found, UnavailableError):
        raise found
    return found


def _minor(python: str) -> str:
    return ".".join(python.split(".")[:2])
