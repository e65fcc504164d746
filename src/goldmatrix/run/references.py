"""Computes the references and envelopes that a cell's cases need, and that are not stored."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from goldmatrix.core.errors import UnavailableError, UsageError
from goldmatrix.core.progress import CellProgress
from goldmatrix.core.results import ComputedReference, Produced
from goldmatrix.core.sentences import counted, some
from goldmatrix.judge import is_complete
from goldmatrix.portable.arithmetic import Arithmetic
from goldmatrix.portable.envelope import Envelope
from goldmatrix.portable.float64_check import wrong_parts
from goldmatrix.portable.protocol import Order, Outcome, Ready, suite_of
from goldmatrix.run.evidence import EvidenceLoader, is_current
from goldmatrix.runners.local.supervisor import WorkerClient, share_out
from goldmatrix.runtimes import Interpreter, Runtime
from goldmatrix.store import Reference, Stored


@dataclass
class References:
    """Computes references, and remembers them. All cells of a run share one instance."""

    seconds: float  # the time limit of each
    renew: bool  # stored references are computed again too
    # Not None when goldens will be recorded: the envelopes to store beside each cell's own.
    recording: Sequence[Arithmetic] | None
    # Whole envelopes are measured even for outputs that pass a bound, so that the run can be recorded.
    for_recording: bool = False
    python: Runtime | None = None  # it computes them in place of each cell's own stack
    has_measured: bool = False
    # By runtime, case, inputs, draws and source, so that cells with the same software compute each one once.
    _computed: dict[tuple[str, ...], ComputedReference] = field(default_factory=dict)

    def supply(
        self,
        cases: Mapping[str, Produced],
        loader: EvidenceLoader,
        runtime: str,
        workers: Callable[[Iterable[str]], Sequence[WorkerClient]],
        progress: CellProgress,
        on_done: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Fills in each case's reference, or why it has none. ``workers`` gives workers for some cases."""

        def key(case_id: str) -> tuple[str, ...]:
            produced = cases[case_id]
            return runtime, case_id, produced.inputs, produced.draws, produced.source

        orders: dict[str, Order] = {}
        for case_id, produced in cases.items():
            if (arithmetics := self._lacking(case_id, produced, loader)) is None or produced.reference_fault:
                continue
            shared = self._computed.get(key(case_id))
            if shared and all(_has_its_best(a, shared.envelopes, loader) for a in arithmetics):
                produced.reference = shared
            else:
                orders[case_id] = self._order(case_id, produced, loader, arithmetics)
        if not orders:
            return
        stack: dict[str, str] = {}

        def on_ready(ready: Ready) -> None:
            if wrong := wrong_parts(ready.float64_check):
                raise UnavailableError(
                    f"the stack that computes the references is wrong in float64, in {some(wrong)}. "
                    "Add --reference-python with a Python that you trust. "
                    "'goldmatrix validate' needs no references, and shows what else is wrong"
                )
            if lacking := [item for item in ready.unloadable.items() if item[0] in map(suite_of, orders)]:
                raise UnavailableError(
                    "the references' stack can't load the suite {}: {}".format(*lacking[0])
                )
            stack.update(ready.fingerprint.stack())
            sources = {case.id: case.source for case in ready.cases}
            if edited := [i for i in orders if sources.get(i) != cases[i].source]:
                raise UnavailableError(f"{edited[0]} was edited or removed after it ran. Run it again")

        def record(outcome: Outcome) -> None:
            if outcome.status == "ok":
                reference = ComputedReference(
                    digest=outcome.digest,
                    envelopes=outcome.envelopes,
                    stack=stack,
                    is_rerun=outcome.is_rerun,
                    control=outcome.control,
                )
                cases[outcome.case].reference = self._computed[key(outcome.case)] = reference
            else:
                cases[outcome.case].reference_fault = outcome.message or outcome.status
                # The case itself ran to its end, so a crash or a hang comes from how it is run here.
                # So does anything that another Python does with it.
                is_ours = outcome.status in ("our-fault", "crash", "timeout") or self.python is not None
                cases[outcome.case].reference_fault_is_ours = is_ours
            progress.advance(outcome.case)
            on_done(outcome.case)

        progress.say(f"computing {counted(len(orders), 'reference')} in float64")
        progress.begin("references" if len(orders) > 1 else "computing the reference", len(orders))
        self.has_measured = True
        share_out(list(orders.values()), workers(orders), record, on_ready)

    def _order(
        self, case_id: str, produced: Produced, loader: EvidenceLoader, arithmetics: list[Arithmetic]
    ) -> Order:
        stored = loader.stored_reference(case_id, produced)
        is_recorded = stored or loader.golden(case_id)
        # A bound comes from today's code, so it can't stand in where a recording limits that code's noise.
        may_screen = not (is_recorded or self.for_recording or self.recording is not None)
        other_draws = _other_draws(stored, produced)
        return Order(
            case_id,
            self.seconds,
            "reference",
            arithmetics,
            loader.setting.policy.limits.factors,
            draws=produced.draws,
            sketched=[a for a in loader.other_arithmetics if a not in arithmetics],
            screened=produced.digest if may_screen else "",
            stored_draws=loader.place_in_run(other_draws) if other_draws else "",
        )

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
        wanted = list(dict.fromkeys([loader.arithmetic, *(self.recording or ())]))
        stored = loader.stored_reference(case_id, produced)
        if stored is None:
            return wanted
        named = filter(None, map(Arithmetic.of_key, stored.envelopes))
        measured = [a for a in named if stored.envelopes.keys() & a.keys]
        if self.recording is not None and (self.renew or not is_current(stored, produced)):
            # The reference may be replaced, and the other recorded targets still need their envelopes.
            return list(dict.fromkeys([*wanted, *measured]))
        if stored.inputs != produced.inputs:
            return wanted
        if is_current(stored, produced) and not (self.renew or _other_draws(stored, produced)):
            wanted = [a for a in wanted if not self._is_covered(a, stored, loader)]
        if not wanted:
            return None
        if self.recording is not None and loader.has_dispatch_modes:
            wanted += [a for a in measured if a.key not in stored.envelopes]
        # A stored envelope, computed again, shows whether today's code is noisier than the recorded code.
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


def find_reference_python(given: str) -> Runtime | None:
    found = Interpreter.apart(given) if given else None
    if given and not found:
        raise UsageError(
            f"--reference-python: '{given}' is not an executable file, an environment or a command on PATH."
        )
    return found


def _other_draws(stored: Reference | None, produced: Produced) -> Stored | None:
    """The draws of the stored reference, if the run drew other values."""
    draws = stored.draws if stored and stored.inputs == produced.inputs and produced.draws else None
    return draws if draws and draws.digest != produced.draws else None


def _has_its_best(arithmetic: Arithmetic, keys: Collection[str], loader: EvidenceLoader) -> bool:
    """Any envelope is enough for a stack that can compute only rough ones."""
    enough = [arithmetic.key] if loader.has_dispatch_modes else [*arithmetic.keys, *arithmetic.rough_keys]
    return any(key in keys for key in enough)
