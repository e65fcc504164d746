"""Chooses locks by --target and --suite, and for ``golden list``, says what they hold."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from goldmatrix.core.errors import UsageError, suggest
from goldmatrix.core.options import listed
from goldmatrix.goldens.options import LockOptions
from goldmatrix.project.project import Project
from goldmatrix.store import REFERENCE, Entry, Golden, Lock, Locks


@dataclass(frozen=True)
class LockRow:
    target: str
    suite: str
    case: str  # empty in the row of a whole lock
    cases: int
    accepted: int
    packs: list[str]
    torch: list[str]
    at: str  # the last change
    by: str
    why: str


def chosen_names(names: Sequence[tuple[str, str]], options: LockOptions) -> list[tuple[str, str]]:
    """A lock's name is its target and its suite. Choosing a target also chooses the references."""
    suites = [Path(part).stem if part.endswith(".py") else part for part in listed(options.suite)]
    for flag, patterns, column in (("--target", listed(options.target), 0), ("--suite", suites, 1)):
        present = sorted({name[column] for name in names})
        for pattern in patterns:
            if not _matching(present, [pattern]):
                raise UsageError(f"{flag}: there is no lock for '{pattern}'. {suggest(pattern, present)}")
        if patterns:
            kept = _matching(present, patterns) | ({REFERENCE} if column == 0 else set())
            names = [name for name in names if name[column] in kept]
    return list(names)


def _matching(names: Sequence[str], patterns: Sequence[str]) -> set[str]:
    return {name for name in names for pattern in patterns if fnmatch.fnmatch(name.lower(), pattern.lower())}


def chosen_locks(folder: Path, options: LockOptions) -> list[Lock[Any]]:
    locks = Locks(folder)
    if not (names := locks.names()):
        raise UsageError(f"{folder} holds no lock. Check --golden, or record some with update-golden.")
    return [locks.lock(*name) for name in chosen_names(names, options)]


def list_locks(project: Project, options: LockOptions) -> list[LockRow]:
    """A row for each lock, or with -k, for each case."""
    rows = []
    for lock in chosen_locks(project.golden, options):
        if options.keyword:
            rows += [_row(lock, i, [entry]) for i, entry in lock.entries.items() if options.matches(i)]
        elif lock.entries:
            rows.append(_row(lock, "", list(lock.entries.values())))
    options.require_keywords([row.case for row in rows], "recorded case's id")
    return rows


def _row(lock: Lock[Any], case: str, entries: Sequence[Entry]) -> LockRow:
    accepted = [other for entry in entries if isinstance(entry, Golden) for other in entry.accepted]
    stamps = [entry.recorded for entry in entries] + [other.recorded for other in accepted]
    latest = max(stamps, key=lambda stamp: stamp.at)
    return LockRow(
        target=lock.target,
        suite=lock.suite,
        case=case,
        cases=len(entries),
        accepted=len(accepted),
        packs=sorted({stored.pack for entry in entries for stored in entry.stored()}),
        torch=list(dict.fromkeys(stamp.stack.get("torch", "unknown") for stamp in stamps)),
        at=latest.at,
        by=latest.by,
        why=latest.why,
    )
