"""The main job: select cells, run or submit each, judge it, and write the results."""

import dataclasses
import functools
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from goldmatrix import __version__
from goldmatrix.core.cell import Cell
from goldmatrix.core.errors import UnavailableError, UsageError
from goldmatrix.core.progress import Progress
from goldmatrix.core.results import CELLS_FOLDER, NOT_REACHED, CellResult, Gates, Results, new_id, now
from goldmatrix.core.sentences import counted, tally
from goldmatrix.judge.blame import blame
from goldmatrix.portable.arithmetic import Arithmetic
from goldmatrix.portable.secrets import encodable
from goldmatrix.project.project import Project
from goldmatrix.project.selection import Assignment, select, what_would_work
from goldmatrix.run import resume, run_folder
from goldmatrix.run.attribution import Attribution
from goldmatrix.run.baseline import baseline_of, find_baseline
from goldmatrix.run.cell_run import CellRun
from goldmatrix.run.context import RunContext
from goldmatrix.run.history_stage import consult_history
from goldmatrix.run.jobs.dispatch import Dispatch, require_no_live_jobs
from goldmatrix.run.jobs.odd_nodes import on_each_node
from goldmatrix.run.options import RunOptions
from goldmatrix.run.own_files import clear_cell
from goldmatrix.run.references import References, find_reference_python
from goldmatrix.run.repeats.request import seconds_to_repeat, wants_repeats
from goldmatrix.run.repeats.stage import RepeatStage
from goldmatrix.runners.local import worker_cache
from goldmatrix.runners.local.concurrent_cells import ConcurrentCells
from goldmatrix.runners.local.provisioner import stack_key
from goldmatrix.runners.local.workers import CellWorkers
from goldmatrix.runners.nodes import node_name
from goldmatrix.runtimes import Runtime, Say
from goldmatrix.store import Locks, commit_of


def run(
    project: Project,
    options: RunOptions,
    make_reports: run_folder.ReportMaker,
    recording: Sequence[Arithmetic] | None = None,
) -> tuple[Results, Path]:
    """Returns the results and the run's folder. A run never changes a golden.

    For update-golden, ``recording`` lists the arithmetics whose envelopes are to be stored.
    """
    start, suites = time.monotonic(), project.suites(options.suite, validating=options.is_validation)
    if wants_repeats(options):  # an earlier job may have judged a case, and not repeated it
        options = dataclasses.replace(options, done=frozenset())
    history = project.history if recording is None else None
    # It is read first, since this run may replace runs/latest, or the very folder.
    baseline = find_baseline(options.baseline) if options.baseline else None
    reference_python = find_reference_python(options.reference_python)
    earlier = Results.load(options.out) if options.resume and options.out else None
    assignments, results = _plan(project, options, suites, earlier)
    seconds_before = results.seconds
    if options.out and not options.resume:
        require_no_live_jobs(options.out)

    with run_folder.claim(options.out, project.root, keep=options.resume) as folder:

        def save() -> None:
            results.seconds = seconds_before + time.monotonic() - start
            results.finished = now()
            results.downloaded_bytes = project.archive.downloaded_bytes
            run_folder.save(results, folder, make_reports)

        if options.resume:
            resume.require_same_basis(project, suites, folder)
        else:
            save()  # a run that is killed then leaves what it had, and never an older run's pass
            resume.remember(project, options, suites, folder, "run" if recording is None else "update-golden")
        references = References(
            project.local.worker.reference_timeout,
            options.new_reference,
            recording,
            options.for_recording or options.slim,
            reference_python,
        )
        context = RunContext(
            project, options, suites, folder, Locks(project.golden), results.gates, references, baseline
        )
        waiting = [(a, r) for a, r in zip(assignments, results.cells, strict=True) if r.reason == NOT_REACHED]
        try:
            with Dispatch(context, [a for a, _ in waiting if a.is_submitted], results, save) as jobs:
                jobs.start()
                _run_here(context, [(a, result) for a, result in waiting if not a.is_submitted], save)
                jobs.finish()
        except KeyboardInterrupt:
            results.interrupted = True
        finally:
            results.blame = blame(results.cells, project.tables)
            save()
        if history:
            results.history = consult_history(history, results, folder, add=True)
            run_folder.save(results, folder, make_reports)
        if references.has_measured:
            worker_cache.trim()
        if options.slim:
            run_folder.slim(results, folder)
    return results, folder


