"""What the cells of one run share."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from goldmatrix.core.results import Gates, Results
from goldmatrix.project.project import Project
from goldmatrix.run.options import RunOptions
from goldmatrix.run.references import References
from goldmatrix.runtimes import Interpreter
from goldmatrix.store import Locks


@dataclass
class RunContext:
    project: Project
    options: RunOptions
    suites: Mapping[str, Path]
    folder: Path
    locks: Locks
    gates: Gates
    references: References
    baseline: Results | Interpreter | None = None
    # Cells that run at once take turns at the work that fills the CPUs or uses the store.
    turn: threading.Lock = field(default_factory=threading.Lock)
