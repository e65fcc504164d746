"""Results of nightly runs, made without running anything."""

import datetime
from pathlib import Path

from goldmatrix.core.results import CaseResult, CellResult, Gates, Results
from goldmatrix.history.summary import summarise
from goldmatrix.portable.fingerprint import Fingerprint

VERDICTS = {
    ".": "close",
    "F": "failed",
    "E": "error",
    "S": "stale",
    "k": "known",
    "s": "skipped",
    "?": "inconclusive",
}


def cell(letters, name="a100", node="n1", driver="550", margins=None, **fields):
    """``letters`` has one for each case. With a space, the run lacks the case."""
    cases = [
        CaseResult(
            id=f"mine::{case}",
            verdict=VERDICTS[letter],
            reason=f"{case} is off" if letter.isupper() else "",
            evidence=["golden"],
            margin=(margins or {}).get(case, 0.1 if letter == "." else None),
        )
        for case, letter in ({"steady": "."} | letters).items()
        if letter != " "
    ]
    found = Fingerprint(device="cuda", torch="2.13.0", gpu="A100", driver=driver)
    made = CellResult(
        **{"id": name, "host": node, "fingerprint": found, "cases": cases, "complete": True} | fields
    )
    made.conclude(Gates())
    return made


def night(day, *cells, **fields):
    started = (datetime.datetime(2026, 2, 28, 2, tzinfo=datetime.UTC) + datetime.timedelta(day)).isoformat()
    usual = {"goldmatrix": "1", "id": f"day{day}", "started": started, "suites": {"mine": "mine"}}
    return Results(cells=list(cells), **usual | fields)


def summaries(nights):
    return [summarise(results, Path("/runs") / results.id) for results in nights]


def line(nodes="1", drivers="a", **cases):
    """Each argument has a letter for each night. ``nodes`` and ``drivers`` repeat."""
    return [
        night(
            day + 1,
            cell(
                {case: letters[day] for case, letters in cases.items()},
                node=f"n{nodes[day % len(nodes)]}",
                driver=drivers[day % len(drivers)],
            ),
        )
        for day in range(len(next(iter(cases.values()))))
    ]


def saved(nights, folder):
    for results in nights:
        results.save(folder / results.id)
    return [folder / results.id for results in nights]
