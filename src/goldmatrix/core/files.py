"""Finds goldmatrix's own folders, and reads and writes files safely."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs

from goldmatrix.core.errors import UsageError

PACKAGE = Path(__file__).resolve().parents[1]
MATRIX_FILES = ("matrix.yaml", "matrix.yml")


def shipped(name: str) -> Path:
    """The folder ``name``, such as suites, from the installed wheel or from the checkout."""
    in_wheel = PACKAGE / "shipped"
    return (in_wheel if in_wheel.is_dir() else PACKAGE.parents[1]) / name


def cache_folder() -> Path:
    chosen = os.environ.get("GOLDMATRIX_CACHE")
    return Path(chosen).expanduser().resolve() if chosen else platformdirs.user_cache_path("goldmatrix")


def within(root: Path, name: str) -> Path:
    return Path(os.path.normpath(root / Path(name).expanduser()))


def is_below(path: Path, folders: Iterable[Path]) -> bool:
    return any(
        path.is_relative_to(f.absolute()) or path.resolve().is_relative_to(f.resolve()) for f in folders
    )


def short_path(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def read_bytes(path: Path, most_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)
    except OSError as error:
        raise UsageError(f"{path}: can't be read: {error.strerror}.") from None
    if len(content) > most_bytes:
        raise UsageError(f"{path}: larger than the limit of {most_bytes >> 20} MiB.")
    return content


def read_text(path: Path, most_bytes: int) -> str:
    try:
        return read_bytes(path, most_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line}: not UTF-8 text. Save the file as UTF-8.") from None


@contextlib.contextmanager
def scratch_folder(parent: Path | str | None = None, prefix: str = "goldmatrix-") -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=parent, prefix=prefix) as folder:
        yield Path(folder)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Writes ``path`` completely or not at all, even if the process is killed or the power fails."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))
