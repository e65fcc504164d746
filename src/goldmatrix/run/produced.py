"""Turns a worker's outcome into the record of what its case gave."""

from goldmatrix.core.results import Produced
from goldmatrix.portable.protocol import CaseInfo, Outcome
from goldmatrix.run.evidence import EvidenceLoader

_TOO_OLD_TO_DRAW = "it draws from torch's generator, and only torch 2.0 or later shows the values"


def produced_by(case: CaseInfo, outcome: Outcome, loader: EvidenceLoader) -> Produced:
    inputs, fault = outcome.inputs, outcome.draws_fault
    stored = loader.stored_reference(case.id) if case.has_reference else None
    if stored and stored.draws:
        fault = fault if loader.has_dispatch_modes else _TOO_OLD_TO_DRAW
        # Seeded weights are inputs too. If a stack draws others, the case is still the recorded one.
        if outcome.draws and outcome.has_drawn_inputs and stored.source == case.source:
            inputs = stored.inputs
    return Produced(
        digest=outcome.digest,
        inputs=inputs,
        source=case.source,
        dtype=case.dtype,
        has_reference=case.has_reference,
        has_formula=case.has_formula,
        invariants=outcome.invariants,
        blank=list(outcome.blank),
        absent=list(outcome.absent),
        ways=list(map(list, outcome.ways)),
        draws=outcome.draws,
        returns_draws=outcome.returns_draws,
        has_samples=outcome.has_samples,
        reference_fault=fault,
        reference_fault_is_ours=bool(fault),
    )
