"""report.md: one page for a merge request or a pull request."""

import re
from collections.abc import Iterator, Sequence

from goldmatrix.core.results import Results
from goldmatrix.core.sentences import counted, printable, some
from goldmatrix.report import summary, wording
from goldmatrix.report.audit import audit_sections
from goldmatrix.report.build_verdict import build_verdicts
from goldmatrix.report.failure_groups import failure_groups
from goldmatrix.report.history import history_headline, history_items
from goldmatrix.report.repeats import odd_gpus, repeats_summary
from goldmatrix.report.stack import stack_facts
from goldmatrix.report.wording import details

_MOST_CELLS, _MOST_FAILURES, _MOST_NOTES, _MOST_LINES = 25, 5, 5, 10
_MOST_VERDICTS, _MOST_FAULTS = 9, 100
_ORDER = ("failed", "not run", "incomplete", "passed")


def as_markdown(results: Results, run: str) -> str:
    """``run`` is the run's folder."""
    return "\n\n".join(_blocks(results, run)) + "\n"


def _blocks(results: Results, run: str) -> Iterator[str]:
    yield f"## goldmatrix: {summary.headline(results)}"
    if any(cell.emulated for cell in results.cells):
        yield f"**{summary.EMULATED}**"
    if results.history:
        yield f"**{_text(history_headline(results.history))}**"
        yield from (
            _fenced(title, *lines) for _, title, lines in history_items(results.history, _MOST_FAILURES)
        )
    heading, *rows = summary.cell_rows(results)
    yield _table(heading, sorted(rows, key=lambda row: _ORDER.index(row[-1]))[:_MOST_CELLS])
    yield from _more(len(rows) - _MOST_CELLS, "cell")

    gpus = odd_gpus(results)
    yield from (_fenced(title, *lines) for _, title, lines in gpus[:_MOST_CELLS])
    yield from _more(len(gpus) - _MOST_CELLS, "device")
    yield from (_fenced(sentence, *lines) for sentence, lines in repeats_summary(results))

    verdicts = [*build_verdicts(results), *audit_sections(results)]
    yield from (_fenced(sentence, *lines, most=_MOST_FAULTS) for sentence, lines in verdicts[:_MOST_VERDICTS])
    yield from _more(len(verdicts) - _MOST_VERDICTS, "remark")

    failures = failure_groups(results)
    for cell, case, group in failures[:_MOST_FAILURES]:
        yield _fenced(wording.heading(cell, case, results.cells, group), *details(results, cell, case, run))
    yield from _more(len(failures) - _MOST_FAILURES, "failure")
    remarks = [
        *((sentence, some(cases)) for sentence, cases in summary.culprits(results)),
        *summary.not_run(results.cells),
        *((note, some(subjects)) for note, subjects in summary.notes(results).items()),
    ]
    yield from (_fenced(first, *rest.splitlines()) for first, rest in remarks[:_MOST_NOTES])
    yield from _more(len(remarks) - _MOST_NOTES, "note")
    if results.not_selected:
        yield _fenced(summary.not_selected(results.not_selected))

    if len(results.cells) <= 3:
        for cell in results.cells:
            if facts := stack_facts(cell):
                yield _table(["cell", cell.title], [list(row) for row in facts.items()])
    yield f"goldmatrix {_text(results.goldmatrix)}, {_text(results.started)}, {results.seconds:.0f} s"


def _more(count: int, noun: str) -> list[str]:
    return [f"{counted(count, f'more {noun}')}: see report.html."] if count > 0 else []


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [" | ".join(map(_text, row)) for row in (heading, *rows)]
    return "\n".join(f"| {line} |" for line in (lines[0], " | ".join(["---"] * len(heading)), *lines[1:]))


def _text(text: str) -> str:
    """Quotes text so that it can't become markup, a link, a mention or a reference to an issue."""
    plain = " ".join(printable(text).split())
    if re.fullmatch(r"[A-Za-z0-9 ,;:%.+()-]*", plain):
        return plain
    ticks = "`" * (_longest_ticks(plain) + 1)
    padding = " " if "`" in plain else ""
    return f"{ticks}{padding}{plain}{padding}{ticks}".replace("|", r"\|")


def _fenced(first: str, *rest: str, most: int = _MOST_LINES) -> str:
    rest = rest if len(rest) <= most else (*rest[: most - 2], "...", rest[-1])
    text = printable("\n".join([first[:500], *(f"  {line[:500]}" for line in rest)]))
    fence = "`" * max(3, _longest_ticks(text) + 1)
    return f"{fence}text\n{text}\n{fence}"


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
