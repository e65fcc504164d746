"""The stage that follows a cell's run: it repeats the cases, looks closer at odd ones, and blames."""

import os
import sys
import time
from collections.abc import Collection, Iterator, Sequence

from goldmatrix.core.cell import Cell
from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.progress import CellProgress
from goldmatrix.core.repeats import Finding, Observed, Repeats
from goldmatrix.core.results import TENSORS_FOLDER, CaseResult, CellResult
from goldmatrix.core.sentences import counted
from goldmatrix.judge import NEW_PROCESSES, findings_of, needs_more_processes, needs_more_runs
from goldmatrix.run.context import RunContext
from goldmatrix.run.repeats.observations import Observations
from goldmatrix.run.repeats.odd_outputs import difference_in, verdicts_of
from goldmatrix.run.repeats.passes import Passes
from goldmatrix.run.repeats.request import seconds_to_repeat
from goldmatrix.runners.local.workers import CellWorkers
from goldmatrix.runners.nodes import node_name
from goldmatrix.runtimes import short_digest
from goldmatrix.vendors import Gpu

_FEWEST_RUNS = 2
# A case with odd runs gets ten times as many, so that one that rarely varies does so on the peers too.
_MORE_RUNS_FACTOR, _MORE_RUNS, _FEWEST_MORE_RUNS, _MORE_SECONDS = 10, 200, 20, 30
_UNFINISHED = "the run ended before its repeats did"


