"""The folder that holds one run's results, logs and tensors."""

import contextlib
import datetime
import itertools
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from goldmatrix.errors import UsageError, suggest
from goldmatrix.results import FILE_NAME, TENSORS_FOLDER, CellResult, Results

JUNIT_FILE = "junit.xml"
EXPLAIN_FOLDER = "explain"
_SUBFOLDERS = ("cells", "worker", TENSORS_FOLDER, EXPLAIN_FOLDER)


def load(given: Path) -> tuple[Results, Path]:
    """``given`` is a run's folder, or its results.json."""
    folder = given.parent if given.name == FILE_NAME else given
    if not (folder / FILE_NAME).exists():
        raise UsageError(
            f"{given} is not a run's folder, such as runs/latest: there is no {folder / FILE_NAME}."
        )
    return Results.load(folder), folder


def chosen_cells(given: Sequence[str], *runs: Results) -> list[CellResult]:
    """``given`` holds the values of --cell."""
    cells = [cell for results in runs for cell in results.cells]
    ids = {part.strip().lower() for text in given for part in text.split(",")}
    if unknown := sorted(ids - {cell.id for cell in cells}):
        hint = suggest(unknown[0], dict.fromkeys(cell.id for cell in cells))
        raise UsageError(f"--cell: no cell named '{unknown[0]}' was run. {hint}")
    return [cell for cell in cells if not ids or cell.id in ids]


@contextlib.contextmanager
def claim(given: Path | None, root: Path) -> Iterator[Path]:
    """An empty run folder, which no other run can take until the block ends."""
    try:
        folder = (given or _new_folder(root / "runs")).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / ".running").acquire(timeout=0)
    except Timeout:
        raise UsageError(f"another run is writing to {given}. Choose another --out.") from None
    except OSError as error:
        raise UsageError(
            f"can't make {given or root / 'runs'}: {error.strerror}. Choose another --out."
        ) from None
    with held:
        taken = [folder / name for name in (*_SUBFOLDERS, FILE_NAME) if (folder / name).exists()]
        if taken and not _is_a_run(folder):
            raise UsageError(
                f"{taken[0]} is not from an earlier run, and would be lost. Choose another --out."
            )
        for path in filter(Path.is_dir, taken):
            shutil.rmtree(path)
        (folder / TENSORS_FOLDER).mkdir()
        yield folder


def _is_a_run(folder: Path) -> bool:
    try:
        return bool(Results.load(folder).goldmatrix)
    except UsageError:
        return False


def _new_folder(runs: Path) -> Path:
    runs.mkdir(exist_ok=True)
    stamp = datetime.datetime.now(datetime.UTC).strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        folder = runs / (stamp if number == 1 else f"{stamp}-{number}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    with contextlib.suppress(OSError):  # not every file system has links
        link = runs / f".{secrets.token_hex(8)}"
        link.symlink_to(folder.name)
        link.replace(runs / "latest")
    return folder
