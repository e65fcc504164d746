"""The commands. Each imports what it needs when it is called, so that ``--help`` is quick."""

import dataclasses
import json
import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from goldmatrix import __version__
from goldmatrix.cli import golden, images
from goldmatrix.cli.options import (
    CASES,
    GATES,
    INSTALLED,
    JOBS,
    JSON,
    MATRIX,
    MERGING,
    MODE,
    ONE_CASE,
    OUT,
    PARTS,
    PASSING,
    PLACES,
    PREFIX,
    RECORDING,
    RUNTIME,
    STACKS,
    STRICTNESS,
    TWO_SIDES,
    taking,
)
from goldmatrix.workflow.request import Request, listed

if TYPE_CHECKING:
    from goldmatrix.results import Results

INTERRUPTED = 130

app = typer.Typer(
    add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
)
app.add_typer(images.app, name="images")
app.add_typer(golden.app, name="golden")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"goldmatrix {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print it.")] = False,
) -> None:
    """Run PyTorch cases across GPUs and stacks, and tell rounding from bugs.

    Exit codes: 0 passed, 1 a case failed, 2 wrong arguments or files, 3 something could not be run or judged.
    """


@app.command("run")
@taking(MODE, STACKS, RUNTIME, INSTALLED, CASES, PASSING, OUT, PLACES, GATES, JOBS, PARTS)
def run(request: Request) -> None:
    """Run or submit the selected cells, and judge them."""
    from goldmatrix.workflow.resume import resumed

    _run(resumed(request, "run"))


@app.command("validate")
@taking(MODE, INSTALLED, PREFIX, CASES, PASSING, OUT, PLACES, GATES)
def validate(request: Request) -> None:
    """Judge an installed PyTorch. Needs no matrix.yaml."""
    if not (request.python or request.module):
        request = dataclasses.replace(request, python=["python" if shutil.which("python") else "python3"])
    _run(request, stacks=True)


def _run(request: Request, *, stacks: bool = False) -> None:
    from goldmatrix.workflow import run as workflow
    from goldmatrix.workflow.doctor import withheld_note
    from goldmatrix.workflow.project import Project

    project = Project(request)
    results, folder = workflow.run(project, request)
    _conclude(results, folder, stacks=stacks, note=withheld_note(project, results))


@app.command("report")
@taking(MERGING, OUT, MATRIX)
def report(request: Request) -> None:
    """Merge runs into one, and write its reports."""
    from goldmatrix.workflow.merge import merge_runs

    _conclude(*merge_runs(request))


@app.command("job", hidden=True)
def job(folder: Path) -> None:
    """What a Slurm job runs."""
    from goldmatrix.workflow.job import carry_out

    _conclude(*carry_out(folder))


def _conclude(results: "Results", folder: Path, *, stacks: bool = False, note: str = "") -> None:
    from goldmatrix.files import short_path
    from goldmatrix.report import show, show_results
    from goldmatrix.workflow.run_folder import HTML_FILE, MARKDOWN_FILE

    show_results(results, short_path(folder), stacks=stacks)
    if note:
        show(note)
    show(f"Report: {short_path(folder / HTML_FILE)}")
    if stacks:
        show(f"For a pull request: {short_path(folder / MARKDOWN_FILE)}")
    raise typer.Exit(INTERRUPTED if results.interrupted else results.exit_code)


@app.command("pipeline")
@taking(MODE, STACKS, CASES, PLACES, STRICTNESS)
def pipeline(request: Request) -> None:
    """Print the GitLab child pipeline of the selected cells."""
    from goldmatrix.report import show
    from goldmatrix.workflow import pipeline as workflow
    from goldmatrix.workflow.project import Project

    text, notes = workflow.pipeline(Project(request), request)
    for note in notes:
        show(note, stderr=True)
    sys.stdout.write(text)


@app.command("update-golden")
@taking(MODE, STACKS, RUNTIME, INSTALLED, CASES, PASSING, OUT, PLACES, RECORDING, JOBS)
def update_golden(request: Request) -> None:
    """Record goldens, and accept this stack's bits."""
    from goldmatrix.report import show, show_changes, show_unrun
    from goldmatrix.workflow.doctor import withheld_note
    from goldmatrix.workflow.project import Project
    from goldmatrix.workflow.resume import resumed
    from goldmatrix.workflow.update import update

    request = resumed(request, "update-golden")
    project = Project(request, writing=True)
    done = update(project, request)
    if done.results.interrupted:
        show("Interrupted. No golden was changed.")
        raise typer.Exit(INTERRUPTED)
    show_unrun(cell for cell in done.results.cells if not cell.complete)
    show_changes(done.changes)
    if not request.from_run and (note := withheld_note(project, done.results)):
        show(note)
    locks = "".join(f"\n  {path}" for path in done.locks)
    if not locks:
        show("\nNo lock changed.")
    elif request.dry_run:
        show(f"\nA dry run: nothing was written. These locks would change:{locks}")
    else:
        show(f"\nThe packs are in {project.archive.store}. Review and commit these locks:{locks}")
    raise typer.Exit(done.exit_code)


