"""Expands matrix.yaml into cells."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from goldmatrix.core import yamlfile
from goldmatrix.core.cell import DEFAULT_SOURCE, DEFAULT_THREADS, Cell, numbers
from goldmatrix.core.errors import UsageError, suggest
from goldmatrix.core.files import MATRIX_FILES
from goldmatrix.matrix.resolve import Resolved, UnderstatedError, resolve
from goldmatrix.matrix.runner import Runner
from goldmatrix.matrix.schema import Axes, Block, MatrixFile
from goldmatrix.matrix.select import Selector
from goldmatrix.matrix.tables import Tables, compiled_capability

MOST_CELLS = 100_000
# A cell that goes to several runners becomes one for each, with the id CELL+RUNNER.
_ON_RUNNER = "+"


@dataclass(frozen=True)
class Plan:
    cells: list[Cell]
    dropped: list[Resolved]


class Matrix:
    """A matrix.yaml that has been read and checked."""

    def __init__(self, path: Path) -> None:
        self.document = yamlfile.load(path, MatrixFile)
        self.settings = self.document.model
        self.tables = Tables(self.settings)
        self._runners = [
            (name, runner, Selector.of(axes, self._gpus(runner.gpu, "runners", name)))
            for name, runner in self.settings.runners.items()
            for axes in [Axes.model_construct(cpu=runner.cpu, torch=runner.torch, build=runner.build)]
        ]
        self._plan = self._expand()

    def runners_for(self, cell: Cell) -> dict[str, Runner]:
        own = runner_in_id(cell)
        return {
            name: runner
            for name, runner, selector in self._runners
            if own in ("", name.lower()) and selector.matches(cell)
        }

    def plan(self, selector: Selector) -> Plan:
        """The cells that ``selector`` matches."""
        cells = [cell for cell in self._candidates(selector) if selector.matches(cell)]
        dropped = [resolved for resolved in self._plan.dropped if selector.matches(resolved.cell)]
        return Plan(cells, dropped)

    def runners_named(self, wanted: Sequence[str]) -> list[str]:
        names = {name.lower(): name for name in self.settings.runners}
        if unknown := [name for name in wanted if name.lower() not in names]:
            hint = suggest(unknown[0], names.values()) if names else "Add it under 'runners:'."
            raise UsageError(f"--runner: {self.document.path} has no runner '{unknown[0]}'. {hint}")
        return list(dict.fromkeys(names[name.lower()] for name in wanted))

    def served(self, cells: list[Cell], runners: Sequence[str]) -> list[Cell]:
        """Each cell, once for each of these runners that matches it. All, if ``runners`` is empty."""
        if not runners:
            return cells
        found, used = [], set()
        for cell in cells:
            names = [name for name in runners if name in self.runners_for(cell)]
            used.update(names)
            found += [cell if len(names) == 1 else _on_runner(cell, name) for name in names]
        if idle := [name for name in runners if name not in used]:
            raise UsageError(f"the runner '{idle[0]}' matches none of the selected cells.")
        return list(dict.fromkeys(found))

    def require(self, selector: Selector, runners: Sequence[str] = ()) -> list[Cell]:
        """Like ``plan``, but every value and every runner that was asked for must select a cell."""
        cells, names = self.plan(selector).cells, self.runners_named(runners)
        if unmatched := selector.unmatched(cells):
            raise UsageError(self._nothing_matches(unmatched))
        served = self.served(cells, names)
        taken = [cell for cell in cells if self.runners_for(cell).keys() & names]
        if names and (unmatched := selector.unmatched(taken)):
            raise UsageError(
                f"no cell of --runner {','.join(names)} matches {unmatched}. Name its runner too, or drop it."
            )
        return served

    def listing(self, selector: Selector, runners: Sequence[str]) -> Plan:
        """Like ``require``, but without runners, a value may select only cells that are dropped."""
        if runners:
            return Plan(self.require(selector, runners), [])
        found = self.plan(selector)
        if unmatched := selector.unmatched([*found.cells, *(cell for cell, _ in found.dropped)]):
            raise UsageError(self._nothing_matches(unmatched))
        return found

    def _candidates(self, selector: Selector) -> list[Cell]:
        """The matrix's cells, and if an id names a runner, each cell on each runner that matches it."""
        cells = self._plan.cells
        if not any(_ON_RUNNER in cell_id for cell_id in selector.axes.get("cell", ())):
            return cells
        return [*cells, *(_on_runner(cell, name) for cell in cells for name in self.runners_for(cell))]

    def _nothing_matches(self, selector: Selector) -> str:
        text = f"no cell of {self.document.path} {f'matches {selector}' if selector.axes else 'can exist'}."
        if dropped := self.plan(selector).dropped:
            return "\n".join([text, *(f"  {cell.id} is dropped: {why}" for cell, why in dropped[:10])])
        if "cell" in selector.axes and len(selector.axes) == 1:
            ids = [cell.id for cell in self._candidates(selector)[:2000]]
            return f"{text} {suggest(selector.axes['cell'][0], ids)}"
        return f"{text} 'goldmatrix plan' lists the cells."

    def _gpus(self, spellings: Sequence[str], *location: str | int) -> list[str]:
        keys = []
        for index, spelling in enumerate(spellings):
            try:
                keys.append(self.tables.gpu_key(spelling))
            except ValueError as error:
                raise self.document.fault((*location, "gpu", index), str(error)) from None
        return keys

    def _check_sources(self, axes: Axes, *location: str | int) -> None:
        known = [DEFAULT_SOURCE, *self.settings.sources]
        for index, name in enumerate(axes.source):
            if name not in known:
                message = f"sources has no entry '{name}'. {suggest(name, known)}"
                raise self.document.fault((*location, "source", index), message)

    def _expand(self) -> Plan:
        totals = itertools.accumulate(map(_size, self.settings.matrix))
        if past := next(((i, total) for i, total in enumerate(totals) if total > MOST_CELLS), None):
            message = (
                f"this block brings the matrix to {past[1]:,} cells; the limit is {MOST_CELLS:,}. Split it."
            )
            raise self.document.fault(("matrix", past[0]), message)
        exclusions = [
            Selector.of(exclusion, self._gpus(exclusion.gpu, "exclude", index))
            for index, exclusion in enumerate(self.settings.exclude)
        ]
        found: dict[str, Resolved] = {}
        for index, block in enumerate(self.settings.matrix):
            self._check_sources(block, "matrix", index)
            for cell in _combinations(block, self._gpus(block.gpu, "matrix", index)):
                try:
                    resolved = resolve(cell, self.tables)
                except UnderstatedError as error:
                    raise self.document.fault(("matrix", index), str(error)) from None
                if not any(exclusion.matches(resolved.cell) for exclusion in exclusions):
                    found.setdefault(resolved.cell.id, resolved)
        possible = [resolved.cell for resolved in found.values() if not resolved.impossible]
        return Plan(
            _sharing_builds(possible, self.tables),
            [resolved for resolved in found.values() if resolved.impossible],
        )


