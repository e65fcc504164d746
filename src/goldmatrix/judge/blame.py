"""Finds the axis that separates the cells in which a case fails from those in which it passes."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from goldmatrix.core.cell import AXES, LIBRARIES
from goldmatrix.core.results import AGREEING, Blame, CellResult
from goldmatrix.matrix import Tables, can_exist

Point = dict[str, str]

_FAILING = ("failed", "error")


def blame(cells: Sequence[CellResult], tables: Tables) -> list[Blame]:
    """Cases that fail in the same cells, and pass in the same cells, share one."""
    failed = dict.fromkeys(case.id for cell in cells for case in cell.cases if case.verdict in _FAILING)
    sides: dict[str, tuple[list[int], list[int]]] = {case_id: ([], []) for case_id in failed}
    for number, cell in enumerate(cells):
        for case in cell.cases:
            if case.id not in sides:
                continue
            if case.verdict in (*_FAILING, "known"):
                sides[case.id][0].append(number)
            elif case.verdict in AGREEING and case.evidence:
                sides[case.id][1].append(number)
    groups = defaultdict(list)
    for case_id, (failing, passing) in sides.items():
        # Nodes that run one cell differ in no axis.
        if passing and not _planned(cells, failing) & _planned(cells, passing):
            groups[tuple(failing), tuple(passing)].append(case_id)
    return [
        _separate(cases, *([_point(cells[number]) for number in side] for side in split), tables=tables)
        for split, cases in groups.items()
    ]


def _planned(cells: Sequence[CellResult], numbers: list[int]) -> set[str]:
    return {cells[number].planned_id for number in numbers if cells[number].node}


def _point(cell: CellResult) -> Point:
    """What the cell really ran on: `native` and `default` each stand for another value."""
    point = {axis: cell.axes[axis] for axis in AXES if axis in cell.axes}
    point["precision"] = cell.fingerprint.precision
    if "gpu" in point:
        point.pop("cpu", None)
    elif cell.fingerprint.isa in ("avx2", "avx512") or point.get("cpu") == "generic":
        point["cpu"] = cell.fingerprint.isa
    return point


def _value(point: Point, axis: str) -> str:
    return point.get("gpu") or point.get("cpu", "") if axis == "hardware" else point.get(axis, "")


def _separate(cases: list[str], failing: list[Point], passing: list[Point], *, tables: Tables) -> Blame:
    # A CPU has no CUDA, so beside it a GPU's libraries are only part of the hardware.
    on_gpus = all(any("gpu" in point for point in side) for side in (failing, passing))
    axes = ["hardware", *(axis for axis in AXES[2:] if on_gpus or axis not in LIBRARIES)]

    def separate(*chosen: str) -> bool:
        bad, good = (
            {tuple(_value(point, axis) for axis in chosen) for point in side} for side in (failing, passing)
        )
        values = [set(column) for column in zip(*bad, strict=True)]
        return not any(
            all(value in column for value, column in zip(row, values, strict=True)) for row in good
        )

    def values(chosen: Sequence[str]) -> dict[str, list[str]]:
        return {axis: list(dict.fromkeys(_value(point, axis) for point in failing)) for axis in chosen}

    single = [axis for axis in axes if separate(axis)]
    if len(single) == 1:
        return Blame(cases=cases, axes=values(single), relation="one")
    if single:
        telling = (cell for cell in _crossed(failing, passing, single) if can_exist(cell, tables))
        return Blame(cases=cases, axes=values(single), relation="any", next_cell=next(telling, {}))
    pairs = [pair for pair in itertools.combinations(axes, 2) if separate(*pair)]
    if len(pairs) == 1:
        return Blame(cases=cases, axes=values(pairs[0]), relation="together")
    differing = [axis for axis in axes if len({_value(point, axis) for point in failing + passing}) > 1]
    crossed = _crossed(failing, passing, differing)
    untried = (cell for cell in crossed if cell not in failing + passing and can_exist(cell, tables))
    return Blame(cases=cases, axes={}, relation="none", next_cell=next(untried, {}))


def _crossed(failing: list[Point], passing: list[Point], axes: Sequence[str]) -> Iterator[Point]:
    """Cells that fail, each with one of ``axes`` as in a cell that passes; the later axes first."""
    for axis, bad, good in itertools.product(reversed(axes), failing[:8], passing[:8]):
        if axis != "hardware":
            crossed = {**bad, axis: good.get(axis, "")}
        else:
            taken = ("gpu", "cpu") if "gpu" in bad and "gpu" in good else ("gpu", "cpu", *LIBRARIES)
            crossed = {**bad, **{key: good.get(key, "") for key in taken}}
        yield {key: crossed[key] for key in AXES if crossed.get(key)}
