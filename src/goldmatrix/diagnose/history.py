"""``goldmatrix history``: reads a history or some runs' folders, and says what they show."""

import datetime
import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from goldmatrix.core.errors import UnavailableError, UsageError, suggest
from goldmatrix.core.findings import Findings
from goldmatrix.core.options import listed
from goldmatrix.core.results import FILE_NAME
from goldmatrix.diagnose.options import HistoryOptions
from goldmatrix.history.findings import findings_of
from goldmatrix.history.margins import Course, MarginReader, creeping
from goldmatrix.history.order import by_architecture, in_order
from goldmatrix.history.series import CaseIndex
from goldmatrix.history.storage import History
from goldmatrix.history.summary import Summary, summarise
from goldmatrix.matrix import find_matrix
from goldmatrix.project.places import find_history, require_history
from goldmatrix.run import resume, run_folder

MOST_CHARTS = 1000


@dataclass(frozen=True)
class Review:
    findings: Findings
    summaries: list[Summary]
    cells: list[str]
    courses: dict[str, Course]  # by cell
    charts: list[tuple[str, str]]  # the cells and cases whose margins the page shows
    root: Path


def add_runs(options: HistoryOptions) -> tuple[int, str, list[str]]:
    """Returns the number of runs that were added, the history's place, and why others were left out."""
    history = History(require_history(find_history(options, find_matrix(options.matrix))))
    if not options.runs:
        raise UsageError("--add takes the runs to add, such as runs/latest.")
    summaries, problems = _of_folders(options.runs)
    for summary in summaries:
        history.add(summary)
    history.send()
    return len(summaries), str(history), problems


