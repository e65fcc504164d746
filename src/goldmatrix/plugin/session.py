"""Counts a pytest session's checks. With --update-golden, the main process records them at the end."""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from goldmatrix.core.files import short_path
from goldmatrix.plugin.autocast import noting_autocast
from goldmatrix.plugin.config import PluginConfig, in_pytest_options

if TYPE_CHECKING:
    from goldmatrix.plugin.checker import Checker

SESSION = pytest.StashKey["GoldenSession"]()
# The checks that a test made, each as (Checked.word, Checked.cell).
CHECKS = pytest.StashKey[list[tuple[str, str]]]()


def _has_checks(item: pytest.Item) -> bool:
    return "golden" in getattr(item, "fixturenames", ())


class GoldenSession:
    def __init__(self, config: pytest.Config) -> None:
        self.config = PluginConfig(config)
        self._counts, self._lines = Counter[str](), list[str]()
        self._cells: dict[str, list[str]] = {}  # by test
        self._not_passed: set[str] = set()
        self._proves: dict[str, bool] = {}  # by file: whether any of its checks was conclusive
        self._autocasts: dict[str, set[tuple[str, str]]] = {}  # by test or by fixture
        self._has_checks = False

    @functools.cached_property
    def checker(self) -> "Checker":
        from goldmatrix.plugin.checker import Checker

        return Checker(self.config)

    def autocasts_of(self, item: pytest.Item) -> set[tuple[str, str]]:
        """The devices and dtypes of the autocast regions that the test and its fixtures have entered."""
        owners = [item.nodeid, *getattr(item, "fixturenames", ())]
        return {region for owner in owners for region in self._autocasts.get(owner, ())}

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        with self._noting_autocast(fixturedef.argname, self._has_checks):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        with self._noting_autocast(item.nodeid, _has_checks(item)):
            return (yield)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._has_checks = any(map(_has_checks, session.items))

    def _noting_autocast(self, owner: str, is_wanted: bool) -> contextlib.AbstractContextManager[None]:
        if not (is_wanted and hasattr(sys.modules.get("torch"), "autocast")):
            return contextlib.nullcontext()
        self._autocasts[owner] = set()
        return noting_autocast(self._autocasts[owner])

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if self.config.is_updating:
            node.workerinput["goldmatrix_folder"] = str(self.config.folder)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        checks = vars(report).get("goldmatrix", ())
        # A known issue counts as skipped, and its reference is still worth recording.
        if not report.passed and not (report.skipped and [word for word, _ in checks] == ["known"]):
            self._not_passed.add(report.nodeid)
        for word, cell in checks:
            self._counts[word] += 1
            file = report.nodeid.partition("::")[0]
            self._proves[file] = self._proves.get(file, False) or word not in ("skipped", "inconclusive")
            if cell:
                self._cells.setdefault(report.nodeid, []).append(cell)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        idle = [file for file, proves in self._proves.items() if not proves]
        if idle and exitstatus == pytest.ExitCode.OK and not self.config.from_main:
            self._lines.append(f"Every case of {idle[0]} was skipped or inconclusive, which proves nothing.")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self.config.from_main or not (self.config.is_updating and self._counts):
            return
        cells = [cell for test, own in self._cells.items() if test not in self._not_passed for cell in own]
        if exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            self._counts, self._lines = Counter(), ["The session was interrupted, so no golden was changed."]
        elif not self._record(cells):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _record(self, cells: list[str]) -> bool:
        from goldmatrix.core.errors import GoldmatrixError
        from goldmatrix.core.results import CellResult, Results
        from goldmatrix.goldens.update import record
        from goldmatrix.project.project import Project

        unrecorded, self._counts = self._counts.total() - len(cells), Counter()
        results = Results(cells=list(map(CellResult.model_validate_json, cells)))
        try:
            options = self.config.options
            done = record(Project(options, writing=True), options, results, self.config.folder)
        except (GoldmatrixError, OSError) as error:
            self._lines.append(f"Recording failed: {error}")
            return False
        self._counts.update(change.action for change in done.changes)
        self._counts += Counter({"not recorded, since their tests didn't pass": unrecorded})
        refused = [
            f"Refused {c.case}: {in_pytest_options(c.reason)}" for c in done.changes if c.action == "refused"
        ]
        self._lines += refused + [f"Review and commit {short_path(path)}" for path in done.locks]
        return not refused

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts = ", ".join(f"{count:,} {word}" for word, count in self._counts.items())
        for line in filter(None, [counts, *self._lines]):
            terminalreporter.write_line(f"goldmatrix: {line}")
