"""Loads suite files, and turns their ``@case`` functions into cases with ids."""

from __future__ import annotations

import inspect
import sys
import types
from pathlib import Path
from typing import Any, NamedTuple

from goldmatrix.protocol import CaseInfo
from goldmatrix.tensors import DTYPES
from goldmatrix.worker.api import Definition, DefinitionError
from goldmatrix.worker.source import repeated_case, source_digest


class Case(NamedTuple):
    id: str
    dtype: str
    params: dict[str, Any]
    definition: Definition
    source: str

    def info(self) -> CaseInfo:
        has_reference = self.definition.reference is not None
        return CaseInfo(self.id, self.dtype, self.source, has_reference, self.definition.timeout)


def load_suite(name: str, path: Path) -> list[Case]:
    module = types.ModuleType(f"goldmatrix_suite_{name}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    # Last on the path, so that a suite named like a library doesn't hide it.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    # Not imported: a cached .pyc can miss an edit made within the same second.
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    if hidden := repeated_case(str(path)):
        raise DefinitionError(f"{path}:{hidden.lineno}: the case {hidden.name} is defined twice. Rename one.")

    cases: dict[str, Case] = {}
    for label, value in list(vars(module).items()):
        if isinstance(value, types.FunctionType) and hasattr(value, "goldmatrix_case"):
            try:
                _add_variants(cases, f"{name}::{label}", value.goldmatrix_case._replace(function=value))
            except DefinitionError as error:
                code = inspect.unwrap(value).__code__
                raise DefinitionError(f"{code.co_filename}:{code.co_firstlineno}: {label}: {error}") from None
    return list(cases.values())


def _add_variants(cases: dict[str, Case], stem: str, definition: Definition) -> None:
    for dtype in definition.dtypes:
        if dtype not in DTYPES:
            raise DefinitionError(f"unknown dtype {dtype!r}. Choose from: {', '.join(DTYPES)}.")
    functions = [definition.function, *filter(None, [definition.reference])]
    for function in functions:
        try:
            inspect.signature(function).bind(None, **definition.params)
        except TypeError as error:
            wanted = ", ".join(["t", *map(str, definition.params)])
            raise DefinitionError(f"the case and its reference must take ({wanted}): {error}") from None
    source = source_digest(functions)
    for dtype, params in definition.variants():
        labels = [dtype, *(f"{name}={_label(value)}" for name, value in params.items())]
        case_id = f"{stem}[{','.join(labels)}]"
        if case_id in cases:
            raise DefinitionError(f"two variants have the id {case_id}. Give each value a name of its own.")
        cases[case_id] = Case(case_id, dtype, params, definition, source)


def _label(value: object) -> str:
    """The value as it stands in an id. It seeds the inputs, so it must be the same on every stack."""
    if isinstance(value, (tuple, list)):
        return "x".join(_label(item) for item in value) or "()"
    if value is None or isinstance(value, (str, int, float)) or type(value).__module__ in ("numpy", "torch"):
        text = str(value)
    else:
        text = getattr(value, "__name__", "")
    if (not text and value != "") or not text.isprintable() or len(text) > 200:
        raise DefinitionError(
            f"the parameter value {value!r:.60} has no short, stable name for the case's id. "
            "Pass a string, and look the object up inside the case."
        )
    return text