def review(options: HistoryOptions) -> Review:
    matrix, since = find_matrix(options.matrix), _date(options.since)
    if options.runs and options.history:
        raise UsageError("give either --history or runs. To add the runs to the history, give --add too.")
    if options.runs:
        source, (summaries, problems) = "these folders", _of_folders(options.runs)
    else:
        history = History(require_history(find_history(options, matrix)))
        source, (summaries, problems) = str(history), history.read(since)
    if not (
        summaries := [
            summary for summary in by_architecture(in_order(summaries)) if summary.run.started >= since
        ]
    ):
        lines = [f"there is no run{f' since {since}' if since else ''} in {source}.", *problems[:3]]
        raise UnavailableError("\n  ".join(lines))
    cells, index, reader = _cells(options, summaries), CaseIndex(), MarginReader(summaries)
    found = _narrowed(findings_of(summaries, index), cells, options)
    near = {cell: own for cell, own in reader.near_limit().items() if cell in cells}
    named = [*_named(found), *_matching(options, summaries, cells)]
    wanted = defaultdict(set, {cell: set(filter(options.matches, own)) for cell, own in near.items()})
    for cell, case in named[:MOST_CHARTS]:
        wanted[cell].add(case)
    courses = reader.courses(wanted, index)
    creeps = (creep for cell, course in courses.items() for creep in creeping(cell, course))
    found.creeping = sorted((c for c in creeps if c.case in near.get(c.cell, ())), key=lambda c: -c.margin)
    found.problems = [*problems, *sorted(reader.problems)]
    closest = ((near[cell][case], cell, case) for cell in near for case in wanted[cell] & near[cell].keys())
    charts = [
        *((creep.cell, creep.case) for creep in found.creeping[: MOST_CHARTS // 2]),
        *named[:MOST_CHARTS],
        *((cell, case) for _, cell, case in heapq.nlargest(MOST_CHARTS // 10, closest)),
    ]
    charts = [pair for pair in dict.fromkeys(charts) if pair[0] in courses][:MOST_CHARTS]
    return Review(found, summaries, cells, courses, charts, matrix.root if matrix else Path())


def _date(given: str) -> str:
    try:
        return given and datetime.date.fromisoformat(given).isoformat()
    except ValueError:
        raise UsageError(f"--since: '{given}' is not a date, such as 2026-03-31.") from None


def _of_folders(given: Sequence[Path]) -> tuple[list[Summary], list[str]]:
    """A pattern such as runs/* also matches what is no run, so that is passed over."""
    if missing := [path for path in given if not path.exists()]:
        raise UsageError(f"{missing[0]} doesn't exist. Give runs' folders, such as runs/*.")
    found = (run_folder.folder_of(run) for path in given for run in run_folder.runs_in(path, True))
    folders = list(dict.fromkeys(folder.resolve() for folder in found if (folder / FILE_NAME).exists()))
    summaries, problems = [], []
    for folder in folders:
        try:
            results, _ = run_folder.load(folder)
            # An update's verdicts are those from before it recorded.
            if not (any(cell.audit for cell in results.cells) or resume.is_update(folder)):
                summaries.append(summarise(results, folder))
        except UsageError as error:
            problems.append(str(error))
        except ValueError:
            problems.append(f"{folder / FILE_NAME}: 'started' is not a time, so the run is left out.")
    if not summaries:
        raise UsageError("\n".join(problems) or f"there is no run of 'run' or 'validate' in {given[0]}.")
    return [summary for summary in summaries if summary.entries], problems


def _cells(options: HistoryOptions, summaries: Sequence[Summary]) -> list[str]:
    cells = {entry.cell.lower(): entry.cell for summary in summaries for entry in summary.entries}
    if unknown := [name for name in listed(options.cell) if name.lower() not in cells]:
        raise UsageError(f"--cell: no cell named '{unknown[0]}' was run. {suggest(unknown[0], cells)}")
    chosen = {name.lower() for name in listed(options.cell)}
    return sorted({e.cell for s in summaries for e in s.entries if not chosen or e.cell.lower() in chosen})


def _narrowed(found: Findings, cells: Sequence[str], options: HistoryOptions) -> Findings:
    """This comes last, since the other cells and cases help to tell whether a node is to blame."""

    def kept(cell: str, cases: list[str]) -> list[str]:
        return list(filter(options.matches, cases)) if cell in cells else []

    for failure in (*found.failing, *(fix.failure for fix in found.fixed)):
        first, failure.cases = failure.cases[0], kept(failure.cell, failure.cases)
        failure.reason = failure.reason if first in failure.cases else ""
    for flaky in found.flaky:
        flaky.cases = kept(flaky.cell, flaky.cases)
    for node in found.bad_nodes:
        node.cases = {cell: own for cell, cases in node.cases.items() if (own := kept(cell, cases))}
    found.failing = [failure for failure in found.failing if failure.cases]
    found.fixed = [fix for fix in found.fixed if fix.failure.cases]
    found.flaky = [flaky for flaky in found.flaky if flaky.cases]
    found.bad_nodes = [node for node in found.bad_nodes if node.cases]
    found.not_run_lately = {cell: count for cell, count in found.not_run_lately.items() if cell in cells}
    return found


def _named(found: Findings) -> list[tuple[str, str]]:
    """The first case of every finding comes before any second one."""
    groups = [(own.cell, own.cases) for own in (*found.failing, *(fix.failure for fix in found.fixed))]
    groups += [(flaky.cell, flaky.cases) for flaky in found.flaky]
    groups += [pair for node in found.bad_nodes for pair in node.cases.items()]
    ranked = [(rank, cell, case) for cell, cases in groups for rank, case in enumerate(cases[:MOST_CHARTS])]
    return [(cell, case) for _, cell, case in sorted(ranked, key=lambda item: item[0])]


def _matching(
    options: HistoryOptions, summaries: Sequence[Summary], cells: Sequence[str]
) -> list[tuple[str, str]]:
    """The cases that -k asks for, whether or not anything is wrong with them."""
    if not options.keyword:
        return []
    pairs = {(entry.cell, entry.cases) for summary in summaries for entry in summary.entries}
    matches = {cases: list(filter(options.matches, cases.ids)) for cases in {cases for _, cases in pairs}}
    options.require_keywords({case for ids in matches.values() for case in ids}, "case's id")
    return sorted(
        {(cell, case) for cell, cases in pairs if cell in cells for case in matches[cases][:MOST_CHARTS]}
    )
