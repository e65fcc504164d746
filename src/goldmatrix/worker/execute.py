"""Runs one case, or computes its reference, and says what came of it."""

from __future__ import annotations

import contextlib
import re
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Sequence

import torch

from goldmatrix import tensors
from goldmatrix.protocol import Arithmetic, Order, Outcome
from goldmatrix.worker.api import DefinitionError, Skipped
from goldmatrix.worker.collect import Case
from goldmatrix.worker.context import Context
from goldmatrix.worker.outputs import capture, save
from goldmatrix.worker.stream import seed_of
from goldmatrix.worker.switches import Switches

if TYPE_CHECKING:
    from goldmatrix.tensors import Tensors

# Earlier dispatch modes are missing or too different.
HAS_DISPATCH_MODES = int(torch.__version__.split(".")[0]) >= 2

# ATen's own words for a dtype that an operator has no kernel for.
_NO_KERNEL = {
    dtype: re.compile(rf"not implemented for '{name}'|not supported on \w+ for {name}\b")
    for dtype, name in (("float16", "Half"), ("bfloat16", "BFloat16"))
}


class Executor:
    def __init__(self, device: str, switches: Switches, folder: Path) -> None:
        self._device, self._switches, self._folder = device, switches, folder
        on_nvidia = device == "cuda" and not torch.version.hip
        self._lacks_bfloat16 = on_nvidia and torch.cuda.get_device_capability(0)[0] < 8

    def obey(self, order: Order, case: Case) -> Outcome:
        if case.dtype == "bfloat16" and self._lacks_bfloat16:
            return Outcome(case.id, "skipped", 0.0, "this GPU has no bfloat16, which came with Ampere")
        start = time.perf_counter()
        envelopes: dict[str, Tensors] = {}
        try:
            if order.arithmetics is None:
                outputs, inputs = self._evaluate(case, case.definition.function, contextlib.nullcontext())
            else:
                outputs, inputs = self._reference(case)
                envelopes = self._envelopes(case, [Arithmetic(*fields) for fields in order.arithmetics])
        except Skipped as skipped:
            return Outcome(case.id, "skipped", time.perf_counter() - start, str(skipped))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            no_kernel = case.dtype in _NO_KERNEL and _NO_KERNEL[case.dtype].search(str(error))
            status = "no-kernel" if no_kernel and order.arithmetics is None else "raised"
            return Outcome(case.id, status, time.perf_counter() - start, describe(error))
        seconds = time.perf_counter() - start
        # Outside the try: a full disk is no fault of the case.
        saved = {key: save(self._folder, envelope) for key, envelope in envelopes.items()}
        return Outcome(case.id, "ok", seconds, "", save(self._folder, outputs), inputs, saved)

    def _evaluate(
        self,
        case: Case,
        function: Callable[..., Any],
        mode: ContextManager[Any],
        *,
        reference: bool = False,
        seed_offset: int = 0,
    ) -> tuple[Tensors, str]:
        self._switches.reset(seed_of(case.id) + seed_offset)
        t = Context(case.id, case.dtype, self._device, reference=reference)
        try:
            with mode:
                returned = function(t, **case.params)
            if self._device == "cuda":
                torch.cuda.synchronize()  # so that a failed kernel is blamed on this case
            outputs = capture(returned)
        finally:
            inputs = t._close()
        return outputs, inputs

    def _reference(self, case: Case) -> tuple[Tensors, str]:
        function = case.definition.reference
        assert function is not None

        def evaluate(seed_offset: int) -> tuple[Tensors, str]:
            return self._evaluate(case, function, _contiguous(), reference=True, seed_offset=seed_offset)

        outputs, inputs = evaluate(0)
        if _differ(outputs, evaluate(1)[0]):
            raise DefinitionError(
                "its outputs change with the global random seed, and those values differ between devices "
                "and dtypes. Draw from t, pass modules through t.module(), and turn dropout off"
            )
        return outputs, inputs

    def _envelopes(self, case: Case, arithmetics: Sequence[Arithmetic]) -> dict[str, Tensors]:
        if not (arithmetics and HAS_DISPATCH_MODES):
            return {}
        from goldmatrix.worker.envelope import envelopes

        def evaluate(mode: ContextManager[Any]) -> Tensors:
            return self._evaluate(case, case.definition.function, mode, reference=True)[0]

        try:
            return envelopes(evaluate, case.dtype, arithmetics)
        except (Exception, Skipped):
            # The reference stands. The judge falls back to the fixed tolerance, and says so.
            traceback.print_exc()
            return {}


def _contiguous() -> ContextManager[Any]:
    if not HAS_DISPATCH_MODES:
        return contextlib.nullcontext()
    from goldmatrix.worker.modes import ContiguousInputs

    return ContiguousInputs()


def _differ(first: Tensors, second: Tensors) -> bool:
    """By more than the last bits, which threads and alignment can move."""
    if tensors.digest(first) == tensors.digest(second):
        return False
    for name, tensor in first.items():
        if name not in second or second[name].data.shape != tensor.data.shape:
            return True
        a, b = (torch.from_numpy(t.values().astype("float64")) for t in (tensor, second[name]))
        a, b = (torch.where(torch.isfinite(x), x, torch.zeros_like(x)) for x in (a, b))
        if a.numel() and (a - b).abs().max() > 1e-6 * a.abs().max() + 1e-12:
            return True
    return False


def describe(error: BaseException) -> str:
    """The error in one line, with the last place in the user's own code."""
    libraries = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(libraries)]
    place = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    kind = "" if isinstance(error, DefinitionError) else f"{type(error).__name__}: "
    return f"{place}{kind}{' '.join(str(error).split())[:1000]}"
