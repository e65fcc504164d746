"""Loads and publishes tensors. A pack is looked for in the golden folder, the cache, then the store."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.files import replacing, scratch_folder
from goldmatrix.portable.tensors import Tensor
from goldmatrix.store import packs
from goldmatrix.store.base import SHARED, FolderStore, LostError, Store, file_name
from goldmatrix.store.bucket import folder_at, is_bucket
from goldmatrix.store.git import mark_for
from goldmatrix.store.locks import Stored
from goldmatrix.store.s3 import S3Store

_TRANSFERS = 8
_DOWNLOAD_ATTEMPTS = 2

Item = TypeVar("Item")
Result = TypeVar("Result")


def open_store(location: str, relative_to: Path) -> Store:
    return (
        S3Store(location) if is_bucket(location, "store") else FolderStore(folder_at(location, relative_to))
    )


class Archive:
    def __init__(self, golden: Path, store: Store | None, cache: Path, shipped: Iterable[Path] = ()) -> None:
        """``shipped`` has folders of packs that are only read."""
        self._shipped = list(map(FolderStore, shipped))
        self._own, self._cache = FolderStore(golden / "packs"), FolderStore(cache)
        self._golden, self.store = golden, store or self._own
        self.offline = ""  # if set, nothing is downloaded, and this is the error for a pack that is not here
        self.downloaded_bytes = 0
        self._found: dict[str, Path | UnavailableError] = {}
        # Neighbouring cases share a pack, and reading it takes about three times as long as a small case.
        self._read = functools.lru_cache(maxsize=8)(packs.read)

    def prefetch(self, wanted: Iterable[Stored]) -> None:
        """Downloads packs in parallel. A failure is raised later, by ``load``."""
        names = list({stored.pack for stored in wanted} - self._found.keys())
        for name, (found, size) in zip(names, in_parallel(self._find, names), strict=True):
            self._found[name] = found
            self.downloaded_bytes += size

    def file_of(self, stored: Stored) -> Path:
        """The local file of the pack that holds these tensors. Its SHA-256 has been checked."""
        self.prefetch([stored])
        found = self._found[stored.pack]
        if isinstance(found, UnavailableError):
            raise UnavailableError(*found.args)
        return found

    def load(self, stored: Stored) -> dict[str, Tensor]:
        found = self.file_of(stored)
        members = self._read(found)
        if stored.digest not in members:
            raise UnavailableError(f"the pack {found} lacks {stored.digest}. Restore the lock from git")
        return members[stored.digest]

    def publish(self, files: Mapping[str, Path]) -> dict[str, str]:
        """Packs and uploads files of tensors, given by digest. Returns the pack of each digest."""

        def send(members: dict[str, Path]) -> dict[str, str]:
            with scratch_folder() as scratch:
                name = packs.write(scratch / "pack", members)
                self._upload(name, scratch / "pack", self._mark)
            return dict.fromkeys(members, name)

        sent = in_parallel(send, list(packs.group(files)))
        return {digest: name for placed in sent for digest, name in placed.items()}

    def adopt(self, files: Mapping[str, Path]) -> None:
        """Uploads finished packs, given by name. They came from elsewhere, so they are marked shared."""
        list(in_parallel(lambda name: self._upload(name, files[name], SHARED), list(files)))

    def marks(self, names: list[str]) -> dict[str, str]:
        unmarked = self._mark if self._store_is_own else ""
        found = in_parallel(self.store.mark_of, names)
        return {name: mark or unmarked for name, mark in zip(names, found, strict=True)}

    def _upload(self, name: str, file: Path, mark: str) -> None:
        earlier = self.store.mark_of(name)
        if self._store_is_own and not earlier:
            mark = ""  # the folder belongs to one project, and may be in git
        elif earlier not in (None, mark):
            mark = SHARED  # two projects that record the same tensors get the same pack
        self.store.upload(name, file, mark)

    @functools.cached_property
    def _mark(self) -> str:
        return mark_for(self._golden)

    @property
    def _store_is_own(self) -> bool:
        """Whether the store is golden/packs. A link doesn't count: other projects may share its target."""
        own = self._golden.resolve() / "packs"
        return isinstance(self.store, FolderStore) and self.store.folder.resolve() == own

    def verify(self, wanted: Mapping[str, Collection[str]]) -> Iterator[tuple[str, int | UnavailableError]]:
        """Checks, without the cache, that each pack holds its digests. Yields its size, or the error."""

        def check(name: str) -> tuple[str, int | UnavailableError]:
            source = self._own if self._own.path(name).exists() else self.store
            try:
                with scratch_folder() as scratch, (scratch / name).open("w+b") as file:
                    source.download(name, file)
                    if packs.name_of(file) != name:
                        raise _corrupt(source, name)
                    packs.require(scratch / name, wanted[name])
                    return name, file.tell()
            except UnavailableError as error:
                return name, error

        return in_parallel(check, list(wanted))

    def _find(self, name: str) -> tuple[Path | UnavailableError, int]:
        # A folder store is read in place, so the cache can't hide a pack that it has lost.
        local = self.store if isinstance(self.store, FolderStore) else self._cache
        for folder in (*self._shipped, self._own, local):
            with contextlib.suppress(OSError), folder.path(name).open("rb") as file:
                if packs.name_of(file) == name:
                    return folder.path(name), 0
        try:
            if local is self.store:
                with Path(os.devnull).open("wb") as nowhere:
                    self.store.download(name, nowhere)  # raises if the pack is missing or unreadable
                raise _corrupt(self.store, name)
            return self._download(name), self._cache.path(name).stat().st_size
        except UnavailableError as error:
            return error, 0
        except OSError as error:
            return UnavailableError(f"can't write to the cache {self._cache}: {error.strerror}"), 0

    def _download(self, name: str) -> Path:
        if self.offline:
            raise UnavailableError(self.offline)
        with replacing(self._cache.path(name)) as file:
            for _ in range(_DOWNLOAD_ATTEMPTS):
                self.store.download(name, file)
                if packs.name_of(file) == name:
                    return self._cache.path(name)
            raise _corrupt(self.store, name)


def _corrupt(store: Store, name: str) -> LostError:
    return LostError(
        f"{file_name(name)} in the store {store} is corrupt: its SHA-256 is not its name. "
        "Restore it, or delete the lock lines that name it and record them again"
    )


def in_parallel(work: Callable[[Item], Result], items: list[Item]) -> Iterator[Result]:
    if len(items) < 2:  # in the calling thread, Ctrl-C can stop a transfer at once
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(_TRANSFERS)
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
