"""The data that report.html's script shows, already worded and sorted."""

import math
from typing import Any, get_args

from goldmatrix.core.cell import DEFAULT_THREADS
from goldmatrix.core.findings import Findings
from goldmatrix.core.results import HISTOGRAM_EDGES, CaseResult, CellResult, Comparison, Results, Verdict
from goldmatrix.core.sentences import LOOKS_LIKE_TF32, fault_line, moves, some, tally, title
from goldmatrix.report import summary, wording
from goldmatrix.report.audit import audit_sections
from goldmatrix.report.build_verdict import build_verdicts
from goldmatrix.report.differences import kind_sentence
from goldmatrix.report.failure_groups import FailureGroup, failure_groups
from goldmatrix.report.history import history_headline, history_items
from goldmatrix.report.repeats import odd_gpus, repeats_summary
from goldmatrix.report.stack import stack_facts

Data = dict[str, Any]

# Further failures get only a row in the table. With a card each, a page could reach 100 MB.
_MOST_CARDS, _FEWEST_IN_A_GROUP = 2000, 5
_MOST_REMARKS, _MOST_NEWS = 200, 10
_VERDICTS = get_args(Verdict)
# The most severe first.
_CAUSES = {
    "nonfinite": "NaN or infinity out of place",
    "widespread": "Wrong throughout",
    "structure": "Other outputs, shapes or dtypes",
    "invariant": "A broken invariant",
    "elements": "A few wrong elements",
    "scale": "Off by a factor",
    "offset": "Off by an offset",
    "crash": "The worker crashed",
    "timeout": "Out of time",
    "error": "An exception",
    "tf32": "Looks like TF32, which is forbidden here",
    "precision": "Reduced precision, or a small error everywhere",
    "failed": "Past the limit",
    "stale": "Edited, gone or skipped since it was recorded",
    "unproved": "No golden, and nothing else to compare with",
    "new": "No golden, and the run requires one",
    "inconclusive": "Proves little, which this run doesn't accept",
    "close": "Other bits, and the run requires known ones",
}
_RANKS = {cause: rank for rank, cause in enumerate(_CAUSES)}


def content(results: Results, run: str) -> Data:
    texts: dict[str, int] = {"": 0}
    rows = [_rows(results, cell, texts) for cell in results.cells]
    notes = [(note, some(subjects)) for note, subjects in summary.notes(results).items()]
    return {
        "headline": summary.headline(results),
        "status": summary.overall(results),
        "about": f"{results.started}, {results.seconds:,.0f} s, goldmatrix {results.goldmatrix}",
        "emulated": summary.EMULATED if any(cell.emulated for cell in results.cells) else "",
        "history": results.history and _history(results.history),
        "notSelected": summary.not_selected(results.not_selected) if results.not_selected else "",
        "cells": [_cell(cell) | {"rows": own} for cell, own in zip(results.cells, rows, strict=True)],
        "gpus": [(status, heading, "\n".join(lines)) for status, heading, lines in odd_gpus(results)],
        "builds": [
            (sentence, "\n".join(lines))
            for sentence, lines in [
                *build_verdicts(results),
                *repeats_summary(results),
                *audit_sections(results),
            ]
        ],
        "culprits": [(text, some(cases)) for text, cases in summary.culprits(results)][:_MOST_REMARKS],
        "unrun": [(heading, why.replace("\n  ", "\n")) for heading, why in summary.not_run(results.cells)],
        "notes": notes[:_MOST_REMARKS],
        "groups": _groups(results, run),
        "edges": HISTOGRAM_EDGES,
        "verdicts": [*_VERDICTS, "unjudged"],
        "texts": list(texts),
    }


def _history(found: Findings) -> Data:
    items = [(status, title, "\n".join(lines)) for status, title, lines in history_items(found, _MOST_NEWS)]
    return {"headline": history_headline(found), "items": items}


def _cell(cell: CellResult) -> Data:
    axes = cell.axes
    hardware = wording.hardware_of(cell) or "this machine"
    usual = {"build": "pip", "threads": str(DEFAULT_THREADS), "precision": "default"}
    stack = [
        value if axis in ("build", "precision", "image") else f"{title(axis)} {value}"
        for axis, value in axes.items()
        if axis not in ("gpu", "cpu") and value != usual.get(axis)
    ]
    return {
        "id": cell.title,
        "hardware": f"{hardware} on {cell.node}" if cell.node else hardware,
        "stack": cell.name or " · ".join(stack) or "installed",
        "status": cell.status,
        "word": wording.status_word(cell),
        "emulated": cell.emulated,
        "tally": ", ".join(filter(None, [tally(cell.counts()), _unjudged(cell)])),
        "facts": ({"target": cell.target} if cell.target else {}) | stack_facts(cell),
    }


