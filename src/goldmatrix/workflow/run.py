"""The main job: select cells, run each, judge it, and write the results."""

import datetime
import functools
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from goldmatrix import __version__
from goldmatrix.cell import Cell
from goldmatrix.protocol import Arithmetic
from goldmatrix.report import Progress, tally, write_junit
from goldmatrix.results import CellResult, Gates, Results
from goldmatrix.runners import stack_key
from goldmatrix.store import Locks
from goldmatrix.workflow import run_folder
from goldmatrix.workflow.blame import blame
from goldmatrix.workflow.cell_run import CellRun, RunContext
from goldmatrix.workflow.project import Project
from goldmatrix.workflow.references import References
from goldmatrix.workflow.request import Request
from goldmatrix.workflow.selection import Assignment, select, what_would_work
from goldmatrix.workflow.side_by_side import SideBySide

_NOT_REACHED = "the run ended before this cell"


def run(
    project: Project, request: Request, recording: Sequence[Arithmetic] | None = None
) -> tuple[Results, Path]:
    """Returns the results and the run's folder. A run never changes a golden."""
    start = time.monotonic()
    suites = project.suites()
    assignments, not_selected = select(project, request)
    named = project.named_suites()
    results = Results(
        goldmatrix=__version__,
        started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        gates=Gates(require_golden=request.require_golden, strict=request.strict, exact=request.exact),
        suites={name: name if named.get(name) == path else str(path) for name, path in suites.items()},
        cells=[_not_yet_run(project, assignment) for assignment in assignments],
        not_selected=not_selected,
    )
    runnable = [(a, result) for a, result in zip(assignments, results.cells, strict=True) if not a.obstacle]

    with run_folder.claim(request.out, project.root) as folder:

        def save() -> None:
            results.seconds = time.monotonic() - start
            results.downloaded_bytes = project.archive.downloaded_bytes
            results.save(folder)
            write_junit(results, folder / run_folder.JUNIT_FILE)

        references = References(project.local.worker.reference_timeout, request.new_reference, recording)
        context = RunContext(
            project, request, suites, folder, Locks(project.golden), results.gates, references
        )
        try:
            save()  # a run that is killed then leaves what it had, and never an older run's pass
            _run_cells(context, runnable, save)
        except KeyboardInterrupt:
            results.interrupted = True
        finally:
            results.blame = blame(results.cells, project.tables)
            save()
    return results, folder


def _run_cells(
    context: RunContext, runnable: Sequence[tuple[Assignment, CellResult]], save: Callable[[], None]
) -> None:
    local, progress, saving = context.project.local, Progress(), threading.Lock()
    built: set[Cell] = set()

    def finish(cell_run: CellRun, title: str, result: CellResult) -> None:
        with progress.working_on(title) as line:
            cell_run.run(line)
        counts = tally(result.counts())
        line.say(f"{counts} in {result.seconds:.1f} s" if counts else "not run")
        if any(other.reason == _NOT_REACHED for _, other in runnable):
            with saving:
                save()

    with SideBySide(local.host, local.stopping) as cells:
        for number, (assignment, result) in enumerate(runnable, 1):
            cell, title = assignment.cell, f"[{number}/{len(runnable)}] {result.id}"
            if cell.build == "source" and stack_key(cell) not in built:
                cells.wait()  # a compiler takes every core, and their cases have time limits
                built.add(stack_key(cell))
            if local.stopping.is_set():
                return
            cell_run = CellRun(context, assignment, result)
            # In this thread, since only here does Ctrl-C reach an installation.
            with progress.working_on(title) as line:
                cell_run.prepare(line.say)
            cells.start(cell, functools.partial(finish, cell_run, title, result))


def _not_yet_run(project: Project, assignment: Assignment) -> CellResult:
    cell, reason = assignment.cell, assignment.obstacle or _NOT_REACHED
    if project.local.host.lacks(cell):
        reason += f".\n  {what_would_work(project)}"
    return CellResult(
        id=cell.id, axes=cell.axes(), emulated=cell.emulated, reason=reason, rerun=assignment.arguments
    )
