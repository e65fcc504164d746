"""Looks up GPUs and releases in tables.yaml, and in the rows that a matrix adds."""

import functools
import re
from dataclasses import replace
from pathlib import Path

from goldmatrix import yamlfile
from goldmatrix.cell import Cell, names_gpu, numbers
from goldmatrix.errors import suggest
from goldmatrix.matrix.schema import Facts, Gpu, ReleaseFacts, Version


class _BuiltIn(Facts):
    first_cuda: dict[int, Version]
    first_driver: dict[int, Version]


@functools.cache
def _built_in() -> _BuiltIn:
    return yamlfile.load(Path(__file__).with_name("tables.yaml"), _BuiltIn).model


def _compact(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _release_key(torch: str) -> tuple[int, ...]:
    return (*numbers(torch), 0, 0)[:3]


class Tables:
    def __init__(self, added: Facts | None = None) -> None:
        sources = [_built_in(), *filter(None, [added])]
        self.gpus: dict[str, Gpu] = {_compact(k): row for facts in sources for k, row in facts.gpus.items()}
        self._releases = {_release_key(k): row for facts in sources for k, row in facts.releases.items()}

    def gpu_key(self, spelling: str) -> str:
        """``rtx3090`` for 3090, RTX 3090 or NVIDIA GeForce RTX 3090. Raises ValueError if it is unknown."""
        compact = _compact(spelling)
        for key in (compact, f"rtx{compact}", compact.removeprefix("rtx")):
            if key in self.gpus:
                return key
        named = [key for key, gpu in self.gpus.items() if names_gpu(gpu.name or key, spelling)]
        if len(named) == 1:
            return named[0]
        raise ValueError(
            f"unknown GPU '{spelling}'. {suggest(compact, self.gpus)} "
            f"A new one needs a row in matrix.yaml: gpus: {{{compact or 'NAME'}: {{capability: X.Y}}}}"
        )

    def with_gpu(self, cell: Cell, key: str) -> Cell:
        gpu = self.gpus[key]
        return replace(
            cell, gpu=key, gpu_name=gpu.name or key, architecture="sm" + gpu.capability.replace(".", "")
        )

    def release(self, torch: str) -> ReleaseFacts | None:
        return self._releases.get(_release_key(torch))


def first_cuda(capability: str) -> str:
    return _built_in().first_cuda.get(numbers(capability)[0], "")


def first_driver(cuda: str) -> str:
    return _built_in().first_driver.get(numbers(cuda)[0], "")
