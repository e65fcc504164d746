"""The commands. Each imports what it needs when it is called, so that ``--help`` is quick."""

import contextlib
import dataclasses
import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from goldmatrix import __version__
from goldmatrix.audit.options import AuditOptions
from goldmatrix.cli import golden, images, over_time
from goldmatrix.cli.options import (
    BASELINE,
    CASES,
    GATES,
    INSTALLED,
    JOBS,
    JSON,
    MATRIX,
    MERGING,
    MODE,
    NODES,
    ONE_CASE,
    OUT,
    OWN_HISTORY,
    PARTS,
    PASSING,
    PIPELINE,
    PLACES,
    PREFIX,
    PROGRAM,
    RECORDING,
    REFERENCES,
    REPEATING,
    RUNTIME,
    SETTINGS,
    STACKS,
    STRICTNESS,
    TWO_SIDES,
    command,
)
from goldmatrix.core.errors import INTERRUPTED
from goldmatrix.core.options import listed
from goldmatrix.diagnose.options import CompareOptions, ExplainOptions
from goldmatrix.goldens.options import UpdateOptions
from goldmatrix.project.options import CellOptions, PlanOptions
from goldmatrix.run.options import MergeOptions, RunOptions
from goldmatrix.runners.gitlab.options import PipelineOptions