def _plan(
    project: Project, options: RunOptions, suites: dict[str, Path], earlier: Results | None
) -> tuple[list[Assignment], Results]:
    """The results have a cell for each assignment."""
    _check_shard(options)
    seconds_to_repeat(options)
    _check_encoding([Path.cwd(), project.root, *suites.values()], options)
    assignments, not_selected = select(project, options)
    if (needs_jobs := options.arguments("each_node", "shards")) and not any(
        a.is_submitted for a in assignments
    ):
        raise UsageError(f"{needs_jobs[0]} is for Slurm, and no selected cell goes to a Slurm runner.")
    if options.shard and any(a.is_submitted for a in assignments):
        raise UsageError(
            "--shard is for one job. Add --here, or let --shards N share a cell out over N jobs."
        )
    if options.each_node:
        assignments, not_selected = on_each_node(assignments, earlier)
    if options.repeats > 1:
        assignments = [
            dataclasses.replace(a, cell=dataclasses.replace(a.cell, id=f"{a.cell.id}.{number}"))
            for a in assignments
            for number in range(options.repeats)
        ]
    named = project.named_suites()
    results = Results(
        goldmatrix=__version__,
        id=new_id(),
        commit=commit_of(project.root),
        ci_job=os.environ.get("CI_JOB_URL", ""),
        started=now(),
        gates=Gates(require_golden=options.require_golden, strict=options.strict, exact=options.exact),
        suites={name: name if named.get(name) == path else str(path) for name, path in suites.items()},
        cells=[_not_yet_run(project, options, assignment) for assignment in assignments],
        not_selected=not_selected,
    )
    if earlier:
        resume.carry_over(earlier, results, {a.id for a in assignments if a.is_submitted and not a.obstacle})
    return assignments, results


def _check_shard(options: RunOptions) -> None:
    parts = re.fullmatch(r"([1-9]\d{0,5})/([1-9]\d{0,3})", options.shard, re.ASCII)
    if options.shard and not (parts and int(parts[1]) <= int(parts[2])):
        raise UsageError(f"--shard: '{options.shard}' is not one of several, such as 2/4.")


def _check_encoding(paths: Sequence[Path], options: RunOptions) -> None:
    """A run keeps its paths and arguments as JSON, to be repeated or resumed."""
    arguments = options.arguments(*(field.name for field in dataclasses.fields(options)))
    for text in map(str, (*paths, *arguments)):
        if encodable(text) != text:
            raise UsageError(f"'{encodable(text)}' is not UTF-8, so a run can't record it. Rename it.")


def _run_here(
    context: RunContext, runnable: Sequence[tuple[Assignment, CellResult]], save: Callable[[], None]
) -> None:
    local, progress, saving = context.project.local, Progress(), threading.Lock()
    built: set[Cell] = set()

    def finish(cell: Cell, runtime: Runtime | None, title: str, result: CellResult) -> None:
        with progress.working_on(title) as line:
            if runtime:
                workers = CellWorkers(local, cell, runtime, context.suites, context.folder, line)
                attribution = Attribution(context, workers, result, line, baseline_of(context, cell, result))
                CellRun(context, cell, workers, result, line, attribution).run()
                if wants_repeats(context.options):
                    RepeatStage(context, cell, workers, result, line).run()
        counts = tally(result.counts())
        if context.references.recording is not None and counts:  # the update decides what a difference means
            counts = f"ran {counted(len(result.cases), 'case')}"
        line.say(f"{counts} in {result.seconds:.1f} s" if counts else "not run")
        if any(cell.reason == NOT_REACHED for _, cell in runnable):  # after the last cell, the caller saves
            with saving:
                save()

    with ConcurrentCells(local.host, local.stopping) as cells:
        for number, (assignment, result) in enumerate(runnable, 1):
            cell, title = assignment.cell, f"[{number}/{len(runnable)}] {result.title}"
            if cell.build == "source" and stack_key(cell) not in built:
                cells.wait()  # a compiler takes every core, and their cases have time limits
                built.add(stack_key(cell))
            if local.stopping.is_set():
                return
            # Stacks are installed in the main thread, since Ctrl-C reaches no other.
            with progress.working_on(title) as line:
                line.begin("installing")
                runtime = _install(context, assignment, result, line.say)
            cells.start(cell, functools.partial(finish, cell, runtime, title, result))


def _install(context: RunContext, assignment: Assignment, result: CellResult, say: Say) -> Runtime | None:
    """If that fails, ``result`` gets the reason."""
    start, folder = time.monotonic(), context.folder / CELLS_FOLDER / assignment.cell.id
    try:
        clear_cell(folder)  # a resumed run has its earlier files there
        folder.mkdir(parents=True, exist_ok=True)
        provisioner = context.project.provisioner
        runtime = provisioner.prepare(assignment.cell, assignment.runner, folder / "install.log", say)
    except (UnavailableError, OSError) as error:
        result.reason = str(error)
        return None
    finally:
        result.seconds = time.monotonic() - start
    result.runtime, result.image = runtime.name, runtime.image
    return runtime


def _not_yet_run(project: Project, options: RunOptions, assignment: Assignment) -> CellResult:
    cell, reason = assignment.cell, assignment.obstacle or NOT_REACHED
    if not assignment.is_submitted and project.local.host.lacks(cell):
        reason += f".\n  {what_would_work(project)}"
    return CellResult(
        id=assignment.id,
        name=assignment.name,
        axes=cell.axes(),
        emulated=cell.emulated,
        runner=assignment.runner_name,
        node=assignment.node,
        host="" if assignment.is_submitted or assignment.obstacle else node_name(),
        shard=options.shard,
        is_narrowed=bool(options.keyword),
        baseline=options.baseline,
        reference_python=options.reference_python,
        reason=reason,
        rerun=assignment.arguments,
    )
