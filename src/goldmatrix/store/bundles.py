"""Bundles: a golden folder with all of its packs, as a folder or as a tar file of one."""

import contextlib
import io
import json
import os
import re
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from goldmatrix.core.errors import UsageError
from goldmatrix.core.files import replacing

FORMAT = 1
SETTINGS = ("tolerances", "known-issues")
_CONTENTS = "bundle.json"
# Nothing else is ever unpacked, so no name can lead out of the folder.
_MEMBER = re.compile(
    r"(?:\./)?(?:\w[^/]*/)??"  # a user's own tar may have a folder on top
    r"(packs/[0-9a-f]{64}\.safetensors|\w[\w.-]{0,99}/\w[\w.+ -]{0,99}\.lock"
    r"|tolerances\.yaml|known-issues\.yaml|bundle\.json)"
)


def write_bundle(path: Path, files: Mapping[str, Path]) -> None:
    """Whole or not at all. ``files`` are given by their names in the bundle."""
    contents = json.dumps({"goldmatrix_bundle": FORMAT, "files": sorted(files)}, indent=1).encode() + b"\n"
    if not path.name.lower().endswith((".tar", ".tar.gz", ".tgz")):
        return _write_folder(path, files, contents)
    if os.path.lexists(path) and not _is_exported(path):
        raise UsageError(f"{path} exists, and is not a bundle as export wrote it. Choose another name.")
    with (
        replacing(path) as file,
        tarfile.open(fileobj=file, mode="w:gz" if path.name.lower().endswith("gz") else "w") as archive,
    ):
        # First, so that a copy that was cut short still says what it lacks.
        archive.addfile(_header(_CONTENTS, len(contents)), io.BytesIO(contents))
        for name, source in sorted(files.items()):
            with source.open("rb") as content:
                archive.addfile(_header(name, source.stat().st_size), content)
    return None


def _is_exported(path: Path) -> bool:
    """Whether it is a bundle, to which nobody has added a file."""
    if path.is_symlink() or not path.is_file():
        return False
    try:
        with tarfile.open(path) as archive:
            file = archive.extractfile(_CONTENTS)
            contents = json.load(file) if file else {}
            expected = [_CONTENTS, *contents["files"]]
            return contents["goldmatrix_bundle"] == FORMAT and archive.getnames() == expected
    except (OSError, tarfile.TarError, EOFError, zlib.error, ValueError, KeyError, TypeError):
        return False


def _header(name: str, size: int) -> tarfile.TarInfo:
    header = tarfile.TarInfo(name)
    header.size = size
    return header


def _write_folder(path: Path, files: Mapping[str, Path], contents: bytes) -> None:
    if path.is_symlink() or (path.exists() and (not path.is_dir() or any(path.iterdir()))):
        raise UsageError(f"{path} exists. Name a new folder, or a file that ends in .tar.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as scratch:
        partial = Path(scratch, "bundle")
        for name, source in files.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, partial / name)
        (partial / _CONTENTS).write_bytes(contents)
        partial.replace(path.absolute())


@contextlib.contextmanager
def opened_bundle(path: Path) -> Iterator[Path]:
    """The bundle as a folder, with every file that it was made with."""
    if path.is_dir():
        require_whole(path, path)
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="goldmatrix-") as scratch:
        try:
            _unpack(path, Path(scratch))
        except (FileNotFoundError, PermissionError) as error:
            raise UsageError(f"{path}: can't be read: {error.strerror}.") from None
        except (tarfile.TarError, EOFError, zlib.error):
            raise UsageError(f"{path} is not a whole tar file. Copy it again.") from None
        require_whole(Path(scratch), path)
        try:
            yield Path(scratch)
        except UsageError as error:
            raise UsageError(str(error).replace(scratch, str(path))) from None


def _unpack(path: Path, folder: Path) -> None:
    with tarfile.open(path) as archive:
        for member in archive:
            named = _MEMBER.fullmatch(member.name)
            if named and member.isfile() and (content := archive.extractfile(member)):
                (folder / named.group(1)).parent.mkdir(exist_ok=True)
                with content, (folder / named.group(1)).open("wb") as file:
                    shutil.copyfileobj(content, file)


def require_whole(folder: Path, given: Path) -> None:
    """Any golden folder is a bundle too, though it has no list of contents."""
    if not (folder / _CONTENTS).exists():
        return
    try:
        contents = json.loads((folder / _CONTENTS).read_bytes())
        if (found := contents["goldmatrix_bundle"]) != FORMAT:
            raise UsageError(f"{given}: this goldmatrix reads format {FORMAT}, not {found!r}. Upgrade it.")
        lost = [name for name in contents["files"] if not (folder / name).is_file()]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UsageError(f"{given}: its {_CONTENTS} is damaged. Copy it again.") from None
    if lost:
        raise UsageError(f"{given} has lost {lost[0]}. Copy it again.")
