"""What a batch job does on its node: one run of one cell, on what was staged for it."""

import dataclasses
from pathlib import Path

from goldmatrix import __version__
from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.results import Results
from goldmatrix.project.project import Project
from goldmatrix.run.jobs.attempt import RUN_FOLDER, SUBMISSION_FILE, Submission
from goldmatrix.run.matrix_run import run
from goldmatrix.run.run_folder import ReportMaker
from goldmatrix.store import FolderStore


def run_job(folder: Path, make_reports: ReportMaker) -> tuple[Results, Path]:
    submission = Submission.model_validate_json((folder / SUBMISSION_FILE).read_bytes())
    if submission.goldmatrix != __version__:
        raise UnavailableError(
            f"goldmatrix {submission.goldmatrix} submitted this job, but {__version__} got it"
        )
    if (folder / RUN_FOLDER).exists():
        raise UnavailableError("this job was started twice, and its first verdicts stand")
    options = dataclasses.replace(submission.options, out=folder / RUN_FOLDER)
    project = Project(options, writing=submission.recording is not None)
    project.provisioner.staged = submission.image
    if not isinstance(project.archive.store, FolderStore):
        project.archive.offline = submission.unstaged
    return run(project, options, make_reports, submission.recording)
