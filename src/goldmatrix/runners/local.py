"""Runs cells on this machine."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from goldmatrix.cell import Cell
from goldmatrix.errors import UnavailableError
from goldmatrix.files import within
from goldmatrix.matrix import Runner, Worker
from goldmatrix.protocol import Job
from goldmatrix.results import CELLS_FOLDER, TENSORS_FOLDER
from goldmatrix.runners.gpu_pool import GpuPool
from goldmatrix.runners.host import Host
from goldmatrix.runners.provisioner import Provisioner
from goldmatrix.runners.supervisor import Supervisor, stage_worker
from goldmatrix.runtimes import Launch, Runtime

_MOST_REFERENCE_WORKERS = 8
# Another one is worth its start for this many cases, or for cases that took this long themselves.
_REFERENCES_EACH, _SECONDS_EACH = 250, 3

# ATen, oneDNN and MKL each choose their own kernels, so each needs its own cap.
_X86_CAPS = {
    "generic": {"ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2", "MKL_CBWR": "COMPATIBLE"},
    "avx2": {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"},
    "avx512": {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE", "MKL_ENABLE_INSTRUCTIONS": "AVX512"},
}


class LocalRunner:
    def __init__(self, provisioner: Provisioner, worker: Worker, pass_env: Sequence[str] = ()) -> None:
        """``pass_env`` adds to that of ``worker``."""
        self._provisioner, self._root = provisioner, provisioner.root
        self.worker, self.host = worker, Host()
        self.passed = tuple(dict.fromkeys([*worker.pass_env, *pass_env]))
        self.stopping = threading.Event()  # it is Ctrl-C for the cells that run in other threads
        self._pool, self._staging = GpuPool(self.stopping), threading.Lock()

    def obstacle(self, cell: Cell, runner: Runner) -> str:
        """Why the cell can't run here; empty if nothing is known to stop it."""
        if lacking := self.host.lacks(cell):
            return lacking
        try:
            if not runner.is_installed:
                self._provisioner.runtime_for(cell, runner.runtime)
        except UnavailableError as error:
            return str(error)
        return ""

    def most_gpus(self, cell: Cell) -> int:
        """That one worker of the cell can have. A process can use only one MIG instance."""
        gpus = self.host.gpus_for(cell)
        return 1 if any(gpu.uuid.startswith("MIG-") for gpu in gpus) else len(gpus)

    def gpus(self, cell: Cell, count: int = 1) -> AbstractContextManager[list[str]]:
        """Waits until that many are free, or all that the cell can have. A CPU cell gets none."""
        fitting = [gpu.uuid for gpu in self.host.gpus_for(cell)]
        return self._pool.lend(fitting, min(count, self.most_gpus(cell)))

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
        gpus: Sequence[str] = (),
        *,
        for_references: bool = False,
    ) -> Supervisor:
        """``name`` is that of its folder and its log."""
        on_cpu = for_references or bool(cell.cpu) or cell.emulated
        with self._staging:
            script = stage_worker(run / "worker")
        pythonpath = [self._path(name) for name in self.worker.pythonpath]
        folder = run / CELLS_FOLDER / cell.id / name
        launch = Launch(
            arguments=[str(script)],
            environment=self._environment(cell, on_cpu),
            gpus=() if on_cpu else gpus,
            workdir=self._root,
            writable=[run],
            readable=[
                *(path.parent for path in suites.values()),
                *pythonpath,
                *map(self._path, self.worker.mounts),
            ],
            network=self.worker.network,
            passed=self.passed,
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
        return Supervisor(runtime, launch, job, folder, self.stopping)

    def _environment(self, cell: Cell, on_cpu: bool) -> dict[str, str]:
        variables = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1", "MKL_DYNAMIC": "FALSE"}
        variables["PYTHONIOENCODING"] = "utf-8:backslashreplace"  # so that a case can print any file's name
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
        return within(self._root, name)
