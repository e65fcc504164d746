"""Collects a suite's ``@case`` functions as pytest items, so that they can be debugged."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from goldmatrix.plugin.session import CHECKS, SESSION
from goldmatrix.portable.secrets import Mask

if TYPE_CHECKING:
    from goldmatrix.worker.cases.collection import Case


class SuiteFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        from goldmatrix.core.errors import GoldmatrixError
        from goldmatrix.worker.cases.decorator import DefinitionError

        try:
            checker = self.config.stash[SESSION].checker
            cases = checker.load(self.path)
            gone = checker.gone(self.path, cases)
        except (GoldmatrixError, DefinitionError) as error:
            raise self.CollectError(str(error)) from None
        for case in cases:
            yield CaseItem.from_parent(self, name=case.id.partition("::")[2], case=case)
        for case_id in gone:
            yield GoneItem.from_parent(self, name=case_id.partition("::")[2])


class GoneItem(pytest.Item):
    """A case that was recorded, and that its suite no longer declares."""

    def runtest(self) -> None:
        outcome = self.config.stash[SESSION].checker.judge_gone(f"{self.path.stem}::{self.name}")
        self.stash[CHECKS] = [(outcome.word, outcome.cell)]
        if outcome.fails:
            pytest.fail(outcome.message(self), pytrace=False)
        if outcome.word == "skipped":
            pytest.skip(" ".join(outcome.lines[:1]))


class CaseItem(pytest.Item):
    def __init__(self, *, case: "Case", **options: Any) -> None:
        super().__init__(**options)
        self._case = case

    def runtest(self) -> None:
        outcome = self.config.stash[SESSION].checker.run(self._case)
        self.stash[CHECKS] = [(outcome.word, outcome.cell)]
        if outcome.fails and outcome.error:
            raise outcome.error  # with its traceback, so that --pdb stops inside the case
        if outcome.fails:
            # With --pdb, the user can inspect these two variables.
            outputs, expected = outcome.arrays() if self.config.getoption("usepdb") else ({}, {})  # noqa: RUF059
            pytest.fail(outcome.message(self), pytrace=False)
        if outcome.word in ("known", "skipped", "inconclusive"):
            end = pytest.xfail if outcome.word == "known" else pytest.skip
            end(f"{outcome.word}: {' '.join(outcome.lines[:1])}")

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        """Starts the traceback at the case's own frame, and masks secrets in it."""
        excinfo.traceback = excinfo.traceback.cut(path=self.path)
        shown = super().repr_failure(excinfo, style)
        masked = Mask(os.environ)(str(shown))
        return shown if masked == str(shown) else masked

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self._case.definition.function.__code__.co_firstlineno - 1, self.name
