"""``golden export`` and ``golden import``: a bundle takes goldens to a machine with no network."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from goldmatrix import store
from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.files import replacing
from goldmatrix.goldens.listing import chosen_locks
from goldmatrix.goldens.options import BundleOptions
from goldmatrix.goldens.recorder import Action
from goldmatrix.goldens.verify import pins, verify
from goldmatrix.project.project import Project
from goldmatrix.store import Archive, Entry, FolderStore, Lock, Locks


@dataclass
class Imported:
    counts: dict[tuple[str, str], Counter[Action]] = field(default_factory=dict)  # by target and suite
    refused: list[str] = field(default_factory=list)
    other_settings: list[str] = field(default_factory=list)
    locks: list[Path] = field(default_factory=list)


def export_bundle(project: Project, options: BundleOptions) -> dict[str, Path]:
    """Returns the bundle's files."""
    locks = chosen_locks(project.golden, options)
    wanted = [stored for lock in locks for entry in lock.entries.values() for stored in entry.stored()]
    project.archive.prefetch(wanted)
    files = {f"packs/{path.name}": path for path in map(project.archive.file_of, wanted)}
    files |= {f"{lock.target}/{lock.path.name}": lock.path for lock in locks}
    files["tolerances.yaml"] = project.settings_file("tolerances")
    if (issues := project.settings_file("known-issues")).is_file():
        files["known-issues.yaml"] = issues
    store.write_bundle(options.bundle, files)
    return files


def import_bundle(project: Project, options: BundleOptions) -> Imported:
    """Packs are uploaded first and locks are replaced last, as in an update."""
    with store.opened_bundle(options.bundle) as folder:
        offered, source = chosen_locks(folder, options), Archive(folder, None, folder / "packs")
        checked = verify(offered, source)
        if faults := checked.lost | checked.unchecked:
            fault = next(iter(faults)).replace(
                f"the store {folder / 'packs'}", f"the bundle {options.bundle}"
            )
            raise UnavailableError(f"{fault.partition('. ')[0]}. Export it again. Nothing was imported")
        with store.exclusive(project.golden):
            locks, found = Locks(project.golden), Imported()
            is_new = not locks.names()
            for lock in offered:
                _join(locks.lock(lock.target, lock.suite), lock, options.replace, found)
            # Unchanged lines count too, so that a bundle restores a store that has lost a pack.
            needed = (
                pins(locks.lock(lock.target, lock.suite) for lock in offered).keys() & pins(offered).keys()
            )
            project.archive.adopt({name: FolderStore(folder / "packs").path(name) for name in sorted(needed)})
            for stem in store.SETTINGS:
                found.other_settings += _import_settings(project, folder / f"{stem}.yaml", is_new)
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


def _import_settings(project: Project, offered: Path, is_new: bool) -> list[str]:
    """Tolerances decide verdicts, so only a new folder takes the bundle's. Returns those that differ."""
    in_force = project.settings_file(offered.stem)
    own = in_force.read_bytes() if in_force.exists() else b""  # a project need have no known issues
    if not offered.is_file() or offered.read_bytes().splitlines() == own.splitlines():
        return []
    if not is_new or in_force.parent == project.golden:
        return [offered.name]
    with replacing(project.golden / offered.name) as file:
        file.write(offered.read_bytes())
    return []