def _unjudged(cell: CellResult) -> str:
    return f"{len(cell.unjudged):,} unjudged" if cell.unjudged else ""


def _rows(results: Results, cell: CellResult, texts: dict[str, int]) -> list[float]:
    """Five numbers for each case: its id, its verdict, whether that fails, its margin and its reason."""

    def index(text: str) -> int:
        return texts.setdefault(text.partition("\n")[0][:300], len(texts))

    rows: list[float] = []
    for case in cell.cases:
        verdict, fails = _VERDICTS.index(case.verdict), int(results.gates.fail(case))
        rows += (texts.setdefault(case.id, len(texts)), verdict, fails, _margin(case), index(case.reason))
    for unjudged in cell.unjudged:
        rows += (texts.setdefault(unjudged.id, len(texts)), len(_VERDICTS), 0, -1, index(unjudged.reason))
    return rows


def _margin(case: CaseResult) -> float:
    """JSON has no infinity: 1e300 stands for it, and -1 for none."""
    if not case.margin:
        return -1 if case.margin is None else 0
    return float(f"{min(case.margin, 1e300):.3g}") if not math.isnan(case.margin) else 1e300


def _groups(results: Results, run: str) -> list[Data]:
    groups: dict[tuple[str, str], list[FailureGroup]] = {}
    for failure in sorted(failure_groups(results), key=lambda failure: -_margin(failure.worst)):
        groups.setdefault((_cause(failure.worst), moves(failure.worst.changed)), []).append(failure)
    numbers, shown, room = {cell.id: number for number, cell in enumerate(results.cells)}, [], _MOST_CARDS
    for (cause, changed), members in sorted(groups.items(), key=lambda item: _RANKS[item[0][0]]):
        cards = members[: max(room // 2, _FEWEST_IN_A_GROUP)]
        room -= len(cards)
        shown.append(
            {
                "title": _CAUSES[cause],
                "changed": some(changed.split("; "), 1),
                "count": len(members),
                "cards": [
                    _card(results, failure, run) | {"cell": numbers[failure.cell.id]} for failure in cards
                ],
            }
        )
    return shown


def _cause(case: CaseResult) -> str:
    if case.verdict == "error":
        return case.ended if case.ended in _CAUSES else "error"
    if case.verdict != "failed":
        return case.verdict
    if LOOKS_LIKE_TF32 in case.notes:
        return "tf32"
    faults = [c for c in case.comparisons if c.fault]
    kinds = [c.difference.kind for c in faults if c.difference and c.difference.kind in _RANKS]
    return min(kinds, key=_RANKS.__getitem__, default="failed" if faults else "invariant")


def _card(results: Results, failure: FailureGroup, run: str) -> Data:
    cell, case, sentence = failure
    drawn = [c for c in case.comparisons if c.difference and c.difference.histogram]
    drawn.sort(key=lambda comparison: -comparison.severity)
    lines = [line for line in case.reason.splitlines() if not any(line == fault_line(c) for c in drawn)]
    return {
        "id": sentence or case.id,
        "worst": wording.example(cell, case) if sentence else "",
        "verdict": case.verdict,
        "margin": _margin(case),
        "where": wording.cell_title(cell, results.cells),
        "lines": [line[:2000] for line in (*lines, *case.notes)],
        "changed": [(title(key), old or "none", new or "none") for key, (old, new) in case.changed.items()],
        "sameStack": case.verdict == "failed" and case.has_golden and any(c.fault for c in case.comparisons),
        "outputs": list(map(_output, drawn)),
        "next": wording.next_command(results, cell, case, run),
    }


def _output(comparison: Comparison) -> Data:
    assert comparison.difference is not None
    return {
        "line": fault_line(comparison),
        "kind": kind_sentence(comparison),
        "shape": comparison.difference.shape,
        "histogram": comparison.difference.histogram,
        "map": comparison.difference.map,
    }
