"""Holds each step's outputs against the same step in float64, and keeps what was found."""

from __future__ import annotations

import contextlib
import math
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from goldmatrix.portable.envelope import Arithmetic, Envelope
from goldmatrix.portable.limits import ELEMENT_SIGMAS, derived_limits, rms_share
from goldmatrix.portable.protocol import Step, Trace
from goldmatrix.portable.tensors import FLOATS, Array, Tensors
from goldmatrix.worker.cases.outputs import capture
from goldmatrix.worker.devices.switches import HAS_DISPATCH_MODES
from goldmatrix.worker.reference.rough_envelope import rough_envelope
from goldmatrix.worker.trace.places import Place, Places
from goldmatrix.worker.trace.script import Script, fails

_MOST_STEPS = 5

Widen = Callable[[torch.Tensor], torch.Tensor]


class Subject(NamedTuple):
    name: str
    place: Place
    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor]
    defined: Sequence[int]  # the outputs that have one right answer
    repeat: Callable[[Widen], Sequence[torch.Tensor]]  # on inputs that went through its argument
    script: Callable[[], Script]
    dtype: str = "float64"  # one that it works in, besides those of its tensors


class _Finding(NamedTuple):
    error: float  # relative to the output's norm
    margin: float
    position: int  # of the output
    expected: Array
    limits: Array
    rms_share: float


class Audit:
    def __init__(self, level: str, dtype: str, arithmetic: Arithmetic) -> None:
        self.places = Places()
        self.wrong: list[tuple[Step, Place]] = []
        self._level, self.dtype, self._arithmetic = level, dtype, arithmetic
        self._steps: list[tuple[Step, Place]] = []
        self._unchecked: dict[str, None] = {}
        self._script: tuple[Script, _Finding] | None = None
        self._largest = 0.0
        # Modes, autocast and autograd's state belong to a thread, so another one is free of the case's.
        self._thread = ThreadPoolExecutor(1)

    def __enter__(self) -> Audit:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def check(self, subject: Subject) -> None:
        if not subject.defined:
            self._unchecked[subject.name] = None
            return
        try:
            self._thread.submit(self._check, subject).result()
        except Exception:  # as a rule, it has no float64 form on the CPU
            traceback.print_exc()
            self._unchecked[subject.name] = None

    def _check(self, subject: Subject) -> None:
        found = max(self._findings(subject), key=lambda f: (f.margin > 1, f.error), default=None)
        error, margin = found[:2] if found else (0.0, 0.0)
        step = Step(subject.name, "", subject.place.source, subject.place.backward, error, margin)
        self._steps.append((step, subject.place))
        matters_most = not self.wrong and (margin > 1 or error > self._largest)
        if margin > 1:
            self.wrong.append(self._steps[-1])
        if found and matters_most:
            self._largest, self._script = error, None
            with contextlib.suppress(Exception):  # not every module can be traced
                self._script = subject.script(), found

    def _findings(self, subject: Subject) -> Iterator[_Finding]:
        def evaluate(mode: ContextManager[Any], widen: Widen = _widened) -> Tensors:
            with torch.no_grad(), mode:
                return capture(list(subject.repeat(widen)))

        dtypes = [str(x.dtype)[6:] for x in (*subject.inputs, *subject.outputs) if x.is_floating_point()]
        named = [dtype for dtype in (*dtypes, subject.dtype) if dtype in FLOATS]
        dtype = min(named, key=FLOATS.__getitem__)
        actual, expected = capture(list(subject.outputs)), evaluate(contextlib.nullcontext())
        envelope = Envelope()
        for name, tensor in actual.items():
            if int(name) not in subject.defined:
                continue
            if tensor.data.shape != expected[name].data.shape:
                if name == "0":
                    raise ValueError(f"{subject.name} gives another shape in float64")
                continue  # a workspace, or statistics that only one kernel keeps
            found, wanted = tensor.values(), expected[name].values()
            errors = _errors(found, wanted, tensor.dtype)
            if not errors.any():
                continue
            envelope = envelope or self._envelope(evaluate, expected, dtype)
            size = np.abs(np.nan_to_num(wanted.astype(np.float64), posinf=0, neginf=0))
            limits, share = self._limits(envelope, name, size, dtype)
            with np.errstate(all="ignore"):
                margins = np.where(np.isinf(limits) | (errors == 0), 0, errors / limits)
                margin = max(margins.max(), math.sqrt(np.square(margins).mean()) / share)
                error = np.linalg.norm(errors) / max(np.linalg.norm(size), np.linalg.norm(limits[size == 0]))
            yield _Finding(float(error), float(margin), int(name), wanted, limits, share)

    def _envelope(self, evaluate: Callable[..., Tensors], centre: Tensors, dtype: str) -> Envelope:
        if HAS_DISPATCH_MODES:
            from goldmatrix.worker.reference.envelope import envelopes

            return envelopes(evaluate, dtype, [self._arithmetic])[self._arithmetic.key]

        def jittered(jitter: Callable[[Array], Array]) -> Tensors:
            def widen(x: torch.Tensor) -> torch.Tensor:
                x = _widened(x)
                return torch.from_numpy(jitter(x.numpy())) if x.is_floating_point() else x

            return evaluate(contextlib.nullcontext(), widen)

        return rough_envelope(jittered, centre, dtype, self._arithmetic.fewest_bits)

    def _limits(self, envelope: Envelope, name: str, size: Array, dtype: str) -> tuple[Array, float]:
        """Each element's limit, and the share of them that the RMS error may reach."""
        form = FLOATS[dtype]
        if name in envelope.spreads:
            sigma, freedom = envelope.spreads[name].sigma.values(), envelope.spreads[name].freedom
        elif name in envelope.rough:
            # Only the inputs were moved, so the roundings inside need room of their own.
            inside = 2.0 ** -min(18, form.bits - 1, self._arithmetic.fewest_bits - 1)
            sigma, freedom = (
                envelope.rough[name].moved.values() + inside * math.sqrt(np.square(size).mean()),
                1,
            )
        else:
            return np.zeros(size.shape), 1.0
        return derived_limits(sigma, size, dtype, ELEMENT_SIGMAS, rms_share(freedom)), rms_share(freedom)

    def conclude(self, script: Path, device: str) -> Trace:
        names = self.places.names()

        def named(steps: Sequence[tuple[Step, Place]]) -> list[Step]:
            return [step._replace(module=names.get(id(place.module), "")) for step, place in steps]

        # Each layer once, with the step in which it loses the most. A container's loss is that of its parts.
        steps = [
            s for s in self._steps if s[0].error and not (self._level == "module" and _is_container(s[1]))
        ]
        by_layer = {step.module or step.source: step for step in sorted(named(steps), key=lambda s: s.error)}
        lossiest = sorted(by_layer.values(), key=lambda step: -step.error)[:_MOST_STEPS]
        reproduced = False
        if self._script:
            draft, found = self._script
            draft.write(script, device, found.position, found.expected, found.limits, found.rms_share)
            reproduced = bool(self.wrong) and fails(script)
        wrong, counts = named(self.wrong[:_MOST_STEPS]), (len(self._steps), len(self.wrong))
        return Trace(self._level, *counts, wrong, lossiest, list(self._unchecked), reproduced)


