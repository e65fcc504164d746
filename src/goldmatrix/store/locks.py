"""Locks: the text files in git that name the tensors of each case's golden or reference.

A lock is JSON Lines: a header, then a line for each case, sorted by id. Blank lines separate them,
so that git can merge two branches that changed neighbouring cases.
"""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Generic, Self, TypeVar

from filelock import FileLock
from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from goldmatrix.core.errors import UsageError
from goldmatrix.core.files import read_text, write_text

FORMAT = 1
REFERENCE = "reference"
_MOST_BYTES = 256 << 20

Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")]
# A pack's name becomes a path, so nothing but a SHA-256 may pass.
PackName = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


class _Line(BaseModel):
    # Fields that a later release adds survive a rewrite by this one.
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)


class Stored(_Line):
    """A set of tensors, and the pack that holds it."""

    digest: Digest
    pack: PackName


class Provenance(_Line):
    by: str
    at: str
    why: str
    stack: dict[str, str]


class Accepted(_Line):
    """The digest of another stack's outputs, which differ from the golden but are within its limits."""

    digest: Digest
    recorded: Provenance


class Entry(_Line):
    case: str
    inputs: str
    source: str
    tensors: Stored
    recorded: Provenance

    def stored(self) -> list[Stored]:
        return [self.tensors]

    def repointed(self, move: Callable[[Stored], Stored]) -> Self:
        return self.model_copy(update={"tensors": move(self.tensors)})

    def joined(self, other: Self) -> Self:
        """Adds the accepted digests or the envelopes of ``other``, which has the same tensors."""
        return self


class Golden(Entry):
    reference: str = ""  # the digest of the reference that these outputs passed
    accepted: tuple[Accepted, ...] = ()
    draws: str = ""  # the digest of the values that its run drew from torch's generator

    def knows(self, digest: str) -> bool:
        return digest == self.tensors.digest or any(digest == other.digest for other in self.accepted)

    def joined(self, other: Self) -> Self:
        # Outputs that were accepted against another reference must be judged again.
        offered = other.accepted if other.reference == self.reference else ()
        stacks = [accepted.recorded.stack for accepted in self.accepted]
        more = [a for a in offered if not self.knows(a.digest) and a.recorded.stack not in stacks]
        return self.model_copy(update={"accepted": (*self.accepted, *more)})


class Reference(Entry):
    envelopes: dict[str, Stored] = {}
    draws: Stored | None = None  # the values from torch's generator that it was computed with

    def stored(self) -> list[Stored]:
        return [self.tensors, *self.envelopes.values(), *filter(None, [self.draws])]

    def repointed(self, move: Callable[[Stored], Stored]) -> Self:
        envelopes = {key: move(self.envelopes[key]) for key in sorted(self.envelopes)}
        draws = move(self.draws) if self.draws else None
        return super().repointed(move).model_copy(update={"envelopes": envelopes, "draws": draws})

    def joined(self, other: Self) -> Self:
        return self.model_copy(update={"envelopes": dict(sorted((other.envelopes | self.envelopes).items()))})


Kind = TypeVar("Kind", bound=Entry)


class Lock(Generic[Kind]):
    def __init__(self, path: Path, kind: type[Kind]) -> None:
        self.path = path
        self.entries: dict[str, Kind] = self._read(kind) if os.path.lexists(path) else {}
        self._saved = dict(self.entries)

    @property
    def target(self) -> str:
        """The target's name, or ``reference`` for a lock of references."""
        return self.path.parent.name

    @property
    def suite(self) -> str:
        return self.path.stem

    @property
    def changed(self) -> bool:
        return self.entries != self._saved

    def repoint(self, move: Callable[[Stored], Stored]) -> None:
        self.entries.update({case: entry.repointed(move) for case, entry in self.entries.items()})

    def save(self) -> None:
        header = json.dumps({"goldmatrix_lock": FORMAT}, separators=(",", ":"))
        lines = (self.entries[case].model_dump_json(exclude_defaults=True) for case in sorted(self.entries))
        write_text(self.path, "\n\n".join([header, *lines]) + "\n")
        self._saved = dict(self.entries)

    def _read(self, kind: type[Kind]) -> dict[str, Kind]:
        # Not splitlines(), which also splits at characters that a JSON string may hold.
        all_lines = re.split(r"\r\n?|\n", read_text(self.path, _MOST_BYTES))
        lines = [(number, line) for number, line in enumerate(all_lines, 1) if line.strip()]
        for number, line in lines:
            if line.startswith(("<<<<<<<", "=======", ">>>>>>>")):
                raise self._fault(number, "a merge conflict", "Keep one line for each case")
        self._check_header(*(lines[0] if lines else (1, "")))
        entries: dict[str, Kind] = {}
        for number, line in lines[1:]:
            try:
                entry = kind.model_validate_json(line)
            except ValidationError as error:
                fault = error.errors()[0]
                field = ".".join(map(str, fault["loc"]))
                raise self._fault(number, f"{field} {fault['msg']}".strip()) from None
            if entries.setdefault(entry.case, entry) != entry:
                raise self._fault(number, f"a second line for {entry.case}", "Keep one of them")
        return entries

    def _check_header(self, number: int, line: str) -> None:
        try:
            found = json.loads(line)["goldmatrix_lock"]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise self._fault(number, "not the header of a lock") from None
        if found != FORMAT:
            raise self._fault(number, f"this goldmatrix reads format {FORMAT}, not {found!r}", "Upgrade it")

    def _fault(self, line: int, cause: str, fix: str = "Restore the file from git") -> UsageError:
        return UsageError(f"{self.path}:{line}: {cause}. {fix}.")


class Locks:
    """The locks of one golden folder. Each is read once, when it is first needed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._read: dict[tuple[str, str], Lock[Any]] = {}

    def lock(self, target: str, suite: str) -> Lock[Any]:
        if (target, suite) not in self._read:
            kind = Reference if target == REFERENCE else Golden
            self._read[target, suite] = Lock(self.folder / target / f"{suite}.lock", kind)
        return self._read[target, suite]

    def goldens(self, target: str, suite: str) -> dict[str, Golden]:
        return self.lock(target, suite).entries

    def references(self, suite: str) -> dict[str, Reference]:
        return self.lock(REFERENCE, suite).entries

    def recorded(self, target: str, suite: str) -> dict[str, Golden | Reference]:
        return {**self.references(suite), **self.goldens(target, suite)}

    def names(self) -> list[tuple[str, str]]:
        paths = self.folder.glob("[!.]*/[!.]*.lock")
        return sorted(((path.parent.name, path.stem) for path in paths), key=_references_first)

    def changed(self) -> list[Lock[Any]]:
        """References come first, so that no golden is ever saved without its reference."""
        locks = (self._read[name] for name in sorted(self._read, key=_references_first))
        return [lock for lock in locks if lock.changed]


def _references_first(name: tuple[str, str]) -> tuple[bool, str, str]:
    return name[0] != REFERENCE, *name


def exclusive(folder: Path) -> FileLock:
    """A mutex to hold from reading the locks until saving them. It is freed if its process is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / ".updating")
