"""Puts summaries in the order of their runs, with each cell's verdicts once."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from goldmatrix.history.summary import Entry, Margins, Summary


def in_order(summaries: Sequence[Summary]) -> list[Summary]:
    """Oldest first. A run may have been resumed, copied or merged, and then its newest form counts."""
    ids = {summary.run.id for summary in summaries}

    def rank(summary: Summary) -> tuple[int, str]:
        # If all parts of a merge are here, they tell more, since they may be of different days.
        parts = summary.run.parts
        return 1 if not parts else 0 if ids.issuperset(parts) else 2, summary.run.finished

    seen, kept = defaultdict[str, set[str]](set), []
    for summary in sorted(summaries, key=rank, reverse=True):
        own = {summary.run.id, *summary.run.parts}
        cells = {entry.cell for entry in summary.entries if seen[entry.cell].isdisjoint(own)}
        for cell in cells:
            seen[cell] |= own
        if cells:
            kept.append(_only(summary, cells))
    return sorted(kept, key=lambda summary: (summary.run.started, summary.run.finished, summary.run.id))


def _only(summary: Summary, cells: set[str]) -> Summary:
    is_kept = [entry.cell in cells for entry in summary.entries]

    def margins() -> Margins:
        return summary.margins().compress(np.repeat(is_kept, [len(e.outcomes) for e in summary.entries]))

    return (
        summary
        if all(is_kept)
        else Summary(summary.run, [e for e in summary.entries if e.cell in cells], margins)
    )


def by_architecture(summaries: Sequence[Summary]) -> list[Summary]:
    """A cell such as `native` may run on unlike machines. Each architecture then gets a cell of its own."""
    found = defaultdict[str, dict[str, None]](dict)
    for entry in (entry for summary in summaries for entry in summary.entries):
        if architecture := entry.stack.get("architecture"):
            found[entry.cell][architecture] = None
    last: dict[tuple[str, str], str] = {}  # by cell and node

    def renamed(entry: Entry) -> Entry:
        if len(found[entry.cell]) < 2:
            return entry
        # A cell that never started has no architecture.
        usual = (
            last.get((entry.cell, entry.node)) or last.get((entry.cell, "")) or next(iter(found[entry.cell]))
        )
        own = last[entry.cell, entry.node] = last[entry.cell, ""] = entry.stack.get("architecture", usual)
        return dataclasses.replace(entry, cell=f"{entry.cell} on {own}")

    return [
        dataclasses.replace(summary, entries=list(map(renamed, summary.entries))) for summary in summaries
    ]
