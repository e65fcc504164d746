"""``explain``: says why a case differs, from the run's tensors and by running the case again in its cell."""

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from goldmatrix.core.cell import Changes, changes
from goldmatrix.core.errors import UnavailableError, UsageError, suggest
from goldmatrix.core.progress import CellProgress, Progress
from goldmatrix.core.results import (
    AGREEING,
    TENSORS_FOLDER,
    CaseResult,
    CellResult,
    Comparison,
    Produced,
    Results,
    changes_between,
)
from goldmatrix.core.sentences import some
from goldmatrix.diagnose.options import ExplainOptions
from goldmatrix.judge import Evidence, Judge, envelope_of, verdict
from goldmatrix.portable.protocol import SCRIPT_FILE, Order, Outcome, Ready, Trace
from goldmatrix.portable.tensors import Tensor, Tensors, path_in, save
from goldmatrix.project.options import options_of_rerun
from goldmatrix.project.project import Project
from goldmatrix.project.selection import select
from goldmatrix.run import run_folder
from goldmatrix.run.evidence import EvidenceLoader
from goldmatrix.run.options import RunOptions
from goldmatrix.run.own_files import EXPLAIN_FOLDER, clear_explanation
from goldmatrix.runners.local.supervisor import share_out
from goldmatrix.runners.local.workers import CellWorkers
from goldmatrix.store import Locks, read_loose

# Of several cells, the one whose verdict comes first here is explained.
_INTEREST = (
    *("failed", "known", "stale", "error", "unproved"),
    *("inconclusive", "close", "new", "identical", "skipped"),
)

_STAGES = {
    "trace": "Running the case again, and checking each step against float64",
    "reference": "Computing its reference again",
    "float64": "Running the case in float64",
}


@dataclass
class Explanation:
    cell: CellResult
    case: CaseResult
    differences: Sequence[Comparison] = ()
    other_inputs: bool = False
    changes: dict[str, Changes] = field(default_factory=dict)  # by what the stack is compared with
    obstacle: str = ""  # why the case can't be run again
    rerun: Sequence[Comparison] = ()  # the rerun against the run, if their bits differ
    trace: Trace | None = None
    script: Path | None = None
    float64_moved: bool = False  # today's float64 result is not the stored reference
    formula_differs: bool = False  # even in float64, the case doesn't give what its reference= gives

    @property
    def is_wrong_in_float64(self) -> bool:
        """If so, lost precision is not the cause."""
        return self.float64_moved or self.formula_differs

    @property
    def failed(self) -> bool:
        return any(comparison.fault for comparison in self.differences)


def explain(given: ExplainOptions) -> Explanation:
    results, folder = run_folder.load(given.run)
    cell, case = _find(results, given.case, given)
    explanation = Explanation(cell, case)
    if case.produced is None:
        return explanation
    its_cell = options_of_rerun(cell.rerun, given, given.runtime)
    options = RunOptions(**vars(its_cell), suite=[results.suites[case.suite]], timeout=given.timeout)
    project = Project(options)
    loader = EvidenceLoader(project, Locks(project.golden), cell, folder / TENSORS_FOLDER)
    evidence = loader.evidence(case.id, case.produced)
    explanation.differences = _differences(verdict(evidence, thorough=True))
    recorded = evidence.golden or evidence.stored
    explanation.other_inputs = recorded is not None and recorded.inputs != case.produced.inputs
    explanation.changes = _changes(results, cell, case, loader)
    try:
        with Progress().working_on(cell.title) as line:
            _Rerun(project, options, loader, explanation, folder, line).carry_out(case.produced, evidence)
    except (UnavailableError, UsageError) as error:
        explanation.obstacle = str(error)
    return explanation


def _find(results: Results, name: str, given: ExplainOptions) -> tuple[CellResult, CaseResult]:
    cells = run_folder.chosen_cells(given.cell, results)
    ids = list(dict.fromkeys(case.id for cell in cells for case in cell.cases))
    matching = dict.fromkeys([name] if name in ids else [i for i in ids if name.strip().lower() in i.lower()])
    pairs = [(cell, case) for cell in cells for case in cell.cases if case.id in matching]
    if not pairs:
        raise UsageError(f"the run has no verdict for '{name}'. {suggest(name, ids[:2000]) if ids else ''}")
    failing = list(dict.fromkeys(case.id for _, case in pairs if results.gates.fail(case)))
    if len(matching) > 1 and len(failing) != 1:
        raise UsageError(f"'{name}' is part of several ids. Name one: {some(failing or list(matching), 5)}.")
    return min(pairs, key=lambda pair: (not results.gates.fail(pair[1]), _INTEREST.index(pair[1].verdict)))


def _differences(case: CaseResult) -> list[Comparison]:
    """The differences from the reference, unless only the golden finds a fault."""
    sides = [[c for c in case.comparisons if c.against == against] for against in ("reference", "golden")]
    return next((side for side in sides if any(c.fault for c in side)), sides[0] or sides[1])


