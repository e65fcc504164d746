"""Small files that never change, in a folder or under an S3 prefix. A history is made of them."""

import contextlib
import io
from pathlib import Path
from typing import Protocol

from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.files import replacing
from goldmatrix.store.base import LostError
from goldmatrix.store.bucket import Bucket, folder_at, is_bucket

_ROLE = "history"


class Files(Protocol):
    """Each method raises UnavailableError, with the cause. A name has the form FOLDER/FILE."""

    def names(self, folder: str) -> list[str]: ...

    def read(self, name: str) -> bytes:
        """Raises LostError if there is no such file."""

    def write(self, name: str, content: bytes) -> None:
        """A reader sees all of the file or none of it."""


def open_files(location: str, relative_to: Path) -> Files:
    return S3Files(location) if is_bucket(location, _ROLE) else FolderFiles(folder_at(location, relative_to))


class FolderFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def __str__(self) -> str:
        return str(self.folder)

    def names(self, folder: str) -> list[str]:
        try:
            return [f"{folder}/{path.name}" for path in (self.folder / folder).iterdir()]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise UnavailableError(f"can't list {self.folder / folder}: {error.strerror}") from None

    def read(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except (FileNotFoundError, PermissionError) as error:  # another user's umask may hide one file
            raise LostError(f"can't read {self.folder / name}: {error.strerror}") from None
        except OSError as error:
            raise UnavailableError(f"can't read {self.folder / name}: {error.strerror}") from None

    def write(self, name: str, content: bytes) -> None:
        try:
            with replacing(self.folder / name) as file:
                file.write(content)
        except OSError as error:
            # In a folder with the sticky bit, another user's copy can't be replaced, and need not be.
            with contextlib.suppress(UnavailableError):
                if self.read(name) == content:
                    return
            raise UnavailableError(f"can't write to {self}: {error.strerror}") from None


class S3Files:
    def __init__(self, url: str) -> None:
        self._bucket = Bucket(url, _ROLE)

    def __str__(self) -> str:
        return str(self._bucket)

    def names(self, folder: str) -> list[str]:
        return [f"{folder}/{name}" for name in self._bucket.objects(f"{folder}/")]

    def read(self, name: str) -> bytes:
        content = io.BytesIO()
        self._bucket.download(name, content, LostError(f"there is no {self}/{name}"))
        return content.getvalue()

    def write(self, name: str, content: bytes) -> None:
        bucket = self._bucket
        with bucket.as_unavailable("write"):
            bucket.client().put_object(Bucket=bucket.name, Key=bucket.prefix + name, Body=content)
