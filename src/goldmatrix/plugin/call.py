"""Turns the call that ``golden.check_call`` makes into a case, which gets a reference and an envelope."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn

from goldmatrix.plugin.autocast import autocast_in_force
from goldmatrix.portable import tensors
from goldmatrix.portable.protocol import Order, Outcome
from goldmatrix.portable.tensors import FLOATS, Tensor
from goldmatrix.worker.cases.collection import Case
from goldmatrix.worker.cases.context import Context
from goldmatrix.worker.cases.decorator import Definition, DefinitionError, InvariantError
from goldmatrix.worker.cases.outputs import capture, flatten
from goldmatrix.worker.devices import KINDS, open_device
from goldmatrix.worker.devices.switches import HAS_DISPATCH_MODES, Switches
from goldmatrix.worker.dtypes import wide_dtype
from goldmatrix.worker.eager import eager
from goldmatrix.worker.evaluation import UnsupportedError
from goldmatrix.worker.execute import Executor
from goldmatrix.worker.tree import named_leaves

if HAS_DISPATCH_MODES:
    from goldmatrix.worker.draws import Rerun, are_equal, recorded

# Arguments and weights up to this size are stored with the reference, so they may differ between runs.
_MOST_STORED_BYTES = 32 << 20


class Call:
    """It copies the arguments when it is made, since the function may change them."""

    def __init__(
        self,
        case_id: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        folder: Path,
    ) -> None:
        self._folder, self._parts = folder, (function, args, kwargs)
        given = list({id(x): x for x in _tensors_in(self._parts) if x.layout == torch.strided}.values())
        self._tensors = [_like(x, x.detach().clone()) for x in given]
        self._original = copy.deepcopy(
            self._parts, {id(x): y for x, y in zip(given, self._tensors, strict=True)}
        )
        self.device = next((x.device.type for x in given if x.device.type != "cpu"), "cpu")
        self._device = open_device(self.device if self.device in KINDS else "cpu")
        self._generators = self._device.generator_states()
        self._autocast, self._has_grad = autocast_in_force(self.device), torch.is_grad_enabled()
        sizes = Counter[str]()
        for x in given:
            sizes[str(x.dtype).removeprefix("torch.")] += x.numel()
        dtype = max(sizes.keys() & FLOATS.keys(), key=lambda name: (sizes[name], name), default="float32")
        definition = Definition(self._as_case, (), self._as_case, None, "")
        self.case = Case(case_id, dtype, {}, definition, "")
        self._stored, self._inputs = self._split_inputs()

    def make(self) -> Any:
        function, args, kwargs = self._parts
        self._returned = function(*args, **kwargs)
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
            draws, returns_draws, fault = self._draws()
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
            draws_fault=fault,
            blank=tensors.blank(outputs),
            absent=[name for name, value in flatten(self._returned) if value is None],
        )

    def _draws(self) -> tuple[dict[str, Tensor], bool, str]:
        """What the call drew and whether it returns only that, or why its draws are unknown."""
        if not HAS_DISPATCH_MODES or are_equal(self._generators, self._left):
            return {}, False, ""

        def rerun(mode: contextlib.AbstractContextManager[Any]) -> Rerun:
            with eager(), mode:
                returned = self._again(lambda _, x: x.detach().clone(), self.device)
            return Rerun(capture(returned), self._device.generator_states())

        try:
            draws, generators, returns_draws = recorded(rerun)
        except UnsupportedError as error:
            return {}, False, str(error)
        if not are_equal(generators, self._left):
            return {}, False, "it draws other random values each time that it is called with one seed"
        return draws, returns_draws, ""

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
        memo = {id(x): _like(x, convert(number, x)) for number, x in enumerate(self._tensors)}
        function, args, kwargs = copy.deepcopy(self._original, memo)
        self._device.set_generator_states(self._generators)
        autocast = torch.autocast(device, self._autocast) if self._autocast else contextlib.nullcontext()
        with autocast, torch.set_grad_enabled(self._has_grad):
            return function(*args, **kwargs)

    def _split_inputs(self) -> tuple[dict[str, Tensor], str]:
        """Returns the tensors to store, smallest first, and the digest of all else that the call is given."""
        options = [
            leaf for _, leaf in named_leaves(self._parts[1:]) if isinstance(leaf, int | float | str | None)
        ]
        sha = hashlib.sha256(repr([options, [(x.dtype, list(x.shape)) for x in self._tensors]]).encode())
        stored, room = {}, _MOST_STORED_BYTES
        for number, x in sorted(enumerate(self._tensors), key=lambda item: item[1].numel()):
            room -= x.numel() * x.element_size()
            if room >= 0:
                (stored[f"argument {number}"],) = capture(x).values()
            else:
                sha.update(tensors.digest(capture(x)).encode())
        return stored, f"call:{sha.hexdigest()[:16]}"


def _like(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    if isinstance(original, nn.Parameter):
        return nn.Parameter(values, original.requires_grad)
    return values.requires_grad_(original.requires_grad)


def _tensors_in(tree: object) -> Iterator[torch.Tensor]:
    for _, leaf in named_leaves(tree):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, nn.Module):
            yield from (*leaf.parameters(), *leaf.buffers())
            yield from (
                x for part in leaf.modules() for x in vars(part).values() if isinstance(x, torch.Tensor)
            )
        elif isinstance(leaf, functools.partial):
            yield from _tensors_in([leaf.func, leaf.args, leaf.keywords])
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from _tensors_in([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
        elif isinstance(owner := getattr(leaf, "__self__", None), nn.Module | torch.Tensor):
            yield from _tensors_in(owner)
