"""The options of ``explain`` and ``compare``."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from goldmatrix.core.options import Keywords, ProjectOptions


@dataclass(frozen=True, kw_only=True)
class ExplainOptions(ProjectOptions):
    run: Path
    case: str
    cell: Sequence[str] = ()
    runtime: str | None = None
    timeout: float | None = None


@dataclass(frozen=True, kw_only=True)
class CompareOptions(ProjectOptions, Keywords):
    a: Path
    b: Path
    cell: Sequence[str] = ()
    precision: Sequence[str] = ()
    rtol: float | None = None
    atol: float | None = None
