"""Computes a case's float64 reference, and its envelopes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
import traceback
from typing import Any, Callable, ContextManager, Iterator, Sequence
from unittest import mock

import torch

from goldmatrix.portable.arithmetic import Arithmetic
from goldmatrix.portable.envelope import Envelope
from goldmatrix.portable.tensors import FLOATS, Tensors
from goldmatrix.worker.cases.collection import Case
from goldmatrix.worker.cases.context import Jitter
from goldmatrix.worker.cases.decorator import UNPORTABLE_DRAWS, DefinitionError, Skipped
from goldmatrix.worker.cases.outputs import difference
from goldmatrix.worker.cases.random_stream import Stream
from goldmatrix.worker.devices.switches import HAS_DISPATCH_MODES
from goldmatrix.worker.evaluation import DispatchModeError, Evaluator, Run
from goldmatrix.worker.reference.rough_envelope import bits_allowed, rough_envelope
from goldmatrix.worker.reference.widening_before_2 import without_float32

if HAS_DISPATCH_MODES:
    from goldmatrix.worker.reference.contiguous_mode import ReferenceMode
    from goldmatrix.worker.reference.envelope import Evaluate, envelopes
    from goldmatrix.worker.reference.widening import AsWritten, Widening


class Reference:
    def __init__(self, evaluator: Evaluator, case: Case, *, ignore_formula: bool = False) -> None:
        function = case.definition.function if ignore_formula else case.definition.reference
        assert function is not None
        self._evaluator, self._case, self._function = evaluator, case, function
        self._as_written: AsWritten | None = None  # None unless the runs are widened
        self._shares_kernels = False  # part of the reference runs the same kernels as the case
        self._noise = Stream(0)

    def compute(self, arithmetics: Sequence[Arithmetic]) -> Run:
        first = self._first_run()
        second = self._run(self._function, self._mode(), seed_offset=1)
        # Threads and alignment can move the last bits.
        largest, relative = difference(first.outputs, second.outputs)
        if largest > 1e-12 and relative > 1e-6:
            raise DefinitionError(f"its outputs change with the global random seed. {UNPORTABLE_DRAWS}")
        outcome = dataclasses.replace(first.outcome, is_rerun=self._is_rerun(first))
        return first._replace(outcome=outcome, envelopes=self._envelopes(first, arithmetics))

    def _is_rerun(self, run: Run) -> bool:
        """Whether the reference is the same computation as the case, in the same dtypes."""
        if self._case.has_formula or run.outcome.ways:
            return False
        if self._shares_kernels:
            return True
        if self._case.dtype in FLOATS and self._case.dtype != "float64":
            return not (run.has_float_inputs or any(y.dtype in FLOATS for y in run.outputs.values()))
        return self._as_written is None

    def _envelopes(self, run: Run, arithmetics: Sequence[Arithmetic]) -> dict[str, Envelope]:
        found = self._noise_envelopes(arithmetics)
        if not found:
            return self._rough_envelopes(run, arithmetics)
        if self._as_written and run.from_numpy and not self._case.group:
            # NumPy outputs get no noise, and the dtype's fixed rule doesn't allow for the narrower parts.
            rough = self._rough_envelopes(run, arithmetics)
            for a in arithmetics:
                parts = rough.get(a.rough_key, Envelope()).rough.items()
                lacking = {name: part for name, part in parts if name not in found[a.key].spreads}
                found[a.key] = dataclasses.replace(found[a.key], rough=lacking)
        return found

    def case_in_float64(self, mode: ContextManager[Any]) -> Tensors:
        """Runs the case without widening, so that the noise follows the dtypes that the case asks for."""
        run = self._run(self._case.definition.function, mode)
        # NumPy's arithmetic gets no noise, so its results fall back to the fixed tolerance.
        return {name: tensor for name, tensor in run.outputs.items() if name not in run.from_numpy}

    def _run(self, function: Callable[..., Any], mode: ContextManager[Any], **options: Any) -> Run:
        with _eager():
            return self._evaluator.evaluate(self._case, function, mode, reference=True, **options)

    def _first_run(self) -> Run:
        if not HAS_DISPATCH_MODES:
            try:
                return self._run(self._function, self._mode())
            except Exception:
                if self._case.group:
                    raise
                self._shares_kernels = True  # try again without widening
                return self._run(self._function, self._mode())
        seen, plain = AsWritten(), None
        if not self._case.group:  # every rank must make the same runs, whatever it computes
            # Run without widening first, so that what the case caches has the same values as in the cell.
            try:
                with seen.noting_finfo():
                    plain = self._run(self._function, ReferenceMode(seen))
            except DefinitionError:
                raise
            except Exception:  # usually the case mixes float64 with a float32 tensor of its own
                traceback.print_exc()
            if plain and seen.narrowest is None:
                return plain
        self._as_written = seen
        try:
            run = self._run(self._function, self._mode())
        except Exception as error:
            if plain:  # an operator, or a check in the case, requires the narrow dtype
                traceback.print_exc()
                self._as_written, self._shares_kernels = None, True
                return plain
            if not (self._case.group or isinstance(error, DefinitionError)) and self._runs_without_modes():
                raise DispatchModeError from error
            raise
        if plain and self._case.dtype == "float64" and not any(difference(plain.outputs, run.outputs)):
            self._shares_kernels = True
        return run

    def _runs_without_modes(self) -> bool:
        try:
            self._run(self._function, contextlib.nullcontext())
        except Exception:
            return False
        return True

    @contextlib.contextmanager
    def _mode(self, jitter: Stream | None = None) -> Iterator[None]:
        if not HAS_DISPATCH_MODES:
            # A float64 case isn't widened: without an envelope, nothing would allow for its float32 parts.
            is_as_written = self._shares_kernels or self._case.dtype == "float64"
            with contextlib.nullcontext() if is_as_written else without_float32(jitter):
                yield
            return
        with ReferenceMode(), contextlib.ExitStack() as stack:
            if self._as_written:
                stack.enter_context(self._as_written.repeating_finfo())
                stack.enter_context(Widening(self._as_written, rounds=jitter is not None))
            yield

    def _noise_envelopes(self, arithmetics: Sequence[Arithmetic]) -> dict[str, Envelope]:
        if not (arithmetics and HAS_DISPATCH_MODES):
            return {}

        @contextlib.contextmanager
        def widened(mode: ContextManager[Any]) -> Iterator[None]:
            with mode, Widening(self._as_written or AsWritten()):
                yield

        ways: list[Evaluate] = [self.case_in_float64]
        if self._as_written:  # for a case that can't mix float64 with its own float32 tensors
            ways.append(lambda mode: self.case_in_float64(widened(mode)))
        for evaluate in ways:
            try:
                return envelopes(evaluate, self._case.dtype, arithmetics, in_lockstep=bool(self._case.group))
            except Skipped:
                return {}
            except Exception:
                if self._case.group:
                    raise  # the other ranks are waiting for this one
                # The reference is still valid. The judge falls back to the fixed tolerance, and says so.
                traceback.print_exc()
        return {}

    def _rough_envelopes(self, run: Run, arithmetics: Sequence[Arithmetic]) -> dict[str, Envelope]:
        def evaluate(jitter: Jitter) -> Tensors:
            return self._run(self._function, self._mode(self._noise), jitter=jitter).outputs

        in_torch = functools.partial(self._run, self._case.definition.function, contextlib.nullcontext())
        measure = functools.partial(rough_envelope, evaluate, run.outputs, self._case.dtype)
        try:
            return {a.rough_key: measure(bits_allowed(in_torch, a)) for a in arithmetics}
        except (Exception, Skipped):
            if self._case.group:
                raise
            traceback.print_exc()  # perturbed probabilities may no longer sum to one, for example
            return {}


@contextlib.contextmanager
def _eager() -> Iterator[None]:
    """Turns torch.compile off, since a compiled reference would share the compiler's bugs."""
    with contextlib.ExitStack() as stack:
        # The variable covers functions compiled from now on, without the seconds that importing Dynamo takes.
        stack.enter_context(_variable("TORCHDYNAMO_DISABLE", "1"))
        if frames := sys.modules.get("torch._dynamo.eval_frame"):
            if set_stance := getattr(getattr(torch, "compiler", None), "set_stance", None):
                stack.enter_context(set_stance("force_eager"))
            else:
                # config.disable would make the compiler skip those functions for good, in later cases too.
                native = torch._C._dynamo.eval_frame
                install = native.set_eval_frame

                def install_nothing(_: object) -> Any:
                    return install(None)

                for module in (frames, native):
                    patch = mock.patch.object(module, "set_eval_frame", install_nothing, create=True)
                    stack.enter_context(patch)
        yield


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    """Sets an environment variable. mock.patch.dict rewrites all of them, which costs the ops suite 8%."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
