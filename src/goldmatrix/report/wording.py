"""The words that every report shares."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from goldmatrix.cell import LIBRARIES
from goldmatrix.results import STACK_SUITE, CaseResult, CellResult, Results, Verdict
from goldmatrix.sentences import counted as counted
from goldmatrix.sentences import some as some

_TITLES = {
    **LIBRARIES,
    "blas": "BLAS",
    "onednn": "oneDNN",
    "gpu": "GPU",
    "cpu": "CPU",
}
# Control characters, which could move a terminal's cursor, and all that XML can't hold.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def tally(counts: Mapping[Any, int], words: object = Verdict) -> str:
    """In the order of ``words``, a Literal."""
    return ", ".join(f"{counts[word]:,} {word}" for word in get_args(words) if counts.get(word))


def size(count: int) -> str:
    unit, name = next(((u, n) for u, n in ((1e9, "GB"), (1e6, "MB")) if count >= u), (1e3, "kB"))
    return f"{count / unit:,.1f} {name}"


def heading(cell: CellResult, case: CaseResult, among: Sequence[CellResult] = ()) -> str:
    return f"{case.verdict.upper()} {case.id}  {cell_title(cell, among)}"


def cell_title(cell: CellResult, among: Sequence[CellResult] = ()) -> str:
    axes = cell.axes
    origin = (
        f"source {axes.get('source', '')}".strip() if axes.get("build") == "source" else axes.get("image")
    )
    release = f"torch {axes['torch']}" + f" ({origin})" * bool(origin) if "torch" in axes else ""
    cuda = f"CUDA {axes['cuda']}" if "cuda" in axes else ""
    precision = cell.fingerprint.get("precision") or axes.get("precision")
    hardware = "emulated " * cell.emulated + (axes.get("gpu") or axes.get("cpu", ""))
    # Cells with the same axes differ in their runner or their interpreter, which only the id tells.
    has_twin = any(other is not cell and (other.axes, other.node) == (axes, cell.node) for other in among)
    return " · ".join(filter(None, [hardware, release, cuda, precision, cell.id if has_twin else cell.node]))


def moves(changes: Mapping[str, tuple[str, str]]) -> str:
    return "; ".join(f"{title(key)} {old or 'none'} → {new or 'none'}" for key, (old, new) in changes.items())


def title(key: str) -> str:
    return _TITLES.get(key, key)


def details(results: Results, cell: CellResult, case: CaseResult, run: str) -> list[str]:
    """All that a user needs below the heading of a case that failed. ``run`` is the run's folder."""
    return [*findings(case), f"Next: {next_command(results, cell, case, run)}"]


def findings(case: CaseResult) -> list[str]:
    changed = [f"Changed since the golden: {moves(case.changed)}"] * bool(case.changed)
    return [*case.reason.splitlines(), *case.notes, *changed]


def next_command(results: Results, cell: CellResult, case: CaseResult, run: str) -> str:
    suite = ["--suite", results.suites.get(case.suite, case.suite)]
    selection = [*cell.rerun, *suite, "-k", case.id]
    if case.suite == STACK_SUITE:
        command = ["run", *cell.rerun]
    elif case.ended == "gone":  # only a run of the whole suite notices that
        chosen = suite if case.suite in results.suites else []
        command = ["update-golden", *cell.rerun, *chosen, "--reason", "WHY"]
    elif case.verdict == "stale":
        command = ["update-golden", *selection, "--reason", "WHY"]
    elif case.verdict in ("failed", "inconclusive") and case.produced:
        command = ["explain", run, case.id, *["--cell", cell.id] * (len(results.cells) > 1)]
    elif case.verdict in ("failed", "error"):
        command = ["run", *selection]
    else:
        command = ["update-golden", *selection]
    return f"goldmatrix {shlex.join(command)}"