if TYPE_CHECKING:
    from goldmatrix.core.results import Results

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
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run PyTorch cases across GPUs and stacks, and tell rounding from bugs.

    Start with 'goldmatrix audit -- python train.py', or with 'goldmatrix init'. To test an installed PyTorch,
    use 'goldmatrix validate'.

    Exit codes: 0 passed, 1 a case failed, 2 wrong arguments or files, 3 something could not be run or judged.
    """


@command(
    app,
    "run",
    MODE,
    STACKS,
    RUNTIME,
    INSTALLED,
    CASES,
    REFERENCES,
    PASSING,
    OUT,
    PLACES,
    GATES,
    JOBS,
    NODES,
    PARTS,
    REPEATING,
    OWN_HISTORY,
)
def run(options: RunOptions) -> None:
    """Run the selected cells, and check their outputs."""
    from goldmatrix.run.resume import resumed

    _run(resumed(options, "run"))


@command(
    app,
    "validate",
    MODE,
    INSTALLED,
    PREFIX,
    BASELINE,
    CASES,
    REFERENCES,
    PASSING,
    OUT,
    PLACES,
    GATES,
    NODES,
    REPEATING,
    OWN_HISTORY,
)
def validate(options: RunOptions) -> None:
    """Test an installed PyTorch. Needs no matrix.yaml.

    Where smoke would run by default, the acceptance suite runs too.
    """
    if not (options.python or options.module):
        options = dataclasses.replace(options, python=["python" if shutil.which("python") else "python3"])
    _run(dataclasses.replace(options, is_validation=True), stacks=True)


def _run(options: RunOptions, *, stacks: bool = False) -> None:
    from goldmatrix.diagnose.doctor import withheld_note
    from goldmatrix.project.project import Project
    from goldmatrix.report.files import make_reports
    from goldmatrix.run import matrix_run
    from goldmatrix.run.launch import on_launched_nodes

    def lead(options: RunOptions) -> int:
        results, folder = matrix_run.run(project, options, make_reports)
        return _conclude(results, folder, stacks=stacks, note=withheld_note(project, results), post=True)

    project = Project(options)
    raise typer.Exit(on_launched_nodes(project, options, lead))


@command(app, "audit", PROGRAM, OUT, SETTINGS)
def audit_(options: AuditOptions) -> None:
    """Run your own program unchanged, and check what it computes.

    The report goes to standard error, after the program's own output.
    """
    from goldmatrix.audit.run import audit
    from goldmatrix.project.project import Project
    from goldmatrix.report.files import make_reports

    results, folder = audit(Project(options), options, make_reports)
    with contextlib.redirect_stdout(sys.stderr):
        raise typer.Exit(_conclude(results, folder))


@command(app, "report", MERGING, OUT, MATRIX, OWN_HISTORY)
def report(options: MergeOptions) -> None:
    """Merge runs into one, and write its reports."""
    from goldmatrix.report.files import make_reports
    from goldmatrix.run.merge import merge_runs

    raise typer.Exit(_conclude(*merge_runs(options, make_reports), post=options.add_to_history))


@app.command("job", hidden=True)
def job(folder: Path) -> None:
    """What a batch job runs."""
    from goldmatrix.report.files import make_reports
    from goldmatrix.run.on_node import run_job

    raise typer.Exit(run_job(folder, make_reports, _conclude))


def _conclude(
    results: "Results", folder: Path, *, stacks: bool = False, note: str = "", post: bool = False
) -> int:
    from goldmatrix.core.console import show
    from goldmatrix.core.files import short_path
    from goldmatrix.report.terminal import show_results
    from goldmatrix.report.webhook import post_news
    from goldmatrix.run.own_files import HTML_FILE, MARKDOWN_FILE

    show_results(results, short_path(folder), stacks=stacks)
    if note:
        show(note)
    show(f"Report: {short_path(folder / HTML_FILE)}")
    if stacks:
        show(f"For a pull request: {short_path(folder / MARKDOWN_FILE)}")
    if post and (problem := post_news(results, str(folder / HTML_FILE))):
        show(problem, stderr=True)
    return INTERRUPTED if results.interrupted else results.exit_code


@command(app, "pipeline", MODE, STACKS, CASES, PLACES, STRICTNESS, PIPELINE)
def pipeline(options: PipelineOptions) -> None:
    """Print the GitLab child pipeline of the selected cells."""
    from goldmatrix.core.console import show
    from goldmatrix.matrix import require_matrix
    from goldmatrix.project.project import Project
    from goldmatrix.runners.gitlab import placement

    project = Project(options)
    matrix = require_matrix(project.matrix)
    project.suites(options.suite)  # a wrong name is found now, and not in every job
    text, notes = placement.pipeline(matrix, project.golden, options)
    for note in notes:
        show(note, stderr=True)
    sys.stdout.write(text)


@command(
    app,
    "update-golden",
    MODE,
    STACKS,
    RUNTIME,
    INSTALLED,
    CASES,
    REFERENCES,
    PASSING,
    OUT,
    PLACES,
    RECORDING,
    JOBS,
    NODES,
)
def update_golden(options: UpdateOptions) -> None:
    """Run the selected cells, and record their outputs."""
    from goldmatrix.core.console import show
    from goldmatrix.diagnose.doctor import withheld_note
    from goldmatrix.goldens.update import update
    from goldmatrix.project.project import Project
    from goldmatrix.report.files import make_reports
    from goldmatrix.report.update import show_update
    from goldmatrix.run.launch import on_launched_nodes
    from goldmatrix.run.resume import resumed

    def lead(options: UpdateOptions) -> int:
        done = update(project, options, make_reports)
        if done.results.interrupted:
            show("Interrupted. No golden was changed.")
            return INTERRUPTED
        show_update(done, str(project.archive.store), dry_run=options.dry_run)
        if not options.from_run and (note := withheld_note(project, done.results)):
            show(note)
        return done.exit_code

    options = resumed(options, "update-golden")
    project = Project(options, writing=True)
    raise typer.Exit(on_launched_nodes(project, options, lead))


@command(app, "explain", ONE_CASE, RUNTIME, PASSING, PLACES)
def explain_(options: ExplainOptions) -> None:
    """Find the operator behind a failed case."""
    from goldmatrix.diagnose.explain import explain
    from goldmatrix.report.explanation import show_explanation

    if len(set(listed(options.cell))) > 1:
        raise typer.BadParameter("explain takes one cell. Run it once for each.", param_hint="--cell")
    explanation = explain(options)
    show_explanation(explanation)
    raise typer.Exit(3 if explanation.obstacle else 0)


@command(app, "compare", TWO_SIDES, PLACES)
def compare(options: CompareOptions) -> None:
    """Compare two runs, two audits, or two tensor files.

    The files may be .safetensors, .npy or .npz.
    """
    from goldmatrix.diagnose.compare_files import are_tensor_files, compare_files
    from goldmatrix.report.comparison import show_pairs, show_run_pairs

    if are_tensor_files(options):
        raise typer.Exit(show_pairs(compare_files(options)))
    from goldmatrix.audit.compare import are_audits, compare_audits
    from goldmatrix.diagnose.compare_runs import compare_runs
    from goldmatrix.report.audit_comparison import show_audit_comparison

    if are_audits(options):
        raise typer.Exit(show_audit_comparison(compare_audits(options)))
    raise typer.Exit(show_run_pairs(*compare_runs(options)))


over_time.add_commands(app)


@command(app, "plan", MODE, STACKS, MATRIX, JSON)
def plan(options: PlanOptions) -> None:
    """List the cells. Runs nothing, and needs no hardware."""
    from goldmatrix.matrix import Selector, find_matrix, require_matrix
    from goldmatrix.report.plan import show_plan

    matrix = require_matrix(find_matrix(options.matrix))
    selector = Selector.from_options(options.selectors(), matrix.tables)
    found = matrix.listing(selector, listed(options.runner))
    show_plan(found.cells, found.dropped, as_json=options.json)


@command(app, "doctor", RUNTIME, PLACES)
def doctor(options: CellOptions) -> None:
    """Say what this machine can run, and why not the rest."""
    from goldmatrix.diagnose.doctor import diagnose
    from goldmatrix.project.project import Project
    from goldmatrix.report.doctor import show_diagnosis

    show_diagnosis(diagnose(Project(options), options))


@app.command("init")
def init_(folder: Annotated[Path, typer.Argument(help="Default: this folder.")] = Path()) -> None:
    """Start a project: a matrix, a suite, and goldens."""
    from goldmatrix.core.console import show
    from goldmatrix.project.init import init

    init(folder)
    enter = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    show(f"Made matrix.yaml, suites/mine.py and golden/ in {folder.resolve()}.\nNext: {enter}goldmatrix run")


@app.command("schema")
def schema() -> None:
    """Print the JSON Schema of matrix.yaml, for editors."""
    from goldmatrix.project.init import schema_text

    sys.stdout.write(schema_text())


@app.command("easybuild-hook")
def easybuild_hook() -> None:
    """Print a file for eb --hooks.

    With it, EasyBuild refuses a PyTorch that gives wrong numbers.
    """
    from goldmatrix.core.files import shipped

    sys.stdout.write((shipped("integrations") / "easybuild_hook.py").read_text(encoding="utf-8"))
