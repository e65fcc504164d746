"""Finds a project's history."""

from pathlib import Path

from goldmatrix.core.errors import UsageError
from goldmatrix.core.options import ProjectOptions
from goldmatrix.matrix import Matrix
from goldmatrix.store import Files, open_files


def find_history(options: ProjectOptions, matrix: Matrix | None) -> Files | None:
    if options.no_history:
        return None
    if options.history:
        return open_files(options.history, Path())
    if not (matrix and matrix.settings.history):
        return None
    try:
        return open_files(matrix.settings.history, matrix.root)
    except UsageError as error:
        raise matrix.document.fault(("history",), str(error)) from None


def require_history(history: Files | None) -> Files:
    if history is None:
        raise UsageError(
            "there is no history. Add 'history: FOLDER' or 'history: s3://BUCKET/PREFIX' to matrix.yaml, "
            "or give --history."
        )
    return history
