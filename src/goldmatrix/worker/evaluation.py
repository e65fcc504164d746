"""One call of a case's function, from a clean state."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, ContextManager, NamedTuple

import torch

from goldmatrix import invariants
from goldmatrix.portable import tensors
from goldmatrix.portable.protocol import INVARIANTS_OUTPUT
from goldmatrix.portable.tensors import Tensors
from goldmatrix.worker.cases.collection import Case
from goldmatrix.worker.cases.context import Context
from goldmatrix.worker.cases.outputs import capture, from_numpy
from goldmatrix.worker.cases.random_stream import seed_of
from goldmatrix.worker.devices.gpu_use import GpuUse
from goldmatrix.worker.devices.switches import Switches

if TYPE_CHECKING:
    from goldmatrix.worker.reference.rough_envelope import Jitter


class Run(NamedTuple):
    outputs: Tensors
    inputs: str = ""
    figures: dict[str, float | str] = {}  # noqa: RUF012
    invariants: int = 0
    from_numpy: tuple[str, ...] = ()
    blank: tuple[str, ...] = ()  # the outputs that hold no finite value, though the case doesn't allow that
    has_float_inputs: bool = False
    ways: tuple[tuple[str, ...], ...] = ()  # the names that each call of t.alike got
    left_gpu_idle: bool = False


class Evaluator:
    def __init__(self, device: str, switches: Switches, rank: int, world_size: int) -> None:
        self._device, self._switches, self._rank, self._world_size = device, switches, rank, world_size

    def evaluate(
        self,
        case: Case,
        function: Callable[..., Any],
        mode: ContextManager[Any],
        *,
        reference: bool = False,
        seed_offset: int = 0,
        jitter: Jitter | None = None,
    ) -> Run:
        self._switches.reset(seed_of(case.id) + seed_offset, keep_denormals=reference)
        invariants.checked = 0
        gpu = GpuUse(self._device) if self._device != "cpu" else None
        t = Context(
            case.id,
            case.dtype,
            self._device,
            reference=reference,
            rank=self._rank,
            world_size=self._world_size,
            jitter=jitter,
            on_input=gpu.note_input if gpu else None,
        )
        try:
            with self._switches.hardware(), mode:
                returned = function(t, **case.params)
            if gpu:
                torch.cuda.synchronize()  # so that a failed kernel is blamed on this case
            left_gpu_idle = gpu is not None and gpu.was_idle(returned)
            outputs = capture(
                {INVARIANTS_OUTPUT: True} if returned is None and invariants.checked else returned
            )
        finally:
            inputs = t._close()
        if not reference:
            self._switches.denormals.require_unchanged()
        return Run(
            outputs,
            inputs,
            t._figures,
            invariants.checked,
            tuple(from_numpy(returned)),
            () if reference else tuple(tensors.blank(outputs, t._allowed)),
            t._has_float_inputs,
            tuple(t._ways),
            left_gpu_idle,
        )