@app.command("explain")
@taking(ONE_CASE, RUNTIME, PASSING, PLACES)
def explain(request: Request) -> None:
    """Say why a case of a run differs, and which operator goes wrong first."""
    from goldmatrix.report import show_explanation
    from goldmatrix.workflow import explain as workflow

    if len(set(listed(request.cell))) > 1:
        raise typer.BadParameter("explain takes one cell. Run it once for each.", param_hint="--cell")
    explanation = workflow.explain(request.run, request.case, request)
    show_explanation(explanation)
    raise typer.Exit(3 if explanation.obstacle else 0)


@app.command("compare")
@taking(TWO_SIDES, PLACES)
def compare(request: Request) -> None:
    """Compare two runs, or two tensor files: .safetensors, .npy or .npz."""
    from goldmatrix.report import show_pairs, show_run_pairs
    from goldmatrix.workflow.compare_files import are_tensor_files, compare_files
    from goldmatrix.workflow.compare_runs import compare_runs

    if are_tensor_files(request):
        raise typer.Exit(show_pairs(compare_files(request)))
    raise typer.Exit(show_run_pairs(*compare_runs(request.a, request.b, request)))


@app.command("plan")
@taking(MODE, STACKS, MATRIX, JSON)
def plan(request: Request) -> None:
    """List the cells. Runs nothing, and needs no hardware."""
    from goldmatrix.matrix import Selector, find_matrix, require_matrix

    matrix = require_matrix(find_matrix(request.matrix))
    selector = Selector.from_options(request.selectors(), matrix.tables)
    found = matrix.listing(selector, listed(request.runner))
    if request.json:
        cells = [{"id": cell.id, **cell.axes()} for cell in found.cells]
        dropped = [{"id": cell.id, **cell.axes(), "reason": reason} for cell, reason in found.dropped]
        sys.stdout.write(json.dumps({"cells": cells, "dropped": dropped}, indent=1) + "\n")
        return
    from goldmatrix.report import show, show_table, wording

    columns = ["id", "torch", "build", "cuda", "cudnn", "nccl", "precision"]
    show_table([columns, *([getattr(cell, column) or "-" for column in columns] for cell in found.cells)])
    if found.dropped:
        show("\nDropped:\n" + "\n".join(f"  {cell.id}: {reason}" for cell, reason in found.dropped))
    show(f"\n{wording.counted(len(found.cells), 'cell')}, {len(found.dropped):,} dropped")


@app.command("doctor")
@taking(RUNTIME, PLACES)
def doctor(request: Request) -> None:
    """Say what this machine can run, and why not the rest."""
    from goldmatrix.report import show, wording
    from goldmatrix.workflow.doctor import diagnose
    from goldmatrix.workflow.project import Project

    diagnosis = diagnose(Project(request), request)
    show("\n".join(f"{name:<11} {fact}" for name, fact in diagnosis.facts.items()))
    groups = [
        ("Can't run", f": {why}", c) if why else ("Can run", "", c) for why, c in diagnosis.cells.items()
    ]
    groups[1:1] = [("Can submit", f" to {runner}", cells) for runner, cells in diagnosis.submitted.items()]
    for verb, rest, cells in groups:
        show(f"\n{verb} {wording.counted(len(cells), 'cell')}{rest}", "bold")
        show("\n".join(f"  {cell}" for cell in cells[:12]) + "\n  ..." * (len(cells) > 12))


@app.command("init")
def init(folder: Annotated[Path, typer.Argument(help="Default: this folder.")] = Path()) -> None:
    """Start a project: a matrix, a suite, and goldens."""
    from goldmatrix.report import show
    from goldmatrix.workflow import init as workflow

    workflow.init(folder)
    enter = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    show(f"Made matrix.yaml, suites/mine.py and golden/ in {folder.resolve()}.\nNext: {enter}goldmatrix run")


@app.command("schema")
def schema() -> None:
    """Print the JSON Schema of matrix.yaml, for editors."""
    from goldmatrix.workflow.init import schema_text

    sys.stdout.write(schema_text())


@app.command("easybuild-hook")
def easybuild_hook() -> None:
    """Print a file for eb --hooks, which refuses a PyTorch that gives wrong numbers."""
    from goldmatrix.files import shipped

    sys.stdout.write((shipped("integrations") / "easybuild_hook.py").read_text(encoding="utf-8"))
