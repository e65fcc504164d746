"""Calls a case's function once, from a clean state."""

from __future__ import annotations

from typing import Any, Callable, ContextManager, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from goldmatrix.portable import tensors
from goldmatrix.portable.envelope import Envelope
from goldmatrix.portable.protocol import INVARIANTS_OUTPUT, Outcome
from goldmatrix.portable.tensors import Array, Tensors
from goldmatrix.worker.cases import decorator
from goldmatrix.worker.cases.collection import Case
from goldmatrix.worker.cases.context import Context, Jitter
from goldmatrix.worker.cases.outputs import as_tensors, flatten, names_of_ways
from goldmatrix.worker.cases.random_stream import seed_of
from goldmatrix.worker.devices.switches import Switches
from goldmatrix.worker.lockstep import Anyone, any_rank


class UnsupportedError(Exception):
    """The case runs, but goldmatrix can't compute its reference: under its dispatch modes, for example."""


class Run(NamedTuple):
    outputs: Tensors
    outcome: Outcome  # without its time and digests, which the executor adds
    from_numpy: Sequence[str] = ()  # the outputs that are NumPy arrays
    has_float_inputs: bool = False
    envelopes: Mapping[str, Envelope] = {}
    decisions: Tensors | None = None  # at the branch points, if they were recorded
    draws: Tensors | None = None  # from torch's generator, if they were recorded
    control: Tensors | None = None  # a reference's outputs for the draws of the stored one
    replaced: Sequence[torch.Tensor] = ()  # the weights that t.module threw away


class Evaluator(NamedTuple):
    switches: Switches
    rank: int = 0
    world_size: int = 1

    def anyone(self, case: Case) -> Anyone:
        return any_rank if case.group else bool

    def evaluate(
        self,
        case: Case,
        function: Callable[..., Any],
        mode: ContextManager[Any],
        *,
        reference: bool = False,
        seed_offset: int = 0,
        jitter: Jitter | None = None,
        on_module: Callable[[list[torch.Tensor]], None] = lambda _: None,
        draws: Tensors | None = None,
        drawn: dict[object, Array] | None = None,
    ) -> Run:
        self.switches.reset(seed_of(case.id), offset=seed_offset, keep_denormals=reference)
        decorator.invariants_checked = 0
        device = self.switches.device
        usage = device.watch_usage()
        t = Context(
            case.id,
            case.dtype,
            device.name,
            reference=reference,
            rank=self.rank,
            world_size=self.world_size,
            jitter=jitter,
            on_input=usage.note_input,
            on_module=on_module,
            draws=draws,
            drawn=drawn,
        )
        try:
            with device.arithmetic(), mode:
                returned = function(t, **case.params)
            device.synchronize()  # so that a failed kernel is blamed on this case
            left_gpu_idle = usage.was_idle(returned)
            if returned is None and decorator.invariants_checked:
                returned = {INVARIANTS_OUTPUT: True}
            outputs = as_tensors(named := list(flatten(returned)))
        finally:
            inputs = t._close()
        if not reference:
            self.switches.denormals.require_unchanged()
        outcome = Outcome(
            case.id,
            "ok",
            0.0,
            inputs=inputs,
            figures=t._figures,
            invariants=decorator.invariants_checked,
            blank=() if reference else tensors.blank(outputs, t._allowed),
            absent=[name for name, y in named if y is None],
            ways=[names_of_ways(returned, ways) for ways in t._ways],
            left_gpu_idle=left_gpu_idle,
            has_drawn_inputs=t._has_own_inputs,
        )
        from_numpy = [name for name, y in named if isinstance(y, (np.ndarray, np.generic))]
        return Run(outputs, outcome, from_numpy, t._has_float_inputs, replaced=t._replaced)
