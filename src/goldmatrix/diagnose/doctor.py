"""``doctor``: says which cells this machine can run, why not the rest, and which variables are withheld."""

import contextlib
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from goldmatrix import __version__
from goldmatrix.core.cell import ENGINES
from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.files import cache_folder
from goldmatrix.core.results import Results
from goldmatrix.matrix import Selector
from goldmatrix.portable.secrets import withheld
from goldmatrix.project.options import CellOptions
from goldmatrix.project.project import Project
from goldmatrix.project.selection import assign
from goldmatrix.runners.batch import has_scheduler
from goldmatrix.store import REFERENCE, Locks


@dataclass(frozen=True)
class Diagnosis:
    facts: dict[str, str]
    cells: dict[str, list[str]]  # by why they can't run; those that can are under ""
    submitted: dict[str, list[str]]  # by their Slurm runner


def diagnose(project: Project, options: CellOptions) -> Diagnosis:
    host = project.local.host
    targets = sorted({target for target, _ in Locks(project.golden).names()} - {REFERENCE})
    try:
        project.archive.store.check()
        store = f"{project.archive.store} can be read"
    except UnavailableError as error:
        store = str(error)
    facts = {
        "goldmatrix": f"{__version__}, on Python {platform.python_version()}",
        "CPU": f"{platform.machine()}: {', '.join(host.cpus)}",
        "GPU": host.about_gpus,
        **{name: _about_engine(project, name) for name in ENGINES},
        "slurm": "found" if has_scheduler() else "sbatch is not on PATH",
        "matrix": str(project.matrix.document.path)
        if project.matrix
        else "none; 'goldmatrix init' starts one",
        "suites": ", ".join(sorted(project.named_suites())),
        "goldens": f"{project.golden}: {', '.join(targets) or 'none yet'}",
        "store": store,
        "cache": str(cache_folder()),
        "withheld": ", ".join(_withheld(project)) or "no variable",
    }
    cells: dict[str, list[str]] = {"": []} if project.matrix else {}
    submitted: dict[str, list[str]] = {}
    for cell in project.matrix.plan(Selector()).cells if project.matrix else []:
        if (assignment := assign(project, options, cell)).is_submitted:
            submitted.setdefault(assignment.runner_name, []).append(cell.id)
        else:
            cells.setdefault(assignment.obstacle, []).append(cell.id)
    return Diagnosis(facts, cells, submitted)


def withheld_note(project: Project, results: Results) -> str:
    """Names the withheld variables that a suite or a verdict mentions. After an error, it names all."""
    names = _withheld(project)
    if not names or results.interrupted:
        return ""
    cases = [case for cell in results.cells for case in cell.cases]
    texts = {cell.reason for cell in results.cells} | {case.reason for case in cases}
    named = project.named_suites()
    for suite in results.suites.values():
        with contextlib.suppress(OSError):  # it may have been moved during the run
            texts.add(named.get(suite, Path(suite)).read_text("utf-8", "replace"))
    words = set(re.findall(r"\w+", "\n".join(texts)))
    shown = [name for name in names if name in words]
    if not shown and any(case.verdict == "error" for case in cases):
        shown = names
    if not shown:
        return ""
    return (
        f"Withheld from the cases, as possible secrets: {', '.join(shown)}. "
        "To pass one, add --pass-env NAME, or list it under worker.pass_env in matrix.yaml."
    )


def _withheld(project: Project) -> list[str]:
    return withheld(os.environ, [*project.local.passed, *project.local.worker.env])


def _about_engine(project: Project, name: str) -> str:
    try:
        project.provisioner.engine(name)
    except UnavailableError as error:
        return str(error)
    return "found"
