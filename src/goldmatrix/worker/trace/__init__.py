"""Finds the first step of a case that goes wrong, by repeating each in float64 on the inputs that it got."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, ContextManager

from goldmatrix.portable.envelope import Arithmetic
from goldmatrix.portable.protocol import Trace
from goldmatrix.worker.devices.switches import HAS_DISPATCH_MODES
from goldmatrix.worker.trace.modules import CheckingModules
from goldmatrix.worker.trace.places import Places
from goldmatrix.worker.trace.step_checker import Audit

__all__ = ["Places", "trace"]


def trace(
    run: Callable[[Places, ContextManager[Any]], object],
    dtype: str,
    arithmetic: Arithmetic,
    script: Path,
    device: str,
    failed: bool,
) -> Trace:
    """``run`` runs the case inside a context. A script for the step that matters most goes to ``script``."""
    audits = []
    if HAS_DISPATCH_MODES:
        from goldmatrix.worker.trace.operators import CheckingOperators

        with Audit("operator", dtype, arithmetic) as audit, audit.places.followed():
            run(audit.places, CheckingOperators(audit))
        audits.append(audit)
    # A module can be wrong though each of its operators is right, if it takes another path in float64.
    if not audits or (failed and not audits[0].wrong):
        with Audit("module", dtype, arithmetic) as audit:
            run(audit.places, audit.places.followed(CheckingModules(audit)))
        audits.append(audit)
    return (audits[-1] if audits[-1].wrong else audits[0]).conclude(script, device)
