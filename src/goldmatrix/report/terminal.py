"""The report that a run prints."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import get_args

from rich.console import Console
from rich.text import Text

from goldmatrix.report.blame import blame_sentence
from goldmatrix.report.figures import largest_figures, shared_texts
from goldmatrix.report.wording import cell_title, counted, details, printable, some
from goldmatrix.results import CellResult, Results, Verdict

_COLOURS = {"passed": "green", "failed": "bold red", "unrun": "bold yellow"}
_MOST_FAILURES = 25
_MOST_NOTES = 10
_MOST_FIGURES = 30


def show(text: str = "", style: str = "", *, stderr: bool = False) -> None:
    """Print text as it is: never as markup, and never wrapped, so that commands can be copied."""
    Console(stderr=stderr).print(Text(printable(text), style), soft_wrap=True)


def show_table(rows: Sequence[Sequence[str]]) -> None:
    """The first row is the heading. Columns are never cut, however narrow a CI log claims to be."""
    rows = [[printable(item) for item in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for number, row in enumerate(rows):
        line = Text("  ", "" if number else "bold").join(
            Text(item.ljust(width), _COLOURS.get(item, "")) for item, width in zip(row, widths, strict=True)
        )
        line.rstrip()
        lines.append(line)
    Console().print(Text("\n").join(lines), soft_wrap=True)


def tally(counts: Mapping[Verdict, int]) -> str:
    return ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in get_args(Verdict) if counts.get(verdict))


def show_results(results: Results, run: str) -> None:
    """``run`` is the run's folder."""
    _show_figures(results)
    _show_failures(results, run)
    _show_blame(results)
    show_unrun(results.cells)
    _show_notes(results)
    rows = [
        [
            cell.id,
            cell.target or "-",
            *(tally(cell.counts(suite)) or "-" for suite in results.suites),
            cell.status,
        ]
        for cell in results.cells
    ]
    show()
    show_table([["cell", "target", *results.suites, "status"], *rows])
    show()
    if any(cell.emulated for cell in results.cells):
        show("Emulated: the CPU ran a model of the tensor cores. This says nothing about a real GPU's stack.")
    if results.not_selected:
        show(_not_selected(results.not_selected))
    statuses = Counter(cell.status for cell in results.cells)
    word, status = {0: ("PASSED", "passed"), 1: ("FAILED", "failed"), 3: ("INCOMPLETE", "unrun")}[
        results.exit_code
    ]
    summary = ", ".join(f"{counted(count, 'cell')} {name}" for name, count in sorted(statuses.items()))
    show(
        f"{'INTERRUPTED' if results.interrupted else word}: {summary}, in {results.seconds:.1f} s",
        _COLOURS[status],
    )


def _show_failures(results: Results, run: str) -> None:
    failures = [(cell, case) for cell in results.cells for case in cell.cases if results.gates.fail(case)]
    for cell, case in failures[:_MOST_FAILURES]:
        show(f"\n{case.verdict.upper()} {case.id}  {cell_title(cell)}", _COLOURS["failed"])
        show("\n".join(f"  {line}" for line in details(results, cell, case, run)))
    if len(failures) > _MOST_FAILURES:
        show(f"\n{counted(len(failures) - _MOST_FAILURES, 'more failure')}: see results.json or junit.xml.")


def _show_blame(results: Results) -> None:
    for blame in results.blame[:_MOST_NOTES]:
        show(f"\n{blame_sentence(blame)}\n  {some(blame.cases)}")


def show_unrun(cells: Iterable[CellResult]) -> None:
    by_reason: dict[str, list[CellResult]] = {}
    for cell in cells:
        if cell.reason:
            by_reason.setdefault(cell.reason, []).append(cell)
    for reason, alike in by_reason.items():
        heading = "NOT JUDGED" if any(cell.target for cell in alike) else "NOT RUN"
        show(f"\n{heading} {some([cell.id for cell in alike])}", _COLOURS["unrun"])
        show(f"  {reason}")


def _show_notes(results: Results) -> None:
    """What didn't fail the run, but shouldn't pass unseen."""
    subjects: dict[str, dict[str, None]] = {}
    for cell in results.cells:
        for note, subject in _notes(results, cell):
            subjects.setdefault(note, {})[subject] = None
    if subjects:
        show()
    for note, named in list(subjects.items())[:_MOST_NOTES]:
        show(f"{note}\n  {some(list(named))}")
    if len(subjects) > _MOST_NOTES:
        show(f"{counted(len(subjects) - _MOST_NOTES, 'more note')}: see results.json.")


def _notes(results: Results, cell: CellResult) -> Iterator[tuple[str, str]]:
    yield from ((f"Note: {note}", cell.id) for note in cell.notes)
    for case in cell.cases:
        if results.gates.fail(case):
            continue
        if case.verdict in ("skipped", "inconclusive", "known"):
            yield f"{case.verdict.capitalize()}: {case.reason}", case.id
        else:
            yield from ((f"Note: {note}", case.id) for note in case.notes)


def _show_figures(results: Results) -> None:
    rows, texts = largest_figures(results), list(shared_texts(results))
    if rows:
        show()
        show_table([["case", "its largest figure", "value", "cell"], *rows[:_MOST_FIGURES]])
    if texts:
        show("\n" + "\n".join(texts[:_MOST_FIGURES]))
    if max(len(rows), len(texts)) > _MOST_FIGURES:
        show("More figures: see results.json.")


def _not_selected(cells: Mapping[str, str]) -> str:
    by_hardware = Counter(cell_id.partition("-")[0] for cell_id in cells)
    listed = some([f"{name} ({count})" for name, count in by_hardware.items()], 12)
    reasons = set(cells.values())
    why = f": {reasons.pop()}" if len(reasons) == 1 else ". 'goldmatrix doctor' says why"
    return f"Not selected: {counted(len(cells), 'cell')} for {listed}{why}."
