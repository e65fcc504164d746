"""Says why one case of a run differs: from the run's tensors, and then by running it again in its cell."""

import dataclasses
import hashlib
from pathlib import Path

from goldmatrix.cell import changes
from goldmatrix.errors import UnavailableError, UsageError, suggest
from goldmatrix.judge import Evidence, Judge, envelope_of, verdict
from goldmatrix.protocol import SCRIPT_FILE, Order, Outcome, Ready, Trace
from goldmatrix.report import Explanation, Progress, wording
from goldmatrix.results import (
    AGREEING,
    TENSORS_FOLDER,
    CaseResult,
    CellResult,
    Comparison,
    Difference,
    Produced,
    Results,
)
from goldmatrix.runners import share_out
from goldmatrix.store import Locks, read_loose
from goldmatrix.tensors import Tensor, path_in
from goldmatrix.workflow import run_folder
from goldmatrix.workflow.evidence import EvidenceLoader
from goldmatrix.workflow.project import Project
from goldmatrix.workflow.request import Request
from goldmatrix.workflow.selection import select
from goldmatrix.workflow.stacks import stack_of

# The cell that is explained is the first with the earliest of these.
_INTEREST = (
    "failed",
    "known",
    "stale",
    "error",
    "unproved",
    "inconclusive",
    "close",
    "new",
    "identical",
    "skipped",
)


def explain(run: Path, name: str, given: Request) -> Explanation:
    results, folder = run_folder.load(run)
    cell, case = _find(results, name, given)
    explanation = Explanation(cell, case)
    if case.produced is None:
        return explanation
    request = dataclasses.replace(given.over(cell.rerun), suite=[results.suites[case.suite]])
    project = Project(request)
    loader = EvidenceLoader(project, Locks(project.golden), cell, folder / TENSORS_FOLDER)
    evidence = loader.evidence(case.id, case.produced)
    explanation.differences = _differences(verdict(evidence, thorough=True))
    recorded = evidence.golden or evidence.stored
    explanation.other_inputs = recorded is not None and recorded.inputs != case.produced.inputs
    explanation.changes = _changes(results, cell, case, loader)
    try:
        _Rerun(project, request, loader, explanation, folder).carry_out(case.produced, evidence)
    except (UnavailableError, UsageError) as error:
        explanation.obstacle = str(error)
    return explanation


def _find(results: Results, name: str, given: Request) -> tuple[CellResult, CaseResult]:
    cells = run_folder.chosen_cells(given.cell, results)
    ids = list(dict.fromkeys(case.id for cell in cells for case in cell.cases))
    matching = dict.fromkeys([name] if name in ids else [i for i in ids if name.strip().lower() in i.lower()])
    pairs = [(cell, case) for cell in cells for case in cell.cases if case.id in matching]
    if not pairs:
        raise UsageError(f"the run has no verdict for '{name}'. {suggest(name, ids[:2000]) if ids else ''}")
    failing = list(dict.fromkeys(case.id for _, case in pairs if results.gates.fail(case)))
    if len(matching) > 1 and len(failing) != 1:
        raise UsageError(
            f"'{name}' is part of several ids. Name one: {wording.some(failing or list(matching), 5)}."
        )
    return min(pairs, key=lambda pair: (not results.gates.fail(pair[1]), _INTEREST.index(pair[1].verdict)))


def _differences(case: CaseResult) -> list[tuple[Comparison, Difference]]:
    """From the reference, unless only the golden finds a fault."""
    sides = [[c for c in case.comparisons if c.against == against] for against in ("reference", "golden")]
    chosen = next((side for side in sides if any(c.fault for c in side)), sides[0] or sides[1])
    return [(c, c.difference) for c in chosen if c.difference]


