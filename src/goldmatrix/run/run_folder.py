"""Makes, locks, fills and reads the folder that holds one run's results, logs and tensors."""

import contextlib
import datetime
import hashlib
import itertools
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from goldmatrix.core.errors import UsageError, suggest
from goldmatrix.core.files import replacing, short_path
from goldmatrix.core.options import listed
from goldmatrix.core.results import FILE_NAME, TENSORS_FOLDER, CellResult, Results
from goldmatrix.portable.tensors import path_in
from goldmatrix.run import own_files

# Returns the text of each report, by the name of its file.
ReportMaker = Callable[[Results, Path], Mapping[str, str]]


def save(results: Results, folder: Path, make_reports: ReportMaker) -> None:
    results.save(folder)
    for name, text in make_reports(results, folder).items():
        content = text.encode(errors="backslashreplace")
        if name == own_files.MARKDOWN_FILE:
            with (folder / own_files.DIGESTS_FILE).open("a") as digests:  # first, in case the run is killed
                digests.write(hashlib.sha256(content).hexdigest() + "\n")
        with replacing(folder / name) as file:
            file.write(content)


def slim(results: Results, folder: Path) -> None:
    """Delete the outputs that had known bits: neither ``update-golden`` nor a reader needs them."""
    settled, needed = set[str](), set[str]()
    for case in (case for cell in results.cells for case in cell.cases):
        if produced := case.produced:
            (settled if case.verdict == "identical" and not case.comparisons else needed).add(produced.digest)
            if reference := produced.reference:
                needed |= {reference.digest, reference.control, produced.draws, *reference.envelopes.values()}
    for digest in settled - needed:
        path_in(folder / TENSORS_FOLDER, digest).unlink(missing_ok=True)


def take_tensors(source: Path, run: Path) -> None:
    """Links or copies them into ``run``. Of two files with one name, the shorter one was cut off."""
    for path in (source / TENSORS_FOLDER).glob(own_files.TENSOR_FILES):
        target = run / TENSORS_FOLDER / path.name
        if not target.exists() or target.stat().st_size < path.stat().st_size:
            target.unlink(missing_ok=True)
            try:
                target.hardlink_to(path)
            except OSError:
                shutil.copyfile(path, target)


def folder_of(given: Path) -> Path:
    """``given`` is a run's folder, or its results.json."""
    return given.parent if given.name == FILE_NAME else given


def runs_in(given: Path, may_be_empty: bool) -> list[Path]:
    """A run, or the runs in a folder."""
    if not given.is_dir() or (given / FILE_NAME).exists():
        return [given.resolve() if given.is_symlink() else given]  # runs/latest may soon be another run
    found = sorted({path.parent.resolve() for path in given.glob(f"*/{FILE_NAME}")})
    return found if found or may_be_empty else [given]


def load_cases(given: Path) -> tuple[Results, Path]:
    """For a command that needs the cases' code or outputs."""
    results, folder = load(given)
    if any(cell.audit for cell in results.cells):
        raise UsageError(
            f"{given} is an audit, which has no cases to run or record. Its report names each finding's "
            "reproducer, and --save-suite writes its calls as cases."
        )
    return results, folder


def load(given: Path) -> tuple[Results, Path]:
    folder = folder_of(given)
    if not (folder / FILE_NAME).exists():
        raise UsageError(
            f"{given} is not a run's folder, such as runs/latest: there is no {folder / FILE_NAME}."
        )
    return Results.load(folder), folder


def chosen_cells(given: Sequence[str], *runs: Results) -> list[CellResult]:
    """``given`` holds the values of --cell."""
    cells = [cell for results in runs for cell in results.cells]
    ids = {part.lower() for part in listed(given)}
    if unknown := sorted(ids - {name.lower() for cell in cells for name in (cell.id, cell.title)}):
        hint = suggest(unknown[0], dict.fromkeys(cell.title for cell in cells))
        raise UsageError(f"--cell: no cell named '{unknown[0]}' was run. {hint}")
    return [cell for cell in cells if not ids or ids & {cell.id.lower(), cell.title.lower()}]


@contextlib.contextmanager
def claim(given: Path | None, root: Path, *, keep: bool = False) -> Iterator[Path]:
    """A run folder that no other run can take until the block ends. It is cleared, unless ``keep``."""
    try:
        folder = (given or _new_folder(root / "runs")).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        lock = folder / own_files.LOCK_FILE
        if lock.is_symlink() or (lock.is_file() and lock.stat().st_size):  # locking empties it
            raise own_files.would_be_lost(lock)
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        fix = "Wait for it, or stop it" if keep else "Choose another --out"
        raise UsageError(f"another run is writing to {given}. {fix}.") from None
    except OSError as error:
        raise UsageError(
            f"can't make {given or root / 'runs'}: {error.strerror}. Choose another --out."
        ) from None
    with held:
        own_files.require_only_own_files(folder)
        if not keep:
            own_files.clear_run(folder)
            (folder / own_files.REQUEST_FILE).unlink(missing_ok=True)
        (folder / TENSORS_FOLDER).mkdir(exist_ok=True)
        yield folder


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
