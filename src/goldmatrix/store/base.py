"""What a store of packs does, and the store that is a folder."""

import datetime
import re
import shutil
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from goldmatrix.errors import UnavailableError
from goldmatrix.files import replacing


def file_name(pack: str) -> str:
    return f"{pack}.safetensors"


def pack_named(file: str) -> str:
    """Empty for any other file that shares the store."""
    return file[:64] if re.fullmatch(r"[0-9a-f]{64}\.safetensors", file) else ""


class Holding(NamedTuple):
    pack: str
    bytes: int
    uploaded: datetime.datetime


class Store(Protocol):
    """Each method raises UnavailableError, with the cause and the fix."""

    def check(self) -> None: ...

    def download(self, pack: str, into: BinaryIO) -> None: ...

    def upload(self, pack: str, file: Path) -> None:
        """A pack is named by its content, so doing this twice, or twice at once, is harmless."""

    def holdings(self) -> list[Holding]: ...

    def delete(self, pack: str) -> None: ...


class LostError(UnavailableError):
    """The store answered, and its pack is missing or damaged."""


def missing(store: Store, pack: str) -> LostError:
    return LostError(
        f"the store {store} has no {file_name(pack)}. Check --store; if the pack is lost, "
        "delete the lock lines that name it and record them again"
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

    def upload(self, pack: str, file: Path) -> None:
        try:
            with file.open("rb") as source, replacing(self.path(pack)) as target:
                shutil.copyfileobj(source, target)
        except OSError as error:
            raise UnavailableError(f"can't write to the store {self}: {error.strerror}") from None

    def holdings(self) -> list[Holding]:
        self.check()
        found = {pack: path.stat() for path in self.folder.iterdir() if (pack := pack_named(path.name))}
        return [
            Holding(pack, facts.st_size, datetime.datetime.fromtimestamp(facts.st_mtime, datetime.UTC))
            for pack, facts in found.items()
        ]

    def delete(self, pack: str) -> None:
        try:
            self.path(pack).unlink(missing_ok=True)
        except OSError as error:
            raise UnavailableError(f"can't delete from the store {self}: {error.strerror}") from None
