"""Sets the outputs of two runs against each other."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from goldmatrix.cell import changes
from goldmatrix.errors import UsageError
from goldmatrix.judge import CellIssues, Evidence, ExpectedGolden, Look, Setting, envelope_of, growth, verdict
from goldmatrix.protocol import Arithmetic
from goldmatrix.report import CellPair, Pair, wording
from goldmatrix.results import TENSORS_FOLDER, CaseResult, CellResult, Produced
from goldmatrix.store import Locks
from goldmatrix.tensors import Tensor
from goldmatrix.workflow import run_folder
from goldmatrix.workflow.evidence import EvidenceLoader
from goldmatrix.workflow.project import Project
from goldmatrix.workflow.request import Request
from goldmatrix.workflow.stacks import stack_of

if TYPE_CHECKING:
    from goldmatrix.tensors import Tensors


def compare_runs(a: Path, b: Path, request: Request) -> tuple[list[CellPair], list[str]]:
    """The pairs of cells, and the ids of the cells that have no partner."""
    runs = [run_folder.load(path) for path in (a, b)]
    chosen = run_folder.chosen_cells(request.cell, *(results for results, _ in runs))
    first, second = (
        [cell for cell in results.cells if any(cell is c for c in chosen)] for results, _ in runs
    )
    if len(first) == 2 and runs[0][1].samefile(runs[1][1]):
        first, second = first[:1], second[1:]  # two cells of one run
    pairs = _partners(first, second)
    if not pairs:
        listed = " and ".join(
            f"{path} has {wording.some([c.id for c in cells], 6) or 'none'}"
            for path, cells in ((a, first), (b, second))
        )
        raise UsageError(f"no cells belong together: {listed}. Name one of each with --cell.")
    project = Project(request.over(pairs[0][0].rerun))
    locks = Locks(project.golden)
    compared = []
    for cells in pairs:
        pair = CellPair(*cells)
        if all(cell.target for cell in cells):
            loaders = [
                EvidenceLoader(project, locks, cell, folder / TENSORS_FOLDER)
                for cell, (_, folder) in zip(cells, runs, strict=True)
            ]
            pair.changes = changes(*(stack_of(cell.fingerprint, whole=True) for cell in cells))
            cases = [{case.id: case for case in cell.cases if request.wants_case(case.id)} for cell in cells]
            pair.items = [_compare(i, [side.get(i) for side in cases], loaders) for i in cases[0] | cases[1]]
        compared.append(pair)
    ids = [case.id for cells in pairs for cell in cells for case in cell.cases]
    request.require_keywords(ids, "case's id in these runs")
    paired = {id(cell) for cells in pairs for cell in cells}
    return compared, [cell.id for cell in (*first, *second) if id(cell) not in paired]


def _partners(first: list[CellResult], second: list[CellResult]) -> list[tuple[CellResult, CellResult]]:
    """A lone cell meets all the others. Otherwise cells meet by id, or else by target."""
    if 1 in (len(first), len(second)):
        return [(a, b) for a in first for b in second]
    by_id = [(a, b) for a in first for b in second if a.id == b.id]
    return by_id or [(a, b) for a in first for b in second if a.target and a.target == b.target]


def _compare(name: str, cases: list[CaseResult | None], loaders: list[EvidenceLoader]) -> Pair:
    a, b = cases
    if not (a and b and a.produced and b.produced):
        states = [
            f"{side}: {f'{c.verdict}: {c.reason}' if c and not c.produced else 'ran' if c else 'not run'}"
            for side, c in zip("AB", cases, strict=True)
        ]
        broke = [bool(c and not c.produced and c.verdict != "skipped") for c in cases]
        one_broke = any(broke) and any(c and c.produced for c in cases)
        both_skipped = all(c and c.verdict == "skipped" for c in cases)
        return Pair(
            name,
            "different" if one_broke else "skipped" if both_skipped else "not compared",
            "; ".join(states),
        )
    if a.produced.blank and a.produced.digest == b.produced.digest:
        return Pair(name, "not compared", "an output is empty, or nothing but NaN and infinity")
    if a.produced.inputs != b.produced.inputs:
        return Pair(name, "not compared", "it got other inputs, so it was edited between the runs")
    return _compare_outputs(name, list(zip(loaders, (a.produced, b.produced), strict=True)))


def _compare_outputs(name: str, sides: list[tuple[EvidenceLoader, Produced]]) -> Pair:
    """B is judged with A for its golden."""
    (_, a), (_, b) = sides
    first, second = (loader.evidence(name, produced) for loader, produced in sides)
    # Each may round as its own hardware does, so the coarser arithmetic sets the limits.
    coarsest = min((loader for loader, _ in sides), key=lambda loader: _fineness(loader.arithmetic))
    evidence = Evidence(
        setting=Setting(coarsest.setting.policy, coarsest.target),
        case_id=name,
        run=b.model_copy(update={"has_reference": False, "source": ""}),
        outputs=second.outputs,
        golden=ExpectedGolden(tensors=first.outputs, digest=a.digest, inputs=a.inputs),
    )
    if evidence.is_settled:
        return Pair.of(name, verdict(evidence))
    envelope = _envelope(first, second, coarsest.arithmetic)
    if "jumps" in envelope and (first.is_settled or second.is_settled):
        # A golden's flips are not known, but it has passed the stored reference. So the other side must.
        other = first if second.is_settled else second
        other = dataclasses.replace(other, setting=dataclasses.replace(other.setting, issues=CellIssues()))
        pair = Pair.of(name, verdict(other, thorough=True))
        if pair.verdict == "identical":  # to its golden, but not to the other side
            pair.verdict = "close"
        return pair
    replays = [side.look.replay if side.look else {} for side in (first, second)]
    look = Look({**replays[0], **replays[1], **_shifts_between(*replays)}) if any(replays) else None
    evidence = dataclasses.replace(evidence, stored_envelopes={coarsest.arithmetic.key: envelope}, look=look)
    return Pair.of(name, verdict(evidence, thorough=True))


def _envelope(first: Evidence, second: Evidence, arithmetic: Arithmetic) -> "Tensors":
    """The stored one. Without it, the narrower of the two runs', so that neither sets its own limit."""
    assert isinstance(first.run, Produced)
    if not (first.stored and first.stored.inputs == first.run.inputs):
        first, second = first.without_records(), second.without_records()
    if growth(second.computed_envelopes, first.computed_envelopes):
        first, second = second, first
    return envelope_of(first, arithmetic) or envelope_of(second, arithmetic)


def _fineness(arithmetic: Arithmetic) -> tuple[int, int, bool]:
    return arithmetic.matmul_bits, arithmetic.convolution_bits, not arithmetic.tensor_cores


def _shifts_between(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What takes the flips of the first run out of its outputs, and puts those of the second in."""
    shifts = {}
    for key, shift in {**first, **second}.items():
        if key.startswith("shift/"):
            zeros = np.zeros_like(shift.data)
            a, b = (
                look[key].data if key in look and look[key].data.shape == zeros.shape else zeros
                for look in (first, second)
            )
            shifts[key] = Tensor.from_values(b - a, shift.dtype)
    return shifts
