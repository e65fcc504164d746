"""The options of ``explain``, ``compare``, ``history`` and ``bisect``."""

from collections.abc import Sequence
from pathlib import Path

from goldmatrix.core.options import Keywords, ProjectOptions, options_class
from goldmatrix.run.options import RunOptions


@options_class
class ExplainOptions(ProjectOptions):
    run: Path
    case: str
    cell: Sequence[str] = ()
    runtime: str | None = None
    timeout: float | None = None


@options_class
class CompareOptions(ProjectOptions, Keywords):
    a: Path
    b: Path
    cell: Sequence[str] = ()
    precision: Sequence[str] = ()
    rtol: float | None = None
    atol: float | None = None


@options_class
class HistoryOptions(ProjectOptions, Keywords):
    runs: Sequence[Path] = ()
    add: bool = False
    since: str = ""
    cell: Sequence[str] = ()
    html: Path | None = None
    json: bool = False


@options_class
class BisectOptions(RunOptions):
    commit: str = ""
    tries: int | None = None
