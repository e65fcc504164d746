"""The ``golden`` fixture."""

import os
import re
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import pytest

from goldmatrix.plugin.session import CHECKS, SESSION

if TYPE_CHECKING:
    import torch

    from goldmatrix.plugin.checker import Checked

P = ParamSpec("P")
Result = TypeVar("Result")


class Golden:
    def __init__(self, item: pytest.Item) -> None:
        self._item, self._session = item, item.config.stash[SESSION]
        self._names: list[str] = []

    def check(
        self,
        tensors: object,
        name: str = "",
        *,
        dtype: "torch.dtype | str | None" = None,
        device: "torch.device | str | None" = None,
        allow: str | Iterable[str] = (),
    ) -> None:
        """Fail the test unless ``tensors`` agree with their golden for this architecture and precision.

        ``tensors`` is a tensor, an array or a number, or dicts, lists, tuples and dataclasses of them.
        ``name`` tells a test's checks apart; without it, their order does.
        ``dtype`` and ``device`` say where they were computed, if they have been cast or moved since.
        ``allow`` says that a tensor is meant to be "empty", or to be "nonfinite" in every element.
        """
        __tracebackhide__ = True
        autocasts = self._session.autocasts_of(self._item)
        self._conclude(
            self._session.checker.check(self._case_id(name), tensors, dtype, device, allow, autocasts)
        )

    def check_call(self, function: Callable[P, Result], /, *args: P.args, **kwargs: P.kwargs) -> Result:
        """Call a function or a module, fail the test unless its outputs are right, and return them.

        A copy is called again in float64, which gives the outputs a reference and limits of their own.
        """
        __tracebackhide__ = True
        call = self._session.checker.prepare(self._case_id(""), function, args, kwargs)
        returned: Result = call.make()
        self._conclude(self._session.checker.check_call(call))
        return returned

    def _conclude(self, outcome: "Checked") -> None:
        __tracebackhide__ = True
        self._item.stash.setdefault(CHECKS, []).append((outcome.word, outcome.cell))
        if outcome.fails:
            pytest.fail(outcome.message(self._item))
        if outcome.word in ("known", "inconclusive") or outcome.is_doubtful:
            warnings.warn(outcome.message(self._item), stacklevel=2)

    def _case_id(self, name: str) -> str:
        """pytest's node id is no use here, because it changes with the rootdir and with xdist's groups."""
        label = name or (str(self._names.count("") + 1) if "" in self._names else "")
        if name and (name in self._names or not re.fullmatch(r"(?!\d+$)[\w.-]{1,200}", name)):
            raise ValueError(f"each check needs a unique name of letters, digits and '_.-', not {name!r}")
        self._names.append(name)
        file = os.path.relpath(self._item.path.with_suffix(""), self._session.config.root)
        suite = re.sub(r"[^\w.+ -]", "_", file.replace(os.sep, ".")).lstrip(".")
        classes = [node.name for node in self._item.listchain() if isinstance(node, pytest.Class)]
        function, bracket, parameters = self._item.name.partition("[")
        return f"{suite}::{'.'.join(filter(None, [*classes, function, label]))}{bracket}{parameters}"
