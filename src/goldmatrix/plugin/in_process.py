"""Lets the pytest process take the place of a worker."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from goldmatrix.core.cell import DEFAULT_THREADS, Cell
from goldmatrix.core.progress import Progress
from goldmatrix.core.results import CellResult
from goldmatrix.portable.fingerprint import Fingerprint
from goldmatrix.portable.protocol import CaseInfo, Job, Order, Outcome, Ready, event_from_json
from goldmatrix.portable.secrets import Mask
from goldmatrix.run.cell_run import CellRun
from goldmatrix.run.context import RunContext
from goldmatrix.runners.local.supervisor import Work, WorkerClient
from goldmatrix.runtimes import Interpreter, Runtime
from goldmatrix.worker.cases.collection import Case
from goldmatrix.worker.devices.fingerprint import survey
from goldmatrix.worker.devices.switches import Switches
from goldmatrix.worker.execute import Executor
from goldmatrix.worker.masking import masked_json
from goldmatrix.worker.ranks import Ranks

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
            masked = event_from_json(masked_json(outcome, Mask(os.environ)))
            assert isinstance(masked, Outcome)
            return masked
        finally:
            self._as_found.reset(0)

    def _keep(self, error: BaseException) -> None:
        self.error = self.error or error


def judge_case(
    context: RunContext, info: CaseInfo, found: Fingerprint, obey: Callable[[Order], Outcome]
) -> CellResult:
    """Treats the case as a cell of its own. ``obey`` carries out an order for it."""
    cpu, threads = "native" if found.on_cpu else "", str(found.threads)
    cell = Cell("pytest", cpu=cpu, build="installed", precision=found.precision, threads=threads)
    result = CellResult(id=cell.id)
    with _QUIET.working_on("") as progress:
        CellRun(context, cell, _ThisProcess(Ready(found, [info], {}), obey), result, progress).run()
    return result


class _ThisProcess:
    """Serves as a cell's ``Workers``, and as each of their ``WorkerClient``s."""

    def __init__(self, ready: Ready, obey: Callable[[Order], Outcome]) -> None:
        self._ready, self._obey = ready, obey
        self.runtime: Runtime = Interpreter(Path(sys.executable))
        self.gpus_used, self.most_gpus = list[str](), 1

    def in_cell(self, name: str, gpu_count: int = 1) -> contextlib.AbstractContextManager[WorkerClient]:
        return contextlib.nullcontext(self)

    def on_cpu(self, name: str, seconds: Sequence[float]) -> list[WorkerClient]:
        return [self]

    def work(self, choose: Callable[[Ready], list[Order]], report: Callable[[Outcome], None]) -> Work:
        for order in choose(self._ready):
            report(self._obey(order))
        yield from ()
