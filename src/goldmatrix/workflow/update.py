"""Records goldens: from a run made now, or from an earlier one."""

import contextlib
import datetime
import getpass
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from goldmatrix.cell import EFFECTIVE_PRECISIONS, Target, numbers
from goldmatrix.errors import UsageError
from goldmatrix.matrix import Selector
from goldmatrix.protocol import Arithmetic
from goldmatrix.report import Change
from goldmatrix.results import TENSORS_FOLDER, Results
from goldmatrix.store import Provenance, exclusive
from goldmatrix.workflow import run_folder
from goldmatrix.workflow.project import Project
from goldmatrix.workflow.recorder import Recorder
from goldmatrix.workflow.request import Request, listed
from goldmatrix.workflow.run import run


@dataclass(frozen=True)
class Update:
    results: Results
    changes: list[Change]
    locks: list[Path]  # written, or in a dry run, to be written

    @property
    def exit_code(self) -> int:
        if any(change.action == "refused" for change in self.changes):
            return 1
        recorded = {change.cell for change in self.changes if change.action != "skipped"}
        return 0 if all(cell.complete and cell.id in recorded for cell in self.results.cells) else 3


def update(project: Project, request: Request) -> Update:
    if request.from_run:
        results, folder = run_folder.load(request.from_run)
        results = _narrowed(results, request)
    else:
        results, folder = run(project, request, arithmetics_to_store(project))
        if results.interrupted:
            return Update(results, [], [])
    return record(project, request, results, folder)


def record(project: Project, request: Request, results: Results, folder: Path) -> Update:
    odd = {(f"{node.cell}@{node.node}", case_id) for node in results.odd_nodes for case_id in node.cases}
    for case in (case for cell in results.cells for case in cell.cases if (cell.id, case.id) in odd):
        case.produced = None  # so it is refused, even within its tolerance
    with contextlib.nullcontext() if request.dry_run else exclusive(project.golden):
        # The locks are read again in here: another update may have changed them during the run.
        recorder = Recorder(project, folder / TENSORS_FOLDER, stamp_of(request), request.new_reference)
        # The first cell's reference judges the others, so the newest release goes first.
        cells = sorted(
            results.cells, key=lambda cell: numbers(cell.fingerprint.get("torch", "")), reverse=True
        )
        changes = [change for cell in cells if cell.cases for change in recorder.record(cell)]
        locks = [lock.path for lock in recorder.locks.changed()]
        if not request.dry_run:
            recorder.publish()
    return Update(results, changes, locks)


def stamp_of(request: Request) -> Provenance:
    now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return Provenance(by=request.by or _user(), at=now, why=request.reason.strip(), stack={})


def arithmetics_to_store(project: Project) -> list[Arithmetic]:
    """Envelopes are stored for every GPU of the matrix, since an old torch can't compute its own."""
    cells = project.matrix.plan(Selector()).cells if project.matrix else []
    targets = {
        Target(cell.architecture, precision)
        for cell in cells
        if cell.gpu
        for precision in EFFECTIVE_PRECISIONS
    }
    return sorted({project.policy.arithmetic_of(target) for target in targets})


def _narrowed(results: Results, request: Request) -> Results:
    selectors = [name for name in request.selectors() if name != "cell"]
    ways = (
        "all",
        "emulate",
        "python",
        "module",
        "runtime",
        "threads",
        "timeout",
        "out",
        "runner",
        "here",
        "shards",
    )
    if others := request.arguments(*selectors, *ways):
        raise UsageError(f"{others[0]} doesn't go with --from. Narrow a run with --cell, --suite or -k.")
    suites = {Path(part).stem for part in listed(request.suite)}
    if unknown := sorted(suites - results.suites.keys()):
        raise UsageError(f"the run {request.from_run} has no suite named '{unknown[0]}'.")
    results.cells = run_folder.chosen_cells(request.cell, results)
    had_cases = any(cell.cases for cell in results.cells)
    for cell in results.cells:
        cell.cases = [c for c in cell.cases if (not suites or c.suite in suites) and request.wants_case(c.id)]
    if not results.cells or (had_cases and not any(cell.cases for cell in results.cells)):
        raise UsageError(f"the selection matches no case of the run {request.from_run}.")
    if had_cases:
        ids = [case.id for cell in results.cells for case in cell.cases]
        request.require_keywords(ids, f"case's id in the run {request.from_run}")
    results.interrupted = False
    return results


def _user() -> str:
    if login := os.environ.get("GITLAB_USER_LOGIN"):
        return login
    with contextlib.suppress(OSError):
        if name := subprocess.run(
            ["git", "config", "user.name"], capture_output=True, text=True
        ).stdout.strip():
            return name
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"