def runner_in_id(cell: Cell) -> str:
    """In lower case. Empty unless the cell stands for its run on one of several runners."""
    return cell.id.partition(_ON_RUNNER)[2]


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


def _software(block: Block) -> dict[str, Sequence[str]]:
    return {
        "torch": block.torch,
        "python": block.python or [""],
        "threads": [str(count) for count in block.threads or [DEFAULT_THREADS]],
        "precision": block.precision or ["default"],
    }


def _builds(block: Block) -> list[dict[str, str]]:
    sources = [name if name != DEFAULT_SOURCE else "" for name in block.source or [DEFAULT_SOURCE]]
    ways: dict[str, list[dict[str, str]]] = {
        "pip": [{}],
        "source": [{"source": s} for s in sources],
        "image": [{"image": i} for i in block.image],
    }
    return [{"build": build, **way} for build in block.builds for way in ways[build]]


def _libraries(block: Block) -> dict[str, Sequence[str]]:
    return {"cuda": block.cuda or [""], "cudnn": block.cudnn or [""], "nccl": block.nccl or [""]}


def _size(block: Block) -> int:
    hardware = len(block.gpu) * math.prod(map(len, _libraries(block).values())) + len(block.cpu)
    return hardware * len(_builds(block)) * math.prod(map(len, _software(block).values()))


def _combinations(block: Block, gpus: Sequence[str]) -> Iterator[Cell]:
    for axes in ({"gpu": gpus, **_libraries(block)}, {"cpu": block.cpu}):
        axes |= _software(block)
        for build, values in itertools.product(_builds(block), itertools.product(*axes.values())):
            yield Cell("", **build, **dict(zip(axes, values, strict=True)), wheel=None, emulated=False)


def _sharing_builds(cells: list[Cell], tables: Tables) -> list[Cell]:
    """One source build serves every GPU that the matrix has for its stack, whichever of them is selected."""

    def stack(cell: Cell) -> tuple[str, ...]:
        return cell.torch, cell.source, cell.cuda, cell.cudnn, cell.nccl, cell.python

    capabilities = defaultdict(set)
    for cell in cells:
        if cell.build == "source" and cell.gpu:
            capabilities[stack(cell)].add(compiled_capability(tables.gpus[cell.gpu].capability, cell.cuda))
    return [
        replace(c, wheel=replace(c.wheel, capabilities=tuple(sorted(capabilities[stack(c)], key=numbers))))
        if c.build == "source" and c.wheel
        else c
        for c in cells
    ]
