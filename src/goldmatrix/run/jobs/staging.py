"""Gets what a job will need into the shared cache, since its node may reach no network."""

from goldmatrix.core.cell import Cell, Target
from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.results import CELLS_FOLDER
from goldmatrix.project.selection import Assignment
from goldmatrix.run.context import RunContext
from goldmatrix.run.jobs.attempt import Submission
from goldmatrix.run.options import RunOptions
from goldmatrix.runtimes import Say
from goldmatrix.store import REFERENCE, FolderStore

# Docker and Podman keep their images on each node, so nothing that is staged would reach them.
_STAGEABLE = ("apptainer", "venv")
_KEPT_OPTIONS = (
    *("matrix", "golden", "store", "pass_env"),
    *("suite", "keyword", "threads", "timeout", "new_reference", "reference_python"),
    *("repeat", "duration", "nodes"),
)
_NOT_STAGED = "its pack was not staged for the job. Did a lock or the cache change while it waited"


def stage(context: RunContext, assignment: Assignment, say: Say) -> Submission:
    cell, runner, provisioner = assignment.cell, assignment.runner, context.project.provisioner
    runtime, image = context.options.runtime, None
    if not runner.is_installed and runner.runtime in ("", *_STAGEABLE):
        runtime = provisioner.runtime_for(cell, runner.runtime, _STAGEABLE)
        log = context.folder / CELLS_FOLDER / cell.id / "install.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        image = provisioner.prepare(cell, runner.model_copy(update={"runtime": runtime}), log, say).image
    options = RunOptions(
        cell=[cell.id],
        runner=[assignment.runner_name],
        here=True,
        no_history=True,
        each_gpu=context.options.each_node and cell.needs_gpu,
        runtime=runtime,
        **{name: getattr(context.options, name) for name in _KEPT_OPTIONS},
        **context.gates.model_dump(),
    )
    unstaged = _stage_packs(context, cell, say) or _NOT_STAGED
    return Submission(options=options, recording=context.references.recording, image=image, unstaged=unstaged)


def _stage_packs(context: RunContext, cell: Cell, say: Say) -> str:
    """Returns what went wrong. The job runs all the same, since known bits need no pack."""
    archive = context.project.archive
    if isinstance(archive.store, FolderStore):
        return ""
    wanted = [
        stored
        for target, suite in context.locks.names()
        if suite in context.suites and (target == REFERENCE or _may_belong(Target.parse(target), cell))
        for case_id, entry in context.locks.lock(target, suite).entries.items()
        if context.options.wants_case(case_id)
        for stored in entry.stored()
    ]
    archive.prefetch(wanted)
    try:
        for stored in wanted:
            archive.file_of(stored)
    except UnavailableError as error:
        say(f"its job can judge only known bits, since {error}")
        return f"its pack could not be staged: {error}"
    return ""


def _may_belong(target: Target, cell: Cell) -> bool:
    """Whether this can be the cell's target. Only the node can tell what `native` and `default` mean."""
    if cell.gpu:
        fits = target.architecture == cell.architecture and cell.precision in ("default", target.precision)
    else:
        _, is_cpu, isa = target.architecture.partition("-")
        fits = bool(is_cpu) and cell.cpu in ("native", isa)
    return fits and not target.emulated
