"""Loads OpInfo, the table of operators that PyTorch's own tests use, from the stack under test."""

from __future__ import annotations

import functools
import importlib.util
import sys
import types
import unittest
import warnings
from typing import Any, Iterable
from unittest import mock

import torch
from _releases import is_before

from goldmatrix import skip

OLDEST = "2.1"


def operators() -> list[Any]:
    """It leaves no trace in the process, and installs nothing."""
    if is_before(OLDEST):
        return []
    stand_ins = {}
    if not importlib.util.find_spec("expecttest"):  # only PyTorch's test classes use it
        stand_ins["expecttest"] = types.ModuleType("expecttest")
        vars(stand_ins["expecttest"]).update(TestCase=unittest.TestCase, ACCEPT=False)
    sys.modules.update(stand_ins)
    try:
        # The import would forbid any change to torch.backends, and read the command line.
        with mock.patch("torch.backends.disable_global_flags"), mock.patch("sys.argv", [""]):
            database = importlib.import_module("torch.testing._internal.common_methods_invocations")
    finally:
        for name in stand_ins:
            del sys.modules[name]
    return [operator for operator in database.op_db if not operator.name.startswith("jiterator")]


def name_of(operator: Any) -> str:
    name = ".".join(filter(None, [operator.name, operator.variant_test_name]))
    return "".join(c if c.isalnum() or c in "._-" else "_" for c in name)


def samples(operator: Any, device: str, dtype: torch.dtype, learned: bool = False) -> list[Any]:
    """They come from torch's generator. A check must not change them."""
    return _made(operator.sample_inputs, device, dtype, learned)


@functools.lru_cache(maxsize=4)
def _made(make: Any, device: str, dtype: torch.dtype, learned: bool) -> list[Any]:
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(make(device, dtype, requires_grad=learned))


def skip_if_excused(operator: Any, tests: Iterable[tuple[str, str]], device: str, dtype: torch.dtype) -> None:
    """PyTorch marks where one of its tests doesn't apply, as for an operator whose result is not defined."""
    for kind, test in tests:
        for decorate in operator.get_decorators(kind, test, device, dtype, {"op": operator, "dtype": dtype}):
            marked = decorate(lambda *_, **__: None)
            if any(hasattr(marked, f"__unittest_{mark}__") for mark in ("skip", "expecting_failure")):
                skip(f"PyTorch's own tests leave it out of {test}")
