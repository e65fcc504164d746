"""Turns the call that ``golden.check_call`` makes into a case, which gets a reference and an envelope."""

import contextlib
import functools
import hashlib
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from goldmatrix.plugin.autocast import autocast_in_force
from goldmatrix.plugin.copies import Copies
from goldmatrix.portable import tensors
from goldmatrix.portable.protocol import Order, Outcome
from goldmatrix.portable.tensors import FLOATS, Tensor
from goldmatrix.worker.cases.collection import Case
from goldmatrix.worker.cases.context import Context
from goldmatrix.worker.cases.decorator import Definition, DefinitionError, InvariantError
from goldmatrix.worker.cases.outputs import capture, flatten
from goldmatrix.worker.devices import KINDS, open_device
from goldmatrix.worker.devices.switches import Switches
from goldmatrix.worker.draws import Recorded, Rerun, are_equal, recorded
from goldmatrix.worker.dtypes import wide_dtype
from goldmatrix.worker.eager import eager
from goldmatrix.worker.evaluation import UnsupportedError
from goldmatrix.worker.execute import Executor
from goldmatrix.worker.tree import named_leaves

# Arguments up to this size are stored with the reference, so they may differ between runs.
_MOST_STORED_BYTES = 32 << 20


class Call:
    def __init__(
        self,
        case_id: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        folder: Path,
    ) -> None:
        self._folder, self._call = folder, functools.partial(function, *args, **kwargs)
        self._copies = Copies(function, args, kwargs)
        self._options = [
            leaf for _, leaf in named_leaves([args, kwargs]) if isinstance(leaf, int | float | str | None)
        ]
        given = self._copies.values
        self.device = next((x.device.type for x in given if x.device.type != "cpu"), "cpu")
        self._device = open_device(self.device if self.device in KINDS else "cpu")
        self._generators = self._device.generator_states()
        self._other_generators = random.getstate(), np.random.get_state()
        self._autocast, self._has_grad = autocast_in_force(self.device), torch.is_grad_enabled()
        sizes = Counter[str]()
        for x in given:
            sizes[str(x.dtype).removeprefix("torch.")] += x.numel()
        dtype = max(sizes.keys() & FLOATS.keys(), key=lambda name: (sizes[name], name), default="float32")
        definition = Definition(self._as_case, (), self._as_case, None, "")
        self.case = Case(case_id, dtype, {}, definition, "")
        self._stored, self._inputs = self._split_inputs()

    def make(self) -> Any:
        self._returned = self._call()
        self._left = self._device.generator_states()
        return self._returned

    def execute(self, order: Order) -> Outcome:
        """Leaves the test's switches and generators as they are."""
        switches = Switches(self._device, "default", torch.get_num_threads())
        # Autocast and autograd's state belong to a thread, so another one is free of the test's.
        with switches.preserved(), ThreadPoolExecutor(1) as thread:
            if order.task == "run":
                return thread.submit(self._outcome, order).result()
            if order.task != "record":
                switches = Switches(open_device("cpu"), "strict", torch.get_num_threads())
            executor = Executor(switches, self._folder, on_error=lambda _: None)
            return thread.submit(executor.execute, order, self.case).result()

    def _outcome(self, order: Order) -> Outcome:
        try:
            outputs = capture(self._returned)
            (draws, _, returns_draws, has_samples), fault = self._draws()
        except (DefinitionError, InvariantError) as error:
            return Outcome(
                order.case, "raised" if isinstance(error, DefinitionError) else "invariant", 0.0, str(error)
            )
        return Outcome(
            order.case,
            "ok",
            0.0,
            digest=tensors.save(self._folder, outputs),
            inputs=self._inputs,
            draws=tensors.save(self._folder, draws | self._stored) if draws or self._stored else "",
            returns_draws=returns_draws,
            has_samples=has_samples,
            draws_fault=fault or self._aliasing(),
            blank=tensors.blank(outputs),
            absent=[name for name, value in flatten(self._returned) if value is None],
        )

    def _draws(self) -> tuple[Recorded, str]:
        """What the call drew, or why its draws are unknown."""
        if are_equal(self._generators, self._left):
            return Recorded({}, []), ""

        def rerun(mode: contextlib.AbstractContextManager[Any]) -> Rerun:
            with eager(), mode:
                returned = self._again(lambda _, x: x.detach().clone(), self.device)
            return Rerun(capture(returned), self._device.generator_states())

        try:
            found = recorded(rerun)
        except UnsupportedError as error:
            return Recorded({}, []), str(error)
        if not are_equal(found.generators, self._left):
            return Recorded({}, []), "it draws other random values each time that it is called with one seed"
        return found, ""

    def _aliasing(self) -> str:
        """The copies share no memory, which matters only if the call writes to it."""
        changed: dict[int, list[bool]] = {}
        for (x, _), before in zip(self._copies.held, self._copies.values, strict=True):
            if isinstance(x, torch.Tensor) and x.numel() and not isinstance(x, torch.nn.Parameter):
                is_same = (
                    bool(((x == before) | (before != before)).all()) if x.shape == before.shape else False
                )
                changed.setdefault(x.untyped_storage().data_ptr(), []).append(not is_same)
        is_shared = any(len(flags) > 1 and any(flags) for flags in changed.values())
        return "it writes to an argument that shares its memory with another" if is_shared else ""

    def _as_case(self, t: Context) -> Any:
        if not t._is_reference:
            return self._again(lambda _, x: x.detach().clone(), self.device)

        def in_float64(number: int, x: torch.Tensor) -> torch.Tensor:
            (given,) = (
                [t._draws[f"argument {number}"]] if f"argument {number}" in t._draws else capture(x).values()
            )
            values = torch.from_numpy(given.values().copy().reshape(given.data.shape))
            t._has_float_inputs |= x.is_floating_point()
            if x.is_complex():
                values = torch.view_as_complex(values)
            # Any other dtype is one that the function chose to mix in, and it keeps its own rounding.
            return values.to(wide_dtype(x.dtype) if x.dtype == t.nominal_dtype else x.dtype)

        return self._again(in_float64, "cpu")

    def _again(self, convert: Callable[[int, torch.Tensor], torch.Tensor], device: str) -> Any:
        """Calls a copy, as the test made the call."""
        call = self._copies.with_values([convert(number, x) for number, x in enumerate(self._copies.values)])
        random.setstate(self._other_generators[0])
        np.random.set_state(self._other_generators[1])
        self._device.set_generator_states(self._generators)
        autocast = torch.autocast(device, self._autocast) if self._autocast else contextlib.nullcontext()
        with autocast, torch.set_grad_enabled(self._has_grad):
            return call()

    def _split_inputs(self) -> tuple[dict[str, Tensor], str]:
        """Returns the tensors to store with the reference, and the digest of all else that the call is given.

        Weights belong to the code under test. So they are not stored, and a change to them shows in float64.
        """
        values = self._copies.values
        inputs = hashlib.sha256(repr([self._options, [(x.dtype, list(x.shape)) for x in values]]).encode())
        stored, room, weights = {}, _MOST_STORED_BYTES, []
        for number, x in sorted(enumerate(values), key=lambda item: item[1].numel()):
            if self._copies.held[number].is_state:
                weights.append(tensors.digest(capture(x)))
            elif (room := room - x.numel() * x.element_size()) >= 0:
                (stored[f"argument {number}"],) = capture(x).values()
            else:
                inputs.update(tensors.digest(capture(x)).encode())
        if weights:  # other last bits then get a reference of their own, as other draws do
            digest = hashlib.sha256("".join(weights).encode()).digest()
            stored["weights"] = Tensor("uint8", np.frombuffer(digest, np.uint8))
        return stored, f"call:{inputs.hexdigest()[:16]}"
