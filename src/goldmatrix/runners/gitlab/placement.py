"""Shares the selected cells out among the matrix's GitLab runners."""

import os
from pathlib import Path

from goldmatrix.core.cell import Cell
from goldmatrix.core.errors import UnavailableError, UsageError
from goldmatrix.core.options import Selectors, listed
from goldmatrix.core.sentences import some
from goldmatrix.matrix import Matrix, Runner, Selector
from goldmatrix.runners.gitlab.options import PipelineOptions
from goldmatrix.runners.gitlab.pipeline import Pipeline
from goldmatrix.runners.local.provisioner import stack_key


def pipeline(matrix: Matrix, golden: Path, options: PipelineOptions) -> tuple[str, list[str]]:
    """The child pipeline's YAML, and notes for the job's log."""
    placed, others = _placed(matrix, options)
    notes = [f"Not selected, since no GitLab runner matches: {some(others)}."] if others else []
    named = options.arguments("matrix")
    written = Pipeline(named, options.arguments("matrix", "golden", "store"), matrix.settings)
    image_jobs: dict[Cell, str] = {}
    passed_on = options.arguments("suite", "keyword", "threads", "timeout", "strict", "exact")
    builder = _builder(matrix)
    for cell, name in placed.items():
        runner, image_job = matrix.runner_with_install(cell, matrix.settings.runners[name]), ""
        if not (runner.is_installed or runner.runtime == "venv" or cell.image):
            if not matrix.settings.images.registry:
                notes.append("There is no images.registry, so each runner builds the images that it needs.")
            elif not (image_job := image_jobs.get(stack_key(cell), "")):
                image_job = image_jobs[stack_key(cell)] = written.add_image(cell, builder)
        written.add_cell(cell, name, runner, passed_on, image_job)
    # The cells are named by id, since by runner a cell that matches two would be planned for both.
    chosen = Selectors(cell=[cell.id for cell in placed]) if others else options
    is_kept = _has_lasting_history(matrix) and not _is_trial()
    if matrix.settings.history and not is_kept:
        notes.append(
            "This pipeline is neither scheduled nor on the default branch, so it only reads the history."
        )
    selection = chosen.arguments(*chosen.selectors(), "runner")
    written.add_ending(selection, str(golden), options.reason or "", is_kept=is_kept)
    return written.text(), list(dict.fromkeys(notes))


def _has_lasting_history(matrix: Matrix) -> bool:
    history = matrix.settings.history.removeprefix("file://")
    if history and "://" not in history and not history.startswith(("/", "~")):
        raise matrix.document.fault(
            ("history",),
            f"GitLab would delete the folder {history} with the job's checkout. Give s3://BUCKET/PREFIX, or "
            "the absolute path of a folder that every runner of the job 'report' keeps.",
        )
    return bool(history)


def _is_trial() -> bool:
    """A branch's failures would pass for the site's, and its next run for a fix."""
    branch, default = (os.environ.get(name) for name in ("CI_COMMIT_REF_NAME", "CI_DEFAULT_BRANCH"))
    return branch != default and os.environ.get("CI_PIPELINE_SOURCE") != "schedule"


def _placed(matrix: Matrix, options: PipelineOptions) -> tuple[dict[Cell, str], list[str]]:
    """Each cell's runner, and the ids of the cells that have none."""
    selector, chosen = (
        Selector.from_options(options.selectors(), matrix.tables),
        matrix.runners_named(listed(options.runner)),
    )
    if other := [name for name in chosen if matrix.settings.runners[name].via != "gitlab"]:
        raise UsageError(f"--runner: '{other[0]}' is no GitLab runner.")
    placed, others = {}, []
    for cell in matrix.require(selector, chosen):
        fitting = [
            n for n, r in matrix.runners_for(cell).items() if r.via == "gitlab" and n in (chosen or [n])
        ]
        if fitting:
            placed[cell] = fitting[0]
        else:
            others.append(cell.id)
    if others and (selector.axes or options.all or not placed):
        raise UnavailableError(
            f"no runner of {matrix.document.path} with 'via: gitlab' matches {some(others)}. "
            "Add one, or select other cells; --runner NAME selects those of one runner"
        )
    return placed, others


def _builder(matrix: Matrix) -> Runner:
    """Apptainer can't push, so images are built where Docker or Podman is: if no runner says, anywhere."""
    runners = (r for r in matrix.settings.runners.values() if r.via == "gitlab")
    able = (r for r in runners if r.runtime in ("docker", "podman") and r.reaches_partition(""))
    return next(able, Runner())
