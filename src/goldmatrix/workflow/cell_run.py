"""Takes one cell from its runtime to its verdicts."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from goldmatrix.cell import Target, numbers
from goldmatrix.errors import UnavailableError, UsageError
from goldmatrix.protocol import Arithmetic, CaseInfo, Order, Outcome, Ready
from goldmatrix.report import Progress, wording
from goldmatrix.results import (
    TENSORS_FOLDER,
    CaseResult,
    CellResult,
    ComputedReference,
    Gates,
    Produced,
    SecondLook,
    Unjudged,
)
from goldmatrix.runners import Supervisor, carry_out, contradictions, share_out
from goldmatrix.runtimes import Runtime
from goldmatrix.store import Locks
from goldmatrix.workflow.evidence import Examiner, is_current
from goldmatrix.workflow.excuses import Excuses
from goldmatrix.workflow.project import Project
from goldmatrix.workflow.request import Request
from goldmatrix.workflow.second_look import look_again
from goldmatrix.workflow.selection import Assignment
from goldmatrix.workflow.stacks import stack_of

_EMULATION_SLOWDOWN = 30


@dataclass
class RunContext:
    """What the cells of one run share."""

    project: Project
    request: Request
    suites: Mapping[str, Path]
    folder: Path
    locks: Locks
    gates: Gates
    progress: Progress
    # Not None when goldens will be recorded: the envelopes to store beside each cell's own.
    recording: Sequence[Arithmetic] | None
    # By runtime, case, inputs and source, so that cells with the same software compute each one once.
    references: dict[tuple[str, ...], ComputedReference] = field(default_factory=dict)


class CellRun:
    """Fills in ``result`` as it goes, so whatever stops it leaves the verdicts so far."""

    def __init__(self, context: RunContext, assignment: Assignment, result: CellResult) -> None:
        self._context, self._project = context, context.project
        self._assignment, self._cell, self._result = assignment, assignment.cell, result
        self._cases: dict[str, CaseInfo] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._produced: dict[str, Produced] = {}
        self._verdicts: dict[str, CaseResult | Unjudged] = {}
        self._problems: list[str] = []
        self._examiner: Examiner | None = None

    def run(self) -> None:
        start = time.monotonic()
        try:
            try:
                runtime = self._prepare()
                self._execute(runtime)
                self._compute_references(runtime)
                self._judge()
                self._look_again(runtime)
            except (UnavailableError, OSError) as error:
                self._problems.append(str(error))
            self._judge()
        except KeyboardInterrupt:
            self._problems.append("the run was interrupted")
            self._project.archive.offline = True
            self._judge()
            raise
        except UsageError as error:
            self._problems.append(str(error))
            raise
        finally:
            self._conclude()
            self._result.seconds = time.monotonic() - start

    def _prepare(self) -> Runtime:
        folder = self._context.folder / "cells" / self._cell.id
        folder.mkdir(parents=True)
        say = self._context.progress.say
        runtime = self._project.local.prepare(
            self._cell, self._assignment.runner, folder / "install.log", say
        )
        self._result.runtime = runtime.name
        return runtime

    def _execute(self, runtime: Runtime) -> None:
        def record(outcome: Outcome) -> None:
            info = self._cases[outcome.case]
            if outcome.status == "ok":
                self._produced[info.id] = Produced(
                    digest=outcome.digest,
                    inputs=outcome.inputs,
                    source=info.source,
                    dtype=info.dtype,
                    has_reference=info.has_reference,
                    invariants=outcome.invariants,
                )
            self._outcomes[info.id] = outcome
            self._context.progress.advance("cases", len(self._outcomes), len(self._cases))

        carry_out(self._in_cell(runtime, "cases").work(self._choose_cases, record))

    def _in_cell(self, runtime: Runtime, name: str) -> Supervisor:
        return self._project.local.supervisor(
            self._cell, runtime, self._context.suites, self._context.folder, name
        )

    def _on_cpu(self, runtime: Runtime, name: str, cases: Iterable[str]) -> list[Supervisor]:
        suites, folder = self._context.suites, self._context.folder
        seconds = [self._outcomes[case_id].seconds for case_id in cases]
        return self._project.local.reference_supervisors(self._cell, runtime, suites, folder, name, seconds)

    def _choose_cases(self, ready: Ready) -> list[Order]:
        self._accept(ready.fingerprint)
        request, cases = self._context.request, [CaseInfo(**fields) for fields in ready.cases]
        self._problems += [
            f"this stack can't load the suite {name}: {why}" for name, why in ready.unloadable.items()
        ]
        loaded = {case.id.partition("::")[0] for case in cases} | ready.unloadable.keys()
        if empty := [path for name, path in self._context.suites.items() if name not in loaded]:
            raise UsageError(f"{empty[0]} has no cases. Decorate a function with @goldmatrix.case.")
        unmatched = [k for k in request.keyword if not any(k.lower() in case.id.lower() for case in cases)]
        if unmatched and not ready.unloadable:
            raise UsageError(f"-k '{unmatched[0]}' is part of no case's id. An id looks like {cases[0].id}.")
        self._cases = {case.id: case for case in cases if request.wants_case(case.id)}
        return [Order(case.id, self._time_limit(case)) for case in self._cases.values()]

    def _time_limit(self, case: CaseInfo) -> float:
        slowdown = _EMULATION_SLOWDOWN if self._cell.emulated else 1
        return (
            self._context.request.timeout or (case.timeout or self._project.local.worker.timeout) * slowdown
        )

    def _accept(self, found: dict[str, Any]) -> None:
        result, target = self._result, Target(found["architecture"], found["precision"], self._cell.emulated)
        result.fingerprint = found
        on_gpu_node = not (self._cell.cpu or self._cell.emulated) and bool(self._project.local.host.gpus)
        if wrong := contradictions(
            self._cell, found, self._project.policy.arithmetic_of(target), on_gpu_node
        ):
            raise UnavailableError(f"the stack is not what this cell asks for: {'; '.join(wrong)}")
        result.target = str(target)
        if self._cell.build == "installed":
            hardware = {"gpu": found["gpu"]} if found["device"] == "cuda" else {"cpu": found["isa"]}
            release = {"torch": ".".join(map(str, numbers(found["torch"])))}
            libraries = {axis: found[axis] for axis in ("cuda", "cudnn", "nccl") if found.get(axis)}
            result.axes = hardware | release | libraries | result.axes
            if on_gpu_node and found["device"] == "cpu":
                result.notes.append("This torch was built without CUDA, so the GPU was not tested.")
        self._examiner = Examiner(
            self._project, self._context.locks, result, self._context.folder / TENSORS_FOLDER
        )
        self._excuses = Excuses(self._project.known_issues, result)

    def _compute_references(self, runtime: Runtime) -> None:
        orders: dict[str, Order] = {}
        for case_id, produced in self._produced.items():
            arithmetics = self._lacking(case_id, produced)
            if arithmetics is not None:
                shared = self._context.references.get(
                    (runtime.name, case_id, produced.inputs, produced.source)
                )
                if shared and not self._uncovered(arithmetics, shared.envelopes):
                    produced.reference = shared
                else:
                    orders[case_id] = Order(
                        case_id, self._project.local.worker.reference_timeout, "reference", arithmetics
                    )
        if not orders:
            return
        stack: dict[str, str] = {}
        finished = []

        def on_ready(ready: Ready) -> None:
            stack.update(stack_of(ready.fingerprint))

        def record(outcome: Outcome) -> None:
            produced = self._produced[outcome.case]
            if outcome.status == "ok":
                produced.reference = ComputedReference(
                    digest=outcome.digest, envelopes=outcome.envelopes, stack=stack
                )
                self._context.references[runtime.name, outcome.case, produced.inputs, produced.source] = (
                    produced.reference
                )
            else:
                produced.reference_fault = outcome.message or outcome.status
            finished.append(outcome.case)
            self._context.progress.advance("references", len(finished), len(orders))

        self._context.progress.say(f"computing {wording.counted(len(orders), 'reference')} in float64")
        share_out(list(orders.values()), self._on_cpu(runtime, "references", orders), record, on_ready)

    def _lacking(self, case_id: str, produced: Produced) -> list[Arithmetic] | None:
        """The envelopes to compute along with the reference; None if all that is needed is stored."""
        examiner, recording = self._examiner, self._context.recording
        assert examiner is not None
        if not produced.has_reference or (recording is None and examiner.is_settled(case_id, produced)):
            return None
        wanted = list(dict.fromkeys([*examiner.arithmetics, *(recording or ())]))
        stored = examiner.stored_reference(case_id, produced)
        if stored is None or not is_current(stored, produced) or self._context.request.new_reference:
            return wanted
        return self._uncovered(wanted, stored.envelopes) or None

    def _uncovered(self, wanted: Sequence[Arithmetic], keys: Collection[str]) -> list[Arithmetic]:
        """A rough envelope is enough only for a stack that can do no better."""
        can_do_better = self._result.fingerprint["dispatch_modes"]
        return [a for a in wanted if a.key not in keys and (can_do_better or a.rough_key not in keys)]

    def _judge(self) -> None:
        if (examiner := self._examiner) is None:
            return
        waiting = [case_id for case_id in self._outcomes if case_id not in self._verdicts]
        downloads = (examiner.downloads(c, self._produced[c]) for c in waiting if c in self._produced)
        self._project.archive.prefetch(stored for needed in downloads for stored in needed)
        for case_id in waiting:
            try:
                self._verdicts[case_id] = self._verdict(examiner, self._outcomes[case_id])
            except UnavailableError as error:
                self._verdicts[case_id] = Unjudged(id=case_id, reason=str(error))
                self._problems.append(str(error))
            self._context.progress.advance("verdicts", len(self._verdicts), len(self._outcomes))

    def _look_again(self, runtime: Runtime) -> None:
        examiner = self._examiner
        assert examiner is not None
        first = {
            i: v
            for i, v in self._verdicts.items()
            if isinstance(v, CaseResult) and examiner.wants_second_look(v)
        }
        if not first:
            return
        looks: Mapping[str, SecondLook | str] = dict.fromkeys(first, "it needs torch 2.0 or later")
        if self._result.fingerprint["dispatch_modes"]:
            self._context.progress.say(
                f"replaying the jumps of {wording.counted(len(first), 'case')} in float64"
            )
            looks = look_again(
                {case_id: self._time_limit(self._cases[case_id]) for case_id in first},
                examiner.arithmetic,
                self._in_cell(runtime, "decisions"),
                self._on_cpu(runtime, "replays", first),
                self._project.local.worker.reference_timeout,
            )
        for case_id, look in looks.items():
            if isinstance(look, SecondLook) and examiner.speaks_for(case_id, self._produced[case_id], look):
                self._produced[case_id].second_look = look
                del self._verdicts[case_id]
            else:
                why = look if isinstance(look, str) else "a rerun made other decisions"
                first[case_id].notes.append(f"Its outputs jump, and got no second look: {why}.")

    def _verdict(self, examiner: Examiner, outcome: Outcome) -> CaseResult | Unjudged:
        produced = self._produced.get(outcome.case)
        case = examiner.examine(outcome.case, produced) if produced else examiner.without_outputs(outcome)
        if produced and case.verdict == "error" and not produced.reference_fault:
            return Unjudged(id=case.id, reason="the run ended before its reference was computed")
        case.seconds, case.figures = outcome.seconds, outcome.figures
        return case

    def _conclude(self) -> None:
        result = self._result
        verdicts = [self._verdicts.get(c) or Unjudged(id=c, reason="it was not run") for c in self._cases]
        result.cases = [verdict for verdict in verdicts if isinstance(verdict, CaseResult)]
        result.unjudged = [verdict for verdict in verdicts if isinstance(verdict, Unjudged)]
        result.complete = bool(verdicts) and not result.unjudged and not self._problems
        result.reason = "\n  ".join(list(dict.fromkeys(self._problems))[:3])
        if self._examiner:
            for case in result.cases:
                self._excuses.apply(case)
            whole = [] if self._context.request.keyword or not result.complete else list(self._context.suites)
            result.notes += self._excuses.unneeded(whole)
        judged = {case.suite for case in result.cases if case.evidence}
        idle = list(dict.fromkeys(case.suite for case in result.cases if case.suite not in judged))
        if any(map(self._context.gates.fail, result.cases)):
            result.status = "failed"
        elif result.complete and not idle:
            result.status = "passed"
        elif not result.reason:
            result.reason = (
                f"every selected case of {', '.join(idle)} was skipped, or had no golden and no reference, "
                "so that proves nothing"
            )
