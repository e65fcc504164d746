"""Computes the references and envelopes that a cell's cases need, and that are not stored."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.progress import CellProgress
from goldmatrix.core.results import ComputedReference, Produced
from goldmatrix.core.sentences import counted
from goldmatrix.judge import is_complete
from goldmatrix.portable.arithmetic import Arithmetic
from goldmatrix.portable.envelope import Envelope
from goldmatrix.portable.protocol import Order, Outcome, Ready
from goldmatrix.run.evidence import EvidenceLoader, is_current
from goldmatrix.runners.local.supervisor import WorkerClient, share_out
from goldmatrix.store import Reference


@dataclass
class References:
    """Computes references, and remembers them. All cells of a run share one instance."""

    seconds: float  # the time limit of each
    renew: bool  # stored references are computed again too
    # Not None when goldens will be recorded: the envelopes to store beside each cell's own.
    recording: Sequence[Arithmetic] | None
    # By runtime, case, inputs and source, so that cells with the same software compute each one once.
    _computed: dict[tuple[str, ...], ComputedReference] = field(default_factory=dict)

    def supply(
        self,
        cases: Mapping[str, Produced],
        loader: EvidenceLoader,
        runtime: str,
        workers: Callable[[Iterable[str]], Sequence[WorkerClient]],
        progress: CellProgress,
    ) -> None:
        """Fills in each case's reference, or why it has none. ``workers`` gives workers for some cases."""

        def key(case_id: str) -> tuple[str, ...]:
            return runtime, case_id, cases[case_id].inputs, cases[case_id].source

        orders: dict[str, Order] = {}
        for case_id, produced in cases.items():
            arithmetics = self._lacking(case_id, produced, loader)
            if arithmetics is not None:
                shared = self._computed.get(key(case_id))
                if shared and all(_has_its_best(a, shared.envelopes, loader) for a in arithmetics):
                    produced.reference = shared
                else:
                    orders[case_id] = Order(case_id, self.seconds, "reference", arithmetics)
        if not orders:
            return
        stack: dict[str, str] = {}
        finished = []

        def on_ready(ready: Ready) -> None:
            stack.update(ready.fingerprint.stack())

        def record(outcome: Outcome) -> None:
            if outcome.status == "ok":
                reference = ComputedReference(
                    digest=outcome.digest, envelopes=outcome.envelopes, stack=stack, is_rerun=outcome.is_rerun
                )
                cases[outcome.case].reference = self._computed[key(outcome.case)] = reference
            else:
                cases[outcome.case].reference_fault = outcome.message or outcome.status
                # The case itself ran to its end, so a crash or a hang comes from how it is run here.
                is_ours = outcome.status in ("our-fault", "crash", "timeout")
                cases[outcome.case].reference_fault_is_ours = is_ours
            finished.append(outcome.case)
            progress.advance("references", len(finished), len(orders))

        progress.say(f"computing {counted(len(orders), 'reference')} in float64")
        share_out(list(orders.values()), workers(orders), record, on_ready)

    def is_owed(self, case_id: str, produced: Produced, loader: EvidenceLoader) -> bool:
        """Whether the case still waits for ``supply``."""
        tried = produced.reference or produced.reference_fault
        return not tried and self._lacking(case_id, produced, loader) is not None

    def _lacking(self, case_id: str, produced: Produced, loader: EvidenceLoader) -> list[Arithmetic] | None:
        """The envelopes to compute along with the reference; None if all that is needed is stored."""
        if not produced.has_reference:
            return None
        if self.recording is None and loader.evidence(case_id, produced).is_settled:
            return None
        wanted = list(dict.fromkeys([*loader.arithmetics, *(self.recording or ())]))
        stored = loader.stored_reference(case_id, produced)
        if stored is None or stored.inputs != produced.inputs:
            return wanted
        if is_current(stored, produced) and not self.renew:
            wanted = [a for a in wanted if not self._is_covered(a, stored, loader)]
        if not wanted:
            return None
        # A stored envelope, computed again, shows whether today's code is noisier than the recorded code.
        named = filter(None, map(Arithmetic.of_key, stored.envelopes))
        measured = [a for a in named if stored.envelopes.keys() & a.keys]
        if self.recording is not None and loader.has_dispatch_modes:
            wanted += [a for a in measured if a.key not in stored.envelopes]
        return list(dict.fromkeys(wanted if set(measured) & set(wanted) else [*wanted, *measured[:1]]))

    def _is_covered(self, arithmetic: Arithmetic, stored: Reference, loader: EvidenceLoader) -> bool:
        """Whether the lock has the envelope. One of an older method serves a run if it has every field."""
        if _has_its_best(arithmetic, stored.envelopes, loader):
            return True
        earlier = next((stored.envelopes[key] for key in arithmetic.keys if key in stored.envelopes), None)
        if earlier is None or self.recording is not None:
            return False
        try:
            return arithmetic != loader.arithmetic or is_complete(
                Envelope.from_tensors(loader.tensors(earlier))
            )
        except UnavailableError:
            return True  # the verdict will report the missing pack


def _has_its_best(arithmetic: Arithmetic, keys: Collection[str], loader: EvidenceLoader) -> bool:
    """Any envelope is enough for a stack that can compute only rough ones."""
    enough = [arithmetic.key] if loader.has_dispatch_modes else [*arithmetic.keys, *arithmetic.rough_keys]
    return any(key in keys for key in enough)
