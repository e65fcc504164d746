"""The compact summary of a run that a history keeps."""

import dataclasses
import datetime
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from goldmatrix.core.cell import Changes, changes
from goldmatrix.core.findings import RunOfCell
from goldmatrix.core.options import pairs_of
from goldmatrix.core.results import STACK_SUITE, CaseResult, CellResult, Gates, Results
from goldmatrix.portable.protocol import suite_of
from goldmatrix.portable.secrets import encodable

# An outcome is one letter. Those of a failure are capitals.
PASSED, KNOWN, NO_VERDICT = ".", "k", "-"
FAILURES = {"F": "failed", "E": "error", "S": "stale", "R": "refused", "N": "not judged"}
_LETTERS = {"known": KNOWN, "skipped": NO_VERDICT, "inconclusive": NO_VERDICT, "unproved": NO_VERDICT}
_FAILING_LETTERS = {"failed": "F", "error": "E", "stale": "S"}
_MOST_REASONS, _LONGEST_REASON = 100, 300

Margins = NDArray[np.float32]
"""One for each outcome. NaN stands for none."""


@dataclass(frozen=True, eq=False)
class CaseList:
    """The cases of a cell, sorted. Most cells and runs share one."""

    ids: Sequence[str]

    @functools.cached_property
    def suites(self) -> set[str]:
        return set(map(suite_of, self.ids))


@dataclass(frozen=True, eq=False)
class Run:
    id: str
    started: str  # in UTC, so that the texts sort as the times do
    finished: str
    folder: str
    commit: str
    parts: Sequence[str] = ()  # the ids of the runs that were merged into it


@dataclass(frozen=True, eq=False)
class Entry:
    """One cell, in one run, on one node."""

    run: Run
    cell: str
    node: str
    stack: dict[str, str]  # all that may explain a change of verdict, but for the node
    is_whole: bool  # a case that it lacks is no longer in its suite
    cases: CaseList
    outcomes: bytes  # a letter for each case
    reasons: dict[str, str]  # of the first failures, by case

    @property
    def place(self) -> RunOfCell:
        run = self.run
        return RunOfCell(id=run.id, started=run.started, folder=run.folder, commit=run.commit, node=self.node)

    def changes_to(self, later: "Entry") -> Changes:
        # A cell that never started has no stack, which is not the same as having another one.
        then, now = self.stack, later.stack
        if "torch" not in then or "torch" not in now:
            then, now = (
                {key: stack[key] for key in stack if key in then and key in now} for stack in (then, now)
            )
        moved = (
            {"node": (self.node, later.node)} if self.node and later.node and self.node != later.node else {}
        )
        return changes(then, now) | moved


@dataclass(frozen=True, eq=False)
class Summary:
    run: Run
    entries: list[Entry]
    margins: Callable[[], Margins] = field(repr=False)  # those of all entries, one after the other


@functools.lru_cache(maxsize=64)
def _case_list(ids: tuple[str, ...]) -> CaseList:
    return CaseList(ids)


def summarise(results: Results, folder: Path) -> Summary:
    """Raises ValueError if the results don't say when they began."""
    run = Run(
        id=results.identity,
        started=_in_utc(results.started),
        finished=_in_utc(results.finished or results.started),
        folder=results.ci_job or encodable(str(folder.resolve())),
        commit=results.commit,
        parts=results.parts,
    )
    found = [pair for cell in results.cells for pair in _of_cell(results, run, cell)]
    margins = np.concatenate([np.empty(0, np.float32), *(own for _, own in found)])
    return Summary(run, [entry for entry, _ in found], lambda: margins)


def _in_utc(text: str) -> str:
    time = datetime.datetime.fromisoformat(text)
    return time.replace(tzinfo=time.tzinfo or datetime.UTC).astimezone(datetime.UTC).isoformat("T", "seconds")


