"""--resume: a run keeps its options in its folder, so that it can go on later with the same ones."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from goldmatrix import __version__
from goldmatrix.core.errors import UsageError
from goldmatrix.core.files import read_text, short_path, write_text
from goldmatrix.core.results import Results
from goldmatrix.project.project import Project
from goldmatrix.run import run_folder
from goldmatrix.run.options import RunOptions
from goldmatrix.run.own_files import REQUEST_FILE
from goldmatrix.store import SETTINGS, Locks

FORMAT = 1
# These options affect no verdict, so a resumed run may change them.
_FREE = ("resume", "out", "runs", "reason", "by", "dry_run", "history", "no_history", "tries")

Resumable = TypeVar("Resumable", bound=RunOptions)


class _Asked(BaseModel):
    format: int = FORMAT
    goldmatrix: str = __version__
    command: str
    folder: Path  # the working directory, from which the options' paths start
    request: dict[str, Any]  # the options
    basis: dict[str, str]  # what the verdicts depend on, with digests


def resumed(given: Resumable, command: str, latest: Path | None = None) -> Resumable:
    """With --resume, returns the earlier run's options, and changes to the folder in which it began.

    ``latest`` is the default folder of a command that makes several runs.
    """
    if not given.resume:
        if given.runs:
            raise UsageError(f"'{given.runs[0]}' is no option. Only --resume takes a run's folder.")
        return given
    if len(named := [*given.runs, *filter(None, [given.out])]) > 1:
        raise UsageError("--resume takes one run.")
    usual = latest or (given.matrix.parent if given.matrix else Path()) / "runs" / "latest"
    folder = run_folder.folder_of(named[0] if named else usual).resolve()
    if not (latest or (folder / REQUEST_FILE).exists()):
        run_folder.load(named[0] if named else usual)  # it says what is wrong, if this is no run at all
    asked = _load(folder)
    if asked.command != command:
        raise UsageError(f"{short_path(folder)} is resumed by 'goldmatrix {asked.command} --resume'.")
    try:
        earlier = TypeAdapter(type(given)).validate_python(asked.request)
    except ValidationError:
        raise _damaged(folder) from None
    own = {f.name: v for f in dataclasses.fields(given) if (v := getattr(given, f.name)) and v != f.default}
    for name in own:
        if name not in _FREE and given.arguments(name) != earlier.arguments(name):
            was = " ".join(earlier.arguments(name)) or "no such option"
            raise UsageError(
                f"{' '.join(given.arguments(name))} doesn't go with --resume: {short_path(folder)} had {was}."
            )
    os.chdir(asked.folder)
    return dataclasses.replace(dataclasses.replace(earlier, **own), out=folder)


def remember(
    project: Project, options: RunOptions, suites: Mapping[str, Path], run: Path, command: str
) -> None:
    asked = _Asked(
        command=command, folder=Path.cwd(), request=vars(options), basis=_basis(project, suites, command)
    )
    write_text(run / REQUEST_FILE, asked.model_dump_json(indent=1) + "\n")


def require_same_basis(project: Project, suites: Mapping[str, Path], run: Path) -> None:
    """A run that is resumed keeps its verdicts so far, so what they rest on must not have changed."""
    asked = _load(run)
    if changed := sorted(_basis(project, suites, asked.command).items() ^ asked.basis.items()):
        raise UsageError(
            f"{changed[0][0]} has changed since {short_path(run)} began. Undo that, or start a new run."
        )


def carry_over(earlier: Results, results: Results, submitted: Collection[str]) -> None:
    """Keeps the cells that are complete or failed. The ``submitted`` ones are rebuilt from their jobs."""
    before, now = ({cell.id: cell for cell in run.cells} for run in (earlier, results))
    if other := sorted(before.keys() ^ now.keys()):
        raise UsageError(f"{other[0]} is not selected both here and where the run began. Start a new run.")
    for cell in earlier.cells:
        if cell.jobs and cell.id not in submitted:
            raise UsageError(f"{cell.id} went to Slurm. Resume it where its runner and sbatch are.")
        if (cell.complete or cell.status == "failed") and not cell.jobs:
            now[cell.id] = cell
    results.cells, results.started, results.seconds = list(now.values()), earlier.started, earlier.seconds
    results.id = earlier.id


def is_update(run: Path) -> bool:
    with contextlib.suppress(OSError, ValidationError):
        return _Asked.model_validate_json((run / REQUEST_FILE).read_bytes()).command == "update-golden"
    return False


def _basis(project: Project, suites: Mapping[str, Path], command: str) -> dict[str, str]:
    files = [*suites.values(), *map(project.settings_file, SETTINGS)]
    if command != "update-golden":  # an update judges everything again when it records
        locks = Locks(project.golden).names()
        files += [project.golden / target / f"{suite}.lock" for target, suite in locks if suite in suites]
    contents = {}
    for path in files:
        with contextlib.suppress(OSError):  # whatever reads it will say what is wrong
            contents[short_path(path.resolve())] = path.read_bytes()
    if matrix := project.matrix:  # but not its runners, whose time limit may be what went wrong
        contents[str(matrix.document.path)] = matrix.settings.model_dump_json(
            exclude={"runners", "history"}
        ).encode()
    return {name: hashlib.sha256(content).hexdigest()[:16] for name, content in contents.items()}


def _load(run: Path) -> _Asked:
    path = run / REQUEST_FILE
    if not path.exists():
        raise UsageError(f"{short_path(run)} has no {path.name}, so it can't be resumed. Start a new run.")
    try:
        asked = _Asked.model_validate_json(read_text(path, 16 << 20))
    except ValidationError:
        raise _damaged(run) from None
    if (asked.format, asked.goldmatrix) != (FORMAT, __version__):
        raise UsageError(
            f"goldmatrix {asked.goldmatrix} began {short_path(run)}. Resume it with that, or start anew."
        )
    return asked


def _damaged(run: Path) -> UsageError:
    return UsageError(f"{run / REQUEST_FILE} is damaged, or from a newer goldmatrix. Start a new run.")
