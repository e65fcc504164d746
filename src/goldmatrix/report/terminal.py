"""Prints a run's results in the terminal."""

from collections.abc import Iterable

from goldmatrix.core.console import COLOURS, show, show_table
from goldmatrix.core.results import CellResult, Results
from goldmatrix.core.sentences import counted, some
from goldmatrix.report import summary
from goldmatrix.report.audit import audit_sections
from goldmatrix.report.build_verdict import build_verdicts
from goldmatrix.report.failure_groups import failure_groups
from goldmatrix.report.figures import largest_figures, shared_texts
from goldmatrix.report.history import history_headline, show_history
from goldmatrix.report.repeats import odd_gpus, repeats_summary
from goldmatrix.report.stack import stack_facts
from goldmatrix.report.wording import details, heading

_MOST_FAILURES = 25
_MOST_NOTES = 10
_MOST_FIGURES = 30


def show_results(results: Results, run: str, *, stacks: bool = False) -> None:
    """``run`` is the run's folder. ``stacks`` adds what each cell ran on."""
    if results.history:
        show()
        show_history(results.history, _MOST_NOTES)
    _show_figures(results)
    _show_failures(results, run)
    for sentence, cases in list(summary.culprits(results))[:_MOST_NOTES]:
        show(f"\n{sentence}\n  {some(cases)}")
    _show_odd_gpus(results)
    show_not_run(results.cells)
    _show_notes(results)
    for cell in results.cells if stacks else ():
        if facts := stack_facts(cell):
            show()
            show_table([["cell", cell.title], *map(list, facts.items())])
    if not all(cell.audit for cell in results.cells):
        show()
        show_table(summary.cell_rows(results))
    for sentence, lines in [*build_verdicts(results), *repeats_summary(results), *audit_sections(results)]:
        show("\n  ".join([f"\n{sentence}", *lines]))
    show()
    if any(cell.emulated for cell in results.cells):
        show(summary.EMULATED)
    if results.not_selected:
        show(summary.not_selected(results.not_selected))
    if results.history:  # again, since its first line has scrolled away by now
        show(history_headline(results.history))
    colour = COLOURS[summary.overall(results).replace("unrun", "incomplete")]
    show(f"{summary.headline(results)}, in {results.seconds:.1f} s", colour)


def _show_failures(results: Results, run: str) -> None:
    failures = failure_groups(results)
    for cell, case, group in failures[:_MOST_FAILURES]:
        show(f"\n{heading(cell, case, results.cells, group)}", COLOURS["failed"])
        show("\n".join(f"  {line}" for line in details(results, cell, case, run)))
    if len(failures) > _MOST_FAILURES:
        show(f"\n{counted(len(failures) - _MOST_FAILURES, 'more failure')}: see report.html.")


def _show_odd_gpus(results: Results) -> None:
    gpus = odd_gpus(results)
    for status, title, lines in gpus[:_MOST_FAILURES]:
        show(f"\n{title}", COLOURS[status.replace("unrun", "not run")])
        show("\n".join(f"  {line}" for line in lines))
    if len(gpus) > _MOST_FAILURES:
        show(f"\n{counted(len(gpus) - _MOST_FAILURES, 'more device')}: see report.html.")


def show_not_run(cells: Iterable[CellResult]) -> None:
    for title, reason in summary.not_run(cells):
        show(f"\n{title}", COLOURS["not run"])
        show(f"  {reason}")


def _show_notes(results: Results) -> None:
    if subjects := summary.notes(results):
        show()
    for note, named in list(subjects.items())[:_MOST_NOTES]:
        show(f"{note}\n  {some(named)}")
    if len(subjects) > _MOST_NOTES:
        show(f"{counted(len(subjects) - _MOST_NOTES, 'more note')}: see report.html.")


def _show_figures(results: Results) -> None:
    rows, texts = largest_figures(results), list(shared_texts(results))
    if rows:
        show()
        show_table([["case", "its largest figure", "value", "cell"], *rows[:_MOST_FIGURES]])
    if texts:
        show("\n" + "\n".join(texts[:_MOST_FIGURES]))
    if max(len(rows), len(texts)) > _MOST_FIGURES:
        show("More figures: see results.json.")
