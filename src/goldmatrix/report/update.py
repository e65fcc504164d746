"""Prints what ``update-golden`` did."""

from collections import Counter
from collections.abc import Sequence

from goldmatrix.core.console import show, show_table
from goldmatrix.core.sentences import OWN_REFERENCE, counted, some, tally
from goldmatrix.goldens.recorder import Action, Change
from goldmatrix.goldens.update import Update
from goldmatrix.report.terminal import show_not_run
from goldmatrix.report.wording import what_to_commit

_MOST_LISTED = {"added": 10, "accepted": 10, "replaced": 100, "dropped": 100, "known": 10, "refused": 100}


def show_update(done: Update, store: str, *, dry_run: bool) -> None:
    show_not_run(cell for cell in done.results.cells if not cell.complete)
    _show_changes(done.changes)
    if not done.locks:
        show("\nNo lock changed.")
    elif dry_run:
        show(
            "\n  ".join(
                ["\nA dry run: nothing was written. These locks would change:", *map(str, done.locks)]
            )
        )
    else:
        show(f"\n{what_to_commit(done.locks, store)}")


def _show_changes(changes: Sequence[Change]) -> None:
    for action, most in _MOST_LISTED.items():
        alike = [change for change in changes if change.action == action]
        if alike:
            show()
        for change in alike[:most]:
            show(
                f"{action.upper()} {change.case}  {change.target}", "bold red" if action == "refused" else ""
            )
            if change.reason:
                show("\n".join(f"  {line}" for line in change.reason.splitlines()))
        if len(alike) > most:
            show(f"... and {counted(len(alike) - most, 'more case')} {action}")
    if self_judged := [change.case for change in changes if change.is_self_judged]:
        show(f"\nNote: {OWN_REFERENCE}\n  {some(self_judged)}")
    counts: dict[tuple[str, str], Counter[Action]] = {}
    for change in changes:
        counts.setdefault((change.cell, change.target), Counter())[change.action] += 1
    rows = [[*names, tally(count, Action)] for names, count in counts.items()]
    if rows:
        show()
        show_table([["cell", "target", "goldens"], *rows])
