"""Takes one cell from its runtime to its verdicts."""

import contextlib
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from goldmatrix.cell import LIBRARIES, Target, numbers
from goldmatrix.errors import UnavailableError, UsageError
from goldmatrix.judge import Ending, second_look_reach, verdict
from goldmatrix.protocol import CaseInfo, Order, Outcome, Ready, suite_of
from goldmatrix.report import CellProgress, wording
from goldmatrix.results import (
    CELLS_FOLDER,
    STACK_SUITE,
    TENSORS_FOLDER,
    CaseResult,
    CellResult,
    Gates,
    Produced,
    SecondLook,
    Unjudged,
)
from goldmatrix.runners import Foreman, carry_out, contradictions, faults_of_stack, misplaced
from goldmatrix.runtimes import Runtime, Say, short_digest
from goldmatrix.store import Locks
from goldmatrix.workflow import run_folder
from goldmatrix.workflow.evidence import EvidenceLoader
from goldmatrix.workflow.project import Project
from goldmatrix.workflow.references import References
from goldmatrix.workflow.request import Request
from goldmatrix.workflow.second_look import look_again
from goldmatrix.workflow.selection import Assignment

_EMULATION_SLOWDOWN = 30
# Slurm kills a job 30 s after SIGTERM, and the results must be written by then.
_SECONDS_TO_JUDGE_WHEN_STOPPED = 5
_IDLE_GPU = "its work never touched the GPU, so it says nothing about it. Compute on t.device"


@dataclass
class RunContext:
    """What the cells of one run share."""

    project: Project
    request: Request
    suites: Mapping[str, Path]
    folder: Path
    locks: Locks
    gates: Gates
    references: References
    # Cells that run side by side take turns at the work that fills the CPUs, or that shares the store.
    turn: threading.Lock = field(default_factory=threading.Lock)


