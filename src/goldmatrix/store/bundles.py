"""Reads and writes bundles. A bundle is a golden folder with all of its packs, or a tar file of one."""

import contextlib
import io
import json
import os
import re
import shutil
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from goldmatrix.core.errors import UsageError
from goldmatrix.core.files import replacing, scratch_folder

FORMAT = 1
SETTINGS = ("tolerances", "known-issues")
_CONTENTS = "bundle.json"
# Only these names are unpacked, so a tar file can't write outside the folder.
_MEMBER = re.compile(
    r"(?:\./)?(?:\w[^/]*/)??"  # a user's own tar may have a folder on top
    r"(packs/[0-9a-f]{64}\.safetensors|\w[\w.-]{0,99}/\w[\w.+ -]{0,99}\.lock"
    r"|tolerances\.yaml|known-issues\.yaml|bundle\.json)"
)


def write_bundle(path: Path, files: Mapping[str, Path]) -> None:
    """Writes the bundle completely or not at all. The keys of ``files`` are names inside the bundle."""
    contents = json.dumps({"goldmatrix_bundle": FORMAT, "files": sorted(files)}, indent=1).encode() + b"\n"
    write = _write_tar if path.name.lower().endswith((".tar", ".tar.gz", ".tgz")) else _write_folder
    write(path, files, contents)


def _write_tar(path: Path, files: Mapping[str, Path], contents: bytes) -> None:
    if os.path.lexists(path) and not _is_exported(path):
        raise UsageError(f"{path} exists, and is not a bundle as export wrote it. Choose another name.")
    with (
        replacing(path) as file,
        tarfile.open(fileobj=file, mode="w:gz" if path.name.lower().endswith("gz") else "w") as archive,
    ):
        # The list of contents comes first, so that a truncated copy can still tell what it lacks.
        archive.addfile(_header(_CONTENTS, len(contents)), io.BytesIO(contents))
        for name, source in sorted(files.items()):
            with source.open("rb") as content:
                archive.addfile(_header(name, source.stat().st_size), content)


def _is_exported(path: Path) -> bool:
    """Whether the file is a bundle with nothing added, so that overwriting it loses nothing of the user's."""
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
    with scratch_folder(path.parent, ".partial-") as scratch:
        partial = scratch / "bundle"
        for name, source in files.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, partial / name)
        (partial / _CONTENTS).write_bytes(contents)
        partial.replace(path.absolute())


@contextlib.contextmanager
def opened_bundle(path: Path) -> Iterator[Path]:
    if path.is_dir():
        require_whole(path, path)
        yield path
        return
    with scratch_folder() as scratch:
        try:
            _unpack(path, scratch)
        except (FileNotFoundError, PermissionError) as error:
            raise UsageError(f"{path}: can't be read: {error.strerror}.") from None
        except (tarfile.TarError, EOFError, zlib.error):
            raise UsageError(f"{path} is not a whole tar file. Copy it again.") from None
        require_whole(scratch, path)
        try:
            yield scratch
        except UsageError as error:
            raise UsageError(str(error).replace(str(scratch), str(path))) from None


def _unpack(path: Path, folder: Path) -> None:
    with tarfile.open(path) as archive:
        for member in archive:
            named = _MEMBER.fullmatch(member.name)
            if named and member.isfile() and (content := archive.extractfile(member)):
                (folder / named.group(1)).parent.mkdir(exist_ok=True)
                with content, (folder / named.group(1)).open("wb") as file:
                    shutil.copyfileobj(content, file)


def require_whole(folder: Path, given: Path) -> None:
    """Checks the folder against its list of contents. A plain golden folder has none, and passes."""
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
