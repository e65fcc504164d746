"""Runs a case, and finds the values from torch's generator that its outputs depend on.

A dispatch mode would change the kernels of the judged run, so the values are recorded in another run.
It needs torch 2.0.
"""

from __future__ import annotations

import contextlib
import dataclasses
import traceback
from typing import Any, Callable, ContextManager, Sequence

import torch

from goldmatrix.worker.cases.collection import Case
from goldmatrix.worker.cases.decorator import InvariantError
from goldmatrix.worker.cases.random_stream import seed_of
from goldmatrix.worker.draws import Recording, Rerun, are_equal, recorded
from goldmatrix.worker.eager import eager
from goldmatrix.worker.evaluation import Evaluator, Run, UnsupportedError


class _ModulesAreMade(BaseException):
    """Ends a rerun early."""


class DrawSearch:
    def __init__(self, evaluator: Evaluator, case: Case, on_rerun: Callable[[Case], None]) -> None:
        self._evaluator, self._case, self._on_rerun = evaluator, case, on_rerun
        self._anyone, self._states = evaluator.anyone(case), evaluator.switches.device.generator_states

    def run(self) -> Run:
        after_modules: list[list[torch.Tensor]] = []
        run = self._evaluate(
            contextlib.nullcontext(), on_module=lambda _: after_modules.append(self._states())
        )
        left = self._states()
        self._evaluator.switches.seed(seed_of(self._case.id))
        if not self._anyone(not are_equal(left, self._states())):
            return run
        try:
            is_done_early = after_modules and are_equal(after_modules[-1], left) and not self._case.group
            if is_done_early and self._only_fills_replaced_weights(len(after_modules)):
                return run
            return self._with_draws(run, left)
        except UnsupportedError as error:
            return run._replace(outcome=dataclasses.replace(run.outcome, draws_fault=str(error)))
        except InvariantError:
            raise
        except Exception:  # the reference will tell whether the draws matter
            traceback.print_exc()
            return run

    def _evaluate(self, mode: ContextManager[Any], **options: Any) -> Run:
        return self._evaluator.evaluate(self._case, self._case.definition.function, mode, **options)

    def _rerun(self, mode: ContextManager[Any], **options: Any) -> Rerun:
        self._on_rerun(self._case)
        with eager():
            again = self._evaluate(mode, **options)
        return Rerun(again.outputs, self._states(), again.replaced)

    def _only_fills_replaced_weights(self, modules: int) -> bool:
        """Most cases draw only to make their modules. This shows it without running those."""
        recording, kept = Recording(), []

        def on_module(replaced: Sequence[torch.Tensor]) -> None:
            kept.append(recording.without(replaced))
            if len(kept) == modules:
                raise _ModulesAreMade

        with contextlib.suppress(_ModulesAreMade):
            self._rerun(recording, on_module=on_module)
        return len(kept) == modules and not kept[-1]

    def _with_draws(self, run: Run, left: list[torch.Tensor]) -> Run:
        draws, generators, returns_draws, has_samples = recorded(self._rerun, self._anyone)
        if self._anyone(not are_equal(generators, left)):
            # The first run also drew for something that the case keeps, or it draws in compiled code.
            self._on_rerun(self._case)
            steady = self._evaluate(contextlib.nullcontext())
            if self._anyone(not are_equal(generators, self._states())):
                raise UnsupportedError("it draws random values in compiled code, which doesn't show them")
            run = steady if self._anyone(draws) else run
        return run._replace(
            outcome=dataclasses.replace(run.outcome, returns_draws=returns_draws, has_samples=has_samples),
            draws=draws,
        )
