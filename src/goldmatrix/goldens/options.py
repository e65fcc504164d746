"""The options of ``update-golden`` and of the ``golden`` commands."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from goldmatrix.core.options import Keywords, ProjectOptions
from goldmatrix.run.options import RunOptions


@dataclass(frozen=True, kw_only=True)
class UpdateOptions(RunOptions):
    from_run: Path | None = None
    reason: str = ""
    by: str = ""
    dry_run: bool = False


@dataclass(frozen=True, kw_only=True)
class LockOptions(ProjectOptions, Keywords):
    target: Sequence[str] = ()
    suite: Sequence[str] = ()
    json: bool = False


@dataclass(frozen=True, kw_only=True)
class DiffOptions(LockOptions):
    revisions: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class BundleOptions(LockOptions):
    bundle: Path
    replace: bool = False


@dataclass(frozen=True, kw_only=True)
class GcOptions(ProjectOptions):
    grace: float = 30
    delete: bool = False
    not_shared: bool = False
    json: bool = False
