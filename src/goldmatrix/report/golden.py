"""Prints what the ``golden`` commands but ``diff`` found. Each function returns the exit code."""

import json
from collections.abc import Sequence

from goldmatrix.core.console import show, show_table
from goldmatrix.core.sentences import counted, some, tally
from goldmatrix.goldens.bundles import Imported
from goldmatrix.goldens.gc import PackUsage
from goldmatrix.goldens.listing import LockRow
from goldmatrix.goldens.recorder import Action
from goldmatrix.goldens.verify import Verification
from goldmatrix.report.wording import size, what_to_commit

_MOST_LISTED = 20


def show_locks(rows: Sequence[LockRow], *, as_json: bool) -> int:
    if as_json:
        print(json.dumps({"goldens": [vars(row) for row in rows]}, indent=1))
        return 0
    heading = ["target", "case" if any(row.case for row in rows) else "suite", "cases", "accepted", "packs"]
    lines = [
        [
            *(row.target, row.case or row.suite, f"{row.cases:,}", f"{row.accepted:,}"),
            *(f"{len(row.packs):,}", some(row.torch)),
            f"{row.at[:10]} by {row.by}: {' '.join(row.why.split())}".removesuffix(": "),
        ]
        for row in rows
    ]
    show_table([[*heading, "torch", "last recorded"], *lines])
    return 0


def show_verification(found: Verification) -> int:
    for title, style, faults in (
        ("LOST", "bold red", found.lost),
        ("NOT CHECKED", "bold yellow", found.unchecked),
    ):
        for fault, cases in list(faults.items())[:_MOST_LISTED]:
            show(f"{title} {some(list(dict.fromkeys(cases)))}", style)
            show(f"  {fault}\n")
    scope = f"{counted(found.packs, 'pack')} of {counted(found.locks, 'lock')}"
    lost, unchecked = (set().union(*faults.values()) for faults in (found.lost, found.unchecked))
    if lost:
        show(f"INCOMPLETE: {counted(len(lost), 'case')} can't be had from the {scope}", "bold red")
    if unchecked:
        show(f"NOT VERIFIED: the packs of {counted(len(unchecked), 'case')} could not be read", "bold yellow")
    if lost or unchecked:
        return 3
    show(f"WHOLE: the {scope}, {size(found.bytes)}, hold all that is pinned", "green")
    return 0


def show_imported(found: Imported, store: str) -> int:
    rows = [[*name, tally(counts, Action) or "-"] for name, counts in found.counts.items()]
    show_table([["target", "suite", "cases"], *rows])
    if found.refused:
        show(f"\nREFUSED {some(found.refused)}", "bold red")
        show("  The bundle has other tensors for them. Your lines were kept; --replace takes the bundle's.")
    for name in found.other_settings:
        show(f"\nThe bundle's {name} differs from the one in force here, which was kept.")
    unchanged = f"The packs are in {store}. No lock changed."
    show(f"\n{what_to_commit(found.locks, store) if found.locks else unchanged}")
    return 1 if found.refused else 0


def show_pack_usage(usage: PackUsage, *, as_json: bool) -> int:
    if as_json:
        print(json.dumps(vars(usage), indent=1))
        return 0
    groups = {
        f"pinned now, or in the last {usage.grace:g} days": usage.pinned,
        f"uploaded in the last {usage.grace:g} days": usage.young,
        "never pinned by this repository": usage.never_pinned,
        "once pinned here, and maybe still elsewhere": usage.maybe_pinned_elsewhere,
        "deleted" if usage.deleted else "unused": usage.unused,
    }
    rows = [[name, f"{len(packs):,}", size(sum(packs.values()))] for name, packs in groups.items()]
    show_table([[usage.store, "packs", "size"], *rows])
    if usage.unused:
        names = [f"{pack}.safetensors" for pack in usage.unused]
        show("\n" + "\n".join(names[:_MOST_LISTED]))
        if len(names) > _MOST_LISTED:
            show("... --json lists all")
    if usage.maybe_pinned_elsewhere:
        cause = (
            "the store also holds packs that this repository doesn't know"
            if usage.shared
            else "the store doesn't show that this repository alone uploaded them"
        )
        show(
            f"\nKept {counted(len(usage.maybe_pinned_elsewhere), 'pack')} that others may pin: {cause}. "
            "If no other repository or fork uses this store, add --not-shared."
        )
    if usage.unused and not usage.deleted:
        show("\nA dry run: nothing was deleted. --delete deletes the unused packs.")
    return 0
