"""Finds the packs that this repository alone once pinned, and deletes them if asked."""

import datetime

from goldmatrix.errors import UsageError
from goldmatrix.report import Sweep
from goldmatrix.store import History
from goldmatrix.workflow.project import Project
from goldmatrix.workflow.request import Request


def sweep(project: Project, request: Request) -> Sweep:
    since = datetime.datetime.now(datetime.UTC) - datetime.timedelta(request.grace)
    store, history = project.archive.store, History(project.golden)
    pinned = history.pinned_packs(since)
    known = pinned | history.once_pinned_packs()
    # After the pins, which take longer: a pack that was uploaded again meanwhile is then young.
    holdings = sorted(store.holdings(), key=lambda holding: holding.uploaded)
    marks = project.archive.marks([pack for pack, _, _ in holdings if pack not in pinned])
    # Whoever pins these has locks that we can't see, and may have copied any line of ours.
    strangers = [p for p, mark in marks.items() if p not in known and not history.is_from_this_clone(mark)]

    found = Sweep(str(store), request.grace, deleted=request.delete, shared=bool(strangers))
    for pack, size, uploaded in holdings:
        if pack in pinned:
            found.pinned[pack] = size
        elif uploaded > since:
            found.young[pack] = size
        elif pack not in known:
            found.never_pinned[pack] = size
        elif request.not_shared or (not strangers and history.is_from_this_repository(marks[pack])):
            found.unused[pack] = size
        else:
            found.maybe_pinned_elsewhere[pack] = size
    if found.never_pinned and known.isdisjoint(pack for pack, _, _ in holdings):
        raise UsageError(
            f"this repository pins none of the packs in {store}, so that is not its store. Check --store."
        )
    if request.delete:
        for pack in found.unused:
            store.delete(pack)
    return found