def _of_cell(results: Results, run: Run, cell: CellResult) -> Iterator[tuple[Entry, Margins]]:
    judged, selections = {case.id: case for case in cell.cases}, _selections(results, cell)
    cases = _case_list(tuple(sorted({*selections, *judged, *(case.id for case in cell.unjudged)})))
    letters = {case.id: _letter(case, results.gates) for case in cell.cases}
    reasons = {case.id: case.reason for case in cell.cases}
    for finding in (f for repeats in cell.repeats for f in repeats.findings if f.kind == "faulty"):
        letters[finding.case], reasons[finding.case] = "F", finding.reason
    is_judged = cell.complete and cell.status != "unrun"
    for selection in selections if is_judged or not results.interrupted else ():
        letters[selection], reasons[selection] = PASSED if is_judged else "N", cell.reason
    # Results without an id don't say whether -k left cases out.
    is_whole = bool(results.id) and cell.complete and not (cell.is_narrowed or cell.shard)
    entry = Entry(run, _name(cell), "", stack_of(results, cell), is_whole, cases, b"", {})
    for node, own in _by_node(cell, letters).items():
        failed = [i for i in cases.ids if own.get(i) in FAILURES][:_MOST_REASONS]
        margins = [judged[i].margin if i in own and i in judged else None for i in cases.ids]
        yield (
            dataclasses.replace(
                entry,
                node=node,
                outcomes="".join(own.get(i, NO_VERDICT) for i in cases.ids).encode(),
                reasons={i: reasons[i].partition("\n")[0][:_LONGEST_REASON] for i in failed},
            ),
            _rounded(margins),
        )


def _selections(results: Results, cell: CellResult) -> list[str]:
    """These stand among the cases, and fail if the cell was not judged. Only a like run can then fix that."""
    part = (
        f"shard {cell.shard}" if cell.shard else "the cases of -k" if cell.is_narrowed else "the whole suite"
    )
    return [f"{suite}::({part})" for suite in results.suites] or [f"{STACK_SUITE}::(the whole cell)"]


def _name(cell: CellResult) -> str:
    """The cells of --python and --module share a few ids, and one interpreter has many spellings."""
    given = dict(pairs_of(cell.rerun))
    if not given.keys() & {"--python", "--module"}:
        return cell.planned_id
    is_found = cell.runtime.startswith("python /")
    python = os.path.normpath(cell.runtime.partition(" ")[2]) if is_found else given.get("--python")
    mode = [
        f"{flag} {given[flag]}" for flag in ("--gpu", "--cpu", "--device", "--precision") if flag in given
    ]
    return " ".join(
        filter(None, [given.get("--module"), python, *mode, "--emulate" if cell.emulated else ""])
    )


def _letter(case: CaseResult, gates: Gates) -> str:
    if gates.fail(case):
        return _FAILING_LETTERS.get(case.verdict, "R")
    return _LETTERS.get(case.verdict, PASSED)


def _by_node(cell: CellResult, letters: dict[str, str]) -> dict[str, dict[str, str]]:
    """The shards of a cell may have run on different nodes."""
    nodes = [cell.node, ",".join(cell.nodes), cell.host, *(job.node for job in reversed(cell.jobs))]
    shared = {node: {i: letters[i] for i in ids if i in letters} for node, ids in cell.cases_by_host.items()}
    if not shared:
        return {next(filter(None, nodes), ""): letters}
    # It is not known which of them left the cell incomplete.
    placed = {case for own in shared.values() for case in own}
    return shared | {"": shared.get("", {}) | {i: letter for i, letter in letters.items() if i not in placed}}


def _rounded(margins: Sequence[float | None]) -> Margins:
    """To 1% of the limit, and past the limit to two digits, so that one takes less than a byte."""
    values = np.array(margins, np.float64)
    past = values > 1
    values[past] = [float(f"{min(value, 1e30):.2g}") for value in values[past]]
    return values.round(2).astype(np.float32)


def stack_of(results: Results, cell: CellResult) -> dict[str, str]:
    found, image = cell.fingerprint, cell.image
    commit, _, edits = results.commit.partition("+")
    parts = {
        **found.stack(with_target=True),
        **{name: library.loaded for name, library in found.libraries.items() if library.loaded},
        "BLAS files": ", ".join(
            f"{Path(path).name} {what}".strip() for path, what in found.blas_files.items()
        ),
        "Python": found.python,
        "NumPy": found.numpy,
        "system": found.os,
        "image": f"{image.name} ({image.id.removeprefix('sha256:')[:12]})" if image else "",
        "commit": f"{commit[:12]} with edits ({edits})" if edits else commit[:12],
        "goldmatrix": results.goldmatrix,
        "options": " ".join(f"--{name.replace('_', '-')}" for name, is_on in results.gates if is_on),
    }
    return {name: value for name, value in parts.items() if value}