def _changes(
    results: Results, cell: CellResult, case: CaseResult, loader: EvidenceLoader
) -> dict[str, Changes]:
    """What differs from the stack behind the expected outputs, and from the nearest cell that passes."""
    assert case.produced is not None
    found = {}
    if golden := loader.golden(case.id):
        found["the golden's stack"] = changes(golden.recorded.stack, loader.stack)
    elif reference := loader.stored_reference(case.id, case.produced):
        found["the reference's stack"] = changes(reference.recorded.stack, loader.stack)
    passing = {
        f"{other.title}, which passes": changes_between(other.fingerprint, cell.fingerprint)
        for other in results.cells
        if any(c.id == case.id and c.verdict in AGREEING for c in other.cases)
    }
    if passing and case.verdict not in AGREEING:
        found.update([min(passing.items(), key=lambda item: len(item[1]))])
    return found


class _Rerun:
    """Runs the case again with each step checked, and fills in the explanation as it goes."""

    def __init__(
        self,
        project: Project,
        options: RunOptions,
        loader: EvidenceLoader,
        found: Explanation,
        run: Path,
        line: CellProgress,
    ) -> None:
        self._line = line
        self._project, self._loader, self._explanation = project, loader, found
        self._case, self._seconds = found.case, options.timeout or project.local.worker.reference_timeout
        suites = project.suites(options.suite)
        (assignment, *_), _ = select(project, options)
        if assignment.obstacle:
            raise UnavailableError(assignment.obstacle)
        label = hashlib.sha256(f"{found.cell.id} {self._case.id}".encode()).hexdigest()[:8]
        self._folder = run.resolve() / EXPLAIN_FOLDER / label
        try:
            clear_explanation(self._folder)
            (self._folder / TENSORS_FOLDER).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UnavailableError(
                f"can't write in {run}: {error.strerror}. Copy the run elsewhere"
            ) from None
        runtime = project.provisioner.prepare(
            assignment.cell, assignment.runner, self._folder / "install.log", line.say
        )
        self._workers = CellWorkers(project.local, assignment.cell, runtime, suites, self._folder, line)

    def carry_out(self, produced: Produced, evidence: Evidence) -> None:
        explanation, loader = self._explanation, self._loader
        limits, is_vague = self._project.policy.limits, self._case.verdict == "inconclusive"
        order = Order(self._case.id, self._seconds, "trace", [loader.arithmetic], failed=explanation.failed)
        outcome = self._order(replace(order, is_vague=is_vague, factors=limits.factors))
        if outcome.inputs != produced.inputs and not evidence.has_other_draws:
            raise UnavailableError("the case now draws other inputs than in the run. Run it again")
        judge = Judge(
            self._project.policy, loader.target, self._case.id, produced.dtype, envelope_of(evidence)
        )
        if outcome.digest != produced.digest:
            explanation.rerun = judge.compare(self._load(outcome), evidence.outputs, "golden")
        explanation.trace = outcome.trace
        if (self._folder / SCRIPT_FILE).exists():
            explanation.script = self._folder / SCRIPT_FILE
        if not explanation.failed or (outcome.trace and outcome.trace.wrong):
            return

        def in_float64(task: Literal["reference", "float64"]) -> Tensors:
            # The stored reference is for its own draws.
            stored = loader.stored_reference(self._case.id, produced)
            source = (stored.draws if stored else None) or produced.draws
            draws = save(self._folder / TENSORS_FOLDER, loader.tensors(source)) if source else ""
            return self._load(self._order(Order(self._case.id, self._seconds, task, draws=draws)))

        def differs(found: Tensors, expected: Tensors) -> bool:
            return any(comparison.fault for comparison in judge.compare(found, expected, "reference"))

        if evidence.stored or produced.has_formula:
            today = in_float64("reference")
            explanation.float64_moved = bool(evidence.stored and differs(today, evidence.stored.tensors))
            with contextlib.suppress(UnavailableError):  # a custom kernel may have no float64 form
                explanation.formula_differs = produced.has_formula and differs(in_float64("float64"), today)

    def _order(self, order: Order) -> Outcome:
        def check(ready: Ready) -> None:
            if order.case not in {case.id for case in ready.cases}:
                raise UnavailableError(
                    next(iter(ready.unloadable.values()), "its suite no longer has this case")
                )
            moved = changes_between(self._explanation.cell.fingerprint, ready.fingerprint)
            if moved and order.task == "trace":
                self._explanation.changes["the run, in the rerun below"] = moved

        outcomes: list[Outcome] = []
        Progress().say(_STAGES[order.task])
        self._line.begin("checking the steps" if order.task == "trace" else "computing in float64")
        if order.task != "trace":
            share_out([order], self._workers.on_cpu(order.task, [0]), outcomes.append, check)
        else:
            with self._workers.in_cell(order.task, self._workers.most_gpus) as worker:
                share_out([order], [worker], outcomes.append, check)
        if outcomes[0].status != "ok":
            raise UnavailableError(outcomes[0].message)
        return outcomes[0]

    def _load(self, outcome: Outcome) -> dict[str, Tensor]:
        return read_loose(path_in(self._folder / TENSORS_FOLDER, outcome.digest), outcome.digest)
