"""Chooses locks, lists what they hold, and checks that the store has it."""

import fnmatch
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from goldmatrix.errors import UnavailableError, UsageError, suggest
from goldmatrix.report import Audit, Progress, ShelfRow
from goldmatrix.store import REFERENCE, Archive, Entry, Golden, Lock, Locks, LostError
from goldmatrix.workflow.project import Project
from goldmatrix.workflow.request import Request, listed


def chosen_names(names: Sequence[tuple[str, str]], request: Request) -> list[tuple[str, str]]:
    """Of locks, by target and suite. A suite's references go with any of its targets."""
    suites = [Path(part).stem if part.endswith(".py") else part for part in listed(request.suite)]
    for flag, patterns, column in (("--target", listed(request.target), 0), ("--suite", suites, 1)):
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


def chosen_locks(folder: Path, request: Request) -> list[Lock[Any]]:
    locks = Locks(folder)
    if not (names := locks.names()):
        raise UsageError(f"{folder} holds no lock. Check --golden, or record some with update-golden.")
    return [locks.lock(*name) for name in chosen_names(names, request)]


def pins(locks: Iterable[Lock[Any]]) -> dict[str, set[str]]:
    """The digests that are wanted of each pack."""
    wanted = defaultdict(set)
    for lock in locks:
        for entry in lock.entries.values():
            for stored in entry.stored():
                wanted[stored.pack].add(stored.digest)
    return wanted


def survey(project: Project, request: Request) -> list[ShelfRow]:
    """A row for each lock, or with -k, for each case."""
    rows = []
    for lock in chosen_locks(project.golden, request):
        if request.keyword:
            rows += [_row(lock, i, [entry]) for i, entry in lock.entries.items() if request.wants_case(i)]
        elif lock.entries:
            rows.append(_row(lock, "", list(lock.entries.values())))
    request.require_keywords([row.case for row in rows], "recorded case's id")
    return rows


def _row(lock: Lock[Any], case: str, entries: Sequence[Entry]) -> ShelfRow:
    accepted = [other for entry in entries if isinstance(entry, Golden) for other in entry.accepted]
    stamps = [entry.recorded for entry in entries] + [other.recorded for other in accepted]
    latest = max(stamps, key=lambda stamp: stamp.at)
    return ShelfRow(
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


def audit(locks: Sequence[Lock[Any]], archive: Archive) -> Audit:
    wanted = pins(locks)
    found, faults = Audit(locks=len(locks), packs=len(wanted)), dict[str, UnavailableError]()
    with Progress().working_on("verifying") as line:
        for number, (pack, outcome) in enumerate(archive.audit(wanted), 1):
            if isinstance(outcome, UnavailableError):
                faults[pack] = outcome
            else:
                found.bytes += outcome
            line.advance("packs", number, len(wanted))
    for lock in locks:
        for case, entry in lock.entries.items():
            for fault in dict.fromkeys(faults[s.pack] for s in entry.stored() if s.pack in faults):
                group = found.lost if isinstance(fault, LostError) else found.unchecked
                group.setdefault(str(fault), []).append(f"{case} ({lock.target})")
    return found
