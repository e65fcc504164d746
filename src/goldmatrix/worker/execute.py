"""Runs one case, or computes its reference, and says what came of it."""

from __future__ import annotations

import contextlib
import os
import re
import time
import traceback
from pathlib import Path
from typing import Any, Callable, ContextManager, NamedTuple

import torch

from goldmatrix.portable import tensors
from goldmatrix.portable.envelope import Envelope
from goldmatrix.portable.protocol import SCRIPT_FILE, Order, Outcome, Trace
from goldmatrix.portable.secrets import Mask
from goldmatrix.portable.tensors import Tensors
from goldmatrix.worker.cases.collection import Case
from goldmatrix.worker.cases.context import Context
from goldmatrix.worker.cases.decorator import DefinitionError, InvariantError, Skipped
from goldmatrix.worker.cases.outputs import capture
from goldmatrix.worker.devices.switches import Switches
from goldmatrix.worker.evaluation import Evaluator, Run
from goldmatrix.worker.reference.compute import OurFaultError, Reference

_ATEN_NAMES = {
    "float16": "Half",
    "bfloat16": "BFloat16",
    "int64": "Long",
    "int32": "Int",
    "int16": "Short",
    "int8": "Char",
    "uint8": "Byte",
    "bool": "Bool",
}
# ATen's own words for a dtype that an operator has no kernel for.
_NO_KERNEL = {
    dtype: re.compile(rf"not implemented for '{name}'|not supp+orted (on \w+ for|with) (at::)?{name}\b")
    for dtype, name in _ATEN_NAMES.items()
}


class _Done(NamedTuple):
    run: Run
    envelopes: dict[str, Envelope] | None = None
    decisions: Tensors | None = None
    is_rerun: bool = False


class Executor:
    def __init__(
        self,
        device: str,
        switches: Switches,
        folder: Path,
        rank: int = 0,
        world_size: int = 1,
        on_error: Callable[[BaseException], None] = lambda _: traceback.print_exc(),
    ) -> None:
        self._device, self._switches, self._folder = device, switches, folder
        self._evaluator, self._on_error = Evaluator(device, switches, rank, world_size), on_error

    def obey(self, order: Order, case: Case) -> Outcome:
        if case.dtype == "bfloat16" and not self._switches.has_bfloat16:
            return Outcome(case.id, "skipped", 0.0, "this GPU has no bfloat16, which came with Ampere")
        start = time.perf_counter()
        try:
            done = self._carry_out(order, case)
            steps = self._trace(order, case) if order.task == "trace" and not case.group else None
        except Skipped as skipped:
            return Outcome(case.id, "skipped", time.perf_counter() - start, str(skipped))
        except InvariantError as broken:
            self._on_error(broken)
            return Outcome(case.id, "invariant", time.perf_counter() - start, str(broken))
        except OurFaultError as ours:
            self._on_error(ours)
            return Outcome(
                case.id, "our-fault", time.perf_counter() - start, describe(ours.__cause__ or ours)
            )
        except (Exception, SystemExit) as error:
            self._on_error(error)
            no_kernel = case.dtype in _NO_KERNEL and _NO_KERNEL[case.dtype].search(str(error))
            status = "no-kernel" if no_kernel and order.task == "run" else "raised"
            return Outcome(case.id, status, time.perf_counter() - start, describe(error))
        seconds = time.perf_counter() - start
        # Outside the try: a full disk is no fault of the case.
        saved = {
            key: tensors.save(self._folder, e.to_tensors()) for key, e in (done.envelopes or {}).items() if e
        }
        return Outcome(
            case.id,
            "ok",
            seconds,
            digest=tensors.save(self._folder, done.run.outputs),
            inputs=done.run.inputs,
            envelopes=saved,
            figures=done.run.figures,
            invariants=done.run.invariants,
            decisions=tensors.save(self._folder, done.decisions) if done.decisions else "",
            trace=steps,
            blank=done.run.blank,
            ways=done.run.ways,
            left_gpu_idle=done.run.left_gpu_idle,
            is_rerun=done.is_rerun,
        )

    def _carry_out(self, order: Order, case: Case) -> _Done:
        if order.task in ("run", "trace"):
            return _Done(self._evaluator.evaluate(case, case.definition.function, contextlib.nullcontext()))
        if order.task == "reference":
            reference = Reference(self._evaluator, case)
            run = reference.compute()
            return _Done(run, reference.envelopes(run, order.arithmetics), is_rerun=reference.is_rerun(run))
        from goldmatrix.worker.reference.branches import Branches, Following
        from goldmatrix.worker.reference.replay import replayed

        if order.task == "record":
            jumps = Branches()
            run = self._evaluator.evaluate(case, case.definition.function, Following(jumps))
            if not jumps.decisions:
                raise Skipped("its decisions are made inside fused kernels")
            return _Done(run, decisions=capture(jumps.decisions))
        decisions, _ = tensors.read(tensors.path_in(self._folder, order.decisions))
        evaluate = Reference(self._evaluator, case).case_in_float64
        replay = replayed(evaluate, case.dtype, order.arithmetics[0], decisions, order.reach)
        return _Done(Run(replay.to_tensors()))

    def _trace(self, order: Order, case: Case) -> Trace:
        from goldmatrix.worker.trace import Places, trace

        def run(places: Places, mode: ContextManager[Any]) -> None:
            def function(t: Context, **params: Any) -> Any:
                places.roots = t._modules
                return case.definition.function(t, **params)

            self._evaluator.evaluate(case, function, mode)

        script, device = (
            self._folder.with_name(SCRIPT_FILE),
            "cuda" if self._switches.emulated else self._device,
        )
        return trace(run, case.dtype, order.arithmetics[0], script, device, order.failed)


def describe(error: BaseException) -> str:
    """The error in one line, with the last place in the user's own code."""
    libraries = tuple(str(Path(file).parent) for file in (torch.__file__, __file__, traceback.__file__))
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(libraries)]
    place = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    kind = "" if isinstance(error, DefinitionError) else f"{type(error).__name__}: "
    text = Mask(os.environ)(str(error))  # before it is cut, which could leave half a secret
    return f"{place}{kind}{' '.join(text.split())[:1000]}"
