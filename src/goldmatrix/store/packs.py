"""Packs: immutable safetensors files, named by their SHA-256, whose keys are ``<digest>/<output>``."""

import hashlib
import io
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, cast

from goldmatrix.core.errors import UnavailableError
from goldmatrix.portable import tensors
from goldmatrix.portable.tensors import Tensor
from goldmatrix.store.base import LostError

FORMAT = "1"
PACK_BYTES = 8 << 20
# Without this limit, one tiny case would need a download of its whole suite.
_MOST_MEMBERS = 250


def name_of(file: BinaryIO) -> str:
    file.seek(0)
    return hashlib.file_digest(cast(io.BufferedIOBase, file), "sha256").hexdigest()


def group(files: Mapping[str, Path]) -> Iterator[dict[str, Path]]:
    members: dict[str, Path] = {}
    size = 0
    for digest, path in files.items():
        length = path.stat().st_size
        if members and (size + length > PACK_BYTES or len(members) == _MOST_MEMBERS):
            yield members
            members, size = {}, 0
        members[digest] = path
        size += length
    if members:
        yield members


def read_loose(path: Path, digest: str) -> dict[str, Tensor]:
    try:
        found, _ = tensors.read(path)
    except (OSError, ValueError) as error:
        raise UnavailableError(f"{path} can't be read: {error}. Run the case again") from None
    if tensors.digest(found) != digest:
        raise UnavailableError(f"{path} has changed since the run. Run the case again")
    return found


def write(path: Path, members: Mapping[str, Path]) -> str:
    content = {
        f"{digest}/{output}": tensor
        for digest, source in members.items()
        for output, tensor in read_loose(source, digest).items()
    }
    with path.open("w+b") as file:
        tensors.write(file, content, {"goldmatrix_pack": FORMAT})
        return name_of(file)


def read(path: Path) -> dict[str, dict[str, Tensor]]:
    try:
        content, metadata = tensors.read(path)
    except ValueError as error:
        raise LostError(f"the pack {path} is {error}") from None
    if not isinstance(metadata, dict) or metadata.get("goldmatrix_pack") != FORMAT:
        raise UnavailableError(f"the pack {path} is not in format {FORMAT}. Upgrade goldmatrix")
    members: dict[str, dict[str, Tensor]] = {}
    for key, tensor in content.items():
        digest, _, output = key.partition("/")
        members.setdefault(digest, {})[output] = tensor
    return members


def require(path: Path, digests: Collection[str]) -> None:
    members = read(path)
    for digest in digests:
        if tensors.digest(members.get(digest, {})) != digest:
            raise LostError(f"the pack {path.name} lacks {digest}. Restore the lock from git")
