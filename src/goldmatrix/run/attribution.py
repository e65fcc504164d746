"""Finds out whose fault a failure is: it runs the upstream faults' reproducers, and asks the baseline."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from goldmatrix.core.progress import CellProgress
from goldmatrix.core.results import ACCEPTANCE_SUITE, CaseResult, CellResult, FoundFault
from goldmatrix.judge import UpstreamFault, upstream_faults
from goldmatrix.portable.protocol import Order, Outcome
from goldmatrix.run.context import RunContext
from goldmatrix.runners.local.supervisor import carry_out
from goldmatrix.runners.local.workers import CellWorkers

_REPRODUCER_SECONDS = 300


@dataclass(frozen=True)
class Attribution:
    context: RunContext
    workers: CellWorkers
    result: CellResult
    progress: CellProgress
    baseline: Callable[[Collection[str]], Sequence[CaseResult]] | None  # gives its results for some cases

    def may_explain(self, case_id: str) -> bool:
        return bool(self.baseline) or any(fault.names(case_id) for fault in self._faults())

    def find_upstream_faults(self, failed: Collection[str]) -> list[UpstreamFault]:
        """Returns those that the stack shows, though its release had mended them.

        Acceptance tries all. Other runs try only those that name a case that failed.
        """
        options = self.context.options
        wants_all = ACCEPTANCE_SUITE in self.context.suites and not options.keyword
        if not (wants_all or failed):
            return []
        faults = [
            fault
            for fault in self._faults()
            if (wants_all and not fault.compiles) or any(map(fault.names, failed))
        ]
        if not faults:
            return []
        orders = [Order(f.name, _REPRODUCER_SECONDS, "reproduce", script=f.reproducer) for f in faults]
        outcomes: dict[str, Outcome] = {}

        def record(outcome: Outcome) -> None:
            outcomes[outcome.case] = outcome
            self.progress.advance()

        self.progress.begin("faults of PyTorch's releases", len(orders))
        carry_out(self.workers.for_reproducers().work(lambda _: orders, record))
        shown = [fault for fault in faults if fault.is_shown_by(outcomes[fault.name])]
        mended = [fault for fault in shown if fault.is_gone_from(self.result.fingerprint)]
        self.result.upstream = [
            FoundFault(name=f.name, reason=f.reason, reproducer=f.reproducer)
            for f in shown
            if f not in mended
        ]
        return mended

    def _faults(self) -> list[UpstreamFault]:
        return [f for f in upstream_faults() if f.device == "any" or self.result.fingerprint.on_cpu]
