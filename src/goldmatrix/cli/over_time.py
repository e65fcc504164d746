"""The commands that say when a case began to fail: ``history`` and ``bisect``."""

from pathlib import Path

import typer

from goldmatrix.cli.options import (
    BUILDS,
    CASES,
    HISTORY,
    JSON,
    MATRIX,
    MODE,
    PASSING,
    PLACES,
    REFERENCES,
    REVIEWING,
    RUNTIME,
    STRICTNESS,
    command,
)
from goldmatrix.core.errors import UnavailableError, UsageError
from goldmatrix.diagnose.options import BisectOptions, HistoryOptions

_MOST_ITEMS = 50


def add_commands(app: typer.Typer) -> None:
    command(app, "history", REVIEWING, HISTORY, MATRIX, JSON)(history)
    command(app, "bisect", BUILDS, MODE, CASES, RUNTIME, REFERENCES, PASSING, PLACES, STRICTNESS)(bisect)


def bisect(options: BisectOptions) -> None:
    """Find the build at which a verdict changes.

    Exit codes: 0 found, 1 both ends agree, 3 builds that could not be judged hide the place.
    """
    from goldmatrix.diagnose.bisect import command as search
    from goldmatrix.report.bisection import show_bisection
    from goldmatrix.report.files import make_reports

    raise typer.Exit(show_bisection(search.bisect(options, make_reports)))


def history(options: HistoryOptions) -> None:
    """Say what fails since when, and what is flaky."""
    problems = _add(options) if options.add else _review(options)
    raise typer.Exit(UnavailableError.exit_code if problems else 0)


def _add(options: HistoryOptions) -> list[str]:
    from goldmatrix.core.console import show
    from goldmatrix.core.sentences import counted
    from goldmatrix.diagnose.history import add_runs

    if extra := options.arguments("since", "cell", "keyword", "html", "json"):
        raise UsageError(f"{extra[0]} doesn't go with --add, which adds whole runs.")
    count, place, problems = add_runs(options)
    show("\n".join([*problems, f"Added {counted(count, 'run')} to {place}."]))
    return problems


def _review(options: HistoryOptions) -> list[str]:
    from goldmatrix.core.console import show
    from goldmatrix.core.files import short_path
    from goldmatrix.diagnose.history import review
    from goldmatrix.report.history import show_history
    from goldmatrix.report.html.history import write_history_page

    found = review(options)
    if options.json:
        print(found.findings.model_dump_json(indent=1))
    else:
        show_history(found.findings, _MOST_ITEMS)
    if options.html or not options.json:
        page = options.html or Path(short_path(found.root / "runs" / "history.html"))
        write_history_page(found, page)
        show(f"\nPage: {page}", stderr=options.json)
    return found.findings.problems
