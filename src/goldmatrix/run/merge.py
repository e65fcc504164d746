"""``goldmatrix report``: merges several runs into one."""

import json
import os
from collections import Counter
from pathlib import Path

from goldmatrix import __version__
from goldmatrix.core.cell import AXES
from goldmatrix.core.errors import UsageError
from goldmatrix.core.files import read_text
from goldmatrix.core.results import FILE_NAME, CellResult, Gates, Results, new_id, now
from goldmatrix.judge.blame import blame
from goldmatrix.matrix import Tables, find_matrix
from goldmatrix.project.places import find_history, require_history
from goldmatrix.run import run_folder
from goldmatrix.run.history_stage import consult_history
from goldmatrix.run.options import MergeOptions
from goldmatrix.run.shards import joined

_RUN_TWICE = (
    "Several of these runs judged the same cases, and one that failed in any has failed here. "
    "'goldmatrix history RUN...' shows what changed between them."
)


def merge_runs(options: MergeOptions, make_reports: run_folder.ReportMaker) -> tuple[Results, Path]:
    """Returns the results and the folder of the merged run."""
    matrix = find_matrix(options.matrix)
    history = find_history(options, matrix)
    if options.add_to_history:
        require_history(history)
    expected = _expected(options.expect) if options.expect else []
    runs, damage = [], []
    for path in (path for given in options.runs for path in run_folder.runs_in(given, bool(expected))):
        try:
            runs.append(run_folder.load(path))
        except UsageError as error:
            if not (expected and (path / FILE_NAME).exists()):
                raise
            damage.append(CellResult(id=path.name, reason=str(error)))  # the others still get their report
    if options.out and any(folder.resolve().is_relative_to(options.out.resolve()) for _, folder in runs):
        raise UsageError(f"--out {options.out} holds a run that is to be merged. Choose another.")
    parts = [results for results, _ in runs]
    gates = Gates(**{name: any(getattr(p.gates, name) for p in parts) for name in Gates.model_fields})
    pieces: dict[str, list[CellResult]] = {cell.id: [] for cell in expected}
    for cell in [cell for part in parts for cell in part.cells] + damage:
        pieces.setdefault(cell.id, []).append(cell)
    missing = {cell.id: [cell] for cell in expected}
    cells = [joined(found or missing[cell_id], gates) for cell_id, found in pieces.items()]
    for cell in (cell for cell in cells if _is_run_twice(pieces[cell.id])):
        cell.notes.append(_RUN_TWICE)
    names = Counter(cell.name for cell in cells)
    for cell in (cell for cell in cells if names[cell.name] > 1):
        cell.name = ""  # reports then use its id, which is unique
    merged = Results(
        goldmatrix=__version__,
        id=new_id(),
        parts=list(dict.fromkeys(i for part in parts for i in part.parts or [part.identity])),
        commit=max(parts, key=lambda part: part.started).commit if parts else "",
        ci_job=os.environ.get("CI_JOB_URL", ""),
        started=min((part.started for part in parts), default=now()),
        finished=now(),
        seconds=sum(part.seconds for part in parts),
        gates=gates,
        suites={name: path for part in parts for name, path in part.suites.items()},
        cells=cells,
        not_selected={i: why for part in parts for i, why in part.not_selected.items() if i not in pieces},
        blame=blame(cells, matrix.tables if matrix else Tables()),
        odd_nodes=[odd for part in parts for odd in part.odd_nodes],
        downloaded_bytes=sum(part.downloaded_bytes for part in parts),
    )
    with run_folder.claim(options.out, Path()) as folder:
        for _, source in runs:
            run_folder.take_tensors(source, folder)
        run_folder.save(merged, folder, make_reports)
        if history:
            merged.history = consult_history(history, merged, folder, add=options.add_to_history)
            run_folder.save(merged, folder, make_reports)
    return merged, folder


def _is_run_twice(pieces: list[CellResult]) -> bool:
    ids = [case.id for piece in pieces if not piece.shard for case in piece.cases]
    return len(set(ids)) < len(ids)


def _expected(path: Path) -> list[CellResult]:
    reason = "it was planned, but its job left no result"
    try:
        planned = json.loads(read_text(path, 256 << 20))["cells"]
        cells = [
            CellResult(id=c["id"], axes={k: v for k, v in c.items() if k in AXES}, reason=reason)
            for c in planned
        ]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        cells = []
    if not cells:
        raise UsageError(
            f"{path}: --expect takes what 'goldmatrix plan --json' prints, with at least one cell."
        )
    return cells