class RepeatStage:
    """It adds to ``result`` even if it is stopped. The cell is incomplete for as long as it runs."""

    def __init__(
        self,
        context: RunContext,
        cell: Cell,
        workers: CellWorkers,
        result: CellResult,
        progress: CellProgress,
    ) -> None:
        self._context, self._cell, self._result = context, cell, result
        self._runtime, self._progress = workers.runtime, progress
        self._is_asked = bool(context.options.repeat or context.options.duration)
        cases = {case.id: case for case in result.cases if case.produced}
        self._passes = Passes(context, workers, progress, result.fingerprint, cases, self._gpus())
        self._seen = Observations(node_name())

    def run(self) -> None:
        result, start = self._result, time.monotonic()
        if not result.target:  # its stack was refused
            return
        problems = [] if result.complete else [result.reason]
        self._conclude([*problems, _UNFINISHED])
        repeats = None
        try:
            if self._is_asked or len(self._passes.gpus) > 1:
                self._repeat()
                self._look_closer()
                repeats = self._judged()
        except (UnavailableError, OSError) as error:
            problems.append(str(error))
        except BaseException:
            problems.append(_UNFINISHED)
            raise
        finally:
            if repeats or self._seen.asked:
                result.repeats = [repeats or self._undecided()]
                result.gpus = list(dict.fromkeys(filter(None, [*result.gpus, *self._passes.uuids])))
            result.notes += self._notes()
            result.seconds += time.monotonic() - start
            self._conclude([*problems, *self._problems()])

    def _gpus(self) -> list[Gpu]:
        host, device = self._context.project.local.host, self._result.fingerprint.device
        if self._cell.needs_gpu:
            return host.gpus_for(self._cell)
        return [gpu for gpu in host.gpus if gpu.vendor.torch_device == device]

    def _repeat(self) -> None:
        passes, options, into = self._passes, self._context.options, self._seen.asked
        seconds, fewest = seconds_to_repeat(options), options.repeat or _FEWEST_RUNS
        length = f"for {options.duration}" if seconds else f"{fewest:,} times"
        where = f" on {counted(len(passes.gpus), 'GPU')}" if passes.gpus else ""
        self._progress.say(f"repeating {counted(len(passes.cases), 'case')} {length}{where}")
        passes.run("repeated cases", passes.cases, into, fewest, sys.maxsize if seconds else 0, seconds)
        # The last cases may have run only once, and left their share of the time.
        if seconds and (left := passes.deadline - time.time()) > seconds / 10:
            passes.run("repeated cases", self._seen.comparable(passes.uuids), into, fewest, sys.maxsize, left)

    def _look_closer(self) -> None:
        passes, done = self._passes, self._run_further(())
        for _ in range(NEW_PROCESSES):
            comparable = self._seen.comparable(passes.uuids)
            differing = [case for case, seen in comparable.items() if needs_more_processes(seen)]
            passes.run("odd cases in new processes", differing, self._seen.more, _FEWEST_RUNS)
        self._run_further(done)  # those processes may have had a case's first odd runs

    def _run_further(self, but: Collection[str]) -> list[str]:
        comparable = self._seen.comparable(self._passes.uuids)
        cases = [case for case, seen in comparable.items() if case not in but and needs_more_runs(seen)]
        most = max([_MORE_RUNS, *(_MORE_RUNS_FACTOR * o.runs for case in cases for o in comparable[case])])
        into = self._seen.more
        self._passes.run("odd cases with further runs", cases, into, _FEWEST_MORE_RUNS, most, _MORE_SECONDS)
        return cases

    def _sorted(self) -> Repeats:
        found = self._result.fingerprint
        repeats = Repeats(
            node=self._seen.node,
            model=found.gpu or found.cpu,
            kind=short_digest([self._result.target, found.multiprocessors, found.stack()]),
            gpus=self._passes.uuids,
            is_asked=self._is_asked,
        )
        self._seen.sort_into(repeats)
        return repeats

    def _judged(self) -> Repeats:
        repeats, ready = self._sorted(), self._passes.ready
        if not (repeats.odd and ready):
            return repeats
        self._progress.begin("judging the odd outputs")
        saved = [o for case in repeats.odd for uuid in repeats.gpus for o in self._seen.saved(case, uuid)]
        verdicts = verdicts_of(saved, ready, self._context, self._cell, self._runtime, self._result)
        for case, seen in list(repeats.odd.items()):
            for o in seen:
                _add_verdicts(
                    o, [verdicts[case, outcome.digest] for outcome in self._seen.saved(case, o.gpu)]
                )
                o.difference = difference_in(
                    self._seen.outcomes(case, o.gpu), self._context.folder / TENSORS_FOLDER
                )
            repeats.findings += (found := findings_of(case, seen))
            if not found and case in repeats.not_compared:
                del repeats.odd[case]
        return repeats

    def _undecided(self) -> Repeats:
        """For a stage that was stopped. Without the further runs and the limits, nothing is blamed."""
        repeats = self._sorted()
        for case in sorted(repeats.odd.keys() - repeats.not_compared.keys()):
            for o in [o for o in repeats.odd[case] if o.odd or o.ended] or repeats.odd[case]:
                odd = (
                    f"{o.odd:,} of {o.runs:,} runs gave other bits"
                    if o.odd
                    else "the GPUs gave different bits"
                )
                reason = f"{o.message or odd}, and the run ended before it found out why"
                repeats.findings.append(
                    Finding(case=case, kind="undecided", gpu=o.gpu, node=o.node, reason=reason)
                )
        repeats.odd = {}  # so that no other node's runs decide them
        return repeats

    def _problems(self) -> Iterator[str]:
        passes = self._passes
        for uuid, why in passes.broken.items():
            yield f"its repeats on {uuid or 'its device'} could not go on: {why}"
        for uuid, found in passes.unlike.items() if self._cell.needs_gpu else ():
            yield (
                f"{uuid} was not tested: it is a {found.gpu} with {found.multiprocessors} multiprocessors, "
                f"and the first GPU is a {passes.first.gpu} with {passes.first.multiprocessors}"
            )
        if short := self._seen.short_of_memory():
            yield f"the repeats of {short.case} ran out of memory: {short.message}"
        given = os.environ.get("SLURM_GPUS_ON_NODE", "")
        if self._context.options.each_gpu and given.isdecimal() and int(given) > len(passes.gpus):
            yield f"Slurm gave its job {given} GPUs on {self._seen.node}, but it found {len(passes.gpus)}"

    def _notes(self) -> Iterator[str]:
        found = self._result.fingerprint
        for uuid, other in () if self._cell.needs_gpu else self._passes.unlike.items():
            yield f"{uuid} was not tested, since it is a {other.gpu}. Select it with --gpu."
        if found.gpu_count > 1 and not self._passes.gpus:
            yield f"Only the first of {found.gpu_count} {found.device} devices was tested."

    def _conclude(self, problems: Sequence[str]) -> None:
        self._result.complete, self._result.reason = not problems, "\n  ".join(filter(None, problems))
        self._result.conclude(self._context.gates)


def _add_verdicts(seen: Observed, verdicts: Sequence[CaseResult]) -> None:
    seen.past_limits = next((v.reason.partition("\n")[0] for v in verdicts if v.verdict == "failed"), "")
    seen.has_passed = any(v.verdict in ("identical", "close", "new", "inconclusive") for v in verdicts)
    seen.has_recorded_bits = any(v.verdict == "identical" for v in verdicts)