class CellRun:
    """Fills in ``result`` as it goes, so whatever stops it leaves the verdicts so far."""

    def __init__(self, context: RunContext, assignment: Assignment, result: CellResult) -> None:
        self._context, self._project = context, context.project
        self._assignment, self._cell, self._result = assignment, assignment.cell, result
        self._cases: dict[str, CaseInfo] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._produced: dict[str, Produced] = {}
        self._verdicts: dict[str, CaseResult | Unjudged] = {}
        self._reaches: dict[str, list[float]] = {}  # of the cases that wait for a second look
        self._problems: list[str] = []
        self._loader: EvidenceLoader | None = None
        self._runtime: Runtime | None = None
        self._looked_again = False

    def prepare(self, say: Say) -> None:
        start, folder = time.monotonic(), self._context.folder / CELLS_FOLDER / self._cell.id
        try:
            run_folder.clear_cell(folder)  # of a run that is resumed
            folder.mkdir(parents=True, exist_ok=True)
            runtime = self._project.provisioner.prepare(
                self._cell, self._assignment.runner, folder / "install.log", say
            )
            self._runtime, self._result.runtime, self._result.image = runtime, runtime.name, runtime.image
        except (UnavailableError, OSError) as error:
            self._problems.append(str(error))
            self._conclude()
        self._result.seconds = time.monotonic() - start

    def run(self, progress: CellProgress) -> None:
        start, runtime, self._progress = time.monotonic(), self._runtime, progress
        if runtime is None:
            return
        try:
            try:
                self._execute(runtime)
                self._compute_references(runtime)
                self._judge()
                self._look_again(runtime)
                self._looked_again = True
            except (UnavailableError, OSError) as error:
                self._problems.append(str(error))
            self._judge()
        except KeyboardInterrupt:
            self._problems.append("the run was interrupted")
            self._project.archive.offline = "the run ended before its golden was downloaded"
            self._judge(time.monotonic() + _SECONDS_TO_JUDGE_WHEN_STOPPED)
            raise
        except UsageError as error:
            self._problems.append(str(error))
            raise
        finally:
            self._conclude()
            self._result.seconds += time.monotonic() - start

    def _execute(self, runtime: Runtime) -> None:
        def record(outcome: Outcome) -> None:
            info = self._cases[outcome.case]
            if outcome.status == "ok" and outcome.left_gpu_idle:
                outcome = dataclasses.replace(outcome, status="skipped", message=_IDLE_GPU)
            if outcome.status == "ok":
                self._produced[info.id] = Produced(
                    digest=outcome.digest,
                    inputs=outcome.inputs,
                    source=info.source,
                    dtype=info.dtype,
                    has_reference=info.has_reference,
                    has_formula=info.has_formula,
                    invariants=outcome.invariants,
                    blank=list(outcome.blank),
                )
            self._outcomes[info.id] = outcome
            self._judge_if_settled(outcome)
            self._progress.advance("cases", len(self._outcomes), len(self._cases))

        def choose_the_rest(ready: Ready) -> list[Order]:
            self._prove(ready.fingerprint)
            return [Order(case.id, self._time_limit(case)) for case in self._spread_out()]

        with self._in_cell(runtime, "cases") as supervisor:
            carry_out(supervisor.work(self._choose_cases, record))
        if rest := self._spread_out():
            with self._in_cell(runtime, "gpus", max(case.gpus for case in rest)) as supervisor:
                carry_out(supervisor.work(choose_the_rest, record))

    def _judge_if_settled(self, outcome: Outcome) -> None:
        """Now, while the worker is busy and this process is not. An update may need a reference even so."""
        produced, loader = self._produced.get(outcome.case), self._loader
        is_run = self._context.references.recording is None
        if (
            is_run
            and produced
            and loader
            and (evidence := loader.evidence(outcome.case, produced)).is_settled
        ):
            self._verdicts[outcome.case] = _measured(verdict(evidence), outcome)

    def _spread_out(self) -> list[CaseInfo]:
        """The cases that need several GPUs, and can have them. The others keep only one busy."""
        most = self._project.local.most_gpus(self._cell)
        return [case for case in self._cases.values() if 1 < case.gpus <= most]

    @contextlib.contextmanager
    def _in_cell(self, runtime: Runtime, name: str, gpu_count: int = 1) -> Iterator[Foreman]:
        local, context = self._project.local, self._context
        with local.gpus(self._cell, gpu_count) as gpus:
            self._result.gpus = list(dict.fromkeys([*self._result.gpus, *gpus]))
            yield local.supervisor(self._cell, runtime, context.suites, context.folder, name, gpus)

    def _on_cpu(self, runtime: Runtime, name: str, cases: Iterable[str]) -> Sequence[Foreman]:
        suites, folder = self._context.suites, self._context.folder
        seconds = [self._outcomes[case_id].seconds for case_id in cases]
        return self._project.local.reference_supervisors(self._cell, runtime, suites, folder, name, seconds)

    def _choose_cases(self, ready: Ready) -> list[Order]:
        request, cases = self._context.request, [CaseInfo(**fields) for fields in ready.cases]
        loader = self._accept(ready.fingerprint, [case.id for case in cases])
        self._problems += [
            f"this stack can't load the suite {name}: {why}" for name, why in ready.unloadable.items()
        ]
        loaded = {suite_of(case.id) for case in cases} | ready.unloadable.keys()
        if empty := [path for name, path in self._context.suites.items() if name not in loaded]:
            raise UsageError(f"{empty[0]} has no cases. Decorate a function with @goldmatrix.case.")
        unmatched = [k for k in request.keyword if not any(k.lower() in case.id.lower() for case in cases)]
        if unmatched and not ready.unloadable:
            raise UsageError(f"-k '{unmatched[0]}' is part of no case's id. An id looks like {cases[0].id}.")
        if request.suite and request.keyword:
            matching = {suite_of(c.id) for c in cases if Request(keyword=request.keyword).wants_case(c.id)}
            if idle := sorted(loaded - matching - ready.unloadable.keys()):
                raise UsageError(f"-k selects no case of the suite {idle[0]}. Drop it from --suite.")
        self._cases = {case.id: case for case in cases if request.wants_case(case.id)}
        if request.shard:
            whole = dataclasses.replace(request, shard="", done=frozenset())
            self._result.selection = short_digest(
                sorted((c.id, c.source) for c in cases if whole.wants_case(c.id))
            )
        endings = {
            f"{STACK_SUITE}::{name}": Ending("invariant", fault)
            for name, fault in faults_of_stack(ready.fingerprint, loader.arithmetic).items()
        }
        if not request.keyword:
            gone = self._gone(loader, cases, self._context.suites.keys() - ready.unloadable.keys())
            endings |= {case_id: Ending("gone") for case_id in gone if request.wants_case(case_id)}
        self._verdicts |= {i: verdict(loader.evidence(i, ending)) for i, ending in endings.items()}
        later = set(self._spread_out())
        return [Order(case.id, self._time_limit(case)) for case in self._cases.values() if case not in later]

    def _gone(self, loader: EvidenceLoader, cases: Sequence[CaseInfo], suites: Collection[str]) -> list[str]:
        """The recorded cases that the suites no longer declare, also those of a file that was renamed."""
        recorded = {suite: loader.recorded(suite) for suite in sorted(suites)}
        if not all(recorded.values()):
            unrecorded = {(c.id.partition("::")[2], c.source) for c in cases if not recorded[suite_of(c.id)]}
            beside = (
                file.stem for path in self._context.suites.values() for file in path.parent.glob("*.py")
            )
            present = {*beside, *self._project.named_suites()}
            for suite in sorted({suite for _, suite in self._context.locks.names()} - present):
                entries = loader.recorded(suite)
                if any((i.partition("::")[2], entry.source) in unrecorded for i, entry in entries.items()):
                    recorded[suite] = entries
        return sorted({i for entries in recorded.values() for i in entries} - {case.id for case in cases})

    def _time_limit(self, case: CaseInfo) -> float:
        slowdown = _EMULATION_SLOWDOWN if self._cell.emulated else 1
        return (
            self._context.request.timeout or (case.timeout or self._project.local.worker.timeout) * slowdown
        )

    def _prove(self, found: dict[str, Any]) -> Target:
        target = Target(found["architecture"], found["precision"], self._cell.emulated)
        arithmetic, image = self._project.policy.arithmetic_of(target), self._result.image
        wrong = contradictions(self._cell, image, found, arithmetic, self._unused_gpu())
        if wrong := wrong + misplaced(found, self._runtime, self._context.request.prefix):
            raise UnavailableError(f"the stack is not what this cell asks for: {'; '.join(wrong)}")
        return target

    def _unused_gpu(self) -> str:
        """What shows that this machine has a GPU, unless the cell asks for the CPU."""
        return "" if self._cell.cpu or self._cell.emulated else self._project.local.host.sign_of_gpu

    def _accept(self, found: dict[str, Any], case_ids: Sequence[str]) -> EvidenceLoader:
        result = self._result
        for axis, library in found.get("libraries", {}).items():
            library["asked"] = getattr(self._cell, axis)
        result.fingerprint = found
        result.target = str(self._prove(found))
        if self._cell.build == "installed":
            hardware = {"gpu": found["gpu"]} if found["device"] == "cuda" else {"cpu": found["isa"]}
            release = {"torch": ".".join(map(str, numbers(found["torch"])))}
            libraries = {axis: found[axis] for axis in LIBRARIES if found.get(axis)}
            result.axes = hardware | release | libraries | result.axes
            if found["device"] == "cpu" and self._unused_gpu():
                result.notes.append("This torch was built for no GPU, so this machine's was not tested.")
        folder = self._context.folder / TENSORS_FOLDER
        self._loader = EvidenceLoader(self._project, self._context.locks, result, folder, case_ids)
        return self._loader

    def _compute_references(self, runtime: Runtime) -> None:
        loader = self._loader
        assert loader is not None
        waiting = {i: self._produced[i] for i in self._waiting() if i in self._produced}
        workers = functools.partial(self._on_cpu, runtime, "references")
        with self._context.turn:
            self._project.archive.prefetch(s for i, run in waiting.items() for s in loader.downloads(i, run))
            self._context.references.supply(waiting, loader, runtime.name, workers, self._progress)

    def _waiting(self) -> list[str]:
        return [case_id for case_id in self._outcomes if case_id not in self._verdicts]

    def _judge(self, deadline: float = math.inf) -> None:
        if self._loader is None:
            return
        with self._context.turn:
            for case_id in self._waiting():
                if time.monotonic() > deadline:
                    return
                try:
                    self._verdicts[case_id] = self._verdict(self._loader, self._outcomes[case_id])
                except UnavailableError as error:
                    self._verdicts[case_id] = Unjudged(id=case_id, reason=str(error))
                    self._problems.append(str(error))
                self._progress.advance("verdicts", len(self._verdicts), len(self._outcomes))

    def _verdict(self, loader: EvidenceLoader, outcome: Outcome) -> CaseResult | Unjudged:
        produced, references = self._produced.get(outcome.case), self._context.references
        if produced and references.is_owed(outcome.case, produced, loader):
            return Unjudged(id=outcome.case, reason="the run ended before its reference was computed")
        evidence = loader.evidence(outcome.case, produced or Ending(outcome.status, outcome.message))
        result = verdict(evidence)
        if produced:
            # An update that replaces the stored reference holds the outputs to today's alone.
            is_replaced = references.recording is not None and (references.renew or result.verdict == "stale")
            decisive = evidence.without_records() if is_replaced and evidence.computed else evidence
            if reach := second_look_reach(decisive, result if decisive is evidence else verdict(decisive)):
                self._reaches[outcome.case] = reach
        return _measured(result, outcome)

    def _look_again(self, runtime: Runtime) -> None:
        assert self._loader is not None
        if not self._reaches:
            return
        looks: Mapping[str, SecondLook | str] = dict.fromkeys(self._reaches, "it needs torch 2.0 or later")
        if self._loader.has_dispatch_modes:
            self._progress.say(f"replaying the jumps of {wording.counted(len(looks), 'case')} in float64")
            looks = look_again(
                {case_id: self._time_limit(self._cases[case_id]) for case_id in looks},
                self._reaches,
                self._loader.arithmetic,
                self._in_cell(runtime, "decisions"),
                self._on_cpu(runtime, "replays", looks),
                self._project.local.worker.reference_timeout,
            )
        for case_id, look in looks.items():
            if isinstance(look, SecondLook):
                self._produced[case_id].second_look = look
            else:
                self._produced[case_id].second_look_fault = look
            del self._verdicts[case_id]
        self._reaches.clear()

    def _conclude(self) -> None:
        result, request = self._result, self._context.request
        for case_id in self._reaches:
            self._verdicts[case_id] = Unjudged(id=case_id, reason="the run ended before its second look")
        verdicts = [found for case_id, found in self._verdicts.items() if case_id not in self._cases]
        for case_id in self._cases:
            reason = "the run ended before it was judged" if case_id in self._outcomes else "it was not run"
            verdicts.append(self._verdicts.get(case_id) or Unjudged(id=case_id, reason=reason))
        result.cases = [found for found in verdicts if isinstance(found, CaseResult)]
        result.unjudged = [found for found in verdicts if isinstance(found, Unjudged)]
        result.complete = self._looked_again and not result.unjudged and not self._problems
        result.reason = "\n  ".join(list(dict.fromkeys(self._problems))[:3])
        if self._loader and not request.is_part:  # an entry's other cases may fail in another job
            whole = [] if request.keyword or not result.complete else list(self._context.suites)
            result.notes += self._loader.setting.issues.unneeded(result.cases, whole)
        result.conclude(self._context.gates)


def _measured(result: CaseResult, outcome: Outcome) -> CaseResult:
    result.seconds, result.figures = outcome.seconds, outcome.figures
    return result
