"""Adds runs to a history, and reads them back.

Each file's name ends in the digest of its content, so writers need no lock and a damaged file is noticed.
A run's own file is written last, so a reader never sees half a run.
"""

import contextlib
import functools
import hashlib
import os
import re
import sys
from collections.abc import Iterable

from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.files import cache_folder
from goldmatrix.history import tables
from goldmatrix.history.summary import CaseList, Margins, Summary
from goldmatrix.store import Files, FolderFiles, LostError, in_parallel

_NAME = re.compile(r"(cases/|margins/|runs/\d{8}-\d{6}-)(?P<digest>[0-9a-f]{32})\.parquet")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _named(start: str, content: bytes) -> tuple[str, bytes]:
    return f"{start}{_digest(content)}.parquet", content


def _names(files: Files, folder: str) -> list[str]:
    return sorted(filter(_NAME.fullmatch, files.names(folder)))


class History:
    def __init__(self, files: Files) -> None:
        self._files = files
        servers = [os.environ.get(name, "") for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")]
        is_local = isinstance(files, FolderFiles)
        own = cache_folder() / "history" / _digest(os.fsencode(f"{files} {'' if is_local else servers}"))
        self._unsent = FolderFiles(own / "unsent")
        self._copies = None if is_local else FolderFiles(own / "copies")

    def __str__(self) -> str:
        return str(self._files)

    def add(self, summary: Summary) -> None:
        """The summary waits in the cache until ``send`` succeeds, in this run or in a later one.

        If the cache is full or read-only, it is sent at once.
        """
        lists = {
            cases: _named("cases/", tables.cases_file(cases)) for cases in {e.cases for e in summary.entries}
        }
        margins = _named("margins/", tables.margins_file(summary.margins()))
        content = tables.run_file(summary, {cases: name for cases, (name, _) in lists.items()}, margins[0])
        stamp = re.sub(r"[-:]", "", summary.run.started[:19]).replace("T", "-")
        files = [*lists.values(), margins, _named(f"runs/{stamp}-", content)]
        try:
            for name, own in files:
                self._unsent.write(name, own)
        except UnavailableError:
            for name, own in files:
                self._files.write(name, own)

    def _waiting(self, folder: str) -> list[str]:
        with contextlib.suppress(UnavailableError):
            return _names(self._unsent, folder)
        return []

    def send(self) -> None:
        # The runs are listed first: the files that they name are then either listed too, or already sent.
        runs = self._waiting("runs")
        for name in [*self._waiting("cases"), *self._waiting("margins"), *runs]:
            try:
                content = self._unsent.read(name)
            except LostError:
                continue  # another run has sent it
            self._files.write(name, content)
            self._keep_copy(name, content)
            with contextlib.suppress(OSError):  # to send it twice does no harm
                (self._unsent.folder / name).unlink()

    def read(self, since: str = "") -> tuple[list[Summary], list[str]]:
        """The runs from the date ``since``, and why each other one could not be read."""
        names = {*self._waiting("runs"), *_names(self._files, "runs")}
        names = {name for name in names if name >= f"runs/{since.replace('-', '')}"}
        reader = tables.RunReader(functools.cache(self._cases), self._margins)
        summaries, problems = [], []
        self._download(names)
        for name in sorted(names):
            try:
                summaries.append(reader.read(self._content(name)))
            except LostError as error:
                problems.append(f"A run is left out: {error}.")
            except ValueError as error:
                problems.append(f"{self}/{name} is left out: {error}.")
        return summaries, problems

    def _cases(self, name: str) -> CaseList:
        return CaseList(list(map(sys.intern, tables.read_cases(self._content(name)))))

    def _margins(self, name: str) -> Margins:
        return tables.read_margins(self._content(name))

    def _download(self, names: Iterable[str]) -> None:
        """One by one, each file would wait for a round trip to the server."""

        def download(name: str) -> None:
            with contextlib.suppress(LostError):  # whoever reads it will say so
                self._content(name)

        if copies := self._copies:
            list(in_parallel(download, [name for name in names if not (copies.folder / name).exists()]))

    def _content(self, name: str) -> bytes:
        if not (found := _NAME.fullmatch(name)):
            raise LostError(f"'{name:.80}' is no file of a history")
        for local in filter(None, [self._copies, self._unsent]):
            with contextlib.suppress(UnavailableError):
                if _digest(content := local.read(name)) == found["digest"]:
                    return content
        if _digest(content := self._files.read(name)) != found["digest"]:
            raise LostError(
                f"{self}/{name} is damaged. Delete it, and add its run again with 'history --add'"
            )
        self._keep_copy(name, content)
        return content

    def _keep_copy(self, name: str, content: bytes) -> None:
        if self._copies:
            with contextlib.suppress(UnavailableError):
                self._copies.write(name, content)
