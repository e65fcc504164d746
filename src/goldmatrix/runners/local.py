"""Runs cells on this machine."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from goldmatrix.cell import Cell
from goldmatrix.errors import UnavailableError
from goldmatrix.files import cache_folder
from goldmatrix.matrix import Images, Runner, Worker
from goldmatrix.protocol import Job
from goldmatrix.results import TENSORS_FOLDER
from goldmatrix.runners.host import Host
from goldmatrix.runners.supervisor import Supervisor, stage_worker
from goldmatrix.runtimes import (
    ImageBuilder,
    Interpreter,
    Launch,
    Packages,
    Runtime,
    Say,
    connect,
    find_python,
    prepare_venv,
)

if TYPE_CHECKING:
    from docker import DockerClient

_MOST_REFERENCE_WORKERS = 8
# Another one is worth its start for this many cases, or for cases that took this long themselves.
_REFERENCES_EACH, _SECONDS_EACH = 250, 3

# ATen, oneDNN and MKL each choose their own kernels, so each needs its own cap.
_X86_CAPS = {
    "generic": {"ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2", "MKL_CBWR": "COMPATIBLE"},
    "avx2": {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"},
    "avx512": {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE", "MKL_ENABLE_INSTRUCTIONS": "AVX512"},
}


@dataclass
class LocalRunner:
    root: Path  # what the paths in the settings are relative to
    images: Images
    worker: Worker
    host: Host = field(default_factory=Host)
    _prepared: dict[object, Runtime | UnavailableError] = field(default_factory=dict)

    def obstacle(self, cell: Cell, runner: Runner) -> str:
        """Why the cell can't run here; empty if nothing is known to stop it."""
        if lacking := self.host.lacks(cell):
            return lacking
        if runner.python:
            return ""
        if cell.wheel is None:
            return "goldmatrix can't build from source yet. Judge a build of your own with --python"
        if runner.runtime not in ("", "docker", "venv"):
            return f"goldmatrix has no {runner.runtime} runtime yet. Use --runtime docker or venv"
        try:
            if not self._engine_for(runner):
                find_python(cell.wheel)
        except UnavailableError as error:
            return str(error)
        return ""

    @functools.cached_property
    def engine(self) -> "DockerClient | UnavailableError":
        try:
            return connect()
        except UnavailableError as error:
            return error

    def _engine_for(self, runner: Runner) -> "DockerClient | None":
        if runner.runtime == "venv":
            return None
        if not isinstance(self.engine, UnavailableError):
            return self.engine
        if runner.runtime == "docker":
            raise UnavailableError(f"{self.engine}. Start one, or use --runtime venv")
        return None

    def prepare(self, cell: Cell, runner: Runner, log: Path, say: Say) -> Runtime:
        """Install the cell's stack if need be. One that failed is not tried again for the next cell."""
        key = (cell.wheel, runner.runtime, runner.python)
        if key not in self._prepared:
            try:
                self._prepared[key] = self._install(cell, runner, log, say)
            except UnavailableError as error:
                self._prepared[key] = error
        prepared = self._prepared[key]
        if isinstance(prepared, UnavailableError):
            raise prepared
        return prepared

    def _install(self, cell: Cell, runner: Runner, log: Path, say: Say) -> Runtime:
        if runner.python:
            found = Interpreter.find(str(self._path(runner.python))) or Interpreter.find(runner.python)
            if found is None:
                raise UnavailableError(f"the runner's python, {runner.python}, is not an interpreter")
            return found
        assert cell.wheel is not None
        wheels = self._path(self.images.wheels) if self.images.wheels else None
        packages = Packages(cell.wheel, self.worker.requirements, wheels)
        if client := self._engine_for(runner):
            base = self.images.gpu_base if cell.needs_gpu else self.images.base
            return ImageBuilder(client, self.images.registry, cache_folder(), log, say).prepare(
                packages, base
            )
        return prepare_venv(packages, cache_folder(), log, say)

    def reference_supervisors(
        self,
        cell: Cell,
        runtime: Runtime,
        suites: Mapping[str, Path],
        run: Path,
        name: str,
        seconds: Sequence[float],
    ) -> list[Supervisor]:
        """A reference keeps little more than one core busy. ``seconds`` is what each of the cases took."""
        wanted = max(len(seconds) // _REFERENCES_EACH, int(sum(seconds) / _SECONDS_EACH))
        count = max(1, min(wanted, len(seconds), self.host.cores, _MOST_REFERENCE_WORKERS))
        if count > 1:
            cell = replace(cell, threads=str(min(int(cell.threads), self.host.cores // count)))
        names = [name, *(f"{name}-{number}" for number in range(2, count + 1))]
        return [self.supervisor(cell, runtime, suites, run, name, for_references=True) for name in names]

    def supervisor(
        self,
        cell: Cell,
        runtime: Runtime,
        suites: Mapping[str, Path],
        run: Path,
        name: str,
        *,
        for_references: bool = False,
    ) -> Supervisor:
        """``name`` is that of its folder and its log."""
        on_cpu = for_references or bool(cell.cpu) or cell.emulated
        script = run / "worker" / "main.py"
        pythonpath = [self._path(name) for name in self.worker.pythonpath]
        folder = run / "cells" / cell.id / name
        launch = Launch(
            arguments=[str(script if script.exists() else stage_worker(script.parent))],
            environment=self._environment(cell, on_cpu),
            gpus=[] if on_cpu else [gpu.uuid for gpu in self.host.gpus_for(cell)],
            workdir=self.root,
            writable=run,
            readable=[
                *(path.parent for path in suites.values()),
                *pythonpath,
                *map(self._path, self.worker.mounts),
            ],
            network=self.worker.network,
            log=folder.with_suffix(".log"),
        )
        job = Job(
            device="cpu" if on_cpu else "cuda" if cell.gpu else "best",
            precision="strict" if for_references else cell.precision,
            threads=int(cell.threads),
            suites={name: str(path) for name, path in suites.items()},
            pythonpath=list(map(str, pythonpath)),
            tensors=str(run / TENSORS_FOLDER),
            emulated=cell.architecture if cell.emulated and not for_references else "",
        )
        return Supervisor(runtime, launch, job, folder)

    def _environment(self, cell: Cell, on_cpu: bool) -> dict[str, str]:
        variables = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1", "MKL_DYNAMIC": "FALSE"}
        variables |= dict.fromkeys(
            ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), cell.threads
        )
        if cell.cpu in _X86_CAPS:
            variables["ATEN_CPU_CAPABILITY"] = cell.cpu.replace("generic", "default")
            if self.host.is_x86:
                variables |= _X86_CAPS[cell.cpu]
                variables["DNNL_MAX_CPU_ISA"] = variables["ONEDNN_MAX_CPU_ISA"]  # its name in old releases
        if on_cpu:
            variables["CUDA_VISIBLE_DEVICES"] = ""
        return variables | self.worker.env

    def _path(self, name: str) -> Path:
        return Path(os.path.normpath(self.root / Path(name).expanduser()))
