"""``golden verify``: checks that the store has every tensor that the locks name."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.progress import Progress
from goldmatrix.store import Archive, Lock, LostError


@dataclass
class Verification:
    locks: int
    packs: int
    bytes: int = 0
    # Each cause, with its cases.
    lost: dict[str, list[str]] = field(default_factory=dict)  # a pack is missing or damaged
    unchecked: dict[str, list[str]] = field(default_factory=dict)  # a pack could not be read


def pins(locks: Iterable[Lock[Any]]) -> dict[str, set[str]]:
    """The digests that are wanted of each pack."""
    wanted = defaultdict(set)
    for lock in locks:
        for entry in lock.entries.values():
            for stored in entry.stored():
                wanted[stored.pack].add(stored.digest)
    return wanted


def verify(locks: Sequence[Lock[Any]], archive: Archive) -> Verification:
    wanted = pins(locks)
    found, faults = Verification(locks=len(locks), packs=len(wanted)), dict[str, UnavailableError]()
    with Progress().working_on("verifying") as line:
        line.begin("packs", len(wanted))
        for pack, outcome in archive.verify(wanted):
            if isinstance(outcome, UnavailableError):
                faults[pack] = outcome
            else:
                found.bytes += outcome
            line.advance()
    for lock in locks:
        for case, entry in lock.entries.items():
            for fault in dict.fromkeys(faults[s.pack] for s in entry.stored() if s.pack in faults):
                group = found.lost if isinstance(fault, LostError) else found.unchecked
                group.setdefault(str(fault), []).append(f"{case} ({lock.target})")
    return found
