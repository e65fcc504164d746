"""The interface of a store of packs, and its implementation for a folder."""

import contextlib
import datetime
import os
import re
import shutil
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.files import replacing, write_text

# A pack's mark says which project recorded it, so that gc deletes no other project's packs.
# It is "COMMIT:CLONE", from mark_for, or SHARED if several projects may use the pack.
SHARED = "shared"


def file_name(pack: str) -> str:
    return f"{pack}.safetensors"


def pack_named(file: str) -> str:
    """The name of the pack in this file. Empty if the file is not a pack."""
    return file[:64] if re.fullmatch(r"[0-9a-f]{64}\.safetensors", file) else ""


class ListedPack(NamedTuple):
    pack: str
    bytes: int
    uploaded: datetime.datetime


class Store(Protocol):
    """Each method raises UnavailableError, with the cause and the fix."""

    def check(self) -> None: ...

    def download(self, pack: str, into: BinaryIO) -> None: ...

    def upload(self, pack: str, file: Path, mark: str) -> None:
        """A pack is named by its content, so repeated or concurrent uploads are harmless."""

    def mark_of(self, pack: str) -> str | None:
        """None if the store lacks the pack. Empty if the pack has no mark that can be read."""

    def holdings(self) -> list[ListedPack]: ...

    def delete(self, pack: str) -> None: ...


class LostError(UnavailableError):
    """The store answered, and its pack is missing or damaged."""


def missing(store: Store, pack: str) -> LostError:
    return LostError(
        f"the store {store} has no {file_name(pack)}. Check --store, and that the pack was committed or "
        "uploaded. If it is lost, delete the lock lines that name it and record them again"
    )


class FolderStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __str__(self) -> str:
        return str(self.folder)

    def path(self, pack: str) -> Path:
        return self.folder / file_name(pack)

    def check(self) -> None:
        if not self.folder.is_dir():
            raise UnavailableError(f"{self} is not a folder yet; update-golden makes it")

    def download(self, pack: str, into: BinaryIO) -> None:
        try:
            with self.path(pack).open("rb") as source:
                shutil.copyfileobj(source, into)
        except FileNotFoundError:
            if not self.folder.is_dir():
                raise UnavailableError(
                    f"the store {self} has no folder here. Check --store, and that its disk is mounted"
                ) from None
            raise missing(self, pack) from None
        except OSError as error:
            raise UnavailableError(f"can't copy {self.path(pack)}: {error.strerror}") from None

    def upload(self, pack: str, file: Path, mark: str) -> None:
        try:
            with file.open("rb") as source, replacing(self.path(pack)) as target:
                shutil.copyfileobj(source, target)
            if mark:
                write_text(self._mark_file(pack), mark)
        except OSError as error:
            raise UnavailableError(f"can't write to the store {self}: {error.strerror}") from None

    def mark_of(self, pack: str) -> str | None:
        if not os.path.lexists(self.path(pack)):
            return None
        with contextlib.suppress(OSError):
            # A pack that is newer than its mark was overwritten by another program.
            if self._mark_file(pack).stat().st_mtime >= self.path(pack).stat().st_mtime:
                return self._mark_file(pack).read_text(errors="replace")
        return ""

    def _mark_file(self, pack: str) -> Path:
        return self.folder / f".{pack}.mark"

    def holdings(self) -> list[ListedPack]:
        self.check()
        found = {pack: path.stat() for path in self.folder.iterdir() if (pack := pack_named(path.name))}
        return [
            ListedPack(pack, facts.st_size, datetime.datetime.fromtimestamp(facts.st_mtime, datetime.UTC))
            for pack, facts in found.items()
        ]

    def delete(self, pack: str) -> None:
        try:
            self.path(pack).unlink(missing_ok=True)
            self._mark_file(pack).unlink(missing_ok=True)
        except OSError as error:
            raise UnavailableError(f"can't delete from the store {self}: {error.strerror}") from None
