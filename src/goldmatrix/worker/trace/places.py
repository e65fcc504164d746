"""Finds the module and the source line in which a step runs."""

from __future__ import annotations

import contextlib
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch import nn

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


class Place(NamedTuple):
    module: nn.Module | None
    source: str
    backward: bool = False


class Places:
    def __init__(self) -> None:
        self.roots: list[nn.Module] = []  # the models that the case declared
        self._outermost: list[nn.Module] = []
        self._stack: list[nn.Module] = []

    @contextlib.contextmanager
    def followed(self, around: Callable[..., Any] | None = None) -> Iterator[None]:
        """Patches Module.__call__. Hooks would miss keywords on old releases, and turn fused layers off."""
        plain, thread = nn.Module.__call__, threading.get_ident()

        def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return plain(module, *args, **kwargs)
            if not self._stack:
                self._outermost.append(module)
            self._stack.append(module)
            try:
                return around(plain, module, args, kwargs) if around else plain(module, *args, **kwargs)
            finally:
                self._stack.pop()

        nn.Module.__call__ = call  # type: ignore[method-assign]
        try:
            yield
        finally:
            nn.Module.__call__ = plain  # type: ignore[method-assign]

    def here(self) -> Place:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_filename.startswith((*_LIBRARIES, "<")):
            frame = frame.f_back
        source = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
        return Place(self._stack[-1] if self._stack else None, source)

    def names(self) -> dict[int, str]:
        """Each module's name, by its id(). Several models are numbered in the order of their first use."""
        models: list[nn.Module] = []
        known: set[int] = set()
        for model in (*self.roots, *self._outermost):
            if id(model) not in known:
                models.append(model)
                known.update(map(id, model.modules()))
        names = {}
        for number, model in enumerate(models):
            root = f"{type(model).__name__}[{number}]" if len(models) > 1 else type(model).__name__
            for path, module in model.named_modules(prefix=root):
                names[id(module)] = root if module is model else f"{path} ({type(module).__name__})"
        return names
