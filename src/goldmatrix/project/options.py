"""The options of the commands that choose a project's cells."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from goldmatrix.core.options import SELECTORS, ProjectOptions, Selectors, listed, options_class, pairs_of


@options_class
class CellOptions(Selectors, ProjectOptions):
    """Which cells, and where they run."""

    emulate: bool = False
    python: Sequence[str] = ()
    module: Sequence[str] = ()
    device: Sequence[str] = ()
    imports: Sequence[str] = ()
    runtime: str | None = None
    threads: int | None = None
    here: bool = False

    def places(self) -> list[str]:
        """The arguments that another command needs to work on the same project, in the same way."""
        passed = ["--pass-env", ",".join(self.pass_env)] if self.pass_env else []
        return [*self.arguments("matrix", "golden", "store", "runtime", "threads"), *passed]


@options_class
class PlanOptions(Selectors, ProjectOptions):
    json: bool = False


@options_class
class ImageOptions(CellOptions):
    rebuild: bool = False
    no_pull: bool = False
    json: bool = False


def options_of_rerun(rerun: Sequence[str], own: ProjectOptions, runtime: str | None = None) -> CellOptions:
    """Selects a cell of an earlier run on this machine. ``own`` and ``runtime`` win over what it had."""
    pairs = pairs_of(rerun)
    given = {flag.removeprefix("--"): value for flag, value in pairs}
    names = (*SELECTORS, "runner", "python", "module", "device")
    lists: dict[str, Any] = {name: [given[name]] for name in names if name in given}
    paths = {name: Path(given[name]) for name in ("matrix", "golden") if name in given}
    return CellOptions(
        **lists,
        imports=[value for flag, value in pairs if flag == "--import"],
        matrix=own.matrix or paths.get("matrix"),
        golden=own.golden or paths.get("golden"),
        store=own.store or given.get("store"),
        runtime=runtime or given.get("runtime"),
        threads=int(given["threads"]) if given.get("threads", "").isdecimal() else None,
        pass_env=[*own.pass_env, *(listed([given["pass-env"]]) if "pass-env" in given else ())],
        emulate="--emulate" in rerun,
        here=True,
    )
