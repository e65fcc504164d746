"""Finds a project's store and its history."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from goldmatrix.core.errors import UsageError
from goldmatrix.core.options import ProjectOptions
from goldmatrix.matrix import Matrix
from goldmatrix.store import Files, Store, open_files, open_store

Place = TypeVar("Place")


def find_store(options: ProjectOptions, matrix: Matrix | None) -> Store | None:
    return _find(open_store, options.store or os.environ.get("GOLDMATRIX_STORE"), matrix, "store")


def find_history(options: ProjectOptions, matrix: Matrix | None) -> Files | None:
    return None if options.no_history else _find(open_files, options.history, matrix, "history")


def _find(
    open_: Callable[[str, Path], Place], given: str | None, matrix: Matrix | None, key: str
) -> Place | None:
    """``given`` wins over the matrix's ``key``, and its path starts from the working directory."""
    if given:
        return open_(given, Path())
    if not (matrix and (location := getattr(matrix.settings, key))):
        return None
    try:
        return open_(location, matrix.root)
    except UsageError as error:
        raise matrix.document.fault((key,), str(error)) from None


def require_history(history: Files | None) -> Files:
    if history is None:
        raise UsageError(
            "there is no history. Add 'history: FOLDER' or 'history: s3://BUCKET/PREFIX' to matrix.yaml, "
            "or give --history."
        )
    return history
