"""Packs: immutable safetensors files, named by their SHA-256, whose keys are ``<digest>/<output>``."""

import hashlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from goldmatrix.core.errors import UnavailableError
from goldmatrix.portable import tensors
from goldmatrix.portable.tensors import Tensor
from goldmatrix.store.base import LostError

FORMAT = "1"
PACK_BYTES = 8 << 20
# So that one case of a suite of tiny ones costs a small share of it, and a header is quick to read.
_MOST_MEMBERS = 250


def name_of(file: BinaryIO) -> str:
    file.seek(0)
    sha = hashlib.sha256()
    while chunk := file.read(1 << 20):
        sha.update(chunk)
    return sha.hexdigest()


def group(files: Mapping[str, Path]) -> Iterator[dict[str, Path]]:
    """Share out files of tensors, by digest, over packs. One larger than a pack gets its own."""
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
    """One set of tensors from a run's folder, which must still have its digest."""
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
    """The pack must hold tensors that really have each of these digests."""
    members = read(path)
    for digest in digests:
        if tensors.digest(members.get(digest, {})) != digest:
            raise LostError(f"the pack {path.name} lacks {digest}. Restore the lock from git")
