"""--baseline: what another build gives for the cases that failed, from an earlier run or from a new one."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from goldmatrix.core.cell import Cell
from goldmatrix.core.errors import UnavailableError, UsageError
from goldmatrix.core.progress import Progress
from goldmatrix.core.results import FILE_NAME, CaseResult, CellResult, Results
from goldmatrix.run import run_folder
from goldmatrix.run.cell_run import CellRun
from goldmatrix.run.context import RunContext
from goldmatrix.runners.local.workers import CellWorkers
from goldmatrix.runtimes import Interpreter


def find_baseline(given: str) -> Results | Interpreter:
    path = Path(given).expanduser()
    if path.name == FILE_NAME or (path / FILE_NAME).exists():
        return run_folder.load(path)[0]
    if found := Interpreter.apart(given):
        return found
    raise UsageError(f"--baseline: '{given}' is neither a Python nor a run's folder.")


def baseline_of(
    context: RunContext, cell: Cell, result: CellResult
) -> Callable[[Collection[str]], Sequence[CaseResult]] | None:
    if isinstance(context.baseline, Results):
        return functools.partial(_from_run, context.baseline, result)
    return (
        functools.partial(_from_python, context, context.baseline, cell, result) if context.baseline else None
    )


def _from_run(run: Results, own: CellResult, _: Collection[str]) -> Sequence[CaseResult]:
    alike = [cell for cell in run.cells if cell.cases and _same_device(cell, own)]
    alike = [cell for cell in alike if cell.target == own.target] or alike
    if len(alike) != 1:
        raise UnavailableError(
            f"--baseline needs a run with one cell for {own.target}, but {own.baseline} has {len(alike)}"
        )
    return alike[0].cases


def _from_python(
    context: RunContext, python: Interpreter, cell: Cell, own: CellResult, failed: Collection[str]
) -> Sequence[CaseResult]:
    options = dataclasses.replace(context.options, only=frozenset(failed), prefix=None)
    cell, result = dataclasses.replace(cell, id=f"{cell.id}.baseline"), CellResult(id=f"{cell.id}.baseline")
    with Progress(quiet=True).working_on("") as line:
        workers = CellWorkers(context.project.local, cell, python, context.suites, context.folder, line)
        CellRun(dataclasses.replace(context, options=options), cell, workers, result, line).run()
    if not result.complete:
        raise UnavailableError(f"the baseline {own.baseline} could not be judged: {result.reason}")
    if Path(result.fingerprint.torch_folder).resolve() == Path(own.fingerprint.torch_folder).resolve():
        raise UnavailableError(
            f"the baseline {own.baseline} imports the torch under test, from {own.fingerprint.torch_folder}. "
            "Name another installation"
        )
    if not _same_device(result, own):
        raise UnavailableError(f"the baseline {own.baseline} runs on {result.target}, not on {own.target}")
    return result.cases


def _same_device(first: CellResult, second: CellResult) -> bool:
    return (first.fingerprint.device, first.emulated) == (second.fingerprint.device, second.emulated)