def _changes(
    results: Results, cell: CellResult, case: CaseResult, loader: EvidenceLoader
) -> dict[str, dict[str, tuple[str, str]]]:
    """What differs from the stack behind the expected outputs, and from the nearest cell that passes."""
    assert case.produced is not None
    found = {}
    if golden := loader.golden(case.id):
        found["the golden's stack"] = changes(golden.recorded.stack, loader.stack)
    elif reference := loader.stored_reference(case.id, case.produced):
        found["the reference's stack"] = changes(reference.recorded.stack, loader.stack)
    passing = {
        f"{other.id}, which passes": changes(*(stack_of(c.fingerprint, whole=True) for c in (other, cell)))
        for other in results.cells
        if any(c.id == case.id and c.verdict in AGREEING for c in other.cases)
    }
    if passing and case.verdict not in AGREEING:
        found.update([min(passing.items(), key=lambda item: len(item[1]))])
    return found


class _Rerun:
    """Fills in the explanation as it goes."""

    def __init__(
        self, project: Project, request: Request, loader: EvidenceLoader, explanation: Explanation, run: Path
    ) -> None:
        self._project, self._loader, self._explanation = project, loader, explanation
        self._case, self._suites = explanation.case, project.suites()
        (assignment, *_), _ = select(project, request)
        if assignment.obstacle:
            raise UnavailableError(assignment.obstacle)
        self._cell, self._seconds = assignment.cell, request.timeout or project.local.worker.reference_timeout
        label = hashlib.sha256(f"{explanation.cell.id} {self._case.id}".encode()).hexdigest()[:8]
        self._folder = run.resolve() / run_folder.EXPLAIN_FOLDER / label
        try:
            run_folder.clear_explanation(self._folder)
            (self._folder / TENSORS_FOLDER).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UnavailableError(
                f"can't write in {run}: {error.strerror}. Copy the run elsewhere"
            ) from None
        self._runtime = project.provisioner.prepare(
            self._cell, assignment.runner, self._folder / "install.log", Progress().say
        )

    def carry_out(self, produced: Produced, evidence: Evidence) -> None:
        explanation, loader = self._explanation, self._loader
        outcome = self._order(
            Order(self._case.id, self._seconds, "trace", [loader.arithmetic], failed=explanation.failed)
        )
        if outcome.inputs != produced.inputs:
            raise UnavailableError("the case now draws other inputs than in the run. Run it again")
        judge = Judge(
            self._project.policy, loader.target, self._case.id, produced.dtype, envelope_of(evidence)
        )
        if outcome.digest != produced.digest:
            explanation.rerun = judge.compare(self._load(outcome), evidence.outputs, "golden")
        explanation.trace = Trace.from_json(outcome.trace) if outcome.trace else None
        if (self._folder / SCRIPT_FILE).exists():
            explanation.script = self._folder / SCRIPT_FILE
        if evidence.stored and explanation.failed and not (explanation.trace and explanation.trace.wrong):
            today = self._load(self._order(Order(self._case.id, self._seconds, "reference")))
            drift = judge.compare(today, evidence.stored.tensors, "reference")
            explanation.float64_moved = any(comparison.fault for comparison in drift)

    def _order(self, order: Order) -> Outcome:
        def check(ready: Ready) -> None:
            if order.case not in {case["id"] for case in ready.cases}:
                raise UnavailableError(
                    next(iter(ready.unloadable.values()), "its suite no longer has this case")
                )
            if order.task == "trace":
                stacks = (
                    stack_of(found, whole=True)
                    for found in (self._explanation.cell.fingerprint, ready.fingerprint)
                )
                if moved := changes(*stacks):
                    self._explanation.changes["the run, in the rerun below"] = moved

        outcomes: list[Outcome] = []
        local, on_cpu = self._project.local, order.task == "reference"
        with local.gpus(self._cell, local.most_gpus(self._cell)) as gpus:
            places = (self._suites, self._folder, order.task)
            supervisor = local.supervisor(self._cell, self._runtime, *places, gpus, for_references=on_cpu)
            share_out([order], [supervisor], outcomes.append, check)
        if outcomes[0].status != "ok":
            raise UnavailableError(outcomes[0].message)
        return outcomes[0]

    def _load(self, outcome: Outcome) -> dict[str, Tensor]:
        return read_loose(path_in(self._folder / TENSORS_FOLDER, outcome.digest), outcome.digest)
