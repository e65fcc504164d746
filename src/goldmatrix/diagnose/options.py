"""The options of ``explain`` and ``compare``."""

from collections.abc import Sequence
from pathlib import Path

from goldmatrix.core.options import Keywords, ProjectOptions, options_class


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
