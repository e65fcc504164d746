"""Measures the envelopes that an earlier run did without, so that ``update-golden --from`` can store them."""

import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path

from goldmatrix.core.errors import UnavailableError, UsageError
from goldmatrix.core.progress import Progress
from goldmatrix.core.results import CELLS_FOLDER, TENSORS_FOLDER, CellResult, Results
from goldmatrix.goldens.options import UpdateOptions
from goldmatrix.project.options import options_of_rerun
from goldmatrix.project.project import Project
from goldmatrix.project.selection import select
from goldmatrix.run.evidence import EvidenceLoader
from goldmatrix.run.references import References, find_reference_python
from goldmatrix.runners.local.supervisor import WorkerClient
from goldmatrix.runners.local.workers import CellWorkers
from goldmatrix.store import Locks


def measure_envelopes(project: Project, options: UpdateOptions, results: Results, folder: Path) -> None:
    """It needs each cell's PyTorch, but only a CPU. The outputs that get recorded stay those of the run."""
    references = References(project.local.worker.reference_timeout, options.new_reference, [])
    for cell in results.cells:
        try:
            _measure(project, options, references, cell, results, folder.resolve())
        except (UnavailableError, UsageError) as error:
            raise UnavailableError(
                f"{cell.title}: its envelopes must be measured before it is recorded, but {error}\n"
                "  Record it where its stack is installed, or repeat the run with --for-recording."
            ) from None


def _measure(
    project: Project,
    options: UpdateOptions,
    references: References,
    cell: CellResult,
    results: Results,
    folder: Path,
) -> None:
    cases = {case.id: case for case in cell.cases if case.produced and case.produced.is_screened}
    if not cases:
        return
    (assignment, *_), _ = select(project, options_of_rerun(cell.rerun, options))
    suites = project.suites(sorted({results.suites[case.suite] for case in cases.values()}))
    loader = EvidenceLoader(project, Locks(project.golden), cell, folder / TENSORS_FOLDER)
    log = folder / CELLS_FOLDER / assignment.cell.id / "install.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    references.python = find_reference_python(options.reference_python or cell.reference_python)
    with Progress().working_on(cell.title) as line:
        runtime = references.python or project.provisioner.prepare(
            assignment.cell, assignment.runner, log, line.say
        )
        workers = CellWorkers(project.local, assignment.cell, runtime, suites, folder, line)

        def on_cpu(ids: Iterable[str]) -> Sequence[WorkerClient]:
            return workers.on_cpu(f"recording-{secrets.token_hex(4)}", [cases[i].seconds for i in ids])

        produced = {case_id: case.produced for case_id, case in cases.items() if case.produced}
        for each in produced.values():
            each.reference = None
        references.supply(produced, loader, runtime.name, on_cpu, line)