def _is_container(place: Place) -> bool:
    return place.module is not None and bool(list(place.module.children()))


def _errors(found: Array, wanted: Array, dtype: str) -> Array:
    if dtype not in FLOATS:
        return np.asarray(found != wanted, np.float64)
    with np.errstate(all="ignore"):
        # A mask may be the dtype's own largest value.
        largest = FLOATS[dtype].largest
        overflows = (np.abs(wanted) > largest) & (found * np.sign(wanted) >= largest)
        same = (found == wanted) | (np.isnan(found) & np.isnan(wanted)) | overflows
        return np.where(same, 0, np.nan_to_num(np.abs(found - wanted), nan=np.inf, posinf=np.inf))


def _widened(x: torch.Tensor) -> torch.Tensor:
    """A contiguous copy on the CPU, since layout bugs are wrong in float64 too."""
    dtype = torch.complex128 if x.is_complex() else torch.float64 if x.is_floating_point() else x.dtype
    return torch.empty(x.shape, dtype=dtype).copy_(x.detach())


def without_indices(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> list[int]:
    """Integers that come from floats may differ by a tie, or by the rounding of a threshold."""
    exact = not any(x.is_floating_point() or x.is_complex() for x in inputs)
    return [n for n, y in enumerate(outputs) if exact or y.is_floating_point() or y.is_complex()]


def mapped(change: Callable[[torch.Tensor], object], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: mapped(change, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [mapped(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return change(value) if isinstance(value, torch.Tensor) else value


def leaves(value: object) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    mapped(found.append, value)
    return found
