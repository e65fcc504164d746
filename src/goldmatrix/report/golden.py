"""What the ``golden`` commands found, and how it is printed. Each function returns the exit code."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from goldmatrix.report.changes import Action
from goldmatrix.report.console import show, show_table
from goldmatrix.report.wording import counted, size, some, tally

_MOST_LISTED = 20


@dataclass(frozen=True)
class ShelfRow:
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


def show_shelf(rows: Sequence[ShelfRow], *, as_json: bool) -> int:
    if as_json:
        print(json.dumps({"goldens": [vars(row) for row in rows]}, indent=1))
        return 0
    heading = ["target", "case" if any(row.case for row in rows) else "suite", "cases", "accepted", "packs"]
    lines = [
        [
            *(
                row.target,
                row.case or row.suite,
                f"{row.cases:,}",
                f"{row.accepted:,}",
                f"{len(row.packs):,}",
            ),
            *(
                some(row.torch),
                f"{row.at[:10]} by {row.by}" + f": {' '.join(row.why.split())}" * bool(row.why),
            ),
        ]
        for row in rows
    ]
    show_table([[*heading, "torch", "last recorded"], *lines])
    return 0


@dataclass
class Audit:
    locks: int
    packs: int
    bytes: int = 0
    # Each cause, with its cases.
    lost: dict[str, list[str]] = field(default_factory=dict)  # a pack is missing or damaged
    unchecked: dict[str, list[str]] = field(default_factory=dict)  # a pack could not be read


def show_audit(audit: Audit) -> int:
    for title, style, faults in (
        ("LOST", "bold red", audit.lost),
        ("NOT CHECKED", "bold yellow", audit.unchecked),
    ):
        for fault, cases in list(faults.items())[:_MOST_LISTED]:
            show(f"{title} {some(list(dict.fromkeys(cases)))}", style)
            show(f"  {fault}\n")
    scope = f"{counted(audit.packs, 'pack')} of {counted(audit.locks, 'lock')}"
    lost, unchecked = (set().union(*faults.values()) for faults in (audit.lost, audit.unchecked))
    if lost:
        show(f"INCOMPLETE: {counted(len(lost), 'case')} can't be had from the {scope}", "bold red")
    if unchecked:
        show(f"NOT VERIFIED: the packs of {counted(len(unchecked), 'case')} could not be read", "bold yellow")
    if lost or unchecked:
        return 3
    show(f"WHOLE: the {scope}, {size(audit.bytes)}, hold all that is pinned", "green")
    return 0


@dataclass
class Imported:
    counts: dict[tuple[str, str], Counter[Action]] = field(default_factory=dict)  # by target and suite
    refused: list[str] = field(default_factory=list)
    other_settings: list[str] = field(default_factory=list)
    locks: list[Path] = field(default_factory=list)


def show_imported(found: Imported, store: str) -> int:
    rows = [[*name, tally(counts, Action) or "-"] for name, counts in found.counts.items()]
    show_table([["target", "suite", "cases"], *rows])
    if found.refused:
        show(f"\nREFUSED {some(found.refused)}", "bold red")
        show("  The bundle has other tensors for them. Your lines were kept; --replace takes the bundle's.")
    for name in found.other_settings:
        show(f"\nThe bundle's {name} differs from the one in force here, which was kept.")
    locks = "".join(f"\n  {path}" for path in found.locks)
    show(
        f"\nThe packs are in {store}. "
        + (f"Review and commit these locks:{locks}" if locks else "No lock changed.")
    )
    return 1 if found.refused else 0


@dataclass
class Sweep:
    store: str
    grace: float  # days
    deleted: bool
    shared: bool  # the store has packs that are neither in this history nor from this clone
    # The packs, with their sizes.
    pinned: dict[str, int] = field(default_factory=dict)
    young: dict[str, int] = field(default_factory=dict)
    never_pinned: dict[str, int] = field(default_factory=dict)
    maybe_pinned_elsewhere: dict[str, int] = field(default_factory=dict)
    unused: dict[str, int] = field(default_factory=dict)


def show_sweep(sweep: Sweep, *, as_json: bool) -> int:
    if as_json:
        print(json.dumps(vars(sweep), indent=1))
        return 0
    groups = {
        f"pinned now, or in the last {sweep.grace:g} days": sweep.pinned,
        f"uploaded in the last {sweep.grace:g} days": sweep.young,
        "never pinned by this repository": sweep.never_pinned,
        "once pinned here, and maybe still elsewhere": sweep.maybe_pinned_elsewhere,
        "deleted" if sweep.deleted else "unused": sweep.unused,
    }
    rows = [[name, f"{len(packs):,}", size(sum(packs.values()))] for name, packs in groups.items()]
    show_table([[sweep.store, "packs", "size"], *rows])
    if sweep.unused:
        names = [f"{pack}.safetensors" for pack in sweep.unused]
        show("\n" + "\n".join(names[:_MOST_LISTED]))
        if len(names) > _MOST_LISTED:
            show("... --json lists all")
    if sweep.maybe_pinned_elsewhere:
        cause = (
            "the store also holds packs that this repository doesn't know"
            if sweep.shared
            else "the store doesn't show that this repository alone uploaded them"
        )
        show(
            f"\nKept {counted(len(sweep.maybe_pinned_elsewhere), 'pack')} that others may pin: {cause}. "
            "If no other repository or fork uses this store, add --not-shared."
        )
    if sweep.unused and not sweep.deleted:
        show("\nA dry run: nothing was deleted. --delete deletes the unused packs.")
    return 0
