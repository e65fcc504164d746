"""Prints what ``bisect`` found."""

from collections.abc import Iterator
from pathlib import Path

from goldmatrix.core.cell import changes
from goldmatrix.core.console import COLOURS, show, show_table
from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.files import short_path
from goldmatrix.core.results import Results
from goldmatrix.core.sentences import counted, moves, some
from goldmatrix.diagnose.bisect.command import Bisection
from goldmatrix.diagnose.bisect.evidence import WORDS, Change, Trial
from goldmatrix.history.summary import stack_of
from goldmatrix.report.wording import findings

_MOST_LINES = 4


def show_bisection(found: Bisection) -> int:
    """Returns the exit code."""
    answer, titles = found.answer, [build.title for build in found.builds]
    show()
    show_table([["build", "runs", "result"], *map(list, _rows(found))])
    for build, why in sorted(answer.skipped.items()):
        show(f"\nSkipped {titles[build]}: {why}")
    for other in answer.others:
        show(f"\nNot followed: {some(other.cases)}. {_from_to(other)} Search for that with -k.")
    show()
    first, last = titles[answer.before], titles[answer.after]
    if answer.kind == "no change":
        show(f"NOT FOUND: no case changes its verdict from {first} to {last}.", COLOURS["failed"])
        show("--suite ops has more cases for each operator. If a case fails only now and then, give --tries.")
        return 1
    if answer.kind == "ends unjudged":
        show("NOT FOUND: the ends can't be compared.", COLOURS["incomplete"])
        if answer.before != answer.after and not answer.skipped.keys() & {answer.before, answer.after}:
            show(f"No case that both {first} and {last} judged has another verdict there.")
    elif answer.kind == "too rare":
        show(
            "NOT FOUND: the case fails too rarely to tell a good build from a bad one.", COLOURS["incomplete"]
        )
        show(f"To go on all the same, add --resume --tries {answer.runs_to_pass}.")
    else:
        _show_place(found)
    return 0 if answer.kind == "found" else UnavailableError.exit_code


def _from_to(change: Change) -> str:
    return f"It {WORDS[change.before]} at the first end, and {WORDS[change.after]} at the last."


def _rows(found: Bisection) -> Iterator[tuple[str, str, str]]:
    change = found.answer.change
    for build, trials in sorted(found.trials.items()):
        cases = change.cases if change else {case for trial in trials for case in trial.states}
        states = [{trial.states[case] for case in cases if case in trial.states} for trial in trials]
        worst = next((state for state in WORDS if any(state in own for own in states)), None)
        count = sum(worst in own for own in states)
        result = WORDS[worst] + (f" in {count}" if count < len(trials) else "") if worst else ""
        yield (
            found.builds[build].title,
            str(len(trials)),
            "skipped" if build in found.answer.skipped else result,
        )


def _show_place(found: Bisection) -> None:
    answer, change = found.answer, found.answer.change
    assert change is not None
    bad, good = change.bad_and_good(answer.before, answer.after)
    runs = {build: _telling_run(found, build, change) for build in (answer.before, answer.after)}
    results = {build: Results.load(folder) for build, (_, folder) in runs.items()}
    here = sorted({case for trial in found.trials[bad] for case in change.shows_in(trial)})
    first = change.shows_in(runs[bad][0])[0]
    shown = next(case for case in results[bad].cells[0].cases if case.id == first)
    show(f"{shown.id} on {found.builds[bad].title}:")
    show("\n".join(f"  {line}" for line in "\n".join(findings(shown)).splitlines()[:_MOST_LINES]))
    show(f"  Its run: {short_path(runs[bad][1])}\n")
    if elsewhere := [case for case in change.cases if case not in here]:
        show(f"These change at another build: {some(elsewhere)}. Search for that with -k.")
    if blips := sum(bool(change.shows_in(trial)) for trial in found.trials[good]):
        show(f"{found.builds[good].title} failed too, but only in {blips} of {len(found.trials[good])} runs.")
    if answer.runs_to_pass > 1:
        show(f"A build counted as good only after {counted(answer.runs_to_pass, 'run')}.")
    if between := [build.title for build in found.builds[answer.before + 1 : answer.after]]:
        show(f"NARROWED: {some(here)}", COLOURS["incomplete"])
        show(f"  The change is at any of {len(between) + 1} builds, since it skipped {some(between, 8)}.")
    else:
        show(f"FOUND: {some(here)}", COLOURS["passed"])
    show(f"  last that {WORDS[change.before]}: {found.builds[answer.before].title}")
    show(f"  first that {WORDS[change.after]}: {found.builds[answer.after].title}")
    stacks = (stack_of(own, own.cells[0]) for own in results.values())
    show(f"  changed: {moves(changes(*stacks)) or 'nothing that a run records'}")


def _telling_run(found: Bisection, build: int, change: Change) -> tuple[Trial, Path]:
    """The first one that shows the bad state, or else the first that gave verdicts."""
    runs = zip(found.trials[build], found.folders[build], strict=True)
    return max(runs, key=lambda run: (bool(change.shows_in(run[0])), bool(run[0].states)))
