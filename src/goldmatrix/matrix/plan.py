"""A matrix.yaml: its cells, the ones that a command selects, and the runners that take them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from goldmatrix.core import yamlfile
from goldmatrix.core.cell import Cell
from goldmatrix.core.errors import UsageError, suggest
from goldmatrix.core.files import MATRIX_FILES
from goldmatrix.matrix.expansion import Expansion
from goldmatrix.matrix.resolve import Resolved
from goldmatrix.matrix.runner import Runner
from goldmatrix.matrix.schema import MatrixFile
from goldmatrix.matrix.select import Selector
from goldmatrix.matrix.tables import Tables
from goldmatrix.matrix.variant import VARIANT_FILE, Variant

# A cell that is sent to several runners is copied for each of them, with the id CELL+RUNNER.
_ON_RUNNER = "+"


@dataclass(frozen=True)
class Plan:
    cells: list[Cell]
    dropped: list[Resolved]


class Listed(NamedTuple):
    cell: Cell  # as it runs on the first of its runners
    runners: list[str]


@dataclass(frozen=True)
class Listing:
    cells: list[Listed]
    dropped: list[Resolved]


class Matrix:
    def __init__(self, path: Path) -> None:
        variant = Variant.load(path) if path.name == VARIANT_FILE else None
        self.document = variant.document() if variant else yamlfile.load(path, MatrixFile)
        self.settings, self.root = self.document.model, variant.root if variant else path.parent.resolve()
        self.tables = Tables(self.settings)
        self._expansion = Expansion(self.document, self.tables)

    def runners_for(self, cell: Cell) -> dict[str, Runner]:
        own = runner_in_id(cell)
        matching = self._expansion.runners_for(cell, self.why_not_buildable(cell))
        return {name: runner for name, runner in matching.items() if own in ("", name.lower())}

    def why_not_buildable(self, cell: Cell) -> str:
        """Why only a runner's own python or module can give the cell its stack; empty for most cells."""
        return self._expansion.not_buildable.get(_planned_id(cell), "")

    def runner_with_install(self, cell: Cell, runner: Runner) -> Runner:
        """The runner, with the python or modules of the cell's install."""
        if not cell.install:
            return runner
        install = self.settings.installs[cell.install]
        return runner.model_copy(update={"python": install.python, "module": install.module})

    def cell_on(self, cell: Cell, runner: Runner) -> Cell:
        """A runner's own torch is no wheel, so it needs only the versions that the block or the id states."""
        if not runner.is_installed or cell.build in ("installed", "source"):
            return cell
        stated = self._expansion.stated.get(_planned_id(cell), cell)
        return replace(cell, build="installed", image="", cudnn=stated.cudnn, nccl=stated.nccl, wheel=None)

    def plan(self, selector: Selector) -> Plan:
        cells = [c for c in self._candidates(selector) if any(map(selector.matches, self._forms([c])))]
        dropped = [resolved for resolved in self._expansion.dropped if selector.matches(resolved.cell)]
        return Plan(cells, dropped)

    def _forms(self, cells: Sequence[Cell]) -> list[Cell]:
        """The cells as their blocks state them, and as they run on runners with a torch of their own."""
        if not any(runner.is_installed for runner in self.settings.runners.values()):
            return list(cells)
        return [*cells, *(self.cell_on(c, runner) for c in cells for runner in self.runners_for(c).values())]

    def runners_named(self, wanted: Sequence[str]) -> list[str]:
        names = {name.lower(): name for name in self.settings.runners}
        if unknown := [name for name in wanted if name.lower() not in names]:
            hint = suggest(unknown[0], names.values()) if names else "Add it under 'runners:'."
            raise UsageError(f"--runner: {self.document.path} has no runner '{unknown[0]}'. {hint}")
        return list(dict.fromkeys(names[name.lower()] for name in wanted))

    def require(self, selector: Selector, runners: Sequence[str] = ()) -> list[Cell]:
        """The selected cells, once for each named runner. Every value and runner must match some cell."""
        cells, names = self.plan(selector).cells, self.runners_named(runners)
        self._require_matches(selector, cells)
        if not names:
            return cells
        assigned = {cell: [name for name in names if name in self.runners_for(cell)] for cell in cells}
        for name in names:
            if not any(name in matching for matching in assigned.values()):
                raise UsageError(f"the runner '{name}' matches none of the selected cells.")
        if unmatched := selector.unmatched(self._forms([cell for cell in cells if assigned[cell]])):
            raise UsageError(
                f"no cell of --runner {','.join(names)} matches {unmatched}. "
                "Name that cell's runner too, or remove the value."
            )
        copies = (
            cell if len(matching) == 1 else _on_runner(cell, name)
            for cell, matching in assigned.items()
            for name in matching
        )
        return list(dict.fromkeys(copies))

    def listing(self, selector: Selector, runners: Sequence[str]) -> Listing:
        """Like ``require``, but if no runner is named, the cells that can't exist are listed too."""
        if runners:
            found = Plan(self.require(selector, runners), [])
        else:
            found = self.plan(selector)
            self._require_matches(selector, [*found.cells, *(cell for cell, _ in found.dropped)])
        named = self.runners_named(runners)
        return Listing([self._listed(cell, named) for cell in found.cells], found.dropped)

    def _listed(self, cell: Cell, named: Sequence[str]) -> Listed:
        runners = {name: r for name, r in self.runners_for(cell).items() if name in named or not named}
        return Listed(self.cell_on(cell, next(iter(runners.values()))) if runners else cell, list(runners))

    def _candidates(self, selector: Selector) -> list[Cell]:
        """The matrix's cells, and if an id names a runner, each cell on each runner that matches it."""
        cells = self._expansion.cells
        if not any(_ON_RUNNER in cell_id for cell_id in selector.axes.get("cell", ())):
            return cells
        return [*cells, *(_on_runner(cell, name) for cell in cells for name in self.runners_for(cell))]

    def _require_matches(self, selector: Selector, cells: Sequence[Cell]) -> None:
        if unmatched := selector.unmatched(self._forms(cells)):
            raise UsageError(self._nothing_matches(unmatched))

    def _nothing_matches(self, selector: Selector) -> str:
        text = f"no cell of {self.document.path} {f'matches {selector}' if selector.axes else 'can exist'}."
        if dropped := self.plan(selector).dropped:
            return "\n".join([text, *(f"  {cell.id} is dropped: {why}" for cell, why in dropped[:10])])
        if "cell" in selector.axes and len(selector.axes) == 1:
            ids = [cell.id for cell in self._candidates(selector)[:2000]]
            return f"{text} {suggest(selector.axes['cell'][0], ids)}"
        return f"{text} 'goldmatrix plan' lists the cells."


def runner_in_id(cell: Cell) -> str:
    """The RUNNER of an id CELL+RUNNER, in lower case. Empty for any other id."""
    return cell.id.partition(_ON_RUNNER)[2]


def _planned_id(cell: Cell) -> str:
    return cell.id.partition(_ON_RUNNER)[0]


def _on_runner(cell: Cell, name: str) -> Cell:
    return replace(cell, id=f"{cell.id}{_ON_RUNNER}{name.lower()}")


def find_matrix(given: Path | None) -> Matrix | None:
    found = given or next((path for name in MATRIX_FILES if (path := Path(name)).exists()), None)
    return Matrix(found) if found else None


def require_matrix(matrix: Matrix | None) -> Matrix:
    if matrix is None:
        raise UsageError(
            "there is no matrix.yaml here. Name one with --matrix, start one with 'goldmatrix init', "
            "or judge an installed torch with 'goldmatrix validate'."
        )
    return matrix
