"""The folder that holds one run's results, logs and tensors.

A user may keep files in it too, so only goldmatrix's own are ever deleted. They are known by name and place,
since a list would miss what a killed run, a Slurm job or ``explain`` wrote.
"""

import contextlib
import datetime
import hashlib
import itertools
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from goldmatrix import protocol
from goldmatrix.errors import UsageError, suggest
from goldmatrix.files import PACKAGE, replacing, short_path, write_text
from goldmatrix.report import as_html, as_markdown, write_junit
from goldmatrix.results import CELLS_FOLDER, FILE_NAME, TENSORS_FOLDER, CellResult, Results
from goldmatrix.tensors import path_in
from goldmatrix.workflow.request import listed

_JUNIT_FILE, MARKDOWN_FILE, HTML_FILE = "junit.xml", "report.md", "report.html"
REQUEST_FILE = "request.json"
_LOCK_FILE = ".running"
# The SHA-256 of each report.md that was written here, since people add their notes to that file.
_DIGESTS_FILE = ".reports"
_WORKER_FOLDER, EXPLAIN_FOLDER, JOBS_FOLDER = "worker", "explain", "jobs"

_HEX = "[0-9a-f]"
_TENSOR_FILES = f"{_HEX * 32}.safetensors"
_OF_A_RUN = (FILE_NAME, _JUNIT_FILE, MARKDOWN_FILE, HTML_FILE, REQUEST_FILE, _LOCK_FILE, _DIGESTS_FILE)
_OF_A_WORKER = (protocol.JOB_FILE, protocol.ORDERS_FILE, protocol.EVENTS_FILE)
_OF_A_JOB = ("submission.json", "job.json", "job.sh", "job.log", "exit")
_OF_AN_EXPLANATION = (
    "install.log",
    protocol.SCRIPT_FILE,
    str(Path(protocol.SCRIPT_FILE).with_suffix(".bin")),
)
_FOLDERS = (CELLS_FOLDER, _WORKER_FOLDER, TENSORS_FOLDER, EXPLAIN_FOLDER, JOBS_FOLDER)
# What tells each file from a user's of the same name.
_SIGNS = {
    FILE_NAME: b'"goldmatrix"',
    REQUEST_FILE: b'"goldmatrix"',
    _JUNIT_FILE: b'<testsuites name="goldmatrix"',
    HTML_FILE: " · goldmatrix</title>".encode(),
    MARKDOWN_FILE: b"## goldmatrix: ",
}


def save(results: Results, folder: Path) -> None:
    results.save(folder)
    write_junit(results, folder / _JUNIT_FILE)
    markdown = as_markdown(results, short_path(folder)).encode(errors="backslashreplace")
    with (folder / _DIGESTS_FILE).open("a") as digests:  # first, in case the run is killed
        digests.write(hashlib.sha256(markdown).hexdigest() + "\n")
    with replacing(folder / MARKDOWN_FILE) as file:
        file.write(markdown)
    write_text(folder / HTML_FILE, as_html(results, short_path(folder)))


def slim(results: Results, folder: Path) -> None:
    """Delete the outputs that had known bits: neither ``update-golden`` nor a reader needs them."""
    settled, needed = set[str](), set[str]()
    for case in (case for cell in results.cells for case in cell.cases):
        if produced := case.produced:
            (settled if case.verdict == "identical" and not case.comparisons else needed).add(produced.digest)
            if produced.reference:
                needed |= {produced.reference.digest, *produced.reference.envelopes.values()}
    for digest in settled - needed:
        path_in(folder / TENSORS_FOLDER, digest).unlink(missing_ok=True)


def take_tensors(source: Path, run: Path) -> None:
    """From one run's folder into another's. Of two files with one name, a shorter one was cut off."""
    for path in (source / TENSORS_FOLDER).glob(_TENSOR_FILES):
        target = run / TENSORS_FOLDER / path.name
        if not target.exists() or target.stat().st_size < path.stat().st_size:
            target.unlink(missing_ok=True)
            try:
                target.hardlink_to(path)
            except OSError:
                shutil.copyfile(path, target)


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
    ids = {part.lower() for part in listed(given)}
    if unknown := sorted(ids - {cell.id.lower() for cell in cells}):
        hint = suggest(unknown[0], dict.fromkeys(cell.id for cell in cells))
        raise UsageError(f"--cell: no cell named '{unknown[0]}' was run. {hint}")
    return [cell for cell in cells if not ids or cell.id.lower() in ids]


@contextlib.contextmanager
def claim(given: Path | None, root: Path, *, keep: bool = False) -> Iterator[Path]:
    """A run folder that no other run can take until the block ends. It is cleared, unless ``keep``."""
    try:
        folder = (given or _new_folder(root / "runs")).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        lock = folder / _LOCK_FILE
        if lock.is_symlink() or (lock.is_file() and lock.stat().st_size):  # locking empties it
            raise _would_be_lost(lock)
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        fix = "Wait for it, or stop it" if keep else "Choose another --out"
        raise UsageError(f"another run is writing to {given}. {fix}.") from None
    except OSError as error:
        raise UsageError(
            f"can't make {given or root / 'runs'}: {error.strerror}. Choose another --out."
        ) from None
    with held:
        _require_only_own_files(folder)
        if not keep:
            _clear(folder)
            (folder / REQUEST_FILE).unlink(missing_ok=True)
        (folder / TENSORS_FOLDER).mkdir(exist_ok=True)
        yield folder


