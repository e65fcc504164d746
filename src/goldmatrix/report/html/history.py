"""history.html: the cells by date, and the margins of some cases over time."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from goldmatrix.core.errors import UsageError
from goldmatrix.core.files import write_text
from goldmatrix.core.sentences import moves
from goldmatrix.diagnose.history import Review
from goldmatrix.history.series import by_cell, failed_positions
from goldmatrix.history.summary import KNOWN, PASSED, Entry, Run
from goldmatrix.report.history import but_node, history_headline, history_items, where
from goldmatrix.report.html import page

_TITLE = "History"
_MOST_ITEMS, _MOST_CASES = 100, 5


def write_history_page(review: Review, path: Path) -> None:
    if path.is_dir() or (path.exists() and f"<title>{_TITLE} · goldmatrix".encode() not in path.read_bytes()):
        raise UsageError(f"{path} is not a page of a history, and would be lost. Choose another --html.")
    runs, texts = {summary.run: number for number, summary in enumerate(review.summaries)}, {"": 0}
    entries, items = by_cell(review.summaries), history_items(review.findings, _MOST_ITEMS)
    data = {
        "headline": history_headline(review.findings),
        "items": [(status, title, "\n".join(lines)) for status, title, lines in items],
        "runs": [(run.started, run.id, where(run.folder)) for run in runs],
        "cells": [{"id": cell, "entries": _entries(entries[cell], runs, texts)} for cell in review.cells],
        "texts": list(texts),
        "chartRuns": {cell: [runs[run] for run in course.runs] for cell, course in review.courses.items()},
        "charts": [_chart(review, cell, case) for cell, case in review.charts],
    }
    plain = "\n\n".join(
        [history_headline(review.findings), *("\n  ".join([t, *rest]) for _, t, rest in items)]
    )
    write_text(path, page("history", _TITLE, data, plain))


def _entries(entries: Sequence[Entry], runs: dict[Run, int], texts: dict[str, int]) -> list[tuple[Any, ...]]:
    """For each: its run, status, number of failing cases, node, first failing cases, and changes."""
    rows = []
    for before, entry in zip([entries[0], *entries], entries, strict=False):
        failed = [i for i in failed_positions(entry.outcomes).tolist() if entry.outcomes[i] != ord("N")]
        is_judged = b"N" not in entry.outcomes and any(c.encode() in entry.outcomes for c in (PASSED, KNOWN))
        status = "failed" if failed else "passed" if is_judged else "unrun"
        names = "\n".join(entry.cases.ids[i] for i in failed[:_MOST_CASES]) or "".join(entry.reasons.values())
        changed = but_node(before.changes_to(entry))
        is_upgraded = bool(changed.keys() - {"commit"})
        numbers = (texts.setdefault(text, len(texts)) for text in (entry.node, names, moves(changed)))
        rows.append((runs[entry.run], status, len(failed), *numbers, int(is_upgraded)))
    return rows


def _chart(review: Review, cell: str, case: str) -> dict[str, Any]:
    course = review.courses[cell]
    column = course.cases.index(case)
    percents = [
        None if math.isnan(m) else float(f"{100 * m:.3g}") for m in course.margins[:, column].tolist()
    ]
    return {
        "cell": cell,
        "case": case,
        "percents": [None if percent is None else round(percent) for percent in percents],
        "failed": course.failed[:, column].nonzero()[0].tolist(),
    }
