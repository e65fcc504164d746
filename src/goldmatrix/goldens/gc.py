"""``golden gc``: finds the packs that only this repository used and no longer does, and can delete them."""

import datetime
from dataclasses import dataclass, field

from goldmatrix.core.errors import UsageError
from goldmatrix.goldens.options import GcOptions
from goldmatrix.project.project import Project
from goldmatrix.store import GitHistory


@dataclass
class PackUsage:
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


def collect_garbage(project: Project, options: GcOptions) -> PackUsage:
    since = datetime.datetime.now(datetime.UTC) - datetime.timedelta(options.grace)
    store, history = project.archive.store, GitHistory(project.golden)
    pinned = history.pinned_packs(since)
    known = pinned | history.once_pinned_packs()
    # The store is listed after the slow search of git, so a pack that was uploaded meanwhile counts as young.
    holdings = sorted(store.holdings(), key=lambda holding: holding.uploaded)
    marks = project.archive.marks([pack for pack, _, _ in holdings if pack not in pinned])
    # Another repository uses these packs. We can't see its locks, which may have copied any line of ours.
    foreign = [p for p, mark in marks.items() if p not in known and not history.is_from_this_clone(mark)]

    found = PackUsage(str(store), options.grace, deleted=options.delete, shared=bool(foreign))
    for pack, size, uploaded in holdings:
        if pack in pinned:
            found.pinned[pack] = size
        elif uploaded > since:
            found.young[pack] = size
        elif pack not in known:
            found.never_pinned[pack] = size
        elif options.not_shared or (not foreign and history.is_from_this_repository(marks[pack])):
            found.unused[pack] = size
        else:
            found.maybe_pinned_elsewhere[pack] = size
    if found.never_pinned and known.isdisjoint(pack for pack, _, _ in holdings):
        raise UsageError(
            f"this repository pins none of the packs in {store}, so that is not its store. Check --store."
        )
    if options.delete:
        for pack in found.unused:
            store.delete(pack)
    return found
