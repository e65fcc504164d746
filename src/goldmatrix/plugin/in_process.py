"""A worker, and a cell of one case, that live in this process."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from goldmatrix.cell import DEFAULT_THREADS, Cell
from goldmatrix.logins import Mask
from goldmatrix.matrix import Runner
from goldmatrix.protocol import CaseInfo, Job, Order, Outcome, Ready
from goldmatrix.report import Progress
from goldmatrix.results import CellResult
from goldmatrix.runners import Foreman, Work
from goldmatrix.runtimes import Interpreter, Runtime
from goldmatrix.worker.collect import Case
from goldmatrix.worker.execute import Executor
from goldmatrix.worker.fingerprint import survey
from goldmatrix.worker.masking import masked
from goldmatrix.worker.ranks import Ranks
from goldmatrix.worker.switches import Switches
from goldmatrix.workflow.cell_run import CellRun, RunContext
from goldmatrix.workflow.selection import Assignment

_QUIET = Progress(quiet=True)


class InProcess:
    def __init__(self, precision: str, tensors: Path) -> None:
        self.suites: dict[str, str] = {}
        self.error: BaseException | None = None  # the first that the case raised
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self._as_found = Switches(device, "default", torch.get_num_threads())  # for the session's other tests
        modes = {"case": (device, precision), "reference": ("cpu", "strict")}
        switches = {name: Switches(*mode, DEFAULT_THREADS) for name, mode in modes.items()}
        self.fingerprint = survey(device, switches["case"])
        self._as_found.reset(0)
        self._executors = {
            name: Executor(modes[name][0], own, tensors, on_error=self._keep)
            for name, own in switches.items()
        }
        self._ranks = {
            name: Ranks(Job(modes[name][0], own.precision, DEFAULT_THREADS, self.suites, [], str(tensors)))
            for name, own in switches.items()
        }
        for ranks in self._ranks.values():
            atexit.register(ranks.stop)

    def obey(self, order: Order, case: Case) -> Outcome:
        side = "reference" if order.task in ("reference", "replay") else "case"
        try:
            outcome = (self._ranks if case.group else self._executors)[side].obey(order, case)
            return masked(outcome, Mask(os.environ))
        finally:
            self._as_found.reset(0)

    def _keep(self, error: BaseException) -> None:
        self.error = self.error or error


class OneCase(CellRun):
    def __init__(
        self, context: RunContext, info: CaseInfo, found: dict[str, Any], obey: Callable[[Order], Outcome]
    ) -> None:
        cpu, threads = "native" * (found["device"] == "cpu"), str(found["threads"])
        cell = Cell("pytest", cpu=cpu, build="installed", precision=found["precision"], threads=threads)
        super().__init__(context, Assignment(cell, Runner(), "", []), CellResult(id=cell.id))
        self._runtime = Interpreter(Path(sys.executable))
        self._ready, self._obey = Ready(found, [info._asdict()], {}), obey

    def judged(self) -> CellResult:
        with _QUIET.working_on("") as line:
            self.run(line)
        return self._result

    def work(self, choose: Callable[[Ready], list[Order]], report: Callable[[Outcome], None]) -> Work:
        for order in choose(self._ready):
            report(self._obey(order))
        yield from ()

    @contextlib.contextmanager
    def _in_cell(self, runtime: Runtime, name: str, gpu_count: int = 1) -> Iterator[Foreman]:
        yield self

    def _on_cpu(self, runtime: Runtime, name: str, cases: Iterable[str]) -> list[Foreman]:
        return [self]
