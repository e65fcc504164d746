"""Compiles torch in the toolchain's container, and installs that wheel by the pip recipe."""

import dataclasses
import functools
import itertools
import os
import re
import shutil
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from goldmatrix.core.cell import numbers
from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.files import shipped
from goldmatrix.runtimes.base import Launch, last_lines, locked, short_digest
from goldmatrix.runtimes.engines.base import Container, proxies
from goldmatrix.runtimes.images.checkout import Checkout
from goldmatrix.runtimes.images.pip_recipe import PIP_STEPS, install, steps_digest
from goldmatrix.runtimes.images.provider import BASE_LABEL, ImageProvider
from goldmatrix.runtimes.images.system import System
from goldmatrix.runtimes.images.toolchain import Toolchain
from goldmatrix.runtimes.packages import Packages, describe_requirements, numpy_for
from goldmatrix.runtimes.process import usable_cores

_BYTES_FOR_A_JOB = 3 << 30
_ERROR = re.compile(r": (fatal )?error\b|CMake Error|Error: ")


@dataclass(frozen=True)
class SourceRecipe:
    packages: Packages
    checkout: Checkout
    toolchain: Toolchain
    variables: Mapping[str, str]  # the source's env in matrix.yaml
    requirements: Sequence[str]  # for the build

    @property
    def title(self) -> str:
        return f"source:{self.packages.title}"

    @property
    def base(self) -> str:
        return self.toolchain.base

    @functools.cached_property
    def ingredients(self) -> Mapping[str, Any]:
        return {**self.packages.ingredients, **self._wheel_ingredients, "steps": steps_digest(*PIP_STEPS)}

    @functools.cached_property
    def _wheel_ingredients(self) -> Mapping[str, Any]:
        return {
            "commit": self.checkout.commit,
            "patches": self.checkout.patch_digests,
            "toolchain": self.toolchain.ingredients,
            "settings": {name: value for name, value in self._settings.items() if name != "MAX_JOBS"},
            "build_requirements": describe_requirements(self.requirements),
            "build_steps": steps_digest("compile_torch.py"),
        }

    @property
    def _settings(self) -> dict[str, str]:
        tools = self.toolchain
        settings = {
            # The tag v1.7.1 calls itself 1.7.0a0.
            "PYTORCH_BUILD_VERSION": f"{self.packages.wheel.torch}+git{self.checkout.commit[:7]}",
            "PYTORCH_BUILD_NUMBER": "1",
            "BUILD_TEST": "0",
            "BLAS": "OpenBLAS",
            "USE_CUDA": str(int(bool(tools.cuda))),
        }
        if tools.cuda:
            settings["TORCH_CUDA_ARCH_LIST"] = ";".join(self.packages.wheel.capabilities)
            settings |= {"USE_CUDNN": "1", "USE_STATIC_CUDNN": "0", "USE_NCCL": "1"}
        if tools.nccl:
            settings |= {"USE_SYSTEM_NCCL": "1", "USE_STATIC_NCCL": "0"}
        return settings | dict(self.variables)

    def build(self, provider: ImageProvider, name: str, labels: Mapping[str, str]) -> None:
        provider = provider.with_builder()
        # The wheel depends on the base too, which supplies the compilers and the headers.
        digest = short_digest([self._wheel_ingredients, labels[BASE_LABEL]])
        folder = provider.cache / "wheels" / f"{self.packages.title}-{digest}"
        with locked(folder.with_name(f"{folder.name}.lock"), "this wheel", provider.say):
            if folder.exists() and not provider.rebuild:
                provider.say(f"reusing the wheel in {folder}")
            else:
                self._compile(provider, folder)
        libraries = self.toolchain.stage("libraries", provider, self.packages.index)
        packages = dataclasses.replace(self.packages, built=next(folder.glob("torch-*.whl")))
        install(packages, libraries, provider, name, labels)

    def _compile(self, provider: ImageProvider, result: Path) -> None:
        """A failed build's folder is kept, so that the user can read CMake's logs."""
        work, compiler_cache = provider.cache / "builds" / result.name, provider.cache / "ccache"
        shutil.rmtree(work, ignore_errors=True)
        compiler_cache.mkdir(exist_ok=True)
        provider.say(f"checking out {self.checkout.commit[:12]}")
        self.checkout.make(work / "source", provider.log)
        self._check_version(work / "source" / "version.txt")
        index = self.packages.index
        toolchain = self.toolchain.stage("toolchain", provider, index)
        system, tools = System.of(toolchain, provider), self._tools(work / "source")
        index.require([*system.download(work / "requirements"), *tools], "the build's tools", provider.log)
        system.add_missing(work / "requirements", tools, index, provider.log)
        shutil.copyfile(shipped("images") / "compile_torch.py", work / "compile_torch.py")
        provider.say(f"compiling torch, which can take hours. Its log is {provider.log}")
        settings = {**proxies(), "MAX_JOBS": str(_jobs()), **self._settings}
        settings["CCACHE_DIR"] = str(compiler_cache)
        script, writable = str(work / "compile_torch.py"), [work, compiler_cache]
        # Some releases fetch parts of themselves, such as NCCL, while they build.
        launch = Launch([script], work, provider.log, settings, writable=writable, network=True)
        if not Container(provider.engine, toolchain).run(launch):
            lines = _first_errors(provider.log) + last_lines(provider.log, 4)
            raise UnavailableError(f"torch failed to compile in {work}:{lines}")
        if not list(work.glob("wheel/torch-*.whl")):
            raise UnavailableError(f"the build in {work} gave no wheel named torch. Check the source's url")
        shutil.rmtree(result, ignore_errors=True)
        (work / "wheel").replace(result)
        shutil.rmtree(work, ignore_errors=True)

    def _check_version(self, file: Path) -> None:
        """The wheel is labelled with the cell's version, so only version.txt can reveal a wrong ref."""
        found, wanted = file.read_text().strip() if file.exists() else "", self.packages.wheel.torch
        if found and numbers(found)[:2] != numbers(wanted)[:2]:
            raise UnavailableError(
                f"the commit {self.checkout.commit[:12]} is torch {found}, not {wanted}. Change torch or ref"
            )

    def _tools(self, source: Path) -> list[str]:
        release = numbers(self.packages.wheel.torch)
        tools = ["pip", "wheel", "ninja", "six", numpy_for(self.packages.wheel), *self.requirements]
        tools.append("cmake<4" if release < (2, 8) else "cmake")  # CMake 4 refuses older submodules
        # Later setuptools lack parts of distutils that old releases use.
        tools.append("setuptools<=59.5.0" if release < (1, 11) else "setuptools")
        project, listed = source / "pyproject.toml", source / "requirements.txt"
        try:
            declared = tomllib.loads(project.read_text()).get("build-system", {}) if project.exists() else {}
        except ValueError as error:
            raise UnavailableError(f"{project}: {error}") from None
        return [*tools, *declared.get("requires", ["--requirement", str(listed)] if listed.exists() else [])]


def _first_errors(log: Path) -> str:
    """The log's end rarely shows the cause, because parallel jobs, setup.py and pip print long after it."""
    with log.open(errors="replace") as lines:
        found = (line.strip()[:300] for line in lines if _ERROR.search(line))
        return "".join(f"\n  | {line}" for line in itertools.islice(found, 4)) + "\n  | ..."


def _jobs() -> int:
    """One compiler for each core would run out of memory on most machines."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(usable_cores(), memory // _BYTES_FOR_A_JOB))
