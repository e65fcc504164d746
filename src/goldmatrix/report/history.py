"""The wording of what a history shows, for the terminal and for every report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from goldmatrix.core.cell import Changes
from goldmatrix.core.console import COLOURS, show
from goldmatrix.core.files import short_path
from goldmatrix.core.findings import BadNode, Creep, Failure, Findings, Fix, Flaky, RunOfCell
from goldmatrix.core.sentences import counted, moves, some

_STYLES = {"failed": COLOURS["failed"], "unrun": COLOURS["incomplete"], "passed": COLOURS["passed"]}


class Item(NamedTuple):
    status: str  # as of a cell, for its colour
    title: str
    lines: list[str]


def when(started: str) -> str:
    return started[:16].replace("T", " ")


def where(folder: str) -> str:
    return folder if "://" in folder else short_path(Path(folder))


def history_headline(found: Findings) -> str:
    """It counts a case once for each cell."""
    counts = {
        "new": sum(len(failure.cases) for failure in found.failing if failure.is_new),
        "still failing": sum(len(failure.cases) for failure in found.failing if not failure.is_new),
        "fixed": sum(len(fix.failure.cases) for fix in found.fixed if not fix.is_known),
        "now known": sum(len(fix.failure.cases) for fix in found.fixed if fix.is_known),
        "flaky": sum(len(flaky.cases) for flaky in found.flaky),
        "creeping": len(found.creeping),
    }
    parts = [f"{count:,} {word}" for word, count in counts.items() if count]
    parts += [counted(len(found.bad_nodes), "bad node")] if found.bad_nodes else []
    if not found.runs:
        return "History: not read"
    span = f"{counted(found.runs, 'run')} from {when(found.first)} to {when(found.last)} UTC"
    return f"History: {', '.join(parts) or 'nothing fails'} ({span})"


def history_items(found: Findings, most: int) -> list[Item]:
    """At most ``most`` of each kind, so that old failures can't crowd out the rest."""
    kinds = {
        "new failure": new_items(found),
        "older failure": list(_failures([f for f in found.failing if not f.is_new], "STILL FAILING")),
        "fix": list(_fixes(found.fixed)),
        "bad node": list(map(_bad_node, found.bad_nodes)),
        "flaky case": list(map(_flaky, found.flaky)),
        "creeping margin": list(map(_creep, found.creeping)),
        "problem": [Item("unrun", problem, []) for problem in found.problems],
    }
    items = []
    for noun, own in kinds.items():
        items += own[:most]
        if len(own) > most:
            more = counted(len(own) - most, f"more {noun}").replace("fixs", "fixes")
            items.append(Item("", f"{more}: see 'goldmatrix history --json'.", []))
    if idle := found.not_run_lately:
        title = (
            f"Left out, since no run has judged them lately: {counted(sum(idle.values()), 'failing case')}"
        )
        items.append(Item("", title, [f"in {some(list(idle))}"]))
    return items


def new_items(found: Findings) -> list[Item]:
    return list(_failures([failure for failure in found.failing if failure.is_new], "NEW"))


def show_history(found: Findings, most: int) -> None:
    show(history_headline(found), "bold")
    for status, title, lines in history_items(found, most):
        show(f"\n{title}", _STYLES.get(status, ""))
        for line in lines:
            show(f"  {line}")


def _alike(failure: Failure) -> tuple[object, ...]:
    """Cells that differ only in their nodes share an item."""
    runs = (run and run.id for run in (failure.last_good, failure.first_bad, failure.last_bad))
    return *runs, failure.verdict, moves(but_node(failure.changed)), *failure.cases


def but_node(changed: Changes) -> Changes:
    return {name: pair for name, pair in changed.items() if name != "node"}


def _failures(failures: Iterable[Failure], word: str) -> Iterator[Item]:
    groups = defaultdict(list)
    for failure in failures:
        groups[_alike(failure)].append(failure)
    for first, *others in groups.values():
        lines = [f"{first.verdict}: {first.reason}" if first.reason else first.verdict]
        yield Item("failed", _title(word, [first, *others]), [*lines, *_onset(first, alone=not others)])


def _title(word: str, group: Sequence[Failure]) -> str:
    return f"{word} {some(group[0].cases)}  in {some([failure.cell for failure in group])}"


def _onset(failure: Failure, *, alone: bool) -> Iterator[str]:
    yield f"last good: {_run(failure.last_good) if failure.last_good else 'none in this history'}"
    yield f"first bad: {_run(failure.first_bad)}"
    if failure.bad_runs > 1:
        yield f"last bad:  {_run(failure.last_bad)}, after {counted(failure.bad_runs - 1, 'other bad run')}"
    if failure.last_good:
        yield _changed(failure.changed, alone=alone)


def _changed(changed: Changes, *, alone: bool) -> str:
    if shown := changed if alone else but_node(changed):
        return f"changed:   {moves(shown)}"
    return f"changed:   {'only the node' if changed else 'nothing that a run records'}"


def _run(run: RunOfCell) -> str:
    return f"{when(run.started)}, run {run.id}, {where(run.folder)}"


def _fixes(fixes: Iterable[Fix]) -> Iterator[Item]:
    groups = defaultdict(list)
    for fix in fixes:
        groups[fix.is_known, fix.first_good.id, moves(but_node(fix.changed)), _alike(fix.failure)].append(fix)
    for group in groups.values():
        fix, failure = group[0], group[0].failure
        title = _title("NOW A KNOWN ISSUE" if fix.is_known else "FIXED", [own.failure for own in group])
        lines = [
            f"last bad:  {_run(failure.last_bad)}",
            f"since:     {_run(fix.first_good)}",
            _changed(fix.changed, alone=len(group) == 1),
            f"It had failed in {counted(failure.bad_runs, 'run')}, from {when(failure.first_bad.started)}.",
        ]
        yield Item("unrun" if fix.is_known else "passed", title, lines)


def _flaky(flaky: Flaky) -> Item:
    nodes = f", {'only ' if len(flaky.nodes) == 1 else ''}on {some(flaky.nodes)}" if flaky.nodes else ""
    lines = [
        f"failed in {flaky.bad_runs} of the last {flaky.runs} runs{nodes}",
        f"last bad:  {_run(flaky.last_bad)}",
    ]
    return Item("unrun", f"FLAKY {some(flaky.cases)}  in {flaky.cell}", lines)


def _bad_node(node: BadNode) -> Item:
    cases = sorted({case for cases in node.cases.values() for case in cases})
    lines = [
        f"{node.bad_runs} of its last {node.runs} runs failed cases that pass on other nodes",
        f"{some(cases)}  in {some(list(node.cases))}",
        f"first bad: {_run(node.first_bad)}",
        f"last bad:  {_run(node.last_bad)}",
    ]
    unlike = [f"from a good node to it: {moves(node.changed)}"] if node.changed else []
    return Item("failed", f"BAD NODE {node.node}", [*lines, *unlike])


def _creep(creep: Creep) -> Item:
    rise = f"from {creep.margin_then:.0%} to {creep.margin:.0%} of its limit"
    line = f"its error rose {rise}, since {when(creep.since)}"
    return Item("unrun", f"CREEPING {creep.case}  in {creep.cell}", [line])