def _require_only_own_files(folder: Path) -> None:
    """Under the names that a run writes."""
    taken = [folder / name for name in (*_FOLDERS, *_SIGNS, _DIGESTS_FILE) if os.path.lexists(folder / name)]
    is_a_run = bool(taken) and _is_a_run(folder)
    for path in taken:
        if not (is_a_run and _is_own(path)):
            raise _would_be_lost(path)


def _is_own(path: Path) -> bool:
    if path.is_symlink():
        return False
    if path.name in _FOLDERS:
        return path.is_dir()
    if not path.is_file():
        return False
    digests = path.with_name(_DIGESTS_FILE)
    if path.name == MARKDOWN_FILE and digests.is_file():
        return hashlib.sha256(path.read_bytes()).hexdigest().encode() in digests.read_bytes()
    with path.open("rb") as file:
        return path == digests or _SIGNS[path.name] in file.read(4096)


def _would_be_lost(path: Path) -> UsageError:
    return UsageError(
        f"{short_path(path)} is not as an earlier run left it, and would be lost. "
        "Move it, or choose another --out."
    )


def _is_a_run(folder: Path) -> bool:
    try:
        return bool(Results.load(folder).goldmatrix)
    except UsageError:
        return False


def _new_folder(runs: Path) -> Path:
    runs.mkdir(exist_ok=True)
    latest = runs / "latest"
    is_taken = latest.exists() and not latest.is_symlink()
    if is_taken and (latest / FILE_NAME).exists():
        raise UsageError(
            f"{short_path(latest)} is a folder and not a link, so its run would pass for the newest. "
            "Rename it, or give --out."
        )
    stamp = datetime.datetime.now(datetime.UTC).strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        folder = runs / (stamp if number == 1 else f"{stamp}-{number}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    if not is_taken:
        with contextlib.suppress(OSError):  # not every file system has links
            link = runs / f".{secrets.token_hex(8)}"
            link.symlink_to(folder.name)
            link.replace(latest)
    return folder


def _clear(run: Path) -> None:
    """The run's reports stay, until new ones replace them."""
    _delete(_in_run(run), run)


def clear_cell(folder: Path) -> None:
    _delete(_in_cell(folder), folder.parent)


def clear_explanation(folder: Path) -> None:
    _delete(_in_explanation(folder), folder.parent)


def _in_run(run: Path) -> Iterator[Path]:
    yield from (run / TENSORS_FOLDER).glob(_TENSOR_FILES)
    yield run / _WORKER_FOLDER / "main.py"
    package = run / _WORKER_FOLDER / "goldmatrix"
    yield from (path for path in package.rglob("*.py") if (PACKAGE / path.relative_to(package)).exists())
    yield from package.glob("**/__pycache__/*.pyc")
    yield from (run / _WORKER_FOLDER).glob("__pycache__/main.*.pyc")
    for cell in run.glob(f"{CELLS_FOLDER}/*/"):
        yield from _in_cell(cell)
    for explanation in run.glob(f"{EXPLAIN_FOLDER}/{_HEX * 8}/"):
        yield from _in_explanation(explanation)
    for job in run.glob(f"{JOBS_FOLDER}/*/[0-9]*-{_HEX * 8}/"):
        yield from (job / name for name in _OF_A_JOB)
        yield from (job / "run" / name for name in _OF_A_RUN)
        yield from _in_run(job / "run")


def _in_cell(cell: Path) -> Iterator[Path]:
    yield cell / "install.log"
    for job in cell.glob(f"*/[0-9]*/{protocol.JOB_FILE}"):
        start, task = job.parent, job.parent.parent
        yield task.with_suffix(".log")
        yield task / "compiled"
        yield from (start / name for name in _OF_A_WORKER)


def _in_explanation(folder: Path) -> Iterator[Path]:
    yield from (folder / name for name in _OF_AN_EXPLANATION)
    yield from _in_run(folder)


def _delete(paths: Iterable[Path], top: Path) -> None:
    """And the folders below ``top`` that this leaves empty."""
    found = {path for path in paths if path.exists() or path.is_symlink()}
    folders = {top / parent for path in found for parent in path.relative_to(top).parents[:-1]}
    # goldmatrix makes no links, and the next run would write through one.
    if links := sorted(filter(Path.is_symlink, found | folders)):
        raise UsageError(
            f"{short_path(links[0])} is a link where a run keeps its own files. "
            "Move it, or choose another --out."
        )
    for path in found:
        if path.name == "compiled":  # torch.compile's cache, which a killed run leaves
            shutil.rmtree(path)
        else:
            path.unlink()
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            folder.rmdir()
