"""The options of ``update-golden`` and of the ``golden`` commands."""

from collections.abc import Sequence
from pathlib import Path

from goldmatrix.core.options import Keywords, ProjectOptions, options_class
from goldmatrix.run.options import RunOptions


@options_class
class UpdateOptions(RunOptions):
    from_run: Path | None = None
    reason: str = ""
    by: str = ""
    dry_run: bool = False


@options_class
class LockOptions(ProjectOptions, Keywords):
    target: Sequence[str] = ()
    suite: Sequence[str] = ()
    json: bool = False


@options_class
class DiffOptions(LockOptions):
    revisions: Sequence[str] = ()


@options_class
class BundleOptions(LockOptions):
    bundle: Path
    replace: bool = False


@options_class
class GcOptions(ProjectOptions):
    grace: float = 30
    delete: bool = False
    not_shared: bool = False
    json: bool = False
