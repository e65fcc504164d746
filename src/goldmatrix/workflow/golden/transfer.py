"""Takes goldens to a machine with no network, and back."""

from collections import Counter
from pathlib import Path
from typing import Any

from goldmatrix.errors import UnavailableError
from goldmatrix.files import replacing, shipped
from goldmatrix.report import Imported
from goldmatrix.store import (
    SETTINGS,
    Archive,
    Entry,
    FolderStore,
    Lock,
    Locks,
    exclusive,
    opened_bundle,
    write_bundle,
)
from goldmatrix.workflow.golden.shelf import audit, chosen_locks, pins
from goldmatrix.workflow.project import Project
from goldmatrix.workflow.request import Request


def export(project: Project, request: Request) -> dict[str, Path]:
    """Returns the bundle's files."""
    locks = chosen_locks(project.golden, request)
    wanted = [stored for lock in locks for entry in lock.entries.values() for stored in entry.stored()]
    project.archive.prefetch(wanted)
    files = {f"packs/{path.name}": path for path in map(project.archive.file_of, wanted)}
    files |= {f"{lock.target}/{lock.path.name}": lock.path for lock in locks}
    files["tolerances.yaml"] = project.settings_file("tolerances")
    # The shipped known issues apply wherever the bundle goes.
    if (issues := project.settings_file("known-issues")).parent != shipped("golden") and issues.is_file():
        files["known-issues.yaml"] = issues
    write_bundle(request.bundle, files)
    return files


def bring_in(project: Project, request: Request) -> Imported:
    """Packs go up first and locks are replaced last, as in an update."""
    with opened_bundle(request.bundle) as folder:
        offered, source = chosen_locks(folder, request), Archive(folder, None, folder / "packs")
        checked = audit(offered, source)
        if faults := checked.lost | checked.unchecked:
            fault = next(iter(faults)).replace(
                f"the store {folder / 'packs'}", f"the bundle {request.bundle}"
            )
            raise UnavailableError(f"{fault.partition('. ')[0]}. Export it again. Nothing was imported")
        with exclusive(project.golden):
            locks, found = Locks(project.golden), Imported()
            is_new = not locks.names()
            for lock in offered:
                _join(locks.lock(lock.target, lock.suite), lock, request.replace, found)
            # Unchanged lines count too, so that a bundle restores a store that has lost a pack.
            needed = (
                pins(locks.lock(lock.target, lock.suite) for lock in offered).keys() & pins(offered).keys()
            )
            project.archive.adopt({name: FolderStore(folder / "packs").path(name) for name in sorted(needed)})
            for stem in SETTINGS:
                found.other_settings += _settle(project, folder / f"{stem}.yaml", is_new)
            for lock in locks.changed():
                lock.save()
                found.locks.append(lock.path)
    return found


def _join(own: Lock[Any], offered: Lock[Any], replace: bool, found: Imported) -> None:
    counts = found.counts[own.target, own.suite] = Counter()
    for case, entry in offered.entries.items():
        present: Entry | None = own.entries.get(case)
        if present and (present.inputs, present.tensors.digest) == (entry.inputs, entry.tensors.digest):
            own.entries[case] = present.joined(entry)
            counts["unchanged" if own.entries[case] == present else "accepted"] += 1
        elif present and not replace:
            found.refused.append(f"{case} ({own.target})")
            counts["refused"] += 1
        else:
            own.entries[case] = entry
            counts["replaced" if present else "added"] += 1


def _settle(project: Project, offered: Path, is_new: bool) -> list[str]:
    """Tolerances decide verdicts, so only a new folder takes the bundle's. Returns those that differ."""
    in_force = project.settings_file(offered.stem)
    if not offered.is_file() or offered.read_bytes().splitlines() == in_force.read_bytes().splitlines():
        return []
    if not is_new or in_force.parent == project.golden:
        return [offered.name]
    with replacing(project.golden / offered.name) as file:
        file.write(offered.read_bytes())
    return []
